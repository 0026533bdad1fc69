"""Model repositories: the one that `sam3 serve` runs, and one for a stock tritonserver."""

import hashlib
import os
import re
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sam3_triton.artifacts import configs
from sam3_triton.artifacts.configs import Signature
from sam3_triton.contract import PIPELINE, STAGES, TRACK, TRACKER, ModelSpec
from sam3_triton.deployment import Deployment
from sam3_triton.errors import InvalidInput
from sam3_triton.host.cache import build_once, cache_dir
from sam3_triton.network.config import BackboneConfig
from sam3_triton.outputs import put_in_place, write_text
from sam3_triton.server.shared import settings
from sam3_triton.server.shared.options import ServeOptions

STUB = "triton_python_backend_stub"
_TOKENIZER = "tokenizer.json"
_MODEL = '''"""Written by sam3-triton, which must be installed where Triton's Python finds it."""

from sam3_triton.server.models.{module} import TritonPythonModel

__all__ = ["TritonPythonModel"]
'''
_LAZY_MODEL = '''"""Written by sam3-triton. Nothing loads until the first stream."""


class TritonPythonModel:
    def initialize(self, arguments):
        self._arguments, self._model = arguments, None

    def execute(self, requests):
        if self._model is None:
            from sam3_triton.server.models import {module}

            model = {module}.TritonPythonModel()
            model.initialize(self._arguments)
            self._model = model
        return self._model.execute(requests)

    def finalize(self):
        if self._model:
            self._model.finalize()
'''
# Triton runs a model's own stub if it has one. Ours gives back the GPUs that tritonserver
# itself may not see, then becomes the real stub, which ignores PYTHONPATH. That one imports
# from the current folder first, so it starts away from the user's scripts, and goes back later.
_STUB = """#!/bin/sh
export CUDA_VISIBLE_DEVICES="$SAM3_GPUS" SAM3_CWD="$PWD"
cd "${0%/*}"
exec "$SAM3_STUB" "$@"
"""
_PATH = """import json, os, sys

sys.path[:] = [path for path in sys.path if path]
sys.path += [path for path in json.loads(os.environ["SAM3_SYS_PATH"]) if path not in sys.path]
if os.path.isdir(os.environ.get("SAM3_CWD", "")):
    os.chdir(os.environ["SAM3_CWD"])
"""


def generate(deployment: Deployment, options: ServeOptions, hidden_gpus: int = 0) -> Path:
    """The repository for `sam3 serve`, in the cache, named after all that is in it."""
    texts = _texts(deployment, options, hidden_gpus)
    for name in [name for name in texts if name.endswith("/model.py")]:
        texts[name] = _PATH + texts[name]
        texts[f"{name.partition('/')[0]}/{STUB}"] = _STUB
    digest = hashlib.sha256(repr(sorted(texts.items())).encode()).hexdigest()[:16]
    label = re.sub(r"\W+", "-", Path(deployment.spec.name).name)[:40]

    def build(folder: Path) -> None:
        _write(folder, texts)
        for plan, source in _plans(folder, deployment).items():
            plan.symlink_to(source)

    name = f"{label}-{deployment.runtime}-{digest}"
    folder = build_once(cache_dir("repositories", name), build)
    for stub in folder.glob(f"*/{STUB}"):
        if ~stub.stat().st_mode & 0o500:  # Triton leaves one that once failed unreadable
            stub.chmod(0o755)
    return folder


def fill(folder: Path, deployment: Deployment) -> None:
    """Make `folder` a repository of these plans that can be moved, for a stock tritonserver."""
    if deployment.runtime != "tensorrt":
        raise InvalidInput("a stock repository holds TensorRT plans; `sam3 serve` runs the others")
    _write(folder, texts := stock_texts(deployment))
    models = {name.partition("/")[0] for name in texts}
    for model in {*STAGES, TRACKER} - models:
        _retire(folder / model)
    tokenizer = {
        folder / model / "1" / _TOKENIZER: Path(deployment.tokenizer)
        for model in models & {PIPELINE, TRACKER}
    }
    for target, source in (_plans(folder, deployment) | tokenizer).items():
        if not (target.exists() and target.samefile(source)):
            partial = target.with_suffix(".partial")
            partial.unlink(missing_ok=True)
            try:
                os.link(source.resolve(), partial)
            except OSError:
                shutil.copyfile(source, partial)
            put_in_place(partial, target)


def stock_texts(deployment: Deployment | None = None) -> dict[str, str]:
    """The text files of a stock repository. By default, those of the committed one."""
    spec = ModelSpec(backbone_width=BackboneConfig.hidden_size)
    full_size = Deployment("tensorrt", spec, "cuda", dict.fromkeys(STAGES, "fp16"), "")
    return _texts(deployment or full_size, ServeOptions(), portable=True)


def _texts(
    deployment: Deployment, options: ServeOptions, hidden_gpus: int = 0, portable: bool = False
) -> dict[str, str]:
    is_plan = deployment.runtime == "tensorrt"
    describe = configs.stage_config if is_plan else configs.python_stage_config
    models = deployment.stages if options.uses_bls(deployment) else ()
    stages = {stage: describe(deployment, stage) for stage in models}
    fronts = {PIPELINE: configs.pipeline_config(deployment, bool(stages), hidden_gpus)}
    if TRACK in deployment.tasks:
        fronts[TRACKER] = configs.tracker_config(deployment, options.stream_timeout, hidden_gpus)
    if portable:
        deployment = replace(deployment, tokenizer=_TOKENIZER, weights="", files={}, plugins=())
    told = settings.Settings(
        deployment,
        {stage: Signature.of(config) for stage, config in stages.items()},
        options.limits,
        options.image_cache_mb,
        options.workers(deployment),
        options.clicked_images,
        options.stream_timeout,
    )
    texts = {}
    for name, config in (stages | fronts).items():
        texts[f"{name}/config.pbtxt"] = configs.to_text(config)
        if config.backend == "python":
            code = _LAZY_MODEL if name == TRACKER else _MODEL
            texts[f"{name}/1/model.py"] = code.format(module=name if name in fronts else "stage")
            texts[f"{name}/1/{settings.FILE}"] = told.to_json()
    return texts


def _plans(folder: Path, deployment: Deployment) -> dict[Path, Path]:
    stages = deployment.stages if deployment.runtime == "tensorrt" else ()
    return {folder / stage / "1" / "model.plan": Path(deployment.files[stage]) for stage in stages}


def _retire(model: Path) -> None:
    """Triton would not start with a stage that has no plan, and would load another model's."""
    (model / "config.pbtxt").unlink(missing_ok=True)
    for name in ("model.plan", "model.py", settings.FILE, _TOKENIZER):
        (model / "1" / name).unlink(missing_ok=True)
    shutil.rmtree(model / "1" / "__pycache__", ignore_errors=True)
    for path in (model / "1", model):
        with suppress(OSError):  # whatever else is in it stays
            path.rmdir()


def _write(folder: Path, texts: dict[str, str]) -> None:
    for name, text in texts.items():
        (folder / name.partition("/")[0] / "1").mkdir(parents=True, exist_ok=True)
        write_text(folder / name, text)


if __name__ == "__main__":  # in a checkout, after a change to the contract
    _write(Path("model_repository"), stock_texts())
