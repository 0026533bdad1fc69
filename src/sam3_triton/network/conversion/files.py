"""The tensors of a safetensors or PyTorch file. They are mapped, and read only when used."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from sam3_triton.errors import CheckpointError
from sam3_triton.network.sources import MAPPED_BYTES

_CONTAINERS = ("model", "state_dict", "model_state_dict", "module")
_ZIP, _PICKLE = b"PK\3\4", b"\x80"
_AGAIN = "If nothing is still writing it, copy or download it again"
# Trainers keep their metrics and arguments in these. No tensor needs them, so none is built.
_PASSED_OVER = (
    *(f"numpy.{x}core.multiarray.{name}" for x in ("", "_") for name in ("scalar", "_reconstruct")),
    "numpy.dtype",
    "numpy.ndarray",
    "argparse.Namespace",
)


class _Nothing:
    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def read_tensors(path: Path) -> dict[str, Tensor]:
    """The content decides how it is read, and not the name."""
    with path.open("rb") as file:
        start = file.read(32)
    if start[8:9] == b"{":
        try:
            return load_file(path)
        except SafetensorError as error:
            raise CheckpointError(
                f"cannot read {path}, which is cut off or damaged ({error}). {_AGAIN}"
            ) from None
    if start.startswith((_ZIP, _PICKLE)):
        zipped = start.startswith(_ZIP)
        content = _unpickle(path, zipped and path.stat().st_size > MAPPED_BYTES)
        if zipped:
            _check_sums(path)
        return _weights(content, path)
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is only a pointer to the weights: run `git lfs pull`")
    what = "is neither a PyTorch file nor safetensors" if start else "is empty"
    raise CheckpointError(f"{path} {what}")


def _unpickle(path: Path, mapped: bool) -> Any:
    stand_ins: list[Any] = [(_Nothing, name) for name in _PASSED_OVER]
    try:
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings(action="ignore"):
            return torch.load(path, "cpu", weights_only=True, mmap=mapped)
    except MemoryError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        named = re.search(r"GLOBAL (\S+)", str(error))
        if named and isinstance(error, pickle.UnpicklingError):
            raise CheckpointError(
                f"{path} names {named[1]}, and loading that could run any code, so it is refused. "
                "Where the file was made, save the model's state_dict() alone"
            ) from None
        if "TorchScript" in str(error):
            raise CheckpointError(f"{path} is a TorchScript program, not weights") from None
        raise CheckpointError(
            f"cannot read {path}, which is cut off, damaged or not a PyTorch file of weights. "
            + _AGAIN
        ) from None


def _check_sums(path: Path) -> None:
    """PyTorch writes checksums, and never reads them. It writes zeros if it is told not to."""
    try:
        with zipfile.ZipFile(path) as archive:
            damaged = any(entry.CRC for entry in archive.infolist()) and archive.testzip()
    except (zipfile.BadZipFile, EOFError):
        damaged = "its index"
    if damaged:
        raise CheckpointError(f"cannot read {path}, which is damaged in {damaged}. {_AGAIN}")


def _weights(content: Any, path: Path) -> dict[str, Tensor]:
    if isinstance(content, Mapping):
        inner = (content[key] for key in _CONTAINERS if isinstance(content.get(key), Mapping))
        items = next(inner, content).items()
        if tensors := {str(key): x.detach() for key, x in items if isinstance(x, Tensor)}:
            return tensors
    raise CheckpointError(f"{path} holds no model: no tensors by name, alone or under 'model'")
