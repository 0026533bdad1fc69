"""The task of finding every object that matches a prompt."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from sam3_triton import selection
from sam3_triton.contract import GEOMETRY, MAX_PROMPTS
from sam3_triton.detections import Detections
from sam3_triton.errors import InvalidInput, Unsupported
from sam3_triton.exemplars import Exemplar
from sam3_triton.limits import Limits
from sam3_triton.masks.rle import Packed
from sam3_triton.pipeline import prompting
from sam3_triton.pipeline.job import Handler, Job
from sam3_triton.pipeline.passes import DecoderPass, PaintedPass, Sketch, SketchedPass, paint
from sam3_triton.pipeline.phrases import Phrases, Texts
from sam3_triton.pipeline.tokenizer import Tokenizer
from sam3_triton.prompts import Box, Prompt, clipped
from sam3_triton.request import DetectRequest

_FEW_PROMPTS = 4
_SKETCHES_KEPT = 4 * MAX_PROMPTS  # prompts, of 2.7 MB each at full size
FEWEST_MASKS = 32
_FEWEST_BYTES = 100_000


class _Object(NamedTuple):
    score: float
    prompt: int
    box: NDArray[np.float32]
    rle: "memoryview | Sketch"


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
            masks=_needs_masks(job),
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
        for chunk, decoding in self._queued(job):
            # Out of pinned memory, which is never given back, so that this chunk can reuse it.
            objects = list(map(_unpinned, objects))
            objects += self._read(job, chunk, decoding, found, objects)
            objects.sort(key=lambda item: -item.score)
            objects = objects[: _most(job)]
            # Later prompts may yet push these objects out, and then they need no masks.
            if chunk[-1] + 1 == len(job.prompts) or (chunk[-1] + 1) % _SKETCHES_KEPT == 0:
                objects = self._painted(job, objects)

        return replace(
            found,
            boxes=np.array([item.box for item in objects], np.float32).reshape(-1, 4),
            scores=np.array([item.score for item in objects], np.float32),
            prompt_indexes=np.array([item.prompt for item in objects], np.int32),
            rles=cast(list[str], Packed([cast(memoryview, item.rle) for item in objects])),
        )

    def _painted(self, job: DetectJob, objects: list[_Object]) -> list[_Object]:
        if not (sketches := [x.rle for x in objects if isinstance(x.rle, Sketch)]):
            return objects
        rles = iter(paint(self._runner, job, sketches, self._turn))
        return [x._replace(rle=next(rles)) if isinstance(x.rle, Sketch) else x for x in objects]

    def _queued(self, job: DetectJob) -> Iterator[tuple[Sequence[int], DecoderPass]]:
        """Where it paints nothing, a pass is queued early, to run while the last one is read."""
        request = job.request
        many = self._runner.paints_apart and len(job.prompts) > _FEW_PROMPTS
        sketched = many and _needs_masks(job) and not request.semantic
        ahead = many and not request.semantic
        waiting: deque[tuple[Sequence[int], DecoderPass]] = deque()
        for chunk in prompting.chunks(range(len(job.prompts))):
            with self._turn:
                waiting.append((chunk, self._queue(job, chunk, sketched)))
            if len(waiting) > ahead:
                yield waiting.popleft()
        yield from waiting

    def _queue(self, job: DetectJob, chunk: Sequence[int], sketched: bool) -> DecoderPass:
        request, prompts = job.request, [job.prompts[index] for index in chunk]
        with job.watch("geometry"):
            geometry = prompting.encode_geometry(
                self._runner, prompts, job.features, job.size, job.geometry
            )
        text = [job.texts.tokens[job.texts.ids[index]] for index in chunk]
        inputs = job.features | prompting.join(text, geometry)
        if sketched:
            return SketchedPass(self._runner, job, inputs)
        masks = min(_most(job) or self._usual_masks, self._spec.queries) * _needs_masks(job)
        decoding = PaintedPass(self._runner, job, inputs, masks, request.semantic)
        if masks:
            thresholds = request.thresholds[chunk[0] : chunk[-1] + 1]
            decoding.encode_early(thresholds, _most(job), self._usual_bytes)
        return decoding

    def _read(
        self,
        job: DetectJob,
        chunk: Sequence[int],
        decoding: DecoderPass,
        found: Detections,
        earlier: list[_Object],
    ) -> list[_Object]:
        """Also adds what belongs to whole prompts to `found`."""
        scores, boxes = decoding.reading.result(*job.size)
        rows, ranks = self._choose(job, chunk, scores, boxes, earlier)
        rles: Sequence[memoryview | Sketch] = [memoryview(b"")] * len(rows)
        if _needs_masks(job) and _most(job) is None:
            needed = int(ranks.max(initial=-1)) + 1
            self._usual_masks = max(FEWEST_MASKS, needed * 3 // 2, self._usual_masks * 9 // 10)
        if _needs_masks(job) and len(rows):
            rles = decoding.masks(list(zip(rows.tolist(), ranks.tolist(), strict=True)))
            size = sum(len(x) for x in rles if isinstance(x, memoryview))
            self._usual_bytes = _FEWEST_BYTES + size * 5 // 4
        if found.semantic_rles is not None:
            found.semantic_rles.extend(cast(PaintedPass, decoding).semantic_masks())

        found.best_scores[list(chunk)] = scores.max(1)
        found.warnings.extend(self._cap_warnings(job, chunk, scores))
        return [
            _Object(float(scores[row, rank]), chunk[row], boxes[row, rank], rle)
            for row, rank, rle in zip(rows, ranks, rles, strict=True)
        ]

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


def _passes(request: DetectRequest) -> int:
    """How many prompts the decoder is given."""
    return sum(map(len, selection.separate(request.prompts, request.group_similar)))


def _unpinned(item: _Object) -> _Object:
    if isinstance(item.rle, Sketch) or isinstance(item.rle.obj, bytes):
        return item
    return item._replace(rle=memoryview(bytes(item.rle)))


def _compares_masks(job: DetectJob) -> bool:
    return job.request.one_label and len(job.prompts) > 1


def _needs_masks(job: DetectJob) -> bool:
    return job.request.masks or _compares_masks(job)


def _most(job: DetectJob) -> int | None:
    """How many objects need keeping. Doubles must go before the best are counted."""
    return None if _compares_masks(job) else job.request.max_detections
