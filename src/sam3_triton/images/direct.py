"""The usual kinds of PNG, JPEG and WebP, decoded straight into the caller's memory.

`images.decode` says what every file shows, and what is wrong with it. This is only a quicker way to
the same pixels, and declines whatever is unusual or damaged.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from imagecodecs import webp_decode
from numpy.typing import NDArray
from PIL import Image, ImageFile

from sam3_triton import images
from sam3_triton.errors import InvalidImage
from sam3_triton.images import jpeg, png
from sam3_triton.images.samples import orientation, upright_rgb
from sam3_triton.limits import Limits

Samples = NDArray[np.uint8]  # [height, width, channels]: grey, RGB, or RGB and one to be ignored
Allocate = Callable[[tuple[int, int, int]], Samples]
_CHANGE_A_PNG = {"transparency", "interlace", "bbox"}  # in Pillow's `info`


class Stored(NamedTuple):
    samples: Samples  # what `allocate` gave
    orientation: int  # EXIF's, which is yet to be applied

    def upright(self) -> Image.Image:
        height, width, channels = self.samples.shape
        mode, layout = {1: ("L", "L"), 3: ("RGB", "RGB"), 4: ("RGB", "RGBX")}[channels]
        image = Image.frombytes(mode, (width, height), self.samples.data, "raw", layout)
        return upright_rgb(image, self.orientation)


def decode(data: bytes, limits: Limits, allocate: Allocate) -> Stored | None:
    """`allocate` is called once at most, and only for a picture within the limits."""
    readers = {b"\x89P": _png, b"\xff\xd8": _jpeg, b"RI": _webp}
    # Told to load truncated files, Pillow would leave a part of the memory as it found it.
    if not (reader := readers.get(data[:2])) or ImageFile.LOAD_TRUNCATED_IMAGES:
        return None
    if len(data) <= limits.max_bytes:
        data = jpeg.without_trailer(data)
    try:
        return reader(images.open_header(data, limits), data, allocate)
    except InvalidImage:
        return None


def _png(_: Image.Image, data: bytes, allocate: Allocate) -> Stored | None:
    if not (file := png.split(data)):
        return None
    stub = images.open_header(file.stub, Limits(max_bytes=len(file.stub)))
    with images.decoding():
        stub.load()  # metadata may also follow the pixels
    if _CHANGE_A_PNG & stub.info.keys() or not png.decode(file, out := allocate(file.shape)):
        return None
    return Stored(_over_white(out), orientation(stub))


def _jpeg(image: Image.Image, data: bytes, allocate: Allocate) -> Stored | None:
    """Pillow's own decoder is as quick as any, once it has no copies to make."""
    # With no scan to decode, Pillow would take the memory for a picture that it had loaded.
    if image.mode not in ("L", "RGB") or not getattr(image, "tile", None):
        return None
    layout, channels = ("L", 1) if image.mode == "L" else ("RGBX", 4)
    out = allocate((image.height, image.width, channels))
    image.im = memory = Image.frombuffer(layout, image.size, out, "raw", layout, 0, 1).im
    with images.decoding():
        image.load()
        if image.im is not memory:
            return None
        images.check_whole_jpeg(image, data)
    return Stored(out, orientation(image))


def _webp(image: Image.Image, data: bytes, allocate: Allocate) -> Stored | None:
    if data[12:16] == b"VP8X" and data[20] & 2:  # an animation, if only of one frame
        return None
    out = allocate((image.height, image.width, len(image.mode)))
    try:
        webp_decode(data, hasalpha=image.mode == "RGBA", out=out)
    except (RuntimeError, ValueError):
        return None
    return Stored(_over_white(out), orientation(image))


def _over_white(samples: Samples) -> Samples:
    # Opacity is the highest byte of each pixel.
    if samples.shape[2] == 4 and samples.view("<u4").min() < 0xFF000000:
        mixed = upright_rgb(Image.fromarray(samples)).tobytes("raw", "RGBX")
        samples.reshape(-1)[:] = np.frombuffer(mixed, np.uint8)
    return samples
