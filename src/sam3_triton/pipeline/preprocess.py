"""From a request's image to the model's input: decoded, upright, stretched and normalised."""

import warnings
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sam3_triton import images, kernels, tracebacks
from sam3_triton.errors import InvalidImage
from sam3_triton.images import direct
from sam3_triton.kernels.jpeg_headers import Jpeg, read_frame, read_jpeg
from sam3_triton.limits import Limits
from sam3_triton.runners.base import Download, staging, upload

_QUICK_PIXELS = 4096 * 2160
_MODEST_PIXELS = 25_000_000

# A request's bytes are read-only, and only ever read.
warnings.filterwarnings("ignore", "The given (buffer|NumPy array) is not writable")


class GpuJpeg(NamedTuple):
    file: Jpeg
    orientation: int


class Decoded(NamedTuple):
    samples: Tensor  # as `direct.Samples`, on the host
    orientation: int


class ModelInput(NamedTuple):
    pixels: Tensor  # [1, 3, size, size], from -1 to 1
    width: int  # of the upright image
    height: int
    unsound: Download | None = None  # if it turns out true, the file must go to Pillow instead


def to_model_input(image: Image.Image, size: int) -> Tensor:
    resized = np.array(image.resize((size, size), Image.Resampling.BILINEAR))
    return (torch.from_numpy(resized).permute(2, 0, 1)[None] / 127.5 - 1).contiguous()


def is_quick(image: Any, device: torch.device) -> bool:
    """Whether the GPU can take it as it is, and it is no larger than a 4K frame."""
    if not kernels.decodes_jpeg(device):
        return False
    if not isinstance(image, bytes):
        return bool(image.shape[0] * image.shape[1] <= _QUICK_PIXELS)
    frame = read_frame(image) if len(image) <= _QUICK_PIXELS else None
    return bool(frame and frame.width * frame.height <= _QUICK_PIXELS)


def inspect(image: Any, device: torch.device, limits: Limits) -> GpuJpeg | None:
    """What the GPU's decoder needs, if this is a file for it."""
    if not isinstance(image, bytes):
        limits.check_pixels(image.shape[1], image.shape[0])
        return None
    if len(image) > limits.max_bytes or not kernels.decodes_jpeg(device):
        return None
    if not (file := read_jpeg(image)):
        return None
    limits.check_pixels(file.frame.width, file.frame.height)
    if file.bare:
        return GpuJpeg(file, 1)
    header = images.inspect(image, limits)
    return GpuJpeg(file, header.orientation) if header.plain_jpeg else None


def is_modest_file(image: Any, limits: Limits) -> bool:
    """Whether it is a file of which several may be in memory, decoded, at once."""
    try:
        width, height = images.inspect(image, limits).size if isinstance(image, bytes) else (0, 0)
    except InvalidImage:
        return False
    return 0 < width * height <= _MODEST_PIXELS


@tracebacks.dropped
def decode_on_host(data: bytes, device: torch.device, limits: Limits) -> Decoded | Image.Image:
    """It queues nothing for the GPU, so any thread may call it."""
    memory: list[Tensor] = []

    def allocate(shape: tuple[int, int, int]) -> direct.Samples:
        memory.append(staging(shape, device))
        return memory[0].numpy()

    if stored := direct.decode(data, limits, allocate):
        return Decoded(memory[0], stored.orientation)
    memory.clear()
    return images.decode(data, limits)


def read_image(
    image: Any, jpeg: GpuJpeg | None, size: int, device: torch.device, limits: Limits
) -> ModelInput:
    """`image` is H x W x 3 pixels, a file's bytes, or what `decode_on_host` made of them.

    `jpeg` is what `inspect` said of it.
    """
    orientation, unsound = 1, None
    if jpeg:
        from sam3_triton.kernels.jpeg import decode_jpeg

        with suppress(torch.OutOfMemoryError):  # Pillow's pixels take less than half the room
            file = upload(torch.frombuffer(jpeg.file.data, dtype=torch.uint8), device)
            image, flag = decode_jpeg(file, jpeg.file)
            orientation, unsound = jpeg.orientation, Download(flag)
    if isinstance(image, bytes):
        image = decode_on_host(image, device, limits)

    if device.type == "cuda" and kernels.available():
        from sam3_triton.kernels.resize import resize

        if isinstance(image, Decoded):  # the kernel follows strides, so these are views
            orientation = image.orientation
            image = upload(image.samples, device)[..., :3].expand(-1, -1, 3)
        elif not isinstance(image, Tensor):
            image = torch.from_numpy(np.ascontiguousarray(image))
        return ModelInput(*resize(upload(image, device), orientation, size), unsound)
    if isinstance(image, Decoded):
        image = direct.Stored(image.samples.numpy(), image.orientation).upright()
    elif not isinstance(image, Image.Image):
        image = Image.fromarray(image.cpu().numpy() if isinstance(image, Tensor) else image)
    return ModelInput(upload(to_model_input(image, size), device), *image.size)
