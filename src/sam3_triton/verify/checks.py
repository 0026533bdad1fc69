"""The checks themselves: of each stage, of the final detections, and of plain sanity."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import torch

from sam3_triton.contract import (
    CLICK_DECODER,
    DECODER,
    MEMORY_ATTENTION,
    MEMORY_ENCODER,
    STAGES,
    TEXT,
    TRACK_DECODER,
    VISION,
)
from sam3_triton.detections import Detections
from sam3_triton.errors import (
    DeadlineExceeded,
    InvalidInput,
    OutOfMemory,
    ServerUnavailable,
    SetupError,
)
from sam3_triton.host.failures import failure
from sam3_triton.prompts import Prompt
from sam3_triton.request import Segmenter
from sam3_triton.runners.base import Runner
from sam3_triton.verify.distances import (
    BEST,
    CONFIDENT,
    Differences,
    Mismatch,
    differences,
    output_errors,
)
from sam3_triton.verify.expected import Expected
from sam3_triton.verify.reference import StageCall, Tensors
from sam3_triton.verify.report import DETECTIONS, Bounds, Check
from sam3_triton.verify.samples import Sample

_TELLING = {
    VISION: "fpn_feat_2",
    TEXT: "text_features",
    DECODER: "pred_logits",
    CLICK_DECODER: "click_masks",
    MEMORY_ATTENTION: "track_features",
    TRACK_DECODER: "click_masks",
    MEMORY_ENCODER: "memory",
}


def stage_checks(
    runner: Runner, expected: Expected, bounds: Mapping[str, Bounds], published: bool
) -> Iterator[Check]:
    """Each stage gets the expected inputs, so that it answers for no other stage's fault."""
    absent = [x.name for x in STAGES[DECODER].outputs if x.ours_only and published]

    def check(stage: str, case: str, call: StageCall) -> list[Check]:
        wanted = {
            name: x.to(runner.device) for name, x in call.outputs.items() if name not in absent
        }
        errors = output_errors(runner.run(stage, call.inputs, list(wanted)), wanted)
        worst = list(errors)[int(np.argmax(list(errors.values())))]  # NaN, if there is one
        return [Check.of(stage, case, f"error of {worst}", errors[worst], bounds[stage].error)]

    for stage in expected.cases["batch 1"]:
        for case, calls in expected.cases.items():
            if stage not in calls:
                continue
            rows = len(next(iter(calls[stage].outputs.values())))
            label = f"batch {rows}" + f", {case}" * (case not in ("batch 1", "largest"))
            if case == "batch 1" or rows > 1:
                yield from guarded(stage, label, partial(check, stage, label, calls[stage]))


def detection_checks(
    segmenter: Segmenter,
    samples: Sequence[Sample],
    answers: Sequence[Tensors],
    bounds: Bounds,
    device: torch.device,
) -> Iterator[Check]:
    """Each sample's prompts one at a time, which is batch 1, and then all in one request."""

    def check(sample: Sample, answer: Tensors) -> list[Check]:
        count, results = len(sample.prompts), []
        spans = [*((row, row + 1) for row in range(count)), (0, count)]
        for start, end in dict.fromkeys(spans):
            prompts = sample.prompts[start:end]
            wanted = {name: tensor[start:end].to(device) for name, tensor in answer.items()}
            found = _best(segmenter, sample, prompts)
            results.append(differences(found, wanted, BEST * len(prompts), bounds.error))
        return worst_differences(DETECTIONS, sample.name, results, bounds)

    for sample, answer in zip(samples, answers, strict=True):
        yield from guarded(DETECTIONS, sample.name, partial(check, sample, answer))


def worst_differences(
    stage: str, case: str, results: Sequence[Differences], bounds: Bounds
) -> list[Check]:
    scores, boxes, ious = np.array(results).T
    return [
        Check.of(stage, case, "score difference", float(scores.max()), bounds.score),
        Check.of(stage, case, "box difference", float(boxes.max()), bounds.box),
        Check.of(stage, case, "mask IoU", float(ious.min()), bounds.iou, least=True),
    ]


def liveliness_checks(expected: Expected) -> Iterator[Check]:
    """A dead stage agrees with itself, so it must also tell the first two inputs apart."""
    for stage, name in _TELLING.items():
        call = expected.cases["largest"].get(stage)
        if call and len(rows := call.outputs[name]) > 1:
            yield Check(stage, "two inputs", f"{name} must differ", not rows[0].equal(rows[1]))


def consistency_checks(
    segmenter: Segmenter, samples: Sequence[Sample], bounds: Bounds
) -> Iterator[Check]:
    """All that can be asked of a server with no reference: company must change no answer."""

    def check(sample: Sample) -> list[Check]:
        together = _best(segmenter, sample, sample.prompts).best_scores
        alone = [_best(segmenter, sample, [prompt]).best_scores[0] for prompt in sample.prompts]
        gap = float(np.abs(together - alone).max())
        return [Check.of(DETECTIONS, sample.name, "score, alone and batched", gap, bounds.score)]

    for sample in samples:
        yield from guarded(DETECTIONS, sample.name, partial(check, sample))


def blindness_note(segmenter: Segmenter, scene: Sample) -> list[str]:
    """Only a note, since a fine-tuned model may have forgotten plain shapes."""
    best = _best(segmenter, scene, scene.prompts).best_scores.max()
    if best > CONFIDENT:
        return []
    return [
        f"It finds nothing in a scene of plain shapes (best score {best:.2f}). "
        "A broken build looks like this."
    ]


def _best(segmenter: Segmenter, sample: Sample, prompts: Sequence[Prompt]) -> Detections:
    """The best queries whatever they score: two empty answers would prove nothing."""
    return segmenter.segment(
        sample.image,
        prompts,
        conf=0.0,
        max_detections=BEST * len(prompts),
        group_similar=True,
        masks=segmenter.info().masks,
        use_cache=False,
    )


def guarded(stage: str, case: str, check: Callable[[], list[Check]]) -> list[Check]:
    """A stage that raises has failed, unless the cause lies outside the model."""
    try:
        return check()
    except (InvalidInput, ServerUnavailable, DeadlineExceeded, SetupError):
        raise
    except Mismatch as error:
        return [Check(stage, case, str(error), passed=False)]
    except Exception as error:
        if isinstance(failure(repr(error)), OutOfMemory):
            lack = OutOfMemory(
                f"{stage} ran out of memory ({case}); free the GPU, or lower --max-batch or --size"
            )
            lack.stage = stage
            raise lack from None
        return [Check.raised(stage, case, error)]
