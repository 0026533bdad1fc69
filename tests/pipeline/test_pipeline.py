"""The pipeline's own logic, in this process: on the CPU, and on the tuned GPU path."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.masks import mask_iou
from support.scenes import CASES, FP16, FP32, SCENE, SCENES, ask, assert_matches, case_prompt

from sam3_triton import Box, InvalidInput, Prompt, ServerError, images, kernels
from sam3_triton.contract import DECODER, VISION
from sam3_triton.local import load
from sam3_triton.pipeline import Pipeline, detect, preprocess
from sam3_triton.pipeline.caches import Cache
from sam3_triton.request import DetectRequest
from sam3_triton.runners import Runner

CIRCLE = Box(281, 10, 117, 114)
SHAPES = ["circle", "square", "triangle", "ring"]
MANY = [f"{colour} {shape}" for colour in ("red", "green", "blue", "yellow") for shape in SHAPES]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def model(request):
    if request.param == "cpu":
        return request.getfixturevalue("pipeline")
    return load("demo", device="cuda", gate=False)


def tolerances(model):
    return FP32 if model.info().precision == "fp32" else FP16


def assert_same(first, second):
    """Batches may round differently, and so swap objects whose scores are all but equal."""
    assert sorted(first.labels) == sorted(second.labels)
    for row, label in enumerate(first.labels):
        rivals = [other for other, name in enumerate(second.labels) if name == label]
        twin = max(rivals, key=lambda other: mask_iou(first.rles[row], second.rles[other]))
        assert mask_iou(first.rles[row], second.rles[twin]) > 0.995
        assert first.scores[row] == pytest.approx(second.scores[twin], abs=0.005)


class Watched(Runner):
    """A real runner, whose calls are counted and whose outputs may be changed."""

    def __init__(self, runner, change=lambda stage, outputs: outputs):
        self.device, self.runner, self.change, self.calls = runner.device, runner, change, []

    def run(self, stage, inputs, outputs=None):
        self.calls.append(stage)
        return self.change(stage, self.runner.run(stage, inputs, outputs))


def watched(model, *change, **options):
    return Pipeline(Watched(model.runner, *change), model.deployment, **options)


def queueing(model, *change):
    """A pipeline that treats its runner as it does the tuned one."""
    runner = Watched(model.runner, *change)
    runner.only_queues = True
    return Pipeline(runner, model.deployment)


def test_threads_take_turns_to_queue_work(pipeline):
    inside, crowds = set(), []

    def linger(stage, outputs):
        inside.add(threading.get_ident())
        time.sleep(0.03)
        crowds.append(len(inside))
        inside.remove(threading.get_ident())
        return outputs

    model = queueing(pipeline, linger)
    model.segment(SCENE, "circle")
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda shape: model.segment(SCENE, shape), SHAPES * 2))
    assert len(found[0]) == 3
    assert set(crowds) == {1}


def test_a_slow_file_holds_up_no_other_request(pipeline, monkeypatch):
    model, decode = queueing(pipeline), preprocess.decode_on_host
    model.segment(SCENE, "circle")
    decoding_began, may_end = threading.Event(), threading.Event()

    def slowly(*arguments):
        decoding_began.set()
        may_end.wait()
        return decode(*arguments)

    monkeypatch.setattr(preprocess, "decode_on_host", slowly)
    with ThreadPoolExecutor(2) as pool:
        try:
            slow = pool.submit(model.segment, SCENE, "circle", use_cache=False)
            assert decoding_began.wait(30)
            assert len(pool.submit(model.segment, SCENE, "circle").result(30)) == 3
        finally:
            may_end.set()
        assert len(slow.result()) == 3


def test_the_files_of_a_batch_are_decoded_side_by_side_and_fail_alone(pipeline, monkeypatch):
    whole, decode, meeting = SCENE.read_bytes(), preprocess.decode_on_host, threading.Barrier(3)
    wanted = pipeline.segment(images.load(whole), "circle")

    def together(*arguments):
        meeting.wait(30)
        return decode(*arguments)

    monkeypatch.setattr(preprocess, "decode_on_host", together)
    requests = [DetectRequest.of(x, "circle", use_cache=False) for x in (whole, whole[:-99], whole)]
    first, cut, last = queueing(pipeline).run_batch(requests)
    assert_same(first, wanted)
    assert_same(last, wanted)
    assert isinstance(cut, InvalidInput) and "truncated" in str(cut)


def test_the_reference_cases_from_many_threads(model):
    with ThreadPoolExecutor(6) as pool:
        answers = pool.map(
            lambda pair: ask(model, pair[1], use_cache=pair[0] % 2), enumerate(CASES)
        )
        for found, case in zip(answers, CASES, strict=True):
            assert_matches(found, case, **tolerances(model))


def test_batched_answers_equal_single_ones(model):
    requests = [
        DetectRequest.of(
            SCENES / case["image"], case_prompt(case), group_similar=True, use_cache=False
        )
        for case in CASES[::7]
    ]
    counted = watched(model)
    for found, request in zip(list(counted.run_batch(requests)), requests, strict=True):
        assert_same(found, model.run(request))
    assert counted.runner.calls.count(VISION) == 2


def test_a_bad_request_in_a_batch_fails_alone(model):
    good = DetectRequest.of(SCENE, "circle", use_cache=False)
    bad = [DetectRequest.of(b"text", "ring"), DetectRequest.of(SCENE, Box(900, 900, 5, 5))]
    first, unreadable, outside, last = model.run_batch([good, *bad, good])
    assert isinstance(unreadable, InvalidInput)
    assert isinstance(outside, InvalidInput)
    assert len(first) == len(last) == 3


def test_many_prompts_answer_as_if_asked_alone(model):
    prompts = [*MANY, Prompt("circle", [Box(281, 10, 117, 114, positive=False)]), CIRCLE]
    together = model.segment(SCENE, prompts, semantic=True)
    assert (np.diff(together.scores) <= 0).all()
    assert len(together.semantic_rles) == len(prompts)
    for index, prompt in enumerate(prompts):
        alone = model.segment(SCENE, prompt, use_cache=False)
        assert_same(together[together.prompt_indexes == index], alone)


@pytest.mark.parametrize("tail", ["", " as seen here"])
def test_masks_that_are_painted_late_are_the_same(model, tail):
    prompts = [*MANY, *(f"{shape} {n}{tail}" for n in range(5) for shape in SHAPES), CIRCLE]
    together = model.segment(SCENE, prompts, use_cache=False)
    assert together.prompt_indexes.min() < 32 <= together.prompt_indexes.max()
    for index in {*together.prompt_indexes[::4].tolist(), 0, len(prompts) - 1}:
        alone = model.segment(SCENE, prompts[index], use_cache=False)
        assert_same(together[together.prompt_indexes == index], alone)


def test_of_many_prompts_only_those_in_the_answer_get_pixels(model, monkeypatch):
    painted, paint = [], model.runner.paint

    def spoilt(pyramid, sketches):
        painted.extend(len(filters) for _, filters in sketches)
        return paint(pyramid, sketches) * gain

    monkeypatch.setattr(model.runner, "paint", spoilt)
    gain = 1
    found = model.segment(SCENE, MANY, max_detections=3)
    assert sorted(painted) == sorted(np.unique(found.prompt_indexes, return_counts=True)[1])
    gain = torch.nan
    with pytest.raises(ServerError, match="not finite"):
        model.segment(SCENE, MANY)


def test_a_semantic_mask_covers_its_prompts_objects(pipeline):
    found = pipeline.segment(SCENE, ["circle", "ring"], semantic=True)
    for index in range(2):
        rows = np.flatnonzero(found.prompt_indexes == index)
        union, semantic = np.any([found.mask(row) for row in rows], 0), found.semantic_mask(index)
        assert (union & semantic).sum() / (union | semantic).sum() > 0.9


def test_max_detections_keeps_the_best_over_all_prompts(model):
    everything = model.segment(SCENE, MANY, conf=0.0, masks=False)
    best = model.segment(SCENE, MANY, conf=0.0, max_detections=9)
    assert best.scores.tolist() == everything.scores[:9].tolist()
    assert not best.warnings


def test_each_prompt_may_have_its_own_threshold(model):
    found = model.segment(SCENE, [Prompt("circle", conf=1.0), "ring"])
    assert set(found.labels) == {"ring"}
    assert found.best_scores[0] > 0.99


def test_one_box_means_that_object_unless_similar_ones_are_grouped(model):
    found = model.segment(SCENE, CIRCLE)
    assert found.labels == ["object"]
    np.testing.assert_allclose(found.boxes[0], [281, 10, 398, 124], atol=8)
    assert len(model.segment(SCENE, CIRCLE, group_similar=True)) > 1


def test_one_label_drops_doubles_before_counting(model):
    assert len(model.segment(SCENE, ["circle", "circle ", "ring"])) == 9
    assert len(model.segment(SCENE, ["circle", "Circle", "ring"], one_label=True, masks=False)) == 6
    best = model.segment(SCENE, ["circle", "Circle"], one_label=True, max_detections=3)
    assert len({tuple(box.round(-1)) for box in best.boxes}) == 3


def test_the_cap_is_reported(model):
    (warning,) = model.segment(SCENE, "circle", conf=0.0, masks=False).warnings
    assert "cap of 30 objects" in warning
    assert "--tile" in warning


def test_more_objects_than_painted_masks_cost_one_more_pass(model, monkeypatch):
    monkeypatch.setattr(detect, "FEWEST_MASKS", 1)
    counted = watched(model)
    for passes in (2, 3):  # the second request has learnt from the first
        assert_same(counted.segment(SCENE, "circle"), model.segment(SCENE, "circle"))
        assert counted.runner.calls.count(DECODER) == passes


def test_an_image_is_seen_once_by_its_content(model):
    counted, pixels = watched(model), np.array(images.load(SCENE))
    for prompt in ("circle", "ring"):
        counted.segment(pixels.copy(), prompt)
    assert counted.runner.calls.count(VISION) == 1
    counted.segment(pixels, "ring", use_cache=False)
    counted.segment(pixels.reshape(640, 480, 3), "ring")
    pixels[0, 0, 0] += 1
    counted.segment(pixels, "ring")
    assert counted.runner.calls.count(VISION) == 4
    assert counted.cache_counts() == {
        "image_hits": 1,
        "image_misses": 3,
        "text_hits": 2,
        "text_misses": 2,
        "click_hits": 0,
        "click_misses": 0,
    }


def test_the_cache_keeps_to_its_size_and_drops_the_least_used():
    cache = Cache(10)
    for key in "ab":
        cache.put(key, key, 4)
    cache.get("a")
    cache.put("c", "c", 4)
    assert not cache.put("huge", "huge", 11)
    assert [cache.get(key) for key in ("a", "b", "c", "huge")] == ["a", None, "c", None]


@pytest.mark.parametrize("output", ["pred_logits", "pred_boxes", "pred_masks"])
def test_nan_is_an_error_and_never_an_empty_answer(model, output):
    def spoil(stage, outputs):
        return outputs | {output: outputs[output] * torch.nan} if stage == DECODER else outputs

    with pytest.raises(ServerError, match="not finite"):
        watched(model, spoil).segment(SCENE, "circle")


def test_a_batch_that_does_not_fit_is_run_image_by_image(model):
    def only_one(stage, outputs):
        if stage == VISION and len(outputs["fpn_feat_2"]) > 1:
            raise torch.OutOfMemoryError
        return outputs

    requests = [DetectRequest.of(SCENE, "circle", use_cache=False)] * 3
    assert [len(found) for found in watched(model, only_one).run_batch(requests)] == [3, 3, 3]


@pytest.mark.gpu
def test_running_out_of_gpu_memory_fails_one_request():
    model = load("demo", device="cuda", gate=False, max_batch=1)
    model.warm_up()
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 1e8) / total)
    try:
        with pytest.raises(ServerError, match="GPU ran out of memory"):
            model.segment(np.zeros((10_000, 11_000, 3), np.uint8), "circle")
        assert len(model.segment(SCENE, "circle")) == 3
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.gpu
def test_without_a_c_compiler_it_runs_uncompiled(monkeypatch):
    monkeypatch.setattr(kernels, "available", lambda: False)
    model = load("demo", device="cuda", gate=False, max_batch=1)
    for case in CASES[:16]:
        assert_matches(ask(model, case), case, **FP16)
