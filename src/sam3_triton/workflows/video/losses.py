"""Signs in a file's packets that frames are lost. FFmpeg goes on past them, and only logs it.

A pause in the timestamps is no such sign, nor is padding between packets, but both at once are.
"""

from fractions import Fraction
from pathlib import Path

import av

from sam3_triton.workflows.video.clock import LONGEST_PAUSE
from sam3_triton.workflows.video.cutoff import TS_CELLS
from sam3_triton.workflows.video.parts import OPENING, opened

_IN_SEQUENCE = {"matroska", "avi", "flv"}  # containers that are read front to back, with few gaps
_HEADERS = 256  # bytes, at the most, between their packets
_REORDERED = 6  # packets by which a gap in the decoding times can trail its cause
_TO_A_JOIN = 2  # packets from the broken one at a recording's end to the next one's keyframe
_MOST_CHECKED = 2**26  # bytes


class LossWatch:
    def __init__(
        self, formats: list[str], joinable: bool, usual: Fraction, file: Path | None
    ) -> None:
        """`usual` is a frame's duration."""
        self._formats, self._joinable, self._usual = formats, joinable, usual
        self._file = file
        self._read_to: int | None = None
        self._due: Fraction | None = None  # the next picture's time
        self._place: int | None = None  # of the last picture that had one
        self._has_skipped = False
        self._skipped = 0, 0  # the latest such bytes, from and to
        self._after_skip = self._after_break = 0  # packets for which each is still in doubt

    def follow(self, packet: av.Packet) -> None:
        """Of any track. Bytes that belong to none were passed over."""
        if _IN_SEQUENCE.isdisjoint(self._formats) or packet.pos is None:
            return
        if self._read_to is not None and packet.pos > self._read_to + _HEADERS:
            self._has_skipped = True
            if "avi" not in self._formats:  # which pauses by empty chunks, and FFmpeg skips those
                self._after_skip, self._skipped = _REORDERED, (self._read_to, packet.pos)
        size = packet.size + sum(side.data_size for side in packet.iter_sidedata())
        self._read_to = max(packet.pos, self._read_to or 0) + size  # laced ones share a place

    def shows_a_loss(self, packet: av.Packet) -> bool:
        """Of the picture's track."""
        if not packet.size:
            return self._falls_short(packet) if packet.pts is None else False
        is_lost = self._is_broken(packet)
        if packet.dts is not None and packet.time_base:
            time = packet.dts * packet.time_base
            if self._due is not None and time < self._due - _REORDERED * self._usual:
                self._after_skip = 0  # the next recording's clock
            if self._due is not None and self._usual / 2 < time - self._due <= LONGEST_PAUSE:
                is_lost |= self._after_skip > 0 and not self._has_skipped_a_header()
                is_lost |= self._is_overwritten(packet.pos)
            self._due = time + max((packet.duration or 0) * packet.time_base, self._usual)
            self._place = packet.pos or self._place
        self._after_skip -= 1
        return is_lost

    def _is_broken(self, packet: av.Packet) -> bool:
        """Where recordings are joined, the packets' counter breaks though nothing is missing."""
        if not self._joinable:
            return packet.is_corrupt
        if packet.is_corrupt and self._after_break <= 0:
            self._after_break = _TO_A_JOIN + 1
        self._after_break = -1 if packet.is_keyframe else self._after_break - 1
        return self._after_break == 0

    def _has_skipped_a_header(self) -> bool:
        with opened(self._file) as file:
            return file is not None and file.find(OPENING, *self._skipped) is not None

    def _is_overwritten(self, place: int | None) -> bool:
        """Whether the file up to there is no row of cells, each of which has a "G"."""
        if "mpegts" not in self._formats:
            return False
        if not (place and self._place and 0 < place - self._place < _MOST_CHECKED):
            return False
        with opened(self._file) as file:
            data = file.read(self._place, place - self._place) if file else b""
        return all(data[start::size].strip(b"G") for size, start in TS_CELLS)

    def _falls_short(self, last: av.Packet) -> bool:
        """An AVI's frames have no times of their own, so a loss shows only in their number."""
        stream = last.stream
        if "avi" not in self._formats or not (self._has_skipped and self._due and stream.time_base):
            return False
        # The header also counts empty frames at the end, but a pipe has nothing else.
        index = stream.index_entries
        frames = index[-1].timestamp + 1 if self._file and len(index) else stream.frames
        return self._due + self._usual / 2 < frames * stream.time_base
