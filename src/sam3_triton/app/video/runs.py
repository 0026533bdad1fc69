"""One pass over a visitor's clip, on a thread of its own, and what the page says about it."""

import logging
import secrets
import shutil
import threading
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from sam3_triton.app.backend import Service
from sam3_triton.app.clips import Clip
from sam3_triton.app.video.frames import Frames
from sam3_triton.app.video.order import Order
from sam3_triton.errors import Overloaded, Sam3Error, ServerUnavailable
from sam3_triton.workflows.video import VideoSummary, annotate

log = logging.getLogger(__name__)

AT_ONCE = 2  # each takes several cores, and up to three of the server's streams
_SUFFIXES = {"output": ".mp4", "jsonl": ".jsonl", "mot": ".txt"}
_TRACKERS = {"sam3": "SAM 3's tracker", "boxes": "The box tracker"}
_NO_TRACKER = (
    "This model lacks SAM 3's tracker, so boxes were paired by overlap: objects that meet can "
    "swap ids."
)
_UNFOUND = "What the model never finds is not covered: watch the result before you publish it."


@dataclass
class Work:
    """On one clip."""

    frames: Frames
    run: "Run | None" = None  # the latest
    result: "Run | None" = None  # the latest that left files


class Run:
    def __init__(self, backend: Service, clip: Clip, order: Order) -> None:
        self.id = secrets.token_hex(8)
        self.stop = clip.stop = threading.Event()
        self.phase = "waiting"  # then "running" and "ended"
        self._backend, self._clip, self._order = backend, clip, order
        self._folder = clip.folder / self.id
        self._summary = VideoSummary(False, None)
        self._failure = ""
        self._started = self._ended = 0.0

    def start(self, turns: threading.Semaphore) -> None:
        threading.Thread(
            target=self._take_turn, args=(turns,), name="video run", daemon=True
        ).start()

    def file(self, kind: str) -> tuple[Path, str] | None:
        """Where it is, and its name as a download."""
        for path in self._summary.files:
            if path.suffix == _SUFFIXES.get(kind):
                return path, self._order.file_names(self._clip.name, self._summary.whole)[kind]
        return None

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def progress(self) -> dict[str, Any]:
        phase, done = self.phase, self._summary.frames
        return {
            "id": self.id,
            "phase": phase,
            "stopping": self.stop.is_set(),
            "frames": done,
            "rate": done / (time.monotonic() - self._started) if done else 0,
            "failure": self._clip.public(self._failure),
            "command": self._order.command(self._clip.name, self._backend.url),
        }

    def report(self) -> dict[str, Any]:
        """Once it has ended with files."""
        summary = self._summary
        return {
            "id": self.id,
            "order": asdict(self._order),
            "facts": (
                f"{_TRACKERS[summary.tracker]} took {self._ended - self._started:.1f} s for "
                f"{_count(summary.frames, 'frame')}."
            ),
            "counts": list(summary.objects.items()),
            "messages": [{"kind": kind, "text": text} for kind, text in self._messages()],
            "doubts": [asdict(doubt) | {"text": str(doubt)} for doubt in summary.doubts],
            "downloads": {kind: file[1] for kind in _SUFFIXES if (file := self.file(kind))},
            "command": self._order.command(self._clip.name, self._backend.url),
        }

    def _messages(self) -> list[tuple[str, str]]:
        summary, order = self._summary, self._order
        warnings, hints = [self._clip.public(text) for text in summary.warnings], []
        if not summary.whole:
            cause = "failed" if self._failure else "was stopped"
            warnings.insert(0, f"The run {cause}, so part of the clip is missing.")
        if order.effect == "mark" and order.objects and order.at:
            hints.append(f"Clicked objects are followed from frame {order.at} on.")
        if summary.tracker == "boxes":
            warnings.append(_NO_TRACKER)
        if order.effect != "mark" and not summary.covered:
            warnings.append("Nothing was found, so nothing is hidden.")
        elif order.effect != "mark":
            share = f"{summary.covered} of {_count(summary.analysed, 'analysed frame')}"
            hints.append(f"Something is hidden in {share}. {_UNFOUND}")
        if missing := [text for text in order.asked["prompts"] if text not in summary.objects]:
            names = ", ".join(f"“{text}”" for text in missing)
            hints.append(
                f"Nothing was followed for {names}. Try a lower confidence or other words."
            )
        return [*(("warning", text) for text in warnings), *(("hint", text) for text in hints)]

    def _take_turn(self, turns: threading.Semaphore) -> None:
        clip = self._clip
        try:
            while not (self.stop.is_set() or clip.closed.is_set()):
                if turns.acquire(timeout=0.2):
                    try:
                        self._annotate()
                    finally:
                        turns.release()
                    break
        except Exception as error:
            self._failure = self._explained(error)
        self._ended = time.monotonic()
        older: Run | None = self
        if self._summary.files:  # a run that leaves nothing costs no earlier result
            older, clip.work.result = clip.work.result, self
        if older is not None:
            older.discard()
        if clip.closed.is_set():
            clip.close()  # again, for what was written meanwhile
        self.phase = "ended"

    def _annotate(self) -> None:
        order, self._started, self.phase = self._order, time.monotonic(), "running"
        paths = {kind: self._folder / f"result{suffix}" for kind, suffix in _SUFFIXES.items()}
        self._folder.mkdir()
        self._summary = annotate(
            self._backend.client,
            self._clip.path,
            output=paths["output"],
            lines=paths["jsonl"],
            mot=paths["mot"],
            blur=order.effect == "blur",
            fill=order.effect == "fill",
            audio=order.sound,
            stop=self.stop,
            progress=self._note,
            **order.asked,
        )

    def _note(self, summary: VideoSummary) -> None:
        self._summary = summary  # a run that fails returns none

    def _explained(self, error: Exception) -> str:
        if isinstance(error, ServerUnavailable) and not isinstance(error, Overloaded):
            return f"The server at {self._backend.url} is down or starting. Try again."
        if isinstance(error, Sam3Error):
            return f"The run failed: {error}"
        if not self._clip.closed.is_set():
            log.error("A video run failed", exc_info=error)
        return "The run failed. The app's log has the cause."


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
