"""One timeline for picture and sound, from timestamps that may be absent or start again."""

from collections import deque
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import av

LONGEST_PAUSE = 60  # seconds. Where recordings can be joined, a longer one is a new clock
_JITTER = Fraction(1, 4)
_LONGEST_HOLD = 5  # seconds of sound that wait for the picture to reach them


class Clock:
    """The picture leads. Sound that jumps is held until the picture shows where it belongs."""

    def __init__(
        self, origin: Fraction | None, usual: Fraction, tick: Fraction, joinable: bool
    ) -> None:
        """`usual` is a frame's duration, and `tick` the unit of its timestamp."""
        self._origin, self._usual, self._tick, self._joinable = origin, usual, tick, joinable
        self._last: Fraction | None = None
        self._held: deque[Any] = deque()
        self._sound_origin: Fraction | None = None
        self._sound_start = self._sound_end = Fraction(0)  # since its last timestamp
        self._newest_sound = Fraction(0)  # the last timestamp that was held

    def place(self, frame: av.VideoFrame) -> tuple[Fraction, Fraction]:
        """A frame's time and duration."""
        moment = due = Fraction(0) if self._last is None else self._last + self._usual
        if frame.pts is not None:
            stamp = frame.pts * self._tick
            if self._origin is None or self._restarts(stamp - self._origin, due):
                self._origin = stamp - (due and max(due, self._sound_end))
            moment = stamp - self._origin
        if self._last is not None and moment <= self._last:
            moment = self._last + self._usual / 2  # half, so that the source's clock catches up
        self._last = moment
        return moment, frame.duration * self._tick if frame.duration else self._usual

    def hold(self, sound: av.Packet) -> None:
        if self._joinable and sound.pos is None:
            sound.pts = sound.dts = None  # FFmpeg's guess, from a sample rate that may be past
        if sound.pts is not None and sound.time_base:
            self._newest_sound = sound.pts * sound.time_base
        self._held.append(sound)

    def release(self, everything: bool = False) -> Iterator[av.Packet]:
        """The sound whose place is known, stamped with it."""
        while self._held:
            packet = self._held[0]
            length = packet.duration * packet.time_base if packet.duration else Fraction(1, 50)
            if packet.pts is not None:
                stamp = packet.pts * packet.time_base
                overdue = everything or len(self._held) * length > _LONGEST_HOLD
                if (origin := self._origin_of_sound(stamp, overdue)) is None:
                    return
                self._sound_origin = origin
                self._sound_start = self._sound_end = stamp - origin
                packet.pts = packet.dts = round(self._sound_end / packet.time_base)
            self._sound_end += length
            yield self._held.popleft()

    def _restarts(self, moment: Fraction, due: Fraction) -> bool:
        if self._joinable and self._last is not None:
            # FFmpeg takes a step far back for a 33-bit overflow, and makes it a day's leap.
            return not self._last - _JITTER <= moment <= due + LONGEST_PAUSE
        return moment < max(due - 1, Fraction(0))

    def _origin_of_sound(self, stamp: Fraction, overdue: bool) -> Fraction | None:
        earliest, own = self._sound_start - _JITTER, self._sound_origin
        if own is not None and earliest <= stamp - own <= self._sound_end + 1:
            return own
        if self._origin is not None and self._last is not None:
            shown, reach = self._origin + self._last, LONGEST_PAUSE if overdue else 1 + self._usual
            met = min(abs(stamp - shown), abs(self._newest_sound - shown)) <= reach
            if met and stamp <= shown + reach and (own is None or stamp - self._origin >= earliest):
                return self._origin
        return stamp - self._sound_end if overdue else None  # the sound's clock alone has jumped
