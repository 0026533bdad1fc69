"""Finding TensorRT, which goes by several names. Nothing here creates a CUDA context."""

import ctypes
import logging
import re
import shutil
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from sam3_triton.errors import SetupError

log = logging.getLogger(__name__)

IMAGE_TRTEXEC = "/usr/src/tensorrt/bin/trtexec"  # where NVIDIA's containers keep it


@dataclass(frozen=True)
class Toolkit:
    version: str
    module: str = ""  # the Python bindings, which both build and run plans
    trtexec: str = ""  # without them, this program builds

    @property
    def rtx(self) -> bool:
        """TensorRT-RTX builds without a GPU, for all RTX cards. Triton cannot load its plans."""
        return "rtx" in self.module

    @property
    def major(self) -> int:
        return int(self.version.split(".")[0])

    def __str__(self) -> str:
        return f"TensorRT{'-RTX' * self.rtx} {self.version}"


def find_toolkit() -> Toolkit:
    """TensorRT's bindings, else its trtexec, else TensorRT-RTX."""
    found = (
        _bindings("tensorrt", "tensorrt_bindings")
        or _trtexec()
        or _bindings("tensorrt_rtx", "tensorrt_rtx_bindings")
    )
    if found is None:
        raise SetupError(
            "TensorRT is not installed: there are no Python bindings, and no trtexec on the PATH. "
            'In a checkout of sam3-triton, run: pip install ".[tensorrt]"'
        )
    if not found.rtx and found.major < 10:
        raise SetupError(f"{found} is too old: install version 10 or 11")
    return found


def load_bindings(toolkit: Toolkit, plugins: Iterable[str] = ()) -> tuple[Any, Any]:
    """The module and its logger, with the standard plugins and these ones registered."""
    trt, logger = _module_and_logger(toolkit.module)
    for plugin in plugins:
        try:  # as Triton loads them: a library registers its own plugins
            ctypes.CDLL(plugin, mode=ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise SetupError(f"cannot load the plugin {plugin}: {error}") from None
    return trt, logger


@cache  # TensorRT keeps the first logger that it is given, for the life of the process
def _module_and_logger(name: str) -> tuple[Any, Any]:
    trt = import_module(name)

    class Logger(trt.ILogger):  # type: ignore[name-defined]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.errors.append(message)
            # The parser notes each INT64 input, which the contract has on purpose.
            elif severity == trt.ILogger.Severity.WARNING and "Int64 binding" not in message:
                log.warning("TensorRT: %s", message)

        def take_errors(self) -> str:
            errors, self.errors = self.errors, []
            return "".join(f"\n  {error}" for error in dict.fromkeys(errors))

    logger = Logger()
    trt.init_libnvinfer_plugins(logger, "")
    return trt, logger


def _bindings(*names: str) -> Toolkit | None:
    for name in filter(find_spec, names):
        try:
            version = import_module(name).__version__
        except (ImportError, OSError, AttributeError) as error:
            log.warning("%s is installed but does not load: %s", name, error)
        else:
            return Toolkit(version.split(".post")[0], module=name)
    return None


def _trtexec() -> Toolkit | None:
    if (program := shutil.which("trtexec") or shutil.which(IMAGE_TRTEXEC)) is None:
        return None
    shown = subprocess.run([program, "--help"], capture_output=True, text=True, errors="replace")
    banner = re.search(r"\[TensorRT v(\d+)\](?: \[b(\d+)\])?", shown.stdout)
    if banner is None:
        log.warning("%s does not run: %s", program, shown.stderr.strip()[-300:])
        return None
    number = int(banner[1])  # 101601 is 10.16.1; before version 10 the minor had one digit
    major, rest = divmod(number, 10000 if number >= 100000 else 1000)
    parts = [major, *divmod(rest, 100), *filter(None, [banner[2]])]
    return Toolkit(".".join(map(str, parts)), trtexec=program)
