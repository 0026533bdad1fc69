"""PyTorch, transformers, ONNX Runtime, TensorRT and Triton: installed, and able to start."""

import shutil
from collections.abc import Iterator
from importlib.util import find_spec

from sam3_triton.artifacts.toolkit import IMAGE_TRTEXEC
from sam3_triton.doctor.findings import Finding, ask, ask_python
from sam3_triton.errors import SetupError
from sam3_triton.server.shared.installation import Installation
from sam3_triton.verify.process import reference_python

# So that a library is tried on the GPU that a server would use.
_CLAIM = "from sam3_triton.host.gpus import claim_gpus; claim_gpus()\n"
# An operation too: a build with no kernels for this GPU still calls it available.
_TORCH = """
import torch
answer = {"version": torch.__version__, "cuda": torch.version.cuda, "fault": ""}
try:
    (torch.ones(8, 8, device="cuda").half() @ torch.ones(8, 8, device="cuda").half()).sum().item()
except Exception as error:
    answer["fault"] = str(error).strip().splitlines()[0]
"""
_ONNX_RUNTIME = """
import onnxruntime
answer = [onnxruntime.__version__, onnxruntime.get_available_providers()]
"""
_ONNX_ON_GPU = "from sam3_triton.runners.onnx import gpu_obstacle; answer = gpu_obstacle()"
_BINDINGS = "import {0}; answer = {0}.__version__"
_BUILDER = (
    "import {0} as trt; trt.Builder(trt.Logger(trt.Logger.ERROR)).create_network(); answer = 1"
)
_TRANSFORMERS = "import transformers as t; t.Sam3Model; print(t.__version__)"
_TENSORRT_MODULES = ("tensorrt", "tensorrt_bindings", "tensorrt_rtx", "tensorrt_rtx_bindings")


def install(extra: str) -> str:
    return f'In a checkout of sam3-triton, run: pip install ".[{extra}]"'


def _lacking(name: str, extra: str, *modules: str) -> Finding | None:
    if missing := [module for module in modules if find_spec(module) is None]:
        return Finding(name, "failed", f"not installed: {', '.join(missing)}", install(extra))
    return None


def pytorch(has_gpu: bool) -> Iterator[Finding]:
    modules = ("torch", "safetensors", "tokenizers", "ftfy", "huggingface_hub")
    if lacking := _lacking("PyTorch", "torch", *modules):
        yield lacking
        return
    try:
        about = ask_python(_CLAIM + _TORCH)
    except RuntimeError as error:
        yield Finding("PyTorch", "failed", str(error), f"Install it afresh. {install('torch')}")
        return
    build = f"for CUDA {about['cuda']}" if about["cuda"] else "without CUDA"
    yield Finding("PyTorch", "ok", f"{about['version']}, built {build}")
    if has_gpu and about["fault"]:
        fix = "Install a newer driver, or a PyTorch that is built for this GPU and driver."
        yield Finding("PyTorch on the GPU", "failed", about["fault"], fix)
    elif has_gpu:
        yield Finding("PyTorch on the GPU", "ok", "multiplies in FP16")


def transformers() -> Finding:
    worked, text = ask(reference_python(), "-P", "-c", _TRANSFORMERS, timeout=180)
    if worked:
        return Finding("Reference", "ok", f"transformers {text.splitlines()[-1]}")
    fix = f"Without it, builds are compared with our own modules only. {install('build')}"
    return Finding("Reference", "warning", text, f"{fix}, or set SAM3_REFERENCE_PYTHON.")


def exporter() -> Finding:
    lacking = _lacking("ONNX export", "build", "torch", "onnx", "onnxscript")
    return lacking or Finding("ONNX export", "ok", "onnx and onnxscript are installed")


def onnx_runtime(has_gpu: bool) -> Iterator[Finding]:
    extra = "gpu" if has_gpu else "cpu"
    if lacking := _lacking("ONNX Runtime", extra, "onnxruntime"):
        yield lacking
        return
    afresh = f"Uninstall onnxruntime and onnxruntime-gpu, which clash. {install(extra)}"
    try:
        version, providers = ask_python(_ONNX_RUNTIME)
    except RuntimeError as error:
        yield Finding("ONNX Runtime", "failed", str(error), afresh)
        return
    names = ", ".join(name.removesuffix("ExecutionProvider") for name in providers)
    yield Finding("ONNX Runtime", "ok", f"{version}, with the providers {names}")
    if has_gpu and "CUDAExecutionProvider" in providers:
        yield _onnx_on_gpu()
    elif has_gpu:
        yield Finding("ONNX Runtime on the GPU", "failed", "no CUDA provider", afresh)


def _onnx_on_gpu() -> Finding:
    try:
        obstacle = ask_python(_CLAIM + _ONNX_ON_GPU)
    except RuntimeError as error:
        obstacle = str(error)
    if obstacle:
        fix = f"{install('gpu')}. If that build has no code for this GPU, use another runtime."
        return Finding("ONNX Runtime on the GPU", "failed", obstacle, fix)
    return Finding("ONNX Runtime on the GPU", "ok", "runs a graph")


def tensorrt() -> Iterator[Finding]:
    fix = f"{install('tensorrt')}, or use `just serve`, whose image has TensorRT."
    if (module := next(filter(find_spec, _TENSORRT_MODULES), None)) is None:
        yield Finding("TensorRT bindings", "failed", "not installed", fix)
        return
    try:
        version = ask_python(_BINDINGS.format(module))
    except RuntimeError as error:
        yield Finding("TensorRT bindings", "failed", f"{module} does not load: {error}", fix)
        return
    if "rtx" in module:
        detail = f"TensorRT-RTX {version}, whose plans only run on RTX cards, and not in Triton"
        yield Finding("TensorRT bindings", "warning", detail, fix)
    elif int(version.partition(".")[0]) < 10:
        yield Finding("TensorRT bindings", "failed", f"{version} is older than 10", fix)
        return
    else:
        yield Finding("TensorRT bindings", "ok", f"{module} {version}")
    try:
        ask_python(_CLAIM + _BUILDER.format(module))
    except RuntimeError as error:
        fix = "It needs a GPU that this TensorRT supports, and a driver as new as its CUDA."
        yield Finding("TensorRT builder", "failed", f"does not start: {error}", fix)
    else:
        yield Finding("TensorRT builder", "ok", "starts")


def trtexec() -> Finding:
    program = shutil.which("trtexec") or shutil.which(IMAGE_TRTEXEC)
    worked, text = ask(program, "--help") if program else (False, "not found")
    if program and worked:
        return Finding("trtexec", "ok", program)
    fix = "Only needed without the bindings. It comes with TensorRT, and in the Triton image."
    return Finding("trtexec", "warning", text, fix)


def triton() -> Iterator[Finding]:
    if lacking := _lacking("Triton", "server", "fastapi", "uvicorn", "psutil", "prometheus_client"):
        yield lacking
        return
    try:
        found = Installation.find()
    except SetupError as error:
        yield Finding("Triton", "failed", "cannot start here", f"{error}.")
        return
    python = f"Python {found.python.version} and NumPy {found.python.numpy}"
    yield Finding("Triton", "ok", f"{found.version} {found.executable}, with {python}".lstrip())
    if found.has_tensorrt:
        yield Finding("Triton's TensorRT backend", "ok", "present")
    else:
        fix = "`just serve` runs NVIDIA's Triton image, which has it."
        yield Finding("Triton's TensorRT backend", "failed", "this Triton has none", fix)
