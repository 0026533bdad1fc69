"""The answers to compare with: the reference's or, without one, a runner's own at batch 1."""

import gc
import logging
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
from PIL import Image

from sam3_triton.contract import (
    BACKBONE_FEATURES,
    CLICK_DECODER,
    CLICK_NECK,
    DECODER,
    DETECT,
    GEOMETRY,
    SELECT,
    STAGES,
    TEXT,
    TRACKING,
    VISION,
    ModelSpec,
    Precision,
    axis_ranges,
    stages_of,
)
from sam3_triton.deployment import Deployment
from sam3_triton.errors import OutOfMemory, SetupError
from sam3_triton.hints import Hints
from sam3_triton.host.failures import failure
from sam3_triton.pipeline.phrases import WITHOUT_TEXT
from sam3_triton.pipeline.prompting import box_tensors
from sam3_triton.pipeline.select import point_tensors
from sam3_triton.pipeline.tokenizer import Tokenizer
from sam3_triton.prompts import Prompt
from sam3_triton.runners.base import Runner
from sam3_triton.runners.on_demand import OnDemand
from sam3_triton.runners.pytorch import TorchRunner
from sam3_triton.verify import reference
from sam3_triton.verify.click_reference import TrackerRunner, load_tracker
from sam3_triton.verify.clip import Rehearsal
from sam3_triton.verify.reference import StageCall, Tensors
from sam3_triton.verify.report import TRACKS, Check
from sam3_triton.verify.samples import Sample, largest_objects, largest_prompts
from sam3_triton.verify.track_reference import VideoRunner, load_video_tracker

log = logging.getLogger(__name__)

Calls = dict[str, StageCall]  # by stage


class Questions(NamedTuple):
    samples: Sequence[Sample]
    spec: ModelSpec
    tokenizer: str
    max_batch: int  # 0 where the stages cannot be called one by one
    selects: bool = False
    tracks: bool = False


class Expected(NamedTuple):
    cases: dict[str, Calls]
    answers: list[Tensors]  # the decoder's outputs for each sample's prompts
    reference: str | None = None  # as in a Report
    notes: Sequence[str] = ()
    selections: Sequence[Tensors] = ()  # the click decoder's outputs for each sample's objects
    tracks: Sequence[Tensors] = ()  # for each frame of the first sample's clip
    failures: Sequence[Check] = ()  # to get those


def from_reference(questions: Questions, weights: Path, device: Literal["cpu", "cuda"]) -> Expected:
    """The model is gone from the GPU on return, so the two never have to fit there together."""

    def on(device: Literal["cpu", "cuda"]) -> Expected:
        try:
            model = reference.load_reference(weights, questions.spec.image_size, device)
        except SetupError as missing:
            return _from_modules(questions, weights, device)._replace(notes=[f"{missing}."])
        expected = _expect(questions, partial(reference.reference_stages, model))
        if questions.selects or questions.tracks:
            clicks = load_tracker(weights, model)
            expected = _with_clicks(
                expected,
                questions,
                TrackerRunner(clicks),
                lambda: VideoRunner(load_video_tracker(weights, clicks)),
            )
        return expected._replace(reference="transformers")

    try:
        return on(device)
    except torch.OutOfMemoryError:
        log.warning("The reference does not fit on the GPU: running it on the CPU, for minutes.")
        return on("cpu")
    finally:
        gc.collect()
        torch.cuda.empty_cache()


def _from_modules(questions: Questions, weights: Path, device: Literal["cpu", "cuda"]) -> Expected:
    """Not independent of what it checks, but it has no kernel, export or rounding of ours."""
    stages = stages_of([DETECT, *[SELECT] * (questions.selects or questions.tracks)])
    exact: dict[str, Precision] = dict.fromkeys(STAGES, "fp32")
    plain = Deployment("torch", questions.spec, device, exact, questions.tokenizer, str(weights))
    with reference.without_tf32():
        runner = OnDemand(
            TorchRunner(plain, stages), TRACKING, lambda: TorchRunner(plain, TRACKING)
        )
        return from_runner(questions, runner)._replace(reference="modules")


def from_runner(questions: Questions, runner: Runner) -> Expected:
    expected = _expect(questions, partial(_own_stages, runner))
    if questions.selects or questions.tracks:
        return _with_clicks(expected, questions, runner, lambda: runner)
    return expected


def _expect(questions: Questions, answer: Callable[[Tensors], Calls]) -> Expected:
    tokenizer = Tokenizer(questions.tokenizer, questions.spec.text_length)

    def ask(samples: Sequence[Sample], prompts: Sequence[Prompt]) -> Calls:
        pixels = [model_input(sample.image, questions.spec.image_size) for sample in samples]
        tokens = tokenizer.encode([prompt.text or WITHOUT_TEXT for prompt in prompts])
        inputs = box_tensors([prompt.boxes for prompt in prompts], *samples[0].image.size)
        inputs |= zip(reference.TOKENS, tokens, strict=True)
        return answer(inputs | {"images": torch.stack(pixels)})

    first, cases = questions.samples[0], {}
    if questions.max_batch:
        batch = list(islice(cycle(questions.samples), questions.max_batch))
        cases["batch 1"] = ask([first], first.prompts[:1])
        cases["largest"] = ask(batch, largest_prompts(first))
    answers = [ask([sample], sample.prompts)[DECODER].outputs for sample in questions.samples]
    return Expected(cases, answers)


def _with_clicks(
    expected: Expected, questions: Questions, runner: Runner, tracker: Callable[[], Runner]
) -> Expected:
    """Each image and each object is run alone, so that no answer can depend on its company."""

    def run(stage: str, inputs: Tensors, outputs: Sequence[str] | None = None) -> StageCall:
        return StageCall(
            inputs, {n: x.cpu() for n, x in runner.run(stage, inputs, outputs).items()}
        )

    def neck(image: Image.Image) -> StageCall:
        pixels = {"images": model_input(image, questions.spec.image_size)[None]}
        tokens = run(VISION, pixels, [BACKBONE_FEATURES]).outputs[BACKBONE_FEATURES]
        return run(CLICK_NECK, {BACKBONE_FEATURES: tokens})

    def decode(number: int, objects: Sequence[Hints]) -> StageCall:
        features, size = necks[number].outputs, samples[number].image.size
        rows = [run(CLICK_DECODER, features | point_tensors([x], *size)).outputs for x in objects]
        joined = {name: torch.cat([row[name] for row in rows]) for name in rows[0]}
        return StageCall(features | point_tensors(objects, *size), joined)

    samples = questions.samples
    necks = [neck(sample.image) for sample in samples]
    asked = {"batch 1": samples[0].objects[:1], "largest": largest_objects(samples[0])}
    for case, calls in expected.cases.items():
        batch = islice(cycle(necks), len(calls[VISION].inputs["images"]))
        tokens = torch.cat([call.inputs[BACKBONE_FEATURES] for call in batch])
        calls[VISION].outputs[BACKBONE_FEATURES] = tokens
        calls[CLICK_NECK] = necks[0]
        if questions.selects:
            calls[CLICK_DECODER] = decode(0, asked[case])
    if questions.selects:
        selections = [decode(number, x.objects).outputs for number, x in enumerate(samples)]
        expected = expected._replace(selections=selections)
    if not questions.tracks:
        return expected
    return _with_tracks(
        expected, questions, tracker, necks[0].outputs, lambda image: neck(image).outputs
    )


def _with_tracks(
    expected: Expected,
    questions: Questions,
    tracker: Callable[[], Runner],
    first: Tensors,
    neck: Callable[[Image.Image], Tensors],
) -> Expected:
    """What goes wrong here fails tracking, and leaves the other tasks to be judged."""
    sample, most = questions.samples[0], axis_ranges(questions.spec, questions.max_batch)["tracks"]
    try:
        rehearsal = Rehearsal(tracker(), questions.spec.tracker, sample, first, neck)
        cases = rehearsal.cases(most.max) if questions.max_batch else {}
    except Exception as error:
        if isinstance(failure(repr(error)), OutOfMemory):
            raise
        return expected._replace(failures=[Check.raised(TRACKS, sample.name, error)])
    for case, calls in cases.items():
        expected.cases.setdefault(case, {}).update(calls)
    return expected._replace(tracks=rehearsal.answers)


def model_input(image: Image.Image, size: int) -> torch.Tensor:
    """Written apart from the pipeline's own, which it is there to check."""
    pixels = np.array(image.resize((size, size), Image.Resampling.BILINEAR))
    return torch.from_numpy(pixels).permute(2, 0, 1) / 127.5 - 1


def _own_stages(runner: Runner, inputs: Tensors) -> Calls:
    def run(stage: str, given: Tensors) -> Tensors:
        return {name: tensor.cpu() for name, tensor in runner.run(stage, given).items()}

    pyramids = [run(VISION, {"images": image}) for image in inputs["images"].split(1)]
    coarsest = {name: pyramids[0][name] for name in reference.PYRAMID[2:]}
    answers = []
    for prompt in reference.prompt_rows(inputs):
        encoded = run(TEXT, {name: prompt[name] for name in reference.TOKENS})
        encoded |= run(GEOMETRY, {name: prompt[name] for name in reference.BOXES} | coarsest)
        answers.append(encoded | run(DECODER, pyramids[0] | reference.join_prompt(encoded)))
    return reference.stage_calls(inputs, pyramids, answers)
