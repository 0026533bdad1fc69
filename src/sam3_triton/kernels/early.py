"""Starting a kernel while the one before it still runs, which Hopper and later GPUs can do.

Most of the head's kernels take less time than their launch. A kernel that is launched with
`launch_pdl=can_start_early(x)` must call `await_inputs` before it touches anything but weights.
"""

import triton
import triton.language as tl
from torch import Tensor

from sam3_triton.kernels import generation


def can_start_early(tensor: Tensor) -> bool:
    return tensor.is_cuda and generation(tensor.device) >= 9


@triton.jit
def await_inputs() -> None:
    if tl.target_info.cuda_capability_geq(9):
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def prefetch(addresses: tl.tensor) -> None:
    """Ask for these lines of 128 bytes to be brought into the L2 cache."""
    if tl.target_info.cuda_capability_geq(9):
        code: tl.constexpr = "prefetch.global.L2 [$1]; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(code, "=r,l", [addresses], tl.int32, is_pure=False, pack=1)
