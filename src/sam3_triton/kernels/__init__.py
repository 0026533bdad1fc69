"""GPU kernels that stand in for plain operations. Each is tested against its plain twin."""

import logging
import os
import shutil
from functools import cache
from importlib.util import find_spec

import torch

from sam3_triton.cache import cache_dir

log = logging.getLogger(__name__)
_ON_THE_CPU = "%s: JPEG files are decoded on the CPU, which is slower."


@cache
def available() -> bool:
    """Whether kernels can be compiled here. If not, says why, once."""
    # triton-lang builds a small C launcher for each kernel.
    compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    if find_spec("triton") is None:
        lack = "The `triton` kernel compiler is not installed"
    elif not any(map(shutil.which, compilers)):
        lack = f"There is no C compiler ({' or '.join(compilers)})"
    else:
        os.environ.setdefault("TRITON_CACHE_DIR", str(cache_dir("kernels")))
        return True
    log.warning("%s: the model runs uncompiled, which is slower.", lack)
    return False


@cache
def compiles_cuda(device: torch.device) -> bool:
    """Whether the kernels in CUDA C++ can run there too."""
    if device.type != "cuda" or not available():
        return False
    try:
        from sam3_triton.kernels import nvrtc
    except ImportError:
        lack = "cuda-bindings is not installed"
    else:
        if nvrtc.knows(torch.cuda.get_device_capability(device)):
            return True
        lack = "NVRTC is missing, or does not know this GPU"
    log.warning(_ON_THE_CPU, lack)
    return False


@cache
def decodes_jpeg(device: torch.device) -> bool:
    """Whether JPEG files can be decoded there. Tried once, since few GPUs have been tested."""
    if not compiles_cuda(device):
        return False
    from sam3_triton.kernels.jpeg import matches_pillow

    if not (matches := matches_pillow(device)):
        log.warning(_ON_THE_CPU, "This GPU and Pillow give different pixels for a trial file")
    return matches


def is_hopper(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device)[0] == 9
