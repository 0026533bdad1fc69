"""A decoded frame, and which way up it is stored."""

from dataclasses import dataclass
from fractions import Fraction

import av
import numpy as np
from PIL import Image

from sam3_triton.limits import Limits
from sam3_triton.workflows.video import colour

_T = Image.Transpose
# By the signs of a display matrix's a, b, c and d.
_TURNS = {
    (0, -1, 1, 0): _T.ROTATE_90,
    (-1, 0, 0, -1): _T.ROTATE_180,
    (0, 1, -1, 0): _T.ROTATE_270,
    (-1, 0, 0, 1): _T.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): _T.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): _T.TRANSPOSE,
    (0, -1, -1, 0): _T.TRANSVERSE,
}


@dataclass(frozen=True)
class Layout:
    """How frames are stored. Taken from the first one."""

    size: tuple[int, int]
    matrix: list[int] | None  # the display matrix: how a player turns the frames

    @classmethod
    def of(cls, frame: av.VideoFrame) -> "Layout":
        Limits().check_pixels(frame.width, frame.height)
        data = frame.side_data.get("DISPLAYMATRIX")
        matrix = None if data is None else np.frombuffer(bytes(data), np.int32).tolist()
        return cls((frame.width, frame.height), matrix)

    def upright(self, picture: Image.Image) -> Image.Image:
        return picture if self._turn is None else picture.transpose(self._turn)

    def stored(self, picture: Image.Image) -> Image.Image:
        if (turn := self._turn) is None:
            return picture
        back = {_T.ROTATE_90: _T.ROTATE_270, _T.ROTATE_270: _T.ROTATE_90}
        return picture.transpose(back.get(turn, turn))

    @property
    def _turn(self) -> Image.Transpose | None:
        if self.matrix is None:
            return None
        terms = np.array(self.matrix, float)[[0, 1, 3, 4]]
        a, b, c, d = (np.sign(terms) * (abs(terms) > abs(terms).max() / 8)).astype(int).tolist()
        return _TURNS.get((a, b, c, d))


@dataclass(frozen=True)
class Frame:
    index: int  # counts every frame of the source, skipped and dropped ones too
    time: Fraction  # seconds from the start
    duration: Fraction
    layout: Layout
    decoded: av.VideoFrame

    def picture(self) -> Image.Image:
        """Upright, and of the first frame's size even if the source changes its own."""
        return self.layout.upright(Image.fromarray(colour.to_rgb(self.decoded, self.layout.size)))
