"""SAM 3's tracker run backwards, to find objects in the frames before they were noticed."""

import io
import pickle
import tempfile
import threading
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import count, takewhile
from typing import Any

import numpy as np
from PIL import Image

from sam3_triton.detections import Detections
from sam3_triton.errors import Sam3Error
from sam3_triton.request import Segmenter, TrackRequest
from sam3_triton.streams import Step
from sam3_triton.workflows.video.follow import ids_of
from sam3_triton.workflows.video.moment import UNTRACED, Moment
from sam3_triton.workflows.video.opening import Location, open_source
from sam3_triton.workflows.video.plan import VideoPlan
from sam3_triton.workflows.video.source import Frame

_PATIENCE = 3  # frames without an object, after which the search for it ends

Trace = tuple[int, Detections, list[int]]  # a place among the moments, objects in it and their ids


def retrace(
    segmenter: Segmenter, plan: VideoPlan, moments: Sequence[Moment], starts: dict[int, list[int]]
) -> Iterator[Trace]:
    """Follow the rows `starts[place]` of `moments[place]` back until each is gone or known.

    All share one pass, so a crowd costs no more frames than one object does.
    """
    place = max(starts, default=0)
    wanted = {moments[start].ids[row] for start, rows in starts.items() for row in rows}
    most = min(len(wanted), max(plan.max_objects or 0, TrackRequest.max_objects))
    while place > 0:
        # The stream's own ids, since one track can be lost and found several times.
        tracks: dict[int, int] = {}
        seen: dict[int, int] = {}
        unused, began = count(1), moments[place].time
        with segmenter.track((), max_objects=most) as stream:
            while place >= 0:
                moment, rows = moments[place], starts.get(place, [])
                for own in list(tracks):
                    if tracks[own] in moment.ids or seen[own] - place > _PATIENCE:
                        stream.remove(own)
                        del tracks[own]
                if len(tracks) + len(rows) > most:
                    rows = rows[: most - len(tracks)]
                    moment.doubts.add(UNTRACED)
                if not (tracks or rows):
                    break
                new = {next(unused): moment.ids[row] for row in rows}
                seeds = (
                    replace(moment.found[rows], ids=np.array(list(new), np.int32)) if new else None
                )
                found = stream.step(moment.pixels(), seeds=seeds, time=began - moment.time)
                found = found[np.isin(ids_of(found.ids), list(tracks))]
                yield place, found, [tracks[own] for own in ids_of(found.ids)]
                seen |= dict.fromkeys([*ids_of(found.ids), *new], place)
                alive = set(ids_of(found.live_ids))
                tracks = {own: id for own, id in (tracks | new).items() if own in alive}
                place -= 1
        place = max((start for start in starts if start <= place), default=0)


def before_the_hints(
    segmenter: Segmenter, plan: VideoPlan, source: Location, stop: threading.Event
) -> Generator[tuple[int, Detections], None, None]:
    """The objects of frame `plan.at` in the analysed frames before it, by number and in order."""
    with closing(_Stack()) as answers:
        with closing(_Stack()) as frames:
            with closing(open_source(source, plan.sampling.fps)) as video:
                for item in video.read(1, plan.sampling.seconds, stop):
                    if isinstance(item, Frame) and plan.analyses(item):
                        picture, jpeg = Image.fromarray(item.pixels()), io.BytesIO()
                        picture.save(jpeg, "JPEG", quality=95, subsampling=0)
                        frames.push((item.index, float(item.time), jpeg.getvalue()))
                        if item.index == plan.at:
                            break
                else:  # or the frames before it would be written with nothing covered
                    if stop.is_set():
                        return
                    cause = "; ".join(video.faults) or f"{video.name} ends before it"
                    raise Sam3Error(f"cannot reach frame {plan.at}: {cause}")
            began, indexes = float(item.time), count()

            def steps() -> Iterator[Step]:
                for index, time, picture in takewhile(lambda _: not stop.is_set(), frames.popped()):
                    asked.append(index)
                    add = None if next(indexes) else plan.objects
                    yield Step(picture, add=add, time=began - time)

            asked: deque[int] = deque()
            limits = plan.track_limits | {"max_objects": len(plan.objects)}
            with segmenter.track((), **limits) as stream:
                for found in stream.steps(steps()):
                    if (index := asked.popleft()) < plan.at:
                        answers.push((index, found))
        yield from answers.popped()


class _Stack:
    """On disk, since it grows with the video. The file has no name, so nothing is left behind."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115

    def push(self, value: object) -> None:
        data = pickle.dumps(value)
        data += len(data).to_bytes(8)
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            folder = tempfile.gettempdir()
            raise Sam3Error(f"cannot keep the frames in {folder}: {error.strerror}") from None

    def popped(self) -> Iterator[Any]:
        while self._file.tell():
            self._file.seek(-8, io.SEEK_CUR)
            size = int.from_bytes(self._file.read(8))
            start = self._file.seek(-8 - size, io.SEEK_CUR)
            value = pickle.loads(self._file.read(size))
            self._file.truncate(self._file.seek(start))
            yield value

    def close(self) -> None:
        self._file.close()
