"""What the comparison catches, on the demo model with a fault put into one stage."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from sam3_triton import Detections
from sam3_triton.contract import DECODER, DETECTOR, GEOMETRY, TEXT, VISION
from sam3_triton.errors import SetupError
from sam3_triton.masks import rle
from sam3_triton.runners import Runner
from sam3_triton.verify import samples
from sam3_triton.verify.compare import verify_deployment
from sam3_triton.verify.distances import Mismatch, differences, output_errors, query_scores
from sam3_triton.verify.report import BOUNDS, DETECTIONS, bounds_for


class Faulty(Runner):
    def __init__(self, runner, stage, name, change):
        self.runner, self.device, self.fault = runner, runner.device, (stage, name, change)

    def run(self, stage, inputs, outputs=None):
        faulty, name, change = self.fault
        out = self.runner.run(stage, inputs, outputs)
        return out | {name: change(out[name])} if stage == faulty and name in out else out


def with_fault(pipeline, *fault, **changes):
    deployment = replace(pipeline.deployment, **changes)
    return verify_deployment(deployment, runner=Faulty(pipeline.runner, *fault))


def failed(report):
    return {(check.stage, check.case) for check in report.failures}


def test_a_model_that_finds_nothing_fails_where_the_reference_finds_nothing(pipeline, quick):
    scene = samples.drawn_scenes()[0]
    scene = scene._replace(prompts=scene.prompts[3:4])
    assert len(pipeline.segment(scene.image, scene.prompts)) == 0
    shifted = Faulty(pipeline.runner, DECODER, "pred_masks", lambda x: x.roll(9, 3))
    report = verify_deployment(pipeline.deployment, [scene], runner=shifted)
    assert (DETECTIONS, scene.name) in failed(report)


def test_only_the_stage_at_fault_is_blamed(pipeline, quick):
    report = with_fault(pipeline, TEXT, "text_features", lambda x: x.flip(2))
    assert {stage for stage, _ in failed(report)} == {TEXT, DETECTIONS}
    assert "first diverges in text-encoder (batch 1): error of text_features is" in report.summary


def test_a_stage_that_raises_fails_but_lack_of_memory_is_no_verdict(pipeline, quick):
    def refuse(x):
        if len(x) > 2:
            raise RuntimeError("shape [8] is outside the profile\nand so on")
        return x

    def exhaust(x):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")

    (failure,) = with_fault(pipeline, GEOMETRY, "geometry_features", refuse).failures
    assert str(failure) == (
        "geometry-encoder (batch 8): raised RuntimeError: shape [8] is outside the profile"
    )
    with pytest.raises(SetupError, match="vision-encoder ran out of memory"):
        with_fault(pipeline, VISION, "fpn_feat_0", exhaust)


@pytest.mark.slow
def test_without_weights_a_dead_stage_and_a_batch_fault_still_fail(pipeline, quick):
    dead = with_fault(pipeline, DECODER, "pred_logits", lambda x: x * 0 - 9, weights="")
    assert (DECODER, "two inputs") in failed(dead)
    swapped = with_fault(pipeline, VISION, "fpn_feat_1", lambda x: x.flip(0), weights="")
    assert failed(swapped) == {(VISION, "batch 4")}


def test_without_weights_a_blind_model_is_pointed_out(pipeline, quick):
    report = with_fault(pipeline, DECODER, "presence_logits", lambda x: x * 0 - 9, weights="")
    assert report.verdict == "unverified"
    assert "finds nothing in a scene of plain shapes" in report.notes[-1]


@pytest.fixture
def noise():
    """Like a decoder's outputs under random weights: tied scores, and masks close to zero."""
    draw = torch.Generator().manual_seed(0)
    return {
        "pred_masks": torch.randn(2, 50, 12, 12, generator=draw) / 50,
        "pred_boxes": torch.tensor([0.25, 0.25, 0.75, 0.75]).expand(2, 50, 4),
        "pred_logits": torch.randn(2, 50, generator=draw) / 1000,
        "presence_logits": torch.zeros(2, 1),
    }


def detections_of(outputs, queries):
    logits = F.interpolate(outputs["pred_masks"][:1, queries], (600, 90), mode="bilinear")[0]
    scores = query_scores(outputs).numpy()
    return Detections(
        90,
        600,
        boxes=outputs["pred_boxes"][0, queries].numpy() * np.float32([90, 600] * 2),
        scores=scores[0, queries],
        prompt_indexes=np.zeros(len(queries), np.int32),
        prompt_labels=["a", "b"],
        best_scores=scores.max(1),
        rles=[rle.encode(mask) for mask in (logits > 0).numpy()],
    )


def test_tied_queries_are_paired_by_their_masks(noise):
    shuffled = {name: x.flip(1) for name, x in noise.items()}
    assert max(output_errors(shuffled, noise).values()) == 0
    assert differences(detections_of(noise, [7, 40, 3]), noise, 3, doubt=1e-4).iou == 1
    others = noise | {"pred_masks": noise["pred_masks"].transpose(2, 3)}
    assert output_errors(others, noise)["pred_masks"] > 1
    assert differences(detections_of(others, [7, 40, 3]), noise, 3, doubt=0.03).iou < 0.5


def test_a_missed_object_and_a_short_answer_count(noise):
    found = detections_of(noise, [7, 40, 3])
    with pytest.raises(Mismatch, match="3 objects came back, not the best 10"):
        differences(found, noise, 10, doubt=0.03)
    noise["pred_logits"][0, :2] = 9
    found = detections_of(noise, [0, 40, 3])
    assert differences(found, noise, 3, doubt=0.03).score == pytest.approx(0.25, abs=0.001)


def test_one_wrong_row_is_not_diluted_by_its_batch():
    wanted = torch.ones(8, 100)
    got = torch.cat([wanted[:7], wanted[7:] * 1.05])
    assert output_errors({"x": got}, {"x": wanted})["x"] == pytest.approx(0.05, rel=1e-4)


@pytest.mark.parametrize(
    ("device", "usual", "changes", "wanted"),
    [
        ("cpu", "fp32", {}, ["fp32"] * 5),
        ("cuda", "fp32", {}, ["fp16"] * 5),
        ("cpu", "bf16", {DECODER: "fp32"}, ["bf16", "bf16", "bf16", "fp32", "bf16"]),
        ("cpu", "fp32", {TEXT: "fp16"}, ["fp32", "fp16", "fp32", "fp32", "fp16"]),
        ("cuda", "fp8", {TEXT: "fp32"}, ["fp8", "fp16", "fp16", "fp16", "fp8"]),
    ],
)
def test_each_stage_gets_the_bounds_of_its_precision(pipeline, device, usual, changes, wanted):
    precisions = dict.fromkeys(DETECTOR, usual.replace("fp8", "fp16")) | changes
    model = replace(pipeline.deployment, device=device, precisions=precisions, fp8=usual == "fp8")
    assert list(bounds_for(model.info()).values())[:5] == [BOUNDS[name] for name in wanted]


def test_photographs_join_the_scenes_where_scikit_image_is(monkeypatch, tmp_path):
    (tmp_path / "skimage" / "data").mkdir(parents=True)
    (tmp_path / "skimage" / "__init__.py").write_text("raise ImportError('never imported')")
    samples.drawn_scenes()[0].image.save(tmp_path / "skimage" / "data" / "coffee.png")
    monkeypatch.syspath_prepend(tmp_path)
    last = samples.usual_samples()[-1]
    assert (last.name, last.prompts[0].text) == ("coffee.png", "cup")
