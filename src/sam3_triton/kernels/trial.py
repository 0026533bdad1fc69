"""One launch, which shows that the compilers work for this GPU."""

import torch
import triton
import triton.language as tl


@triton.jit
def _count(out: tl.tensor) -> None:
    tl.store(out + tl.arange(0, 4), tl.arange(0, 4))


def launch(device: str = "cuda") -> None:
    out = torch.zeros(4, dtype=torch.int32, device=device)
    _count[(1,)](out)
    if out.tolist() != [0, 1, 2, 3]:
        raise RuntimeError(f"a trial kernel gave {out.tolist()}")
