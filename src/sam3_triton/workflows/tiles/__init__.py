"""A large or crowded image as overlapping tiles, with one pass over the whole of it."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from numbers import Integral
from typing import Any

import numpy as np
from PIL import Image

from sam3_triton import images, selection, tracebacks
from sam3_triton.detections import Detections
from sam3_triton.errors import InvalidImage, InvalidInput, InvalidPrompt
from sam3_triton.images.samples import Pixels
from sam3_triton.limits import Limits
from sam3_triton.masks.spans import Rect, Spans
from sam3_triton.prompts import Prompt, Prompts, as_prompts, clipped
from sam3_triton.request import Answering, DetectRequest, Request
from sam3_triton.workflows.tiles.pieces import Piece, View, merge

OVERLAP = 0.25  # of a tile's side, at least
SMALLEST_TILE = 64
MOST_TILES = 10_000
_WHOLE_SIDE = 4096  # the whole image is sent no larger: the model sees far less anyway
_IN_FLIGHT = 8


@tracebacks.dropped
def segment_tiled(
    segmenter: Answering,
    image: images.ImageLike,
    prompts: Prompts,
    tile: int,
    *,
    limits: Limits = Limits(),
    **options: Any,
) -> Detections:
    """`segmenter.segment`, on tiles of `tile` x `tile` pixels. Each object comes back once.

    The image is decoded here, within `limits`, so it may be larger than the server accepts.

    >>> set(segment_tiled(client, demo.SAMPLE, "ring", 400).labels)
    {'ring'}
    """
    started = time.perf_counter()
    check_tile(tile)
    request = DetectRequest(b"", as_prompts(prompts), **options)
    data = images.read(image)  # once: it may be a pipe
    with images.naming(image):
        if count_tiles(data, tile, limits) == 1:
            return segmenter.segment(data, request.prompts, **options)
        _check_portable(request.prompts)
        picture = images.load(data, limits)
    rects = tile_rects(*picture.size, tile)

    groups = selection.separate(clipped(request.prompts, *picture.size), request.group_similar)
    asked = [part for group in groups for part in group]
    # "This object" has one answer, and the whole image gives it.
    tiled = [n for n, p in enumerate(asked) if p.text or p.exemplar or request.group_similar]
    portable = [_portable(segmenter, picture, asked[n], tile) for n in tiled]
    try:
        answers = ask_views(segmenter, picture, rects if tiled else [], asked, portable, options)
    except InvalidPrompt as error:  # it has counted the parts
        number = [n for n, group in enumerate(groups, 1) for _ in group][error.number - 1]
        message = str(error).replace(f"prompt {error.number}", f"prompt {number}", 1)
        raise InvalidPrompt(message, number) from None
    found = join_views(picture.size, rects if tiled else [], answers, tiled)
    if any(asked[n].boxes for n in tiled):
        found.warnings.append("the boxes reached the tiles as an exemplar, which is experimental")
    found = selection.rejoin(found, groups)
    found = (found.one_label_each() if request.one_label else found)[: request.max_detections]
    timings = {"total": round((time.perf_counter() - started) * 1000, 3)}
    return replace(found, rles=found.rles if request.masks else None, timings=timings)


def ask_views(
    segmenter: Answering,
    picture: Image.Image,
    rects: Sequence[Rect],
    asked: Sequence[Prompt],
    portable: Sequence[Prompt],
    options: dict[str, Any],
) -> list[Detections]:
    """The whole picture's answer to `asked`, and then each tile's to `portable`."""
    each = {**options, "masks": True, "max_detections": None, "one_label": False}
    shrink = _shrink(picture.size)
    # First, so that bad prompts fail once, early.
    whole = segmenter.segment(picture.reduce(shrink), [_shrunk(p, shrink) for p in asked], **each)
    tiles = _workers().map(lambda x: segmenter.segment(picture.crop(x), portable, **each), rects)
    return [whole, *tiles]


def join_views(
    size: tuple[int, int],
    rects: Sequence[Rect],
    answers: Sequence[Detections],
    tiled: Sequence[int],
) -> Detections:
    """From `ask_views`' answers, each object once. `tiled` are the prompts that the tiles got."""
    views = [View((0, 0, *size), size, is_tile=False), *(View(rect, size) for rect in rects)]
    asked, shrink = answers[0].prompt_labels, _shrink(size)
    pieces: list[Piece] = []
    regions: list[list[Spans]] = [[] for _ in asked]
    best_scores = np.zeros(len(asked), np.float32)
    for view, answer in zip(views, answers, strict=True):
        indexes, factor = (tiled, 1) if view.is_tile else (list(range(len(asked))), shrink)
        best_scores[indexes] = np.maximum(best_scores[indexes], answer.best_scores)
        for row, counts in enumerate(answer.rles or ()):
            box = answer.boxes[row] * factor + view.rect[:2] * 2
            mask = _placed(counts, answer.height, view.rect, factor)
            prompt = indexes[answer.prompt_indexes[row]]
            pieces.append(Piece.of(view, prompt, float(answer.scores[row]), box, mask))
        for prompt, counts in zip(indexes, answer.semantic_rles or (), strict=False):
            if view.is_tile or prompt not in tiled:
                regions[prompt].append(_placed(counts, answer.height, view.rect, factor))

    objects = merge([piece for piece in pieces if piece.prompt in tiled], views)
    objects += [piece for piece in pieces if piece.prompt not in tiled]
    objects.sort(key=lambda piece: -piece.score)
    width, height = size
    semantic = None
    if answers[0].semantic_rles is not None:
        for piece in objects:  # the tiles cannot make out an object far larger than they are
            regions[piece.prompt].append(piece.mask)
        semantic = [Spans.union(masks).to_rle(height, width) for masks in regions]
    return Detections(
        width,
        height,
        boxes=np.array([piece.box for piece in objects], np.float32).reshape(-1, 4),
        scores=np.array([piece.score for piece in objects], np.float32),
        prompt_indexes=np.array([piece.prompt for piece in objects], np.int32),
        prompt_labels=answers[0].prompt_labels,
        best_scores=best_scores,
        rles=[piece.mask.to_rle(height, width) for piece in objects],
        semantic_rles=semantic,
        warnings=_warnings(answers),
    )


class Through(Answering):
    """A segmenter made of a function that answers requests."""

    def __init__(self, run: Callable[[Request], Detections]) -> None:
        self._run = run

    def run(self, request: Request) -> Detections:
        return self._run(request)


async def segment_tiled_async(
    run: Callable[[Request], Coroutine[Any, Any, Detections]],
    threads: Executor | None,
    *arguments: Any,
    **options: Any,
) -> Detections:
    """`segment_tiled` on one of `threads`, with its requests on this event loop."""
    loop, tasks, wanted = asyncio.get_running_loop(), set[asyncio.Task[Any]](), True

    async def while_wanted(request: Request) -> Detections:
        if not (wanted and (task := asyncio.current_task())):
            raise asyncio.CancelledError
        tasks.add(task)
        try:
            return await run(request)
        finally:
            tasks.remove(task)

    through = Through(lambda x: asyncio.run_coroutine_threadsafe(while_wanted(x), loop).result())
    try:
        work = partial(segment_tiled, through, *arguments, **options)
        return await loop.run_in_executor(threads, work)
    finally:
        wanted = False
        for task in tasks:
            task.cancel()


def check_tile(tile: int) -> None:
    if not isinstance(tile, Integral) or tile < SMALLEST_TILE:
        raise InvalidInput(
            f"tile is {tile!r}; it is a side in pixels, and must be at least {SMALLEST_TILE}"
        )


def count_tiles(image: bytes | Pixels, tile: int, limits: Limits) -> int:
    """From the header alone, so that too many are refused before anything is decoded."""
    check_tile(tile)
    size = images.inspect(image, limits).size if isinstance(image, bytes) else image.shape[1::-1]
    return len(tile_rects(size[0], size[1], tile))


def tile_rects(width: int, height: int, tile: int) -> list[Rect]:
    """Tiles of one size, evenly spread, that cover the image."""

    def starts(length: int) -> list[int]:
        spare = max(length - tile, 0)
        steps = math.ceil(spare / (tile - math.ceil(tile * OVERLAP)))
        return [spare * step // max(steps, 1) for step in range(steps + 1)]

    lefts, tops = starts(width), starts(height)
    if (count := len(lefts) * len(tops)) > MOST_TILES:
        raise InvalidImage(
            f"tiles of {tile} pixels cut this {width} x {height} image into {count:,}; "
            f"the limit is {MOST_TILES:,}"
        )
    return [(x, y, min(x + tile, width), min(y + tile, height)) for y in tops for x in lefts]


@cache
def _workers() -> ThreadPoolExecutor:
    """Shared and kept: a model on a GPU sets itself up again for each new thread."""
    return ThreadPoolExecutor(_IN_FLIGHT, "tile")


def _shrink(size: tuple[int, int]) -> int:
    return math.ceil(max(size) / _WHOLE_SIDE)


def _shrunk(prompt: Prompt, factor: int) -> Prompt:
    boxes = [
        replace(box, x=box.x / factor, y=box.y / factor, w=box.w / factor, h=box.h / factor)
        for box in prompt.boxes
    ]
    return replace(prompt, boxes=boxes)


def _check_portable(prompts: Sequence[Prompt]) -> None:
    for number, prompt in enumerate(prompts, 1):
        if prompt.boxes and not any(box.positive for box in prompt.boxes):
            raise InvalidPrompt(
                f"the prompt {prompt.label!r} has only negative boxes, which cannot be carried "
                "from tile to tile; add a positive box, or leave out the boxes or the tiling",
                number,
            )


def _portable(segmenter: Answering, picture: Image.Image, prompt: Prompt, tile: int) -> Prompt:
    """Most tiles do not hold the boxes, so these travel as an exemplar, made at a tile's scale."""
    if not prompt.boxes:
        return prompt
    corners = np.array([[(b.x, b.y), (b.x + b.w, b.y + b.h)] for b in prompt.boxes])
    low, high = np.floor(corners.min((0, 1))), np.ceil(corners.max((0, 1)))
    sides = np.minimum(max(tile, *(high - low)), picture.size)
    origin = ((low + high - sides) // 2).clip(0, picture.size - sides)
    left, top, right, bottom = map(int, (*origin, *(origin + sides)))
    boxes = [replace(box, x=box.x - left, y=box.y - top) for box in prompt.boxes]
    exemplar = segmenter.exemplar(picture.crop((left, top, right, bottom)), boxes)
    return replace(prompt, boxes=(), exemplar=exemplar)


def _placed(counts: str, height: int, rect: Rect, factor: int) -> Spans:
    return Spans.from_rle(counts, height).enlarged(factor).moved(*rect[:2]).clipped(rect)


def _warnings(answers: Sequence[Detections]) -> list[str]:
    """The whole image's are left out where there are tiles: they are about its being crowded."""
    tiles = answers[1:]
    seen = Counter(warning for answer in tiles for warning in set(answer.warnings))
    warnings = [f"in {count} of {len(tiles)} tiles: {text}" for text, count in sorted(seen.items())]
    return warnings if tiles else answers[0].warnings
