"""The `torch` runtime in FP16. The parity gate has tests of its own."""

import io
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from support import scenes
from support.masks import mask_iou
from support.pictures import saved
from support.scenes import SCENE
from support.servers import check_all_cases, metric, serve, triton_process

from sam3_triton import Client, InvalidInput, ServerError, images
from sam3_triton.errors import SetupError

pytestmark = pytest.mark.gpu
FLAGS = ("--checkpoint=demo", "--runtime=torch", "--device=cuda", "--no-gate")


@pytest.fixture(scope="module")
def whole():
    with serve(*FLAGS) as server:
        yield server


@pytest.fixture(scope="module")
def split():
    with serve(*FLAGS, "--split", "--cuda-shared-memory") as server:
        yield server


def scene_on_gpu():
    return torch.from_numpy(np.array(Image.open(SCENE).convert("RGB"))).cuda()


def test_parity(whole):
    for threads in (1, 8):
        info = check_all_cases(whole, scenes.FP16, threads)
    assert (info.device, info.precision) == ("cuda", "fp16")
    assert triton_process(whole).environ()["CUDA_VISIBLE_DEVICES"] == ""


def test_jpegs_get_the_same_answer_alone_and_in_company(whole):
    data = saved(Image.open(SCENE).convert("RGB"), "JPEG", quality=95)
    with Client(whole.grpc) as client, ThreadPoolExecutor(6) as pool:

        def ask(image):
            return client.segment(image, ["circle", "ring"], use_cache=False)

        wanted = ask(saved(images.load(data), "PNG"))
        time.sleep(0.2)  # so that the next requests count as alone
        with pytest.raises(InvalidInput, match="truncated"):
            ask(data[: len(data) // 2] + data[-2:])
        assert all(ask(data).to_dict() == wanted.to_dict() for _ in range(5))
        for found in pool.map(ask, [data] * 60):
            assert len(found) == len(wanted) == 6
            assert all(max(mask_iou(a, b) for b in wanted.rles) > 0.98 for a in found.rles)


def test_split_parity_with_tensors_on_the_device(split):
    for threads in (1, 8):
        info = check_all_cases(split, scenes.FP16, threads)
    assert (info.device, info.precision, info.split) == ("cuda", "fp16", True)
    on_gpu, on_host = (metric(split, "sam3_bls_bytes", memory=kind) for kind in ("gpu", "cpu"))
    # Token ids, boxes, clicks and ranks begin on the host: under 2 kB for each request.
    assert on_host < 2000 * metric(split, "sam3_requests") and on_gpu > 100 * on_host


def test_cuda_shared_memory(split):
    pixels = scene_on_gpu()
    strided = pixels.permute(2, 0, 1).contiguous().permute(1, 2, 0)
    with Client(split.grpc, shared_memory=True) as client:
        wanted = client.segment(SCENE, "circle")
        for image in (pixels, strided):
            found = client.segment(image, "circle")
            assert len(found) == len(wanted) > 0
            assert all(max(mask_iou(a, b) for b in wanted.rles) > 0.98 for a in found.rles)
        assert len(client.segment(torch.full_like(pixels, 255), "circle")) == 0
        with pytest.raises(InvalidInput, match="H x W x 3 uint8"):
            client.segment(pixels.float(), "circle")


def test_cuda_shared_memory_names_its_flag(whole):
    with (
        Client(whole.grpc, shared_memory=True) as client,
        pytest.raises(SetupError, match="--cuda-shared-memory"),
    ):
        client.segment(scene_on_gpu(), "circle")


def test_out_of_memory_fails_one_request():
    large = io.BytesIO()
    Image.new("RGB", (10000, 10000)).save(large, "PNG", compress_level=1)  # 300 MB of pixels
    # A fresh server: one that has been busy may hold enough spare memory to answer.
    with serve(*FLAGS) as server, Client(server.grpc, retries=0) as client:
        hog = torch.empty(torch.cuda.mem_get_info()[0] - 2**27, dtype=torch.uint8, device="cuda")
        try:
            with pytest.raises(ServerError, match="ran out of memory"):
                client.segment(large.getvalue(), "circle")
        finally:
            del hog
            torch.cuda.empty_cache()
        assert len(client.segment(SCENE, "circle"))
        assert metric(server, "sam3_restarts") == 0
