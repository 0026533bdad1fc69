"""What a server has called the images that it was sent, so that none is sent twice."""

import threading
from dataclasses import replace

from sam3_triton import images
from sam3_triton.detections import Detections
from sam3_triton.request import Request

_MOST = 256  # more than any server keeps


class ImageIds:
    """By content, so that a changed file or array is a new image. Threads may share it."""

    def __init__(self) -> None:
        self._ids: dict[bytes, str] = {}
        self._lock = threading.Lock()

    def shorten(self, request: Request) -> tuple[bytes | None, Request | None]:
        """The image's key, and the request with an id in its place, if there is one."""
        key = images.key(request.image) if request.use_cache and not request.image_id else None
        known = key and self._ids.get(key)
        return key, replace(request, image=b"", image_id=known) if known else None

    def note(self, key: bytes | None, found: Detections) -> Detections:
        if key:
            with self._lock:
                self._ids.pop(key, None)
                if found.image_id:
                    self._ids[key] = found.image_id
                if len(self._ids) > _MOST:
                    del self._ids[next(iter(self._ids))]
        return found
