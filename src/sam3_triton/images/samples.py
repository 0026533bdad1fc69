"""From samples of any type and depth, with or without transparency, to upright 8-bit RGB."""

from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from sam3_triton.errors import InvalidImage

Pixels = NDArray[np.uint8]  # [height, width, 3], RGB

# Every format and kind of image ends in `upright_rgb`, which gives RGBA while this is set.
KEEP_ALPHA = ContextVar("keep_alpha", default=False)
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def orientation(image: Image.Image) -> int:
    try:
        value = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # viewers show a picture whose metadata is broken
        return 1
    return int(value) if value in _TURNS else 1


def upright_rgb(image: Image.Image, exif_orientation: int | None = None) -> Image.Image:
    image.load()  # first, since loading a TIFF turns it upright and drops the tag
    if not image.width or not image.height:
        raise InvalidImage(f"the image has no pixels ({image.width} x {image.height})")
    turn = _TURNS.get(exif_orientation or orientation(image))
    if image.mode.startswith(("I", "F")):
        samples = np.asarray(image)
        grey = to_8_bits(samples[..., None])[..., 0]
        if (key := image.info.get("transparency")) is not None:
            grey[samples == key] = 255
        image = Image.fromarray(grey)
    mode = "RGBA" if KEEP_ALPHA.get() and image.has_transparency_data else "RGB"
    if image.has_transparency_data:
        behind = Image.new("RGBA", image.size, "white" if mode == "RGB" else 0)
        image = Image.alpha_composite(behind, image.convert("RGBA"))
    if image.mode != mode:
        image = image.convert(mode)
    if turn is not None:
        image = image.transpose(turn)
        image.info = {}  # or whoever is given it next would turn it again
    return image


def from_array(array: NDArray[Any]) -> Pixels:
    given = array.shape
    if array.ndim == 4 and len(array) == 1:
        array = array[0]
    if array.ndim == 2:
        array = array[..., None]
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.ndim != 3 or array.shape[2] not in (1, 3, 4) or not array.size:
        raise InvalidImage(f"the image has shape {given}; give one H x W x 3 uint8 RGB array")
    array = to_8_bits(array, alpha=array.shape[2] == 4)
    if array.shape[2] == 4:
        return np.asarray(upright_rgb(Image.fromarray(array)))
    return np.ascontiguousarray(np.broadcast_to(array, (*array.shape[:2], 3)))


def to_8_bits(samples: NDArray[Any], alpha: bool = False, bits: int = 0) -> NDArray[np.uint8]:
    """`samples` is [height, width, bands]. `bits` is their depth, where a file packs them."""
    if bits:
        return _scaled(samples, 2**bits - 1)
    if samples.dtype == np.uint8:
        return samples
    bands = samples.shape[2]
    if not alpha:
        return _scaled(samples, _full_scale(samples, bands))
    colour, opacity = samples[..., :-1], samples[..., -1:]
    full, opaque = _full_scale(colour, bands), _full_scale(opacity, bands)
    if opacity.max() != opaque:  # nothing is opaque, so it says little about its own depth
        opaque = max(opaque, full)
    return np.dstack([_scaled(colour, full), _scaled(opacity, opaque)])


def describe(bands: int, sample_type: object) -> str:
    return f"{bands} band{'s' * (bands != 1)} of {sample_type} samples"


def _full_scale(samples: NDArray[Any], bands: int) -> int:
    """The value that means white."""
    kind, what = samples.dtype.kind, describe(bands, samples.dtype.name)
    if kind not in "buif":
        raise InvalidImage(f"the image has {what}; uint8 is wanted")
    low, high = samples.min(), samples.max()
    if kind in "ui":  # cameras store 10, 12 or 14 bits in 16, and do not say so
        deepest = 32 if samples.dtype.name == "uint32" else 16
        full = next((2**n - 1 for n in range(8, deepest + 1, 2) if high < 2**n), 0)
    elif high <= 1 or (high < 16 and (samples != np.rint(samples)).any()):
        full = 1  # a little over 1, as after filtering, is refused: 0 to 255 would be black
    else:
        full = 255
    if not 0 <= low <= high <= full:
        raise InvalidImage(
            f"the image has {what} from {low:g} to {high:g}; give uint8, or floats from 0 to 1"
        )
    return full


def _scaled(samples: NDArray[Any], full: int) -> NDArray[np.uint8]:
    result = np.empty(samples.shape, np.uint8)
    if samples.dtype.kind in "ui" and full >= 255:
        return np.right_shift(samples, full.bit_length() - 8, out=result, casting="unsafe")
    return np.rint(np.multiply(samples, 255 / full, dtype=np.float32), out=result, casting="unsafe")
