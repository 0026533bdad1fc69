"""Streams in FP16."""

import io
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice

import numpy as np
import psutil
import pytest
from PIL import Image
from support import tracks
from support.servers import metric, serve, stub_process, triton_process

from sam3_triton import Client, Step

pytestmark = pytest.mark.gpu
FLAGS = ("--checkpoint=demo", "--runtime=torch", "--device=cuda", "--no-gate", "--no-log-requests")


@pytest.fixture(scope="module")
def whole():
    with serve(*FLAGS, "--max-track-mb=400") as server:
        yield server


def test_every_clip(whole):
    with Client(whole.grpc, timeout=400) as client, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: tracks.check_clip(client, name), tracks.TRUTH))


def test_eight_streams_at_once_each_equal_their_lone_run(whole):
    with Client(whole.grpc, timeout=400) as client:
        tracks.check_eight_streams(client, frames=20)


def test_split():
    with serve(*FLAGS, "--split") as server, Client(server.grpc, timeout=400) as client:
        tracks.check_clip(client, "wall")


def test_memory_is_flat_while_objects_come_and_go(whole):
    def jpeg(pixels):
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=95)
        return file.getvalue()

    def sizes():
        processes = psutil.Process(), triton_process(whole), stub_process(whole, "tracker")
        on_gpu = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
        own = sum(x.usedGpuMemory for x in on_gpu if x.pid == processes[-1].pid)
        assert own, "the driver does not say what this process holds"
        return [round(size / 1e6) for size in (*(x.memory_info().rss for x in processes), own)]

    pynvml = pytest.importorskip("pynvml")
    pynvml.nvmlInit()
    clip = [*tracks.frames_of("enter"), *[tracks.frames_of("enter")[0] * 0 + 205] * 28]
    frames = islice(cycle(map(jpeg, clip)), 10_000)
    steps = (Step(frame, time=index / tracks.RATE) for index, frame in enumerate(frames))
    options = {"gone_seconds": 1, "gone_frames": 12}
    with (
        Client(whole.grpc, timeout=400) as client,
        client.track(["square", "ring"], **options) as stream,
    ):
        samples, last_id = [], 0
        for number, found in enumerate(stream.steps(steps), 1):
            last_id = max([last_id, *found.ids])
            if number % 10 == 5 and not 1000 < number < 9800:
                samples.append(sizes())
    # Spare memory is given back every 200 frames, so each figure is the peak of such a round.
    measured = {1000: np.max(samples[80:100], 0), 10_000: np.max(samples[100:], 0)}
    print(f"MB of the client, Triton, the tracker and its GPU: {measured}; {last_id} tracks")
    assert last_id >= 300 and metric(whole, "sam3_restarts") == 0
    assert all(late - early <= 20 for early, late in zip(*measured.values(), strict=True))
