"""The exported stages in ONNX Runtime, which works in place on PyTorch's memory."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnxruntime.datasets import get_example
from torch import Tensor

from sam3_triton.artifacts.tensors import stage_tensors
from sam3_triton.deployment import Deployment
from sam3_triton.errors import CheckpointError, SetupError
from sam3_triton.runners.base import Runner, Tensors, current_device
from sam3_triton.runners.buffers import buffers_for, in_slices

CUDA = "CUDAExecutionProvider"
# ONNX Runtime keeps the whole matrix of attention between image tokens: at full size, 1.7 GB for
# each image. Large batches go through in slices, so that memory does not grow with them.
ATTENTION_ENTRIES = 1 << 25  # for each head


class OnnxRunner(Runner):
    def __init__(self, deployment: Deployment, stages: Sequence[str]) -> None:
        self.device = current_device(deployment.device)
        if self.device.type == "cuda" and (obstacle := gpu_obstacle(self.device.index)):
            raise SetupError(f"{obstacle}. Use --runtime torch or tensorrt, or --device cpu")
        self._spec = deployment.spec
        self._tensors = {stage: stage_tensors(deployment, stage) for stage in stages}
        self._sessions = {stage: _open(deployment.files[stage], self.device) for stage in stages}

    def run(
        self, stage: str, inputs: Mapping[str, Tensor], outputs: Sequence[str] | None = None
    ) -> Tensors:
        run = partial(self._run, stage, outputs)
        if not self._tensors[stage].attends_to_image:
            return run(inputs)
        return in_slices(run, stage, inputs, max(1, ATTENTION_ENTRIES // self._spec.grid**4))

    def _run(
        self, stage: str, wanted: Sequence[str] | None, given: Mapping[str, Tensor]
    ) -> Tensors:
        session, tensors = self._sessions[stage], self._tensors[stage]
        inputs, outputs = buffers_for(tensors, self._spec, given, wanted, self.device)
        binding = session.io_binding()
        for bind, specs, buffers in (
            (binding.bind_input, tensors.inputs, inputs),
            (binding.bind_output, tensors.outputs, outputs),
        ):
            for spec in specs:
                buffer = buffers[spec.name]
                place = (self.device.type, self.device.index or 0)
                bind(spec.name, *place, np.dtype(spec.dtype), list(buffer.shape), buffer.data_ptr())
        if self.device.type == "cuda":  # ONNX Runtime has its own stream, and waits for it
            torch.cuda.current_stream(self.device).synchronize()
        session.run_with_iobinding(binding)
        return {name: outputs[name] for name in (*tensors.output_names, *(wanted or ()))}


@cache
def gpu_obstacle(index: int = 0) -> str:
    """Why ONNX Runtime cannot use this GPU, or nothing.

    Only a run tells: a build with no code for the GPU still offers CUDA, and loads a model.
    """
    try:
        session = _session(get_example("sigmoid.onnx"), torch.device("cuda", index))
        session.run(None, {"x": np.zeros((3, 4, 5), np.float32)})
    except Exception as error:  # its errors share no base class
        return f"ONNX Runtime {onnxruntime.__version__} cannot run on this GPU: {error}"
    return ""


def _open(path: str, device: torch.device) -> Any:
    try:
        return _session(path, device)
    except Exception as error:
        raise CheckpointError(f"ONNX Runtime cannot load {path}: {error}") from None


def _session(path: str, device: torch.device) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # else it warns that an input has a default
    options.intra_op_num_threads = torch.get_num_threads()
    # The sessions take turns: threads that spin after a run would slow the next one.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers: list[Any] = ["CPUExecutionProvider"]
    if device.type == "cuda":
        cuda = {"device_id": device.index, "use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}
        providers.insert(0, (CUDA, cuda))
    session = onnxruntime.InferenceSession(path, options, providers, enable_fallback=False)
    if device.type == "cuda" and CUDA not in session.get_providers():
        raise SetupError(
            "its CUDA provider did not start; onnxruntime-gpu must be built for PyTorch's CUDA, "
            f"{torch.version.cuda}"
        )
    return session
