"""Comparisons, each in a process of its own.

That keeps transformers and a CUDA context out of the caller, and lets the reference have another
interpreter than the server, which needs NumPy 1.
"""

import os
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from sam3_triton import images
from sam3_triton.artifacts.manifest import WHOLE
from sam3_triton.deployment import Deployment
from sam3_triton.errors import SetupError
from sam3_triton.host.child import run_in_child
from sam3_triton.verify.report import Report
from sam3_triton.verify.samples import own_samples

T = TypeVar("T")


def reference_python() -> str:
    return os.environ.get("SAM3_REFERENCE_PYTHON") or sys.executable


def check(
    model: Deployment | str,
    reference: str | None = None,
    paths: Sequence[str] = (),
    phrases: Sequence[str] = (),
    device: str = "auto",
) -> Report:
    """`model` may be a server's address, and `device` is then where the reference runs."""
    return _apart(_check, model, reference, paths, phrases, device)


def write_answers(path: Path, model: Deployment, phrases: Sequence[str]) -> None:
    _apart(_write_answers, path, model, phrases)


def _apart(function: Callable[..., T], *arguments: Any) -> T:
    if not shutil.which(python := reference_python()):
        raise SetupError(
            f"cannot run {python}; SAM3_REFERENCE_PYTHON must name a Python "
            "that has torch and transformers"
        )
    doing = f"the comparison with the reference, under {python},"
    return run_in_child(doing, function, *arguments, python=python)


def _check(
    model: Deployment | str,
    reference: str | None,
    paths: Sequence[str],
    phrases: Sequence[str],
    device: str,
) -> Report:
    from sam3_triton.verify import compare, whole

    images.lift_pillow_limit()
    samples = own_samples(paths, phrases) if paths else []
    if isinstance(model, str):
        return compare.verify_server(model, samples, reference, device)
    if WHOLE in model.files:
        return whole.verify_whole(model)
    return compare.verify_deployment(model, samples, reference)


def _write_answers(path: Path, model: Deployment, phrases: Sequence[str]) -> None:
    from sam3_triton.verify import compare

    compare.store_answers(path, model, phrases)
