"""Visitors' pictures. They are kept in memory only, each under a token that cannot be guessed."""

import io
import re
import secrets
import threading
import time
from collections import OrderedDict
from dataclasses import dataclass, field

from PIL import Image

from sam3_triton import images
from sam3_triton.app.answers import Candidates, Shown
from sam3_triton.detections import Detections
from sam3_triton.errors import InvalidInput
from sam3_triton.hints import Hints
from sam3_triton.limits import Limits

PREVIEW_SIDE = 1600
IDLE_SECONDS = 600  # an open page asks for the status, and so is never idle
MAX_BYTES_KEPT = 1_000_000_000
MAX_PICTURES_KEPT = 200
_LONGEST_NAME = 255


@dataclass(eq=False)
class Picture:
    name: str
    data: bytes = field(repr=False)  # the file, untouched: the server decodes it as for any client
    preview: bytes = field(repr=False)  # an upright JPEG
    width: int
    height: int
    token: str = field(default_factory=secrets.token_urlsafe)
    last_used: float = field(default_factory=time.monotonic)
    answer: Candidates | None = None  # the latest, which the slider filters
    selected: tuple[list[Hints], Detections] | None = None  # the latest clicks, and their answer
    outlines: dict[str, str] = field(default_factory=dict)  # SVG paths by mask, made when shown
    shown: Shown | None = None  # what is on screen, and so in downloads

    @classmethod
    def decode(cls, name: str, data: bytes, limits: Limits) -> "Picture":
        name = base_name(name)
        try:
            image = images.load(data, limits)
        except InvalidInput as error:
            raise InvalidInput(f"{name}: {error}") from None
        width, height = image.size
        image.thumbnail((PREVIEW_SIDE, PREVIEW_SIDE), Image.Resampling.LANCZOS)
        preview = io.BytesIO()
        image.save(preview, "JPEG", quality=92, subsampling=0)
        return cls(name, data, preview.getvalue(), width, height)


def base_name(name: str) -> str:
    """Without folders, or control characters, which act when they are pasted into a terminal."""
    name = re.sub(r"[\x00-\x1f\x7f-\x9f]", "_", name.rpartition("/")[2])
    return name[-_LONGEST_NAME:] or "image"


class Pictures:
    """Forgets the least recently used when full. Its page then sends it again, unasked."""

    def __init__(self, max_bytes: int = MAX_BYTES_KEPT) -> None:
        self._max_bytes = max_bytes
        self._kept: OrderedDict[str, Picture] = OrderedDict()
        self._lock = threading.Lock()

    def add(self, picture: Picture) -> None:
        with self._lock:
            self._kept[picture.token] = picture
            while len(self._kept) > 1 and self._is_overfull():
                self._kept.popitem(last=False)

    def get(self, token: str) -> Picture | None:
        with self._lock:
            if picture := self._kept.get(token):
                picture.last_used = time.monotonic()
                self._kept.move_to_end(token)
            return picture

    def remove(self, token: str) -> None:
        with self._lock:
            self._kept.pop(token, None)

    def remove_idle(self, seconds: float = IDLE_SECONDS) -> None:
        """For pages that went away without saying so."""
        with self._lock:
            for picture in list(self._kept.values()):
                if time.monotonic() - picture.last_used > seconds:
                    del self._kept[picture.token]

    def _is_overfull(self) -> bool:
        size = sum(len(picture.data) + len(picture.preview) for picture in self._kept.values())
        return size > self._max_bytes or len(self._kept) > MAX_PICTURES_KEPT
