"""Whether FFmpeg has read all that a file should hold: it may be cut off, or be several files."""

from pathlib import Path
from typing import Literal

import av

from sam3_triton.workflows.video import cutoff
from sam3_triton.workflows.video.parts import BLOCK, OPENING, VideoBytes, opened

Ending = Literal["whole", "cut", "joined"]

_ZEROS = bytes(4)  # with which a compressed packet seldom ends


class EndWatch:
    def __init__(self, formats: list[str], path: Path | None) -> None:
        self._formats, self._path = formats, path
        self.seconds = 0.0  # read so far
        self._has_discarded = False  # a picture
        self._read_to = 0
        self._last: int | None = None  # the picture's furthest packet
        self._size = 0  # of its latest
        self._with_zeros: set[int] = set()  # tracks in which a packet has ended so
        self._ends_oddly: dict[int, bool] = {}  # each track's latest packet

    def follow(self, packet: av.Packet, is_picture: bool) -> None:
        if packet.pts is not None and packet.time_base:
            end = (packet.pts + (packet.duration or 0)) * packet.time_base
            self.seconds = max(self.seconds, float(end))
        if not packet.size:
            return
        self._read_to = max(self._read_to, (packet.pos or 0) + packet.size)
        if is_picture:
            self._last, self._size = max(self._last or 0, packet.pos or 0), packet.size
        track, coder = packet.stream.index, packet.stream.codec_context
        self._ends_oddly[track] = False
        is_compressed = coder and coder.codec.lossy and "pcm" not in coder.name
        if is_compressed and memoryview(packet)[-len(_ZEROS) :] == _ZEROS:
            self._ends_oddly[track] = track not in self._with_zeros or not any(memoryview(packet))
            self._with_zeros.add(track)

    def shows_a_join(self, picture: av.Packet) -> bool:
        """Of joined fragments FFmpeg discards some at the join. A run may stop before the end."""
        if self._has_discarded or not picture.is_discard:
            return False
        self._has_discarded = True
        return self.ending() == "joined"

    def has_exact_duration(self) -> bool:
        with opened(self._path) as file:
            return cutoff.has_exact_duration(file, self._formats)

    def is_at_a_trailer(self) -> bool:
        with opened(self._path) as file:
            last, read_to = self._last or 0, self._read_to
            return file is not None and cutoff.has_no_more(file, self._formats, last, read_to)

    def ending(self) -> Ending:
        with opened(self._path) as file:
            if file is None or (last := self._last) is None:
                return "whole"
            read = cutoff.LastRead(0, last, self._size)
            while (end := cutoff.end_of(file, self._formats, read)) is not None:
                after = max(end, read.start + 1)
                # What lies before the last picture has been read, so it is not all searched.
                start = file.find(OPENING, after, after + BLOCK)
                if (start := start or file.find(OPENING, max(after + BLOCK, last))) is None:
                    return "cut" if self._runs_into_zeros(file, end) else "whole"
                if start >= last or self._has_discarded:
                    return "joined" if self._has_pictures(start) else "whole"
                read = read._replace(start=start)
            return "cut"

    def _has_pictures(self, start: int) -> bool:
        """A writer that cannot seek may put its header at the end again."""
        url = f"subfile,,start,{start},end,0,,:file:{self._path}"
        try:
            with av.open(url, metadata_errors="replace") as rest:
                return any(x.size and x.stream.type == "video" for x in rest.demux())
        except av.FFmpegError:  # it is cut off itself
            return True

    def _runs_into_zeros(self, file: VideoBytes, end: int) -> bool:
        """Zeros that go on past the last part may be its own, and then padding. Its track tells."""
        return file.filled + len(_ZEROS) <= end < file.size and any(self._ends_oddly.values())
