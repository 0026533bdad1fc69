"""Whether there is a GPU that PyTorch can use, found without the seconds that its import takes."""

import re
from importlib.util import find_spec
from pathlib import Path

from sam3_triton.gpus import claim_gpus, usable_gpus


def first_gpu() -> str | None:
    """The type of device 0, which is the one that plans are built on."""
    return next(map(str, usable_gpus()), None)


def cuda_obstacle() -> str:
    """Why PyTorch cannot run on a GPU here, or nothing if it can."""
    driver, package = claim_gpus(), find_spec("torch")
    if driver is None or not driver.gpus:
        fault = driver and driver.fault
        return f"no GPU can be used ({fault})" if fault else "no GPU is visible"
    if package is None or package.origin is None:
        return "PyTorch is not installed"
    source = Path(package.origin).with_name("version.py").read_text()
    built_for = re.search(r"""^cuda\b.*= *['"](\d+)""", source, re.MULTILINE)
    if built_for is None:
        return "this PyTorch was built without CUDA"
    if int(built_for[1]) > driver.cuda[0]:
        return f"this PyTorch needs CUDA {built_for[1]}, and the driver has {driver.cuda[0]}"
    return ""
