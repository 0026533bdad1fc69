"""Running a comparison in a process of its own.

That keeps transformers and a CUDA context out of the caller, and lets the reference have another
interpreter than the server, which needs NumPy 1.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import sam3_triton
from sam3_triton import errors
from sam3_triton.host.failures import ended
from sam3_triton.verify.report import Report

# This very copy of the package, without the packages that lie beside it.
_BOOTSTRAP = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("sam3_triton", sys.argv[1])
sys.modules["sam3_triton"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["sam3_triton"])
from sam3_triton.verify.worker import main
main(sys.argv[2])
"""


@dataclass(frozen=True)
class Job:
    deployment: dict[str, Any] | None = None
    url: str | None = None  # in place of a deployment
    reference: str | None = None
    device: str = "auto"  # of the reference, for a server
    images: Sequence[str] = ()
    phrases: Sequence[str] = ()
    answers: str | None = None  # a file to write the reference's answers to, comparing nothing


def reference_python() -> str:
    return os.environ.get("SAM3_REFERENCE_PYTHON") or sys.executable


def run(job: Job) -> Report:
    return Report.from_dict(work(job))


def work(job: Job) -> dict[str, Any]:
    python = reference_python()
    with tempfile.TemporaryDirectory(prefix="sam3-verify-") as folder:
        Path(folder, "job.json").write_text(json.dumps(asdict(job)))
        command = [python, "-P", "-c", _BOOTSTRAP, sam3_triton.__file__, folder]
        try:
            # It ends when its standard input closes, so it cannot outlive this process.
            worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=2)
        except OSError as error:
            raise errors.SetupError(
                f"cannot run {python} ({error.strerror}); SAM3_REFERENCE_PYTHON must name a Python "
                "that has torch and transformers"
            ) from None
        with worker:
            status = worker.wait()
        if not (path := Path(folder, "result.json")).exists():
            raise ended(f"the comparison with the reference, under {python},", status)
        result: dict[str, Any] = json.loads(path.read_text())
    if "error" in result:
        raise getattr(errors, result["error"], errors.Sam3Error)(result["message"])
    return result
