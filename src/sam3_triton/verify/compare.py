"""Whole comparisons, in this process, which then holds transformers and a CUDA context."""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Literal

import torch

from sam3_triton.artifacts.manifest import ANSWERS, answers_beside
from sam3_triton.client import Client
from sam3_triton.client.transport import Address
from sam3_triton.contract import SELECT, STAGES, TASKS, TRACK, tasks_of
from sam3_triton.deployment import Deployment
from sam3_triton.errors import CheckpointError, InvalidInput, SetupError
from sam3_triton.export.folders import exported_folder
from sam3_triton.host.failures import failing
from sam3_triton.network.checkpoint import Checkpoint
from sam3_triton.pipeline import Pipeline
from sam3_triton.prompts import as_prompts
from sam3_triton.request import ModelInfo, Segmenter
from sam3_triton.runners import Runner
from sam3_triton.runners.grpc import GrpcRunner
from sam3_triton.runners.published import PublishedRunner, adapt
from sam3_triton.verify import checks, stored_answers
from sam3_triton.verify.expected import Expected, Questions, from_reference, from_runner
from sam3_triton.verify.hosted import opened
from sam3_triton.verify.report import (
    DETECTIONS,
    OUTCOME_OF,
    SELECTIONS,
    TRACKS,
    Check,
    Report,
    bounds_for,
)
from sam3_triton.verify.samples import Sample, drawn_scenes, usual_samples
from sam3_triton.verify.selections import selection_checks
from sam3_triton.verify.stored_answers import StoredAnswers
from sam3_triton.verify.tracks import track_checks

_NO_REFERENCE = (
    "There are no weights, and no reference answers for these pictures: name the weights with "
    "`sam3 verify --reference`, or export again."
)
_ONLY_DETECTIONS = "Stored answers judge the final masks. Each stage is compared only with itself."
_NO_STAGES = "Stages are compared one by one only over gRPC, with TensorRT or --split."


def verify_deployment(
    deployment: Deployment,
    samples: Sequence[Sample] = (),
    reference: str | None = None,
    runner: Runner | None = None,
) -> Report:
    """`reference` names a checkpoint, an export or a build; by default, the deployment's own."""
    info, notes = deployment.info(), list[str]()
    source: Checkpoint | StoredAnswers | None
    if reference is not None:
        source = _open_reference(reference, info, samples, notes)
    elif deployment.weights:
        source = Checkpoint.at(Path(deployment.weights), info.size)
    else:
        source = None if samples else _stored_for(info, answers_beside(deployment))
    if source is None:
        notes.append(_NO_REFERENCE)
        samples = [*drawn_scenes(), *samples]
    samples = source.samples if isinstance(source, StoredAnswers) else samples or usual_samples()
    questions = Questions(
        samples, deployment.spec, deployment.tokenizer, deployment.max_batch, *_asked(info, source)
    )

    expected = None
    if isinstance(source, Checkpoint):
        expected = from_reference(questions, source.folder, deployment.device)
    with nullcontext(runner) if runner else opened(deployment) as bare:
        runner, found = adapt(bare, deployment), list[Check]()
        if expected is None:
            with failing("running the model"):
                expected = from_runner(questions, runner)
            found += checks.liveliness_checks(expected)
        if isinstance(source, StoredAnswers):
            expected = _stored(source)._replace(cases=expected.cases, failures=expected.failures)
            notes.append(_ONLY_DETECTIONS)
        bounds, pipeline = bounds_for(info), Pipeline(runner, deployment, image_cache_mb=0)
        found += checks.stage_checks(runner, expected, bounds, deployment.published)
        found.sort(key=lambda check: list(STAGES).index(check.stage))
        found += _final_checks(pipeline, info, samples, expected, runner.device)
        if source is None and all(check.passed for check in found):
            notes += checks.blindness_note(pipeline, samples[0])
    return _report(info, found, [*notes, *expected.notes], expected.reference)


def verify_server(
    url: str, samples: Sequence[Sample] = (), reference: str | None = None, device: str = "auto"
) -> Report:
    """`reference` is by default the checkpoint that the server names. `device` is where it runs."""
    with ExitStack() as stack:
        client = stack.enter_context(Client(url))
        info, notes, found = client.info(), list[str](), list[Check]()
        bounds = bounds_for(info)
        source: Checkpoint | StoredAnswers | None
        if reference is None:
            source = _servers_reference(info)
        else:
            source = _open_reference(reference, info, samples, notes)
        samples = samples or usual_samples()
        if source is None:
            notes.append(_NO_REFERENCE)
            found += checks.consistency_checks(client, samples, bounds[DETECTIONS])
            if all(check.passed for check in found):
                notes += checks.blindness_note(client, drawn_scenes()[0])
            return _report(info, found, notes, None)
        if isinstance(source, StoredAnswers):
            cpu = torch.device("cpu")
            found += _final_checks(client, info, source.samples, _stored(source), cpu)
            return _report(info, found, notes, "stored")

        stages = None
        if (info.split or info.runtime == "tensorrt") and not Address.parse(url).is_http:
            stages = stack.enter_context(GrpcRunner(url))
        else:
            notes.append(_NO_STAGES)
        place = _reference_device(device)
        batch = stages.max_batch if stages else 0
        questions = Questions(
            samples, source.spec, str(source.tokenizer_file), batch, *_asked(info, source)
        )
        expected = from_reference(questions, source.folder, place)
        if stages:
            runner = PublishedRunner(stages) if stages.published else stages
            found += checks.stage_checks(runner, expected, bounds, stages.published)
        found += _final_checks(client, info, samples, expected, torch.device(place))
    return _report(info, found, [*notes, *expected.notes], expected.reference)


def _asked(info: ModelInfo, source: Checkpoint | StoredAnswers | None) -> tuple[bool, bool]:
    """Whether the model can select, and track, and what it is compared with can too."""
    known = dict.fromkeys(
        tasks_of(source.stages) if isinstance(source, Checkpoint) else TASKS, True
    )
    if isinstance(source, StoredAnswers):
        known = {SELECT: bool(source.selections), TRACK: bool(source.tracks)}
    selects, tracks = (task in info.tasks and known.get(task, False) for task in (SELECT, TRACK))
    return selects, tracks


def _stored(source: StoredAnswers) -> Expected:
    return Expected({}, list(source.answers), "stored", (), source.selections, source.tracks)


def _final_checks(
    model: Segmenter,
    info: ModelInfo,
    samples: Sequence[Sample],
    expected: Expected,
    device: torch.device,
) -> list[Check]:
    bounds = bounds_for(info)
    found = [*checks.detection_checks(model, samples, expected.answers, bounds[DETECTIONS], device)]
    if SELECT in info.tasks:
        found += selection_checks(model, samples, expected.selections, bounds[SELECTIONS])
    if TRACK in info.tasks:
        found += expected.failures or track_checks(
            model, samples[0], expected.tracks, bounds[TRACKS]
        )
    return found


def _report(info: ModelInfo, found: list[Check], notes: list[str], reference: str | None) -> Report:
    checked = {check.stage for check in found}
    unchecked = [task for task in info.tasks if OUTCOME_OF.get(task) not in checked]
    if unchecked and reference is not None:
        notes = [*notes, f"There is no reference for {' or '.join(unchecked)}."]
    return Report(info, reference is not None and not unchecked, found, notes, reference)


def store_answers(path: Path, model: Deployment, phrases: Sequence[str] = ()) -> None:
    """The reference's answers on the usual pictures: to these phrases, or to the usual prompts."""
    samples = usual_samples()
    if phrases:
        samples = [sample._replace(prompts=as_prompts(list(phrases))) for sample in samples]
    tasks = SELECT in model.tasks, TRACK in model.tasks
    questions = Questions(samples, model.spec, model.tokenizer, 0, *tasks)
    expected = from_reference(questions, Path(model.weights), model.device)
    stored = StoredAnswers(samples, expected.answers, expected.selections, expected.tracks)
    stored_answers.write(path, model.spec, stored)


def _reference_device(choice: str) -> Literal["cpu", "cuda"]:
    if choice != "cpu" and torch.cuda.is_available():
        return "cuda"
    if choice == "cuda":
        raise SetupError("the device is cuda, but PyTorch sees no GPU; `sam3 doctor` says why")
    return "cpu"


def _stored_for(info: ModelInfo, path: Path) -> StoredAnswers | None:
    return stored_answers.find(path, info.fingerprint, info.size)


def _open_reference(
    name: str, info: ModelInfo, own: Sequence[Sample], notes: list[str]
) -> Checkpoint | StoredAnswers:
    if (folder := exported_folder(name)) is not None:
        if own:
            raise InvalidInput(f"your own images need weights to compare with; {name} has none")
        if (stored := _stored_for(info, folder / ANSWERS)) is None:
            raise InvalidInput(f"{name} has no weights, and no reference answers for this model")
        return stored
    checkpoint = Checkpoint.open(name, info.size)
    if checkpoint.spec.fingerprint != info.fingerprint:
        notes.append(f"Nothing shows that {info.checkpoint} was made from the weights in {name}.")
    return checkpoint


def _servers_reference(info: ModelInfo) -> Checkpoint | None:
    """The weights that the server names, if the very same ones can be had here."""
    try:
        checkpoint = Checkpoint.open(info.checkpoint, info.size)
        return checkpoint if checkpoint.spec.fingerprint == info.fingerprint else None
    except (CheckpointError, InvalidInput):
        return None
