"""TensorRT plans in this process, working in place on PyTorch's memory."""

import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from sam3_triton.artifacts.tensors import stage_tensors
from sam3_triton.artifacts.toolkit import find_toolkit, load_bindings
from sam3_triton.deployment import Deployment
from sam3_triton.errors import ServerError, SetupError
from sam3_triton.runners.base import Runner, Tensors, current_device
from sam3_triton.runners.buffers import buffers_for, few_tracks_at_a_time


class TensorRTRunner(Runner):
    def __init__(self, deployment: Deployment, stages: Sequence[str]) -> None:
        toolkit = find_toolkit()
        if not toolkit.module:
            raise SetupError(
                "running plans without Triton needs TensorRT's Python bindings, and there is only "
                f"trtexec. Run: pip install tensorrt-cu13-bindings=={toolkit.version}"
            )
        trt, self._logger = load_bindings(toolkit, deployment.plugins)
        self.device = current_device(deployment.device)
        self._spec = deployment.spec
        self._tensors = {stage: stage_tensors(deployment, stage) for stage in stages}
        # A context's scratch memory serves one call at a time, so all calls queue on one stream.
        self._stream, self._lock = torch.cuda.Stream(self.device), threading.Lock()
        self._runtime = trt.Runtime(self._logger)
        self._engines, self._contexts = {}, {}
        for stage in stages:
            path = Path(deployment.files[stage])
            engine = self._runtime.deserialize_cuda_engine(path.read_bytes())
            context = None if engine is None else engine.create_execution_context()
            if context is None:
                raise SetupError(f"{toolkit} cannot load {path}:{self._logger.take_errors()}")
            self._engines[stage], self._contexts[stage] = engine, context

    @few_tracks_at_a_time
    def run(
        self, stage: str, inputs: Mapping[str, Tensor], outputs: Sequence[str] | None = None
    ) -> Tensors:
        tensors, context = self._tensors[stage], self._contexts[stage]
        given, results = buffers_for(tensors, self._spec, inputs, outputs, self.device)
        # TensorRT wants addresses in steps of 256 bytes, which a slice of a batch may miss.
        given = {name: x.clone() if x.data_ptr() % 256 else x for name, x in given.items()}
        with self._lock, torch.cuda.device(self.device):
            caller = torch.cuda.current_stream()
            self._stream.wait_stream(caller)
            started = (
                all(context.set_input_shape(name, tuple(x.shape)) for name, x in given.items())
                and self._has_shapes(stage, results)
                and all(
                    context.set_tensor_address(name, x.data_ptr())
                    for name, x in (given | results).items()
                )
                and context.execute_async_v3(self._stream.cuda_stream)
            )
            caller.wait_stream(self._stream)
            if not started:
                raise ServerError(f"TensorRT could not run {stage}:{self._logger.take_errors()}")
        return {name: results[name] for name in (*tensors.output_names, *(outputs or ()))}

    def _has_shapes(self, stage: str, results: Tensors) -> bool:
        """TensorRT would write past the end of a buffer that is too small."""
        for name, buffer in results.items():
            if (shape := tuple(self._contexts[stage].get_tensor_shape(name))) != buffer.shape:
                self._logger.errors.append(f"{name} has shape {shape}, not {tuple(buffer.shape)}")
                return False
        return True
