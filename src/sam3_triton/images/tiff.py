"""TIFF, of which Pillow misreads or refuses many depths, sample types and layouts."""

import io
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from imagecodecs import tiff_decode
from numpy.typing import NDArray
from PIL import Image, ImageChops, UnidentifiedImageError
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage

from sam3_triton.errors import InvalidImage, InvalidInput
from sam3_triton.images import samples
from sam3_triton.limits import Limits

_MODES = {
    PHOTOMETRIC.MINISWHITE: "L",
    PHOTOMETRIC.MINISBLACK: "L",
    PHOTOMETRIC.PALETTE: "P",
    PHOTOMETRIC.RGB: "RGB",
    PHOTOMETRIC.SEPARATED: "CMYK",
}
_INKS = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.SEPARATED)
# These unpack to the size that the header states. Others, such as JPEG and fax, are Pillow's.
_PLAIN = ("NONE", "LZW", "ADOBE_DEFLATE", "DEFLATE", "PACKBITS", "ZSTD", "LZMA")
_BYTES_A_PIXEL = 16  # four bands of float32

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # what matters is raised


def pages(data: bytes) -> list[int]:
    with TiffFile(io.BytesIO(data)) as file:
        numbers = [page.index for page in _full_pages(file)] or [0]
        link = file.pages.next_page_offset or 0
        # A file that was cut ends with a page that fails to load, so that the loss is seen.
        return numbers + [len(file.pages)] * any(data[link : link + file.tiff.offsetsize])


def size(data: bytes, limits: Limits) -> tuple[int, int]:
    with _page(data, None, limits) as page:
        return page.imagewidth, page.imagelength


def decode(data: bytes, number: int | None, limits: Limits) -> Image.Image:
    with _page(data, number, limits) as page:
        turn = page.tags.valueof("Orientation", 1)
        if page.photometric in _MODES and getattr(page.compression, "name", "") in _PLAIN:
            return samples.upright_rgb(_picture(page), turn)
        if page.photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.NONE:
            # Pillow ignores its range and subsampling. libtiff flips it, but never transposes.
            _check_whole(page)
            shown = Image.fromarray(tiff_decode(data, page.index, asrgb=True))
            return samples.upright_rgb(shown, {5: 5, 6: 7, 7: 5, 8: 7}.get(turn, 1))
        if page.dtype in (np.uint8, bool):
            with suppress(UnidentifiedImageError):
                image = Image.open(io.BytesIO(data), formats=["TIFF"])
                image.seek(page.index)
                return samples.upright_rgb(image)
        raise _no_picture(page)


def _full_pages(file: TiffFile) -> Iterator[Any]:
    """Thumbnails, the levels of a pyramid and masks are no pages of their own."""
    return (page for page in file.pages if not page.aspage().subfiletype & 0b101)


@contextmanager
def _page(data: bytes, number: int | None, limits: Limits) -> Iterator[TiffPage]:
    with TiffFile(io.BytesIO(data)) as file:
        if number is None:
            number = next((page.index for page in _full_pages(file)), 0)
        try:
            page = file.pages[number].aspage()
        except IndexError:
            raise InvalidImage("the image is truncated or damaged: a page is missing") from None
        limits.check_pixels(page.imagewidth, page.imagelength)
        if page.dtype is None or page.imagedepth != 1:
            raise _no_picture(page)
        unpacked = max(page.size, math.prod(page.chunks)) * page.dtype.itemsize
        if unpacked > (most := _BYTES_A_PIXEL * limits.max_pixels):
            raise InvalidImage(
                f"the image has {samples.describe(page.samplesperpixel, page.dtype)}, which "
                f"unpack to {unpacked:,} bytes; the limit is {most:,}"
            )
        yield page


def _picture(page: TiffPage) -> Image.Image:
    mode = _MODES[PHOTOMETRIC(page.photometric)]
    colours, bands = len(mode), page.samplesperpixel
    # Three or more bands that are called grey may be any wavelengths, in any order.
    if bands < colours or (colours == 1 and bands > 2) or page.tags.valueof("InkSet", 1) != 1:
        raise _no_picture(page)
    extras = page.extrasamples or [EXTRASAMPLE.UNASSALPHA] * (bands == 4 and mode == "RGB")
    alpha = [band for band, kind in enumerate(extras[: bands - colours], colours) if kind][:1]
    values = _samples(page)
    if bands > colours + len(alpha):
        values = values[..., [*range(colours), *alpha]]
    packed = page.bitspersample if page.bitspersample in (*range(1, 8), *range(9, 16)) else 0
    if mode == "P":
        return _from_palette(page, values, packed)
    values = samples.to_8_bits(values, bool(alpha), packed)
    size = (page.imagewidth, page.imagelength)
    picture = Image.frombytes(mode, size, np.ascontiguousarray(values[..., :colours]).data)
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        picture = ImageChops.invert(picture)
    if not alpha:
        return picture
    picture, opacity = picture.convert("RGB"), Image.fromarray(values[..., -1])
    if extras[alpha[0] - colours] != EXTRASAMPLE.ASSOCALPHA:
        picture.putalpha(opacity)
    elif page.photometric not in _INKS:  # already faded: light to black, but ink to white
        picture = ImageChops.add(picture, ImageChops.invert(opacity).convert("RGB"))
    return picture


def _check_whole(page: TiffPage) -> None:
    ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
    if len(page.dataoffsets) < math.prod(page.chunked) or max(ends) > page.parent.filehandle.size:
        raise InvalidImage("the image is truncated or damaged: its data ends too early")


def _samples(page: TiffPage) -> NDArray[Any]:
    """[height, width, bands]"""
    _check_whole(page)
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    return planes[0] if len(planes) == 1 else planes[..., 0].transpose(1, 2, 0)


def _from_palette(page: TiffPage, values: NDArray[Any], bits: int) -> Image.Image:
    if page.colormap is None:
        raise _no_picture(page)
    table = page.colormap.T
    table = (table >> 8 if table.max() > 255 else table).astype(np.uint8)  # some write 8 bits
    picture = Image.fromarray(table[values[..., 0].astype(np.uint16)])
    if values.shape[2] == 2:
        picture.putalpha(Image.fromarray(samples.to_8_bits(values[..., 1:], bits=bits)[..., 0]))
    return picture


def _no_picture(page: TiffPage) -> InvalidInput:
    what = samples.describe(page.samplesperpixel, page.dtype or f"{page.bitspersample}-bit")
    photometric, packing = (getattr(x, "name", x) for x in (page.photometric, page.compression))
    return InvalidImage(
        f"the image is a TIFF with {what} (photometric {photometric}, compression {packing}), "
        "which cannot be shown as one picture; save the bands that you want as RGB or grey"
    )
