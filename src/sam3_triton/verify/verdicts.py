"""Reports kept between starts, under a key of everything that could change them."""

import hashlib
import json
import os
import platform
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sam3_triton.artifacts.manifest import WHOLE, answers_beside
from sam3_triton.deployment import Deployment
from sam3_triton.host.cache import cache_dir
from sam3_triton.host.compiler import compiler_fault
from sam3_triton.host.files import digest, installed_version
from sam3_triton.host.gpus import claim_gpus
from sam3_triton.outputs import write_text
from sam3_triton.verify.process import reference_python
from sam3_triton.verify.report import Report

_SOURCES = (
    "contract.py",
    "tracker_rules.py",
    "network/*.py",
    "kernels/*.py",
    "kernels/*.cu",
    "runners/**/*.py",
    "pipeline/**/*.py",
    "streams/*.py",
    "export/*.py",
    "verify/*.py",
)
_LIBRARIES = (
    "torch",
    "triton",
    "transformers",
    "tokenizers",
    "pillow",
    "scikit-image",  # brings the photographs
    "nvidia-cublas",
    "nvidia-cudnn-cu13",
    "onnxruntime",
    "onnxruntime-gpu",
    "tensorrt-cu12-bindings",
    "tensorrt-cu13-bindings",
    "tensorrt-rtx-cu13-bindings",
    "tensorrt",
)
_SETTINGS = (
    "TRT_VERSION",
    "NVIDIA_TF32_OVERRIDE",
    "SAM3_KERNELS",
    "SAM3_WORKSPACE_MB",
    "TRITON_PTXAS_PATH",
    "TRITON_PTXAS_BLACKWELL_PATH",
)


def place(deployment: Deployment) -> Path:
    key = json.dumps(ingredients(deployment), sort_keys=True)
    return cache_dir("verdicts", hashlib.sha256(key.encode()).hexdigest()[:24] + ".json")


def ingredients(deployment: Deployment) -> dict[str, Any]:
    model = asdict(deployment)
    # The fingerprint stands for the weights, wherever they lie and whatever they are called.
    del model["verdict"], model["tokenizer"], model["spec"]["name"]
    model["weights"] = bool(deployment.weights)
    files = [Path(file) for file in (*deployment.files.values(), *deployment.plugins)]
    # An ONNX file may keep its weights beside it.
    files += [data for file in files for data in file.parent.glob(f"{file.name}?data")]
    answers = answers_beside(deployment)
    return circumstances(deployment.device == "cuda") | {
        "model": model,
        "tokenizer": WHOLE not in deployment.files and digest(Path(deployment.tokenizer)),
        "answers": not deployment.weights and answers.exists() and digest(answers),
        "files": [(s.st_size, s.st_mtime_ns) for s in map(os.stat, filter(Path.exists, files))],
    }


def circumstances(on_gpu: bool) -> dict[str, Any]:
    """All but the model that decides how a build turns out."""
    driver, root = claim_gpus() if on_gpu else None, Path(__file__).parents[1]
    return {
        "machine": [platform.machine(), driver and asdict(driver)],
        "libraries": {name: installed_version(name) for name in _LIBRARIES},
        "pythons": [reference_python(), platform.python_version()],
        "settings": {name: os.environ.get(name) for name in _SETTINGS},
        "compiler": driver and not compiler_fault(),  # without one, no kernel of ours runs
        "source": digest(*sorted(path for pattern in _SOURCES for path in root.glob(pattern))),
    }


def load(path: Path) -> Report | None:
    try:
        return Report.from_dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, KeyError, TypeError):
        return None


def save(path: Path, report: Report) -> None:
    write_text(path, json.dumps(report.to_dict(), indent=1))
