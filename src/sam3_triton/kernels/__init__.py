"""GPU kernels that stand in for plain operations. Each is tested against its plain twin."""

import logging
import os
from functools import cache

import torch

from sam3_triton.errors import InvalidInput
from sam3_triton.host.cache import cache_dir
from sam3_triton.host.compiler import compiler_fault

log = logging.getLogger(__name__)
_ON_THE_CPU = "%s: JPEG files are decoded on the CPU, which is slower."
AMPERE = 8  # before it, triton-lang multiplies matrices without the tensor cores
PLAIN = "The model runs in plain PyTorch, which is slower: %s."
# The newest generation of GPU whose kernels each value of SAM3_KERNELS allows.
_GENERATIONS = {"all": 99, "ampere": AMPERE, "turing": 7, "off": 0}


@cache
def available() -> bool:
    """Whether kernels compile and run on the current GPU. If not, says why, once."""
    if lack := _try_one():
        log.warning(PLAIN, lack)
    return not lack


def _try_one() -> str:
    if not _allowed():
        return "SAM3_KERNELS is off"
    os.environ.setdefault("TRITON_CACHE_DIR", str(cache_dir("kernels")))
    # The trial alone would not do: it may be in the cache when other kernels are not.
    if fault := compiler_fault():
        return f"{fault}; on Debian, `apt install gcc python3-dev`"
    try:
        from sam3_triton.kernels import trial

        trial.launch()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # of the compiler, the assembler or the driver
        return f"a trial kernel failed ({describe(error)})"
    return ""


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _allowed() -> int:
    if (name := os.environ.get("SAM3_KERNELS") or "all") not in _GENERATIONS:
        raise InvalidInput(f"SAM3_KERNELS is {name!r}; choose from {', '.join(_GENERATIONS)}")
    return _GENERATIONS[name]


def generation(device: torch.device) -> int:
    """The major compute capability that kernels are chosen for."""
    return min(torch.cuda.get_device_capability(device)[0], _allowed())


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
    return generation(device) == 9


def runs_hoppers_own(device: torch.device) -> bool:
    """Whether the kernels that include `hopper.cuh` can run there."""
    return device.type == "cuda" and is_hopper(device) and compiles_cuda(device)
