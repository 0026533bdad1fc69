"""The task of finding every object that matches a prompt."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sam3_triton import selection
from sam3_triton.contract import DECODER, GEOMETRY
from sam3_triton.detections import Detections
from sam3_triton.errors import InvalidInput, Unsupported
from sam3_triton.exemplars import Exemplar
from sam3_triton.limits import Limits
from sam3_triton.masks.rle import Packed
from sam3_triton.pipeline import mask_rle, prompting
from sam3_triton.pipeline.job import Handler, Job, finite
from sam3_triton.pipeline.mask_rle import EarlyMasks, encode_as_bytes, encode_masks
from sam3_triton.pipeline.phrases import Phrases, Texts
from sam3_triton.pipeline.tokenizer import Tokenizer
from sam3_triton.prompts import Box, Prompt, clipped
from sam3_triton.request import DetectRequest
from sam3_triton.runners.base import Download, upload

SCORING = ("pred_boxes", "pred_logits", "presence_logits")
_FEW_PROMPTS = 4
FEWEST_MASKS = 32
_FEWEST_BYTES = 100_000


class _Object(NamedTuple):
    score: float
    prompt: int
    box: NDArray[np.float32]
    rle: memoryview


@dataclass
class DetectJob(Job):
    request: DetectRequest
    texts: Texts = field(default_factory=lambda: Texts([], {}, [], False))
    geometry: prompting.Geometry = field(default_factory=dict)
    prompts: list[Prompt] = field(default_factory=list)  # with their boxes clipped


class Detect(Handler):
    job_type = DetectJob

    def set_up(self) -> None:
        self._spec = self._deployment.spec
        tokenizer = Tokenizer(self._deployment.tokenizer, self._spec.text_length)
        self._phrases = Phrases(self._runner, tokenizer)
        self.caches = {"text": self._phrases.cache}
        # The decoder paints masks before their scores are known here. Too few cost a second
        # pass, so the number follows what recent requests needed.
        self._usual_masks = FEWEST_MASKS
        self._usual_bytes = _FEWEST_BYTES  # of their run lengths, likewise

    def look_up(self, job: DetectJob, limits: Limits) -> None:
        request = job.request
        limits.check_prompts(request.prompts)
        if not self._spec.masks and (request.masks or request.semantic or request.one_label):
            raise Unsupported(
                f"{self._spec.name} has no mask head, so it finds only boxes: ask with masks=False "
                "(--no-masks), and without semantic, one_label or tile. For masks, load it over a "
                "model that has one, as in facebook/sam3+checkpoint.pt"
            )
        if (passes := _passes(request)) > limits.max_prompts:
            raise InvalidInput(
                f"the request has {passes} prompts, counting each positive box without text as "
                f"one; the limit is {limits.max_prompts}"
            )
        for prompt in request.prompts:
            if prompt.exemplar:
                prompting.check_exemplar(prompt.exemplar, self._spec)
        job.texts = self._phrases.look_up(request.prompts, request.use_cache)
        job.unencoded = bool(job.texts.new)

    def encode(self, *jobs: DetectJob) -> None:
        with jobs[0].watch("text", *(job.watch for job in jobs[1:])):
            self._phrases.encode([job.texts for job in jobs])

    def answer(self, job: DetectJob) -> Detections:
        job.prompts = clipped(job.request.prompts, *job.size)
        job.geometry = dict(job.derived.get(GEOMETRY, ()))
        groups = selection.separate(job.prompts, job.request.group_similar)
        found = self._detect(job) if max(map(len, groups)) == 1 else self._detect_parts(job, groups)
        if _compares_masks(job):
            found = found.one_label_each()[: job.request.max_detections]
        if job.request.make_exemplars:
            found.exemplars.extend(self._exemplars(job))
        return found if job.request.masks else replace(found, rles=None)

    def remember(self, job: DetectJob) -> None:
        self._phrases.remember(job.texts)
        job.derived[GEOMETRY] = {boxes: x for boxes, x in job.geometry.items() if not boxes}

    def is_quick(self, request: DetectRequest) -> bool:
        return not request.one_label and _passes(request) <= _FEW_PROMPTS

    def examples(self, jpeg: bytes, png: bytes) -> Sequence[DetectRequest]:
        few = DetectRequest.of(jpeg, "ring", conf=0.0, max_detections=2, use_cache=False)
        prompts = (*few.prompts, Prompt(boxes=[Box(8, 8, 40, 40)]))
        few = replace(few, masks=self._spec.masks)
        semantic = self._spec.masks and not self._deployment.published
        return few, replace(few, image=png, prompts=prompts, semantic=semantic, max_detections=None)

    def _detect_parts(self, job: DetectJob, groups: list[list[Prompt]]) -> Detections:
        parts, most = [part for group in groups for part in group], _most(job)
        request = replace(
            job.request,
            prompts=tuple(parts),
            masks=job.request.masks or _compares_masks(job),
            max_detections=None,
            one_label=False,
        )
        ids = [ids for ids, group in zip(job.texts.ids, groups, strict=True) for _ in group]
        asked = replace(job, request=request, prompts=parts, texts=job.texts._replace(ids=ids))
        return selection.rejoin(self._detect(asked), groups)[:most]

    def _detect(self, job: DetectJob) -> Detections:
        request, (width, height) = job.request, job.size
        found = Detections(
            width,
            height,
            boxes=np.empty((0, 4), np.float32),
            scores=np.empty(0, np.float32),
            prompt_indexes=np.empty(0, np.int32),
            prompt_labels=[prompt.label for prompt in job.prompts],
            best_scores=np.zeros(len(job.prompts), np.float32),
            semantic_rles=[] if request.semantic else None,
        )
        objects: list[_Object] = []
        for chunk in prompting.chunks(range(len(job.prompts))):
            # Out of pinned memory, which is never given back, so that this chunk can reuse it.
            objects = list(map(_unpinned, objects))
            objects += self._detect_chunk(job, chunk, found, objects)
            objects.sort(key=lambda item: -item.score)
            objects = objects[: _most(job)]

        return replace(
            found,
            boxes=np.array([item.box for item in objects], np.float32).reshape(-1, 4),
            scores=np.array([item.score for item in objects], np.float32),
            prompt_indexes=np.array([item.prompt for item in objects], np.int32),
            rles=cast(list[str], Packed([item.rle for item in objects])),
        )

    def _detect_chunk(
        self, job: DetectJob, chunk: Sequence[int], found: Detections, earlier: list[_Object]
    ) -> list[_Object]:
        """Also adds what belongs to whole prompts to `found`."""
        request, (width, height) = job.request, job.size
        prompts = [job.prompts[index] for index in chunk]
        with self._turn:
            with job.watch("geometry"):
                geometry = prompting.encode_geometry(
                    self._runner, prompts, job.features, job.size, job.geometry
                )
            text = [job.texts.tokens[job.texts.ids[index]] for index in chunk]
            inputs = job.features | prompting.join(text, geometry)
            masks = request.masks or _compares_masks(job)
            painted = min(_most(job) or self._usual_masks, self._spec.queries) if masks else 1
            wanted = [*SCORING, *["pred_masks"] * masks, *["semantic_seg"] * request.semantic]
            out = self._decode(job, inputs, painted, wanted)
            reading, early = Reading(out, wanted), None
            if masks and mask_rle.has_kernel(out["pred_masks"], height, width):
                with job.watch("masks"):
                    thresholds = request.thresholds[chunk[0] : chunk[-1] + 1]
                    early = EarlyMasks(out, thresholds, _most(job), job.size, self._usual_bytes)
        scores, boxes = reading.result(width, height)
        rows, ranks = self._choose(job, chunk, scores, boxes, earlier)

        needed = int(ranks.max(initial=-1)) + 1
        if masks and _most(job) is None:
            self._usual_masks = max(FEWEST_MASKS, needed * 3 // 2, self._usual_masks * 9 // 10)
        if masks and needed > painted:
            out = self._decode(job, inputs, needed, wanted)
            Reading(out, wanted).result(width, height)
        rles = [memoryview(b"")] * len(rows)
        with job.watch("masks"):
            if masks and len(rows):
                pairs = list(zip(rows.tolist(), ranks.tolist(), strict=True))
                rles = _encode(out["pred_masks"], pairs, early.texts() if early else {}, job.size)
                self._usual_bytes = _FEWEST_BYTES + sum(map(len, rles)) * 5 // 4
            if found.semantic_rles is not None:
                found.semantic_rles.extend(encode_masks(out["semantic_seg"][:, 0], height, width))

        found.best_scores[list(chunk)] = scores.max(1)
        found.warnings.extend(self._cap_warnings(job, chunk, scores))
        return [
            _Object(float(scores[row, rank]), chunk[row], boxes[row, rank], rle)
            for row, rank, rle in zip(rows, ranks, rles, strict=True)
        ]

    def _decode(
        self, job: DetectJob, inputs: dict[str, Tensor], masks: int, wanted: list[str]
    ) -> dict[str, Tensor]:
        with job.watch("decoder"):
            return self._runner.run(DECODER, inputs | {"mask_ranks": torch.arange(masks)}, wanted)

    def _choose(
        self,
        job: DetectJob,
        chunk: Sequence[int],
        scores: selection.Floats,
        boxes: selection.Floats,
        earlier: list[_Object],
    ) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """The rows and ranks of the queries that can still be in the answer, best first."""
        thresholds, similar = job.request.thresholds, job.request.group_similar
        chosen = [
            selection.choose(job.prompts[i], scores[row], boxes[row], thresholds[i], similar)
            for row, i in enumerate(chunk)
        ]
        rows = np.repeat(np.arange(len(chunk)), [len(ranks) for ranks in chosen])
        ranks = np.concatenate(chosen)
        rivals = np.concatenate([[item.score for item in earlier], scores[rows, ranks]])
        order = np.argsort(-rivals, kind="stable")[: _most(job)] - len(earlier)
        return rows[order[order >= 0]], ranks[order[order >= 0]]

    def _cap_warnings(
        self, job: DetectJob, chunk: Sequence[int], scores: selection.Floats
    ) -> list[str]:
        request, queries = job.request, self._spec.queries
        if request.max_detections is not None and request.max_detections < queries:
            return []
        thresholds = request.thresholds
        return [
            selection.cap_warning(job.prompts[index], queries)
            for row, index in enumerate(chunk)
            if scores[row].min() > thresholds[index]
            and not selection.means_this_object(job.prompts[index], request.group_similar)
        ]

    def _exemplars(self, job: DetectJob) -> Iterator[Exemplar]:
        for prompts in prompting.chunks(job.prompts):
            with self._turn:
                geometry = prompting.encode_geometry(
                    self._runner, prompts, job.features, job.size, job.geometry
                )
            yield from map(self._exemplar, (prompt.label for prompt in prompts), geometry)

    def _exemplar(self, label: str, tokens: prompting.Tokens) -> Exemplar:
        features, real = (tensor.cpu() for tensor in tokens)
        spec = self._spec
        values = features[real.bool()].float().numpy()
        return Exemplar(label, values, spec.name, spec.fingerprint, spec.image_size)


def _encode(
    logits: Tensor,
    pairs: list[tuple[int, int]],  # prompt row and query rank
    known: dict[tuple[int, int], memoryview],
    size: tuple[int, int],
) -> list[memoryview]:
    if rest := [pair for pair in pairs if pair not in known]:
        rows, ranks = upload(torch.tensor(rest), logits.device).T
        known |= zip(rest, encode_as_bytes(logits[rows, ranks], *size[::-1]), strict=True)
    return [known[pair] for pair in pairs]


def _passes(request: DetectRequest) -> int:
    """How many prompts the decoder is given."""
    return sum(map(len, selection.separate(request.prompts, request.group_similar)))


def _unpinned(item: _Object) -> _Object:
    if isinstance(item.rle.obj, bytes):
        return item
    return item._replace(rle=memoryview(bytes(item.rle)))


def _compares_masks(job: DetectJob) -> bool:
    return job.request.one_label and len(job.prompts) > 1


def _most(job: DetectJob) -> int | None:
    """How many objects need keeping. Doubles must go before the best are counted."""
    return None if _compares_masks(job) else job.request.max_detections


class Reading:
    """Scores and boxes on their way to the host."""

    def __init__(self, out: dict[str, Tensor], wanted: list[str]) -> None:
        prompts, self._queries = out["pred_logits"].shape
        sums = [out[name].sum((1, 2, 3), dtype=torch.float32) for name in wanted[len(SCORING) :]]
        parts = [*(out[name] for name in SCORING), *sums]
        values = torch.cat([part.reshape(prompts, -1).float() for part in parts], 1)
        self._values = Download(values)

    def result(self, width: int, height: int) -> tuple[selection.Floats, selection.Floats]:
        """Scores [prompts, queries], and boxes in pixels."""
        scale = np.array([width, height, width, height], np.float32)
        values = finite(self._values.wait().numpy())
        first, last = 4 * self._queries, 5 * self._queries
        boxes = values[:, :first].reshape(len(values), -1, 4).clip(0, 1) * scale
        return selection.score(values[:, first:last], values[:, last : last + 1]), boxes
