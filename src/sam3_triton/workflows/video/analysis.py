"""One pass over a video: read, asked about, redacted and numbered."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import TypeVar

from sam3_triton.errors import Sam3Error
from sam3_triton.request import Segmenter
from sam3_triton.workflows.video import backwards, follow, numbering, redaction
from sam3_triton.workflows.video.ahead import ReadAhead
from sam3_triton.workflows.video.backlog import FrameBacklog
from sam3_triton.workflows.video.moment import Moment
from sam3_triton.workflows.video.opening import Location, open_source
from sam3_triton.workflows.video.plan import VideoPlan
from sam3_triton.workflows.video.redaction import Redactor
from sam3_triton.workflows.video.source import Frame, Item

_Value = TypeVar("_Value")


class Analysis:
    """A failure only ends the frames, so that those before it are kept. `check` raises it."""

    def __init__(
        self,
        segmenter: Segmenter,
        source: Location,
        plan: VideoPlan,
        stop: threading.Event,
        shows_skipped: bool = False,
    ) -> None:
        self._segmenter, self._source, self._plan, self._stop = segmenter, source, plan, stop
        self.tracker = plan.tracker(segmenter)
        self._failures: list[Exception] = []
        self._frames = 0
        opener = partial(open_source, source, plan.sampling.fps, plan.sampling.reconnect)
        with ExitStack() as stack:
            video = opener()
            video = ReadAhead(video, plan.sends) if video.repeatable else video
            self.video = stack.enter_context(closing(video))
            plan.check_at(source, self.video, stop)
            self._backlog = FrameBacklog(shows_skipped, opener if self.video.repeatable else None)
            stack.callback(self._backlog.close)
            self._open = stack.pop_all()

    @property
    def warnings(self) -> list[str]:
        return self.video.warnings + self._backlog.warnings

    def __iter__(self) -> Iterator[tuple[Item, Moment | None]]:
        """Every frame and piece of sound in order, with its objects where the model saw it."""
        plan, live = self._plan, self.video.live
        follower = follow.by_sam3 if self.tracker == "sam3" else follow.by_boxes
        answers = follower(self._segmenter, plan, self._until_failure(self._read()), live)
        moments = self._until_failure(self._open.enter_context(closing(answers)))
        if plan.redacts:
            moments = self._redacted(moments)
        if not live:
            moments = numbering.without_false(moments)
        numbered = numbering.numbered(moments, plan.request)
        return self._until_failure(self._backlog.merged(numbered))

    def check(self) -> None:
        if self._failures:
            raise self._failures[0]
        if self.video.faults:
            raise Sam3Error("; ".join(self.video.faults))
        if not self._stop.is_set():
            self._plan.check_reached(self.video, self._frames)

    def close(self) -> None:
        self._open.close()

    def _read(self) -> Iterator[Frame]:
        sampling = self._plan.sampling
        # An object that is found just after the end must be covered before it too.
        beyond = redaction.LOOK_BACK if self._plan.redacts and not self.video.live else 0.0
        for item in self.video.read(sampling.stride, sampling.seconds, self._stop, beyond):
            if not isinstance(item, Frame):
                self._backlog.add(item, False)
                continue
            if self.video.finished:  # looked at, but not written
                if self._plan.analyses(item):
                    yield item
                continue
            if not self._frames:
                self._plan.check_hints(item)
            self._frames += 1
            self._backlog.add(item, analysed := self._plan.analyses(item))
            if analysed:
                yield item

    def _redacted(self, moments: Iterator[Moment]) -> Iterator[Moment]:
        segmenter, plan = self._segmenter, self._plan
        hinted = backwards.before_the_hints(segmenter, plan, self._source, self._stop)
        self._open.callback(hinted.close)
        retrace = partial(backwards.retrace, segmenter, plan) if self.tracker == "sam3" else None
        redactor = Redactor(plan, retrace, hinted if plan.at else iter(()))
        if self.video.live:
            yield from redactor.live(moments)
            return
        for moment in redactor.file(moments, self._is_cut):
            if moment.frame.index < self._frames:
                yield moment

    def _is_cut(self) -> bool:
        return bool(self._failures) or not self.video.finished

    def _until_failure(self, values: Iterator[_Value]) -> Iterator[_Value]:
        try:
            yield from values
        except Exception as error:
            self._failures.append(error)
