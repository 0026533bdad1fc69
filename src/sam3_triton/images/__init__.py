"""Turning files, PIL images and arrays into upright 8-bit RGB, as a viewer shows them."""

import io
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash
from numpy.typing import NDArray
from PIL import Image, ImageFile, UnidentifiedImageError

from sam3_triton import tracebacks
from sam3_triton.errors import InvalidImage, InvalidInput
from sam3_triton.images import jpeg
from sam3_triton.images.samples import (
    KEEP_ALPHA,
    Pixels,
    from_array,
    orientation,
    to_8_bits,
    upright_rgb,
)
from sam3_triton.limits import Limits

ImageLike = str | os.PathLike[str] | bytes | IO[bytes] | Image.Image | NDArray[Any]

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF")
_LARGEST_FILE = 2**31 - 1  # that a message to any server can hold
_JPEG_FORMATS = ("JPEG", "MPO")  # Pillow's name for one that lists further pictures
_HEIC_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


@dataclass(frozen=True)
class Header:
    orientation: int  # EXIF's; only read here for a plain JPEG
    plain_jpeg: bool  # in a colour space that GPU decoders read as Pillow does
    size: tuple[int, int]  # width and height, which an orientation may swap


def read(image: ImageLike) -> bytes | Pixels:
    """What travels to the pipeline: a file's bytes untouched, or upright pixels."""
    if isinstance(image, str | os.PathLike):
        return _read_file(image)
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, Image.Image):
        with decoding():
            return np.asarray(_from_pillow(image))
    if hasattr(image, "read"):
        return _read_open_file(image)
    if hasattr(image, "__array__"):
        try:
            array = np.asarray(image)
        except (TypeError, RuntimeError) as error:  # such as a tensor that is on a GPU
            raise InvalidImage(f"the image cannot be read as an array: {error}") from None
        return from_array(array)
    raise InvalidInput(
        f"an image is a path, bytes, a file, a PIL image or an array; got {type(image).__name__}"
    )


def key(image: Any) -> bytes | None:
    """Equal for what `read` gave alike. None for pixels on a GPU, which are not to be fetched."""
    if isinstance(image, bytes):
        return xxhash.xxh3_128_digest(image)
    if hasattr(image, "__cuda_array_interface__"):
        return None
    return xxhash.xxh3_128_digest(np.ascontiguousarray(image).data) + str(image.shape[0]).encode()


def load(image: ImageLike, limits: Limits | None = None, page: int | None = None) -> Image.Image:
    """The upright RGB picture that the model sees, and that boxes and masks refer to.

    `page` is one of `pages(image)`; by default the first.

    >>> load(demo.SAMPLE).mode
    'RGB'
    """
    data = read(image)
    with naming(image):
        if isinstance(data, bytes):
            return decode(data, limits or Limits(), page)
        (limits or Limits()).check_pixels(data.shape[1], data.shape[0])
        return Image.fromarray(data)


def load_with_alpha(image: ImageLike, limits: Limits | None = None) -> Image.Image:
    """As `load`, but a picture that has transparency keeps it, as RGBA."""
    token = KEEP_ALPHA.set(True)
    try:
        return load(image, limits)
    finally:
        KEEP_ALPHA.reset(token)


def pages(image: ImageLike) -> list[int]:
    """A number for each page, to give to `load`. Only a TIFF has more than one."""
    data = read(image)
    if not isinstance(data, bytes) or not data.startswith(_TIFF_STARTS):
        return [0]
    from sam3_triton.images import tiff

    with naming(image), decoding():
        return tiff.pages(data)


@contextmanager
def naming(image: ImageLike) -> Iterator[None]:
    """Put the file's name into errors about it: the server only ever sees bytes."""
    try:
        yield
    except InvalidImage as error:
        name = getattr(image, "name", None) if isinstance(image, io.IOBase) else image
        if isinstance(name, str | os.PathLike):
            raise InvalidImage(f"{os.fspath(name)}: {error}") from None
        raise


def inspect(data: bytes, limits: Limits) -> Header:
    """Check the limits from the header alone."""
    _check_length(data, limits)
    if data.startswith(_TIFF_STARTS):
        from sam3_triton.images import tiff

        with decoding():
            return Header(1, False, tiff.size(data, limits))
    with decoding(), _open(data, limits) as image:
        plain_jpeg = (
            image.format in _JPEG_FORMATS
            and image.mode in ("RGB", "L")
            and image.info.get("adobe_transform", 1) == 1
            and bytes(layer[0] for layer in getattr(image, "layer", ())) != b"RGB"
        )
        return Header(orientation(image) if plain_jpeg else 1, plain_jpeg, image.size)


@tracebacks.dropped
def decode(data: bytes, limits: Limits, page: int | None = None) -> Image.Image:
    _check_length(data, limits)
    with decoding():
        if data.startswith(_TIFF_STARTS):
            from sam3_triton.images import tiff

            return tiff.decode(data, page, limits)
        image = _open(data := jpeg.without_trailer(data), limits)
        if image.format in _JPEG_FORMATS:
            check_whole_jpeg(image, data)
        if image.format == "PNG":
            _narrow_transparency_key(image, data)
            if data[24] == 16 and _is_dim_colour(image):
                return upright_rgb(_with_low_bytes(data), orientation(image))
        return upright_rgb(image)


def open_header(data: bytes, limits: Limits) -> Image.Image:
    """Any file but a TIFF, within the limits, with its pixels still unread."""
    _check_length(data, limits)
    with decoding():
        return _open(data, limits)


def lift_pillow_limit() -> None:
    """Let `Limits` decide, not Pillow's lower process-wide cap. For programs, not libraries."""
    Image.MAX_IMAGE_PIXELS = None


def _read_file(path: str | os.PathLike[str]) -> bytes:
    name = os.fspath(path)
    try:
        if (size := Path(path).stat().st_size) <= _LARGEST_FILE:
            return Path(path).read_bytes()
        cause = f"it has {size:,} bytes, and no image may have over {_LARGEST_FILE:,}"
    except (OSError, ValueError) as error:
        cause = str(getattr(error, "strerror", None) or error)
    if name.startswith(("http://", "https://")):
        cause = "URLs are not fetched; download the file first"
    raise InvalidInput(f"cannot read {name[:500]}: {cause}")


def _read_open_file(file: Any) -> bytes:
    """All of it, as Pillow reads one: a buffer that was just written stands at its end."""
    if isinstance(file, io.TextIOBase):
        raise InvalidInput("cannot read the image's file: it is open as text; open it with 'rb'")
    try:
        if hasattr(file, "seekable") and file.seekable():
            file.seek(0)
        return bytes(file.read())
    except (OSError, ValueError, TypeError) as error:
        raise InvalidInput(f"cannot read the image's file: {error}") from None


def _from_pillow(image: Image.Image) -> Image.Image:
    """Pillow would lose what deep samples mean, so their file is read while it still can be."""
    unread = isinstance(image, ImageFile.ImageFile) and image.fp and image.tile
    if unread and image.format in ("PNG", "TIFF") and ";16" in str(unread[0].args):
        data = _read_open_file(image.fp)  # type: ignore[attr-defined]
        return decode(data, Limits(len(data), _LARGEST_FILE), image.tell())
    return upright_rgb(image)


@cache
def _formats() -> tuple[str, ...]:
    if find_spec("pillow_heif") is None:
        return FORMATS
    import pillow_heif

    pillow_heif.register_heif_opener()
    return (*FORMATS, "HEIF")


def _check_length(data: bytes, limits: Limits) -> None:
    if not data:
        raise InvalidImage("the image is empty (0 bytes)")
    if len(data) > limits.max_bytes:
        raise InvalidImage(f"the image has {len(data):,} bytes; the limit is {limits.max_bytes:,}")


def _open(data: bytes, limits: Limits) -> Image.Image:
    limits.check_pixels(*declared_size(data))
    try:
        image = Image.open(io.BytesIO(data), formats=_formats())
    except UnidentifiedImageError:
        if data[4:8] == b"ftyp" and data[8:12] in _HEIC_BRANDS and "HEIF" not in _formats():
            raise InvalidImage(
                "the image is HEIC, which needs the 'heic' extra where it is decoded: "
                'pip install ".[heic]"'
            ) from None
        raise InvalidImage(
            f"the image is damaged or in none of these formats: {', '.join(_formats())}"
        ) from None
    limits.check_pixels(*image.size)
    return image


@contextmanager
def decoding() -> Iterator[None]:
    try:
        yield
    except (InvalidInput, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise InvalidImage(f"the image is too large: {error}") from None
    except Exception as error:  # Pillow's plugins raise almost any type on a damaged file
        raise InvalidImage(f"the image is truncated or damaged: {error}") from None


def check_whole_jpeg(image: Image.Image, data: bytes) -> None:
    """Where a JPEG's data stops early but is closed properly, libjpeg paints the rest mid-grey.

    So if the last pixel has that grey, offer more data: only an unfinished picture changes.
    """
    last = image.getpixel((image.width - 1, image.height - 1))
    if not set(last[: len(image.mode)] if isinstance(last, tuple) else [last]) <= {127, 128}:
        return
    if stop := jpeg.last_scan_stop(data):
        more = bytes(range(1, 255)) + jpeg.END
        longer = Image.open(io.BytesIO(data[:stop].rstrip(b"\xff") + more))
        if longer.tobytes() != image.tobytes():
            raise InvalidImage("the image is truncated or damaged: its data ends too early")


def _narrow_transparency_key(image: Image.Image, data: bytes) -> None:
    """Pillow scales a PNG's samples to 8 bits, but not the colour that means transparent."""
    key = image.info.get("transparency")
    if key is None:
        return
    depth = data[24]
    if image.mode == "RGB" and depth == 16:
        image.info["transparency"] = tuple(channel >> 8 for channel in key)
    elif image.mode == "L" and key < 2**depth:
        image.info["transparency"] = key * 255 // (2**depth - 1)


def _is_dim_colour(image: Image.Image) -> bool:
    """Of 16-bit colour Pillow keeps the high bytes, which will do only if over 14 bits are used."""
    extrema: Any = image.getextrema()
    return image.mode.startswith("RGB") and max(high for _, high in extrema[:3]) < 64


def _with_low_bytes(png: bytes) -> Image.Image:
    from imagecodecs import png_decode

    samples = png_decode(png)
    return Image.fromarray(to_8_bits(samples, alpha=samples.shape[2] in (2, 4)))


def declared_size(data: bytes) -> tuple[int, int]:
    """The width and height of a PNG, GIF or animated WebP; zeros for anything else.

    They must be known before Pillow opens the file, because opening it already allocates.
    """
    try:
        if data.startswith(b"\x89PNG") and data[12:16] == b"IHDR":
            width, height = struct.unpack_from(">II", data, 16)
            return width, height
        if data.startswith(b"RIFF") and data[8:16] == b"WEBPVP8X":
            width, height = (int.from_bytes(data[at : at + 3], "little") + 1 for at in (24, 27))
            return width, height
        if data.startswith((b"GIF87a", b"GIF89a")):
            return _gif_size(data)
    except (struct.error, IndexError):
        pass  # truncated, which Pillow reports
    return 0, 0


def _gif_size(data: bytes) -> tuple[int, int]:
    """The first frame may reach past the screen that the header states."""
    width, height, flags = struct.unpack_from("<HHB", data, 6)
    at = 13 + (3 << (flags & 7) + 1 if flags & 128 else 0)
    while data[at] != ord(","):
        if data[at] == ord("!"):  # an extension: a label, then blocks that start with their length
            at += 2
            while data[at]:
                at += data[at] + 1
        at += 1
    left, top, frame_width, frame_height = struct.unpack_from("<4H", data, at + 1)
    return max(width, left + frame_width), max(height, top + frame_height)
