"""Baseline JPEG files on the GPU: the very pixels that Pillow gives, and the host never waits.

nvJPEG is slower, rounds differently, and on an H100 fills a file that ends early with the picture
that it decoded before.
"""

import torch
from torch import Tensor

from sam3_triton.kernels import nvrtc
from sam3_triton.kernels.jpeg_headers import Jpeg

_THREADS, _CHUNK = 256, 64
_LINK_WORDS = 8
ENTROPY = nvrtc.Program("jpeg_entropy", THREADS=_THREADS, CHUNK=_CHUNK, MOST_ROUNDS=2000)
PIXELS = nvrtc.Program("jpeg_pixels", THREADS=_THREADS)


def decode_jpeg(file: Tensor, jpeg: Jpeg) -> tuple[Tensor, Tensor]:
    """H x W x 3 pixels from `jpeg.data` on the GPU, and a flag. If it is set, they are void."""
    frame, scan = jpeg.frame, jpeg.scan
    blocks = scan.mcus * (scan.luma_blocks + 2)
    groups = _groups(scan.end - scan.start, _THREADS * _CHUNK)
    sizes = [_LINK_WORDS, groups * _LINK_WORDS, blocks * 32]
    flags, links, coefficients = file.new_zeros(sum(sizes), dtype=torch.int32).split(sizes)
    ENTROPY.launch("decode_entropy", groups, _THREADS, file, scan, flags, links, coefficients)
    samples, rgb = file.new_empty(blocks * 64), file.new_empty(3, frame.height, frame.width)
    arguments = (file, frame, blocks, coefficients, flags, samples)
    PIXELS.launch("inverse_dct", _groups(blocks), _THREADS, *arguments)
    PIXELS.launch("to_rgb", _groups(frame.width * frame.height), _THREADS, frame, samples, rgb)
    return rgb.permute(1, 2, 0), flags[0]


def _groups(count: int, size: int = _THREADS) -> int:
    return -(-count // size)
