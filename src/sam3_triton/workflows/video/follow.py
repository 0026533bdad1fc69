"""Asking the model about each frame in turn, with either tracker."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from typing import Any

import numpy as np

from sam3_triton.detections import Detections
from sam3_triton.images import Pixels
from sam3_triton.request import Segmenter
from sam3_triton.streams import Step
from sam3_triton.workflows import tiles
from sam3_triton.workflows.video.box_tracker import BoxTracker
from sam3_triton.workflows.video.moment import Moment
from sam3_triton.workflows.video.plan import VideoPlan
from sam3_triton.workflows.video.source import Frame

Moments = Generator[Moment, None, None]


def by_sam3(segmenter: Segmenter, plan: VideoPlan, frames: Iterator[Frame], live: bool) -> Moments:
    asked: deque[tuple[Frame, Pixels]] = deque()

    def step(frame: Frame) -> Step:
        asked.append((frame, pixels := frame.pixels()))
        # A live source's first frames may have been dropped.
        add = waiting.pop() if waiting and frame.index >= plan.at else None
        return Step(pixels, add=add, time=float(frame.time))

    waiting = [plan.objects] if plan.objects else []
    if not plan.prompts:  # there is nothing to look for yet
        for frame in frames:
            if frame.index >= plan.at:
                frames = chain([frame], frames)
                break
            yield Moment(frame, None, _nothing(frame), [], set(), raw=_nothing(frame))
    trial: set[int] = set()
    with segmenter.track(
        plan.prompts,
        conf=plan.conf,
        masks=plan.request.masks or plan.redacts,
        one_label=plan.request.one_label,
        untracked=plan.redacts,
        **plan.track_limits,
    ) as stream:
        steps = map(step, frames)
        # A second frame in flight would only make a live source's answers later.
        answers = (stream.step(x.frame, add=x.add, time=x.time) for x in steps)
        for found in answers if live else stream.steps(steps):
            ids, before = ids_of(found.ids), trial
            trial, alive = set(ids_of(found.trial_ids)), set(ids_of(found.live_ids))
            moment = Moment(*asked.popleft(), found, ids, alive, trial, before - trial - alive)
            if plan.redacts:
                moment.raw = found[np.equal(ids, 0)]
                moment.keep([row for row, number in enumerate(ids) if number])
            yield moment


def by_boxes(segmenter: Segmenter, plan: VideoPlan, frames: Iterator[Frame], live: bool) -> Moments:
    tracker, options, tile = BoxTracker(), plan.options, plan.sampling.tile
    if plan.redacts:
        options = options | {"masks": True, "max_detections": None, "one_label": False}
    asked: deque[tuple[Frame, Pixels, Future[Detections]]] = deque()
    most = 1 if live else plan.sampling.concurrency

    def ask(pixels: Pixels) -> Detections:
        if tile is None:
            return segmenter.segment(pixels, plan.prompts, **options)
        return tiles.segment_tiled(segmenter, pixels, plan.prompts, tile, **options)

    def answered() -> Moment:
        frame, pixels, answer = asked.popleft()
        raw = found = answer.result()
        if plan.redacts:
            found = raw.one_label_each() if plan.request.one_label else raw
            found = found[: plan.request.max_detections]
        ids = tracker.update(found, float(frame.time))
        return Moment(frame, pixels, found, ids, tracker.live_ids, raw=raw)

    with ThreadPoolExecutor(most, "frame") as pool:
        for frame in frames:
            asked.append((frame, pixels := frame.pixels(), pool.submit(ask, pixels)))
            if len(asked) >= most:
                yield answered()
        while asked:
            yield answered()


def ids_of(column: Any) -> list[int]:
    return [int(number) for number in column]


def _nothing(frame: Frame) -> Detections:
    none = np.empty(0, np.float32)
    size, prompts = frame.layout.upright_size, none.astype(np.int32)
    return Detections(*size, none.reshape(0, 4), none, prompts, [], none, rles=[])
