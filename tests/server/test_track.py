"""Streams through a real Triton."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as grpc
import tritonclient.http as http
from support import tracks
from support.servers import metric, serve, wait_for
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from sam3_triton import AsyncClient, Client, InvalidInput, Step, images


@pytest.fixture(scope="module")
def wanted(pipeline):
    with pipeline.track("ring") as stream:
        return [tracks.summary(found) for found in stream.steps(tracks.few_steps())]


def test_circles_that_meet_keep_their_ids(server):
    with Client(server.grpc) as client:
        tracks.check_clip(client, "meet")


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("runtime", ["torch", "onnx"])
def test_every_clip(runtime):
    flags = "--checkpoint=demo", "--device=cpu", f"--runtime={runtime}"
    with serve(*flags) as server, Client(server.grpc) as client:
        for name in tracks.TRUTH:
            tracks.check_clip(client, name)


@pytest.mark.parametrize("way", ["grpc", "http", "shared memory"])
def test_each_way_gives_the_local_answers_and_goes_on_after_a_refusal(server, wanted, way):
    url, steps = server.http if way == "http" else server.grpc, tracks.few_steps()
    with (
        Client(url, shared_memory=way == "shared memory") as client,
        client.track("ring") as stream,
    ):
        with pytest.raises(InvalidInput, match="image"):
            stream.step(b"no image")
        answers = list(stream.steps(steps[:2]))
        with pytest.raises(InvalidInput, match="image"):
            list(stream.steps([b"no image", steps[3]]))
        answers += stream.steps(steps[2:])
    assert list(map(tracks.summary, answers)) == wanted


def test_asyncio(server, wanted):
    async def follow(steps):
        async with AsyncClient(server.grpc) as client, client.track("ring") as stream:
            first = await stream.step(steps[0].frame, add=steps[0].add)
            return [first, *[found async for found in stream.steps(steps[1:])]]

    assert list(map(tracks.summary, asyncio.run(follow(tracks.few_steps())))) == wanted


def test_a_step_may_follow_a_break_at_once(server, wanted):
    async def follow(steps):
        async with AsyncClient(server.grpc) as client, client.track("ring") as stream:
            async for _ in stream.steps(steps):
                break
            return await stream.step(steps[2].frame)

    assert tracks.summary(asyncio.run(follow(tracks.few_steps()))) == wanted[2]


def test_eight_streams_at_once_each_equal_their_lone_run(server):
    with Client(server.grpc) as client:
        tracks.check_eight_streams(client, frames=3)
    wait_for(lambda: metric(server, "sam3_tracking", kind="streams") == 0, timeout=10)


def test_images_are_answered_between_a_streams_frames(server):
    frame = tracks.frames_of("drift")[0]
    with Client(server.grpc) as client, ThreadPoolExecutor(1) as pool, client.track() as stream:
        stream.step(frame)
        call = pool.submit(client.segment, frame, "ring", use_cache=False)
        for _ in stream.steps(iter(lambda: None if call.done() else Step(frame), None)):
            pass
    assert len(call.result()) == 1


@pytest.mark.parametrize("library", [grpc, http])
def test_a_stock_client(server, wanted, library):
    url = server.grpc if library is grpc else server.http.removeprefix("http://")

    def send(client, given, **flags):
        inputs = []
        for name, values in given.items():
            array = np.asarray(values)[None]
            tensor = library.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
            inputs.append(tensor.set_data_from_numpy(array))
        return client.infer("tracker", inputs, sequence_id=77, **flags)

    def frame(step):
        pixels = images.read(step.frame)
        return {"image": pixels.reshape(-1), "image_shape": np.int32(pixels.shape[:2])}

    steps = tracks.few_steps()
    point = np.float32([[steps[0].add.x, steps[0].add.y]])
    first = {"prompts": np.array([b"ring"], object), "object_points": point}
    with library.InferenceServerClient(url) as client:
        send(client, frame(steps[0]) | first, sequence_start=True)
        reply = send(client, frame(steps[1]), sequence_end=True)
        masks = [text.decode() for text in reply.as_numpy("masks")[0]]
        assert dict(zip(reply.as_numpy("ids")[0].tolist(), masks, strict=True)) == wanted[1]
        with pytest.raises(InferenceServerException, match="START"):
            send(client, frame(steps[2]))
