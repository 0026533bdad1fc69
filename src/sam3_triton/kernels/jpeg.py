"""Baseline JPEG files on the GPU: the very pixels that Pillow gives, and the host never waits.

nvJPEG is slower, rounds differently, and on an H100 fills a file that ends early with the picture
that it decoded before.
"""

import io

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sam3_triton.kernels import nvrtc
from sam3_triton.kernels.jpeg_headers import Jpeg, read_jpeg

_THREADS, _CHUNK = 256, 64
_LINK_WORDS = 8
ENTROPY = nvrtc.Program("jpeg_entropy", THREADS=_THREADS, CHUNK=_CHUNK, MOST_ROUNDS=2000)
PIXELS = nvrtc.Program("jpeg_pixels", THREADS=_THREADS)


def decode_jpeg(file: Tensor, jpeg: Jpeg) -> tuple[Tensor, Tensor]:
    """H x W x 3 pixels from `jpeg.data` on the GPU, and a flag. If it is set, they are void."""
    frame, scan = jpeg.frame, jpeg.scan
    blocks = scan.mcus * scan.mcu_blocks
    groups = _groups(scan.end - scan.start, _THREADS * _CHUNK)
    sizes = [_LINK_WORDS, groups * _LINK_WORDS, blocks * 32]
    flags, links, coefficients = file.new_zeros(sum(sizes), dtype=torch.int32).split(sizes)
    ENTROPY.launch("decode_entropy", groups, _THREADS, file, scan, flags, links, coefficients)
    samples, rgb = file.new_empty(blocks * 64), file.new_empty(3, frame.height, frame.width)
    arguments = (file, frame, blocks, coefficients, flags, samples)
    PIXELS.launch("inverse_dct", _groups(blocks), _THREADS, *arguments)
    PIXELS.launch("to_rgb", _groups(frame.width * frame.height), _THREADS, frame, samples, rgb)
    return rgb.permute(1, 2, 0), flags[0]


def matches_pillow(device: torch.device) -> bool:
    """A trial of each kind of sampling, on noise that is long enough for several groups."""
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (203, 301, 3), np.uint8))
    for mode, subsampling in (("RGB", 0), ("RGB", 1), ("RGB", 2), ("L", 0)):
        noise.convert(mode).save(file := io.BytesIO(), "JPEG", quality=90, subsampling=subsampling)
        if not (jpeg := read_jpeg(file.getvalue())):
            return False
        data = torch.frombuffer(bytearray(jpeg.data), dtype=torch.uint8)
        pixels, unsound = decode_jpeg(data.to(device), jpeg)
        if unsound or not np.array_equal(pixels.cpu(), np.asarray(Image.open(file).convert("RGB"))):
            return False
    return True


def _groups(count: int, size: int = _THREADS) -> int:
    return -(-count // size)
