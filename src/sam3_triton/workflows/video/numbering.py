"""From a tracker's tracks to a run's objects: false ones taken out, and ids without gaps."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count

import numpy as np

from sam3_triton.request import DetectRequest
from sam3_triton.workflows.video.moment import Moment


def without_false(moments: Iterable[Moment]) -> Iterator[Moment]:
    """A frame waits while one of its tracks is on trial. At the end, those on trial are kept."""
    held: deque[Moment] = deque()
    for newest in moments:
        held.append(newest)
        for moment in held if newest.false else ():
            moment.keep([row for row, id in enumerate(moment.ids) if id not in newest.false])
        while held and newest.trial.isdisjoint(held[0].ids):
            yield held.popleft()
    yield from held


def numbered(moments: Iterable[Moment], request: DetectRequest) -> Iterator[Moment]:
    """With what `request` shows of each, and ids from 1 in the order that they appear and began."""
    numbers: dict[int, int] = {}
    unused = count(1)
    for moment in moments:
        found, ids = moment.found[: request.max_detections], moment.ids[: request.max_detections]
        numbers |= {id: next(unused) for id in sorted(ids) if id not in numbers}
        moment.ids = [numbers[id] for id in ids]
        moment.false = {numbers[id] for id in moment.false & numbers.keys()}
        moment.trial = {numbers[id] for id in moment.trial & numbers.keys()}
        numbers = {id: numbers[id] for id in moment.live & numbers.keys()}
        moment.live = set(numbers.values())
        moment.found = replace(
            found,
            rles=found.rles if request.masks else None,
            ids=np.array(moment.ids, np.int32),
            live_ids=np.array(sorted(moment.live), np.int32),
            trial_ids=np.array(sorted(moment.trial), np.int32),
            trial_records=None,
        )
        yield moment
