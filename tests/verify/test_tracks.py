"""What the comparison catches in the tracker, on the demo model with a fault put into one stage."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from sam3_triton import demo
from sam3_triton.contract import (
    CLICKED,
    FOLLOWED,
    MEMORY_ATTENTION,
    MEMORY_ENCODER,
    NO_POINT,
    PADDING_LABEL,
    SEEDED,
    TRACK_DECODER,
    TRACKING,
)
from sam3_triton.deployment import ModelOptions
from sam3_triton.pipeline import Pipeline
from sam3_triton.provision.prepare import prepare
from sam3_triton.runners import Runner
from sam3_triton.verify.checks import stage_checks
from sam3_triton.verify.distances import output_errors
from sam3_triton.verify.expected import Questions, from_reference
from sam3_triton.verify.report import BOUNDS, bounds_for
from sam3_triton.verify.samples import drawn_scenes
from sam3_triton.verify.tracks import track_checks

SCENE = drawn_scenes()[0]


class Faulty(Runner):
    """Changes one input or output of one stage."""

    def __init__(self, runner, stage, name, change):
        self.runner, self.device, self.fault = runner, runner.device, (stage, name, change)

    def run(self, stage, inputs, outputs=None):
        faulty, name, change = self.fault

        def changed(tensors):
            spoil = stage == faulty and name in tensors
            return {**tensors, name: change(tensors[name])} if spoil else tensors

        return changed(self.runner.run(stage, changed(inputs), outputs))


def swap(old, new):
    return lambda x: torch.where(x == old, new, x)


@pytest.fixture(scope="module")
def expected(pipeline):
    model, scene = pipeline.deployment, SCENE._replace(prompts=SCENE.prompts[:1])
    questions = Questions([scene], model.spec, model.tokenizer, 1, tracks=True)
    return from_reference(questions, demo.CHECKPOINT, "cpu")


def stage_failures(pipeline, expected, stage, *fault):
    cases = {
        case: {stage: calls[stage]} for case, calls in expected.cases.items() if stage in calls
    }
    runner = Faulty(pipeline.runner, stage, *fault) if fault else pipeline.runner
    checks = list(
        stage_checks(runner, expected._replace(cases=cases), bounds_for(pipeline.info()), False)
    )
    assert len(checks) == len(cases) > 1
    return [check.case for check in checks if not check.passed]


def followed(pipeline, answers, *fault):
    model = Pipeline(Faulty(pipeline.runner, *fault), pipeline.deployment) if fault else pipeline
    return list(track_checks(model, SCENE, answers, BOUNDS["fp16"]))


def test_sound_stages_and_tracks_pass(pipeline, expected):
    assert not any(stage_failures(pipeline, expected, stage) for stage in TRACKING)
    assert [check.passed for check in followed(pipeline, expected.tracks)] == [True, True]
    assert all(frame["object_logits"].min() > 1 for frame in expected.tracks)


@pytest.mark.parametrize(
    ("stage", "name", "change", "cases"),
    [
        (MEMORY_ATTENTION, "memory_ages", swap(PADDING_LABEL, 1), ["batch 4"]),
        (MEMORY_ATTENTION, "pointer_ages", swap(PADDING_LABEL, 1), ["batch 4"]),
        (MEMORY_ATTENTION, "memory_ages", lambda x: x.clamp(max=0), ["batch 4"]),
        (MEMORY_ATTENTION, "pointers", torch.zeros_like, ["batch 1", "batch 4"]),
        (MEMORY_ATTENTION, "memories", lambda x: x[:1].expand_as(x), ["batch 4"]),
        (TRACK_DECODER, "track_kinds", swap(SEEDED, FOLLOWED), ["batch 4"]),
        (TRACK_DECODER, "track_kinds", swap(CLICKED, FOLLOWED), ["batch 4"]),
        (TRACK_DECODER, "seed_masks", torch.zeros_like, ["batch 4"]),
        (TRACK_DECODER, "point_labels", swap(PADDING_LABEL, NO_POINT), ["batch 4"]),
        (
            TRACK_DECODER,
            "object_pointers",
            lambda x: x.flip(0),
            ["batch 4", "batch 4, none prompted"],
        ),
        (MEMORY_ENCODER, "prompted", torch.zeros_like, ["batch 4"]),
        (MEMORY_ENCODER, "memory", lambda x: x * 1.01, ["batch 1", "batch 4"]),
    ],
)
def test_a_fault_in_a_stage_fails_it(pipeline, expected, stage, name, change, cases):
    assert stage_failures(pipeline, expected, stage, name, change) == cases


@pytest.mark.parametrize(
    "fault",
    [
        (MEMORY_ATTENTION, "memories", lambda x: x.flip(0)),
        (TRACK_DECODER, "click_masks", lambda x: x.roll(2, 3)),
        (TRACK_DECODER, "object_logits", torch.neg),
        (MEMORY_ENCODER, "masks", lambda x: x.roll(20, 2)),
        (MEMORY_ENCODER, "memory", lambda x: x * torch.nan),
    ],
)
def test_a_fault_shows_in_the_tracks_even_at_the_bounds_of_fp16(pipeline, expected, fault):
    assert not all(check.passed for check in followed(pipeline, expected.tracks, *fault))


def test_an_object_may_take_another_mask_only_where_the_choice_was_tied(pipeline, expected):
    first, *others = expected.tracks
    click, best = 1, int(first["chosen"][1])
    other = best % 3 + 1
    lost = [x | {"click_masks": x["click_masks"].clone()} for x in others]
    for frame in lost:
        frame["click_masks"][click] *= -1
    for lead, passes in ((0.01, True), (0.2, False)):
        tied = {name: tensor.clone() for name, tensor in first.items()}
        tied["chosen"][click] = other
        tied["click_scores"][click, other] = first["click_scores"][click, best] + lead
        assert all(check.passed for check in followed(pipeline, [tied, *lost])) == passes


def test_a_pointer_is_excused_only_where_presence_has_the_other_sign():
    wanted = {"object_logits": torch.tensor([[0.001]]), "object_pointers": torch.ones(1, 4, 8)}
    got = wanted | {"object_pointers": torch.zeros(1, 4, 8)}
    assert output_errors(got, wanted)["object_pointers"] == 1
    errors = output_errors(got | {"object_logits": -wanted["object_logits"]}, wanted)
    assert max(errors.values()) == pytest.approx(0.002)


def test_a_checkpoint_with_a_broken_tracker_still_detects_and_selects(quick, said, tmp_path):
    folder = shutil.copytree(demo.CHECKPOINT, tmp_path / "weights")
    tensors = load_file(folder / "model.safetensors")
    del tensors["tracker_model.memory_encoder.projection.bias"]
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    options = ModelOptions(str(folder), "torch", precision="fp16", device="cpu", max_batch=1)
    model = prepare(options)
    assert (model.tasks, model.verdict) == (("detect", "select"), "passed")
    assert "memory_encoder.projection.bias" in said.text and "it cannot track" in said.text
