"""The stages as Triton models, called from outside."""

import importlib
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from support.scenes import ROOT, SCENE
from support.servers import metric

from sam3_triton import InvalidInput, ServerError
from sam3_triton.prompts import parse_prompts
from sam3_triton.runners.grpc import GrpcRunner


@pytest.mark.parametrize("boxed", [False, True])
def test_call_triton_models(split_server, pipeline, boxed, monkeypatch, capsys, tmp_path):
    monkeypatch.syspath_prepend(ROOT)
    x1, y1, x2, y2 = pipeline.segment(SCENE, "circle").boxes[0]
    phrases = [] if boxed else ["circle,person,square"]
    boxes = [f"pos:{x1},{y1},{x2 - x1},{y2 - y1}"] if boxed else []
    flags = [*(f"--prompt={text}" for text in phrases), *(f"--boxes={text}" for text in boxes)]
    picture = tmp_path / "marked.png"
    importlib.import_module("call_triton_models").main(
        [str(SCENE), *flags, "--url", split_server.grpc, "--json", "--output", str(picture)]
    )
    found = json.loads(capsys.readouterr().out)["detections"]
    wanted = pipeline.segment(SCENE, parse_prompts(phrases, boxes))
    assert len(wanted) > 0
    assert [each["label"] for each in found] == wanted.labels
    assert [each["mask"]["counts"] for each in found] == wanted.rles
    np.testing.assert_allclose([each["score"] for each in found], wanted.scores, atol=1e-4)
    assert Image.open(picture).size == (wanted.width, wanted.height)


def test_joined_requests_get_their_own_rows_and_a_bad_one_fails_alone(split_server, pipeline):
    def tokens(rows, first):
        ids = (torch.arange(rows * 32).reshape(rows, 32) + first) % 50
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def joined():
        counted = partial(metric, split_server, model="text-encoder")
        return counted("nv_inference_request_success") - counted("nv_inference_exec_count")

    good = [tokens(1 + number % 3, number) for number in range(24)]
    bad = tokens(1, 0) | {"input_ids": torch.full((1, 32), 10**9)}
    before = joined()
    with GrpcRunner(split_server.grpc) as stages, ThreadPoolExecutor(25) as pool:
        calls = [pool.submit(stages.run, "text-encoder", x) for x in [*good[:9], bad, *good[9:]]]
        assert isinstance(calls.pop(9).exception(), ServerError)
        for inputs, call in zip(good, calls, strict=True):
            wanted = pipeline.runner.run("text-encoder", inputs)
            torch.testing.assert_close(call.result(), wanted, atol=1e-4, rtol=1e-4)
    assert joined() > before


def test_reply_over_4_mb(split_server):
    with GrpcRunner(split_server.grpc) as stages:
        size = stages.spec.image_size
        features = stages.run("vision-encoder", {"images": torch.zeros(4, 3, size, size)})
    assert sum(tensor.nbytes for tensor in features.values()) > 2**22


def test_sizes_outside_the_contract_are_refused(split_server):
    with GrpcRunner(split_server.grpc) as stages:
        spec = stages.spec
        features = torch.zeros(1, spec.width, spec.grid, spec.grid)
        inputs = {"fpn_feat_2": features, "fpn_pos_2": features}
        inputs |= {"input_boxes": torch.ones(1, 33, 4), "input_boxes_labels": torch.ones(1, 33)}
        with pytest.raises(InvalidInput, match="has 33 boxes; it must have from 1 to 32"):
            stages.run("geometry-encoder", inputs)


def test_a_server_without_stages_says_so(server):
    with pytest.raises(InvalidInput, match="start it with --split"):
        GrpcRunner(server.grpc)
