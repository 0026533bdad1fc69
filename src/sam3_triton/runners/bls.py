"""The stages as Triton models, called from inside another model (business logic scripting)."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import triton_python_backend_utils as pb_utils
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from sam3_triton.artifacts.configs import Signature
from sam3_triton.contract import ModelSpec
from sam3_triton.errors import ServerError
from sam3_triton.runners.base import Runner, settle
from sam3_triton.runners.buffers import call_of, few_tracks_at_a_time


class BlsRunner(Runner):
    def __init__(
        self,
        signatures: Mapping[str, Signature],
        spec: ModelSpec,
        device: torch.device,
        on_receive: Callable[[Tensor], None],
        calling: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.device = device
        self._signatures = signatures
        self._spec = spec
        self._on_receive, self._calling = on_receive, calling
        on_gpu = device.type == "cuda"
        self._memory = pb_utils.PreferredMemory(
            pb_utils.TRITONSERVER_MEMORY_GPU if on_gpu else pb_utils.TRITONSERVER_MEMORY_CPU,
            device.index or 0,
        )

    @few_tracks_at_a_time
    def run(
        self, stage: str, inputs: Mapping[str, Tensor], outputs: Sequence[str] | None = None
    ) -> dict[str, Tensor]:
        given, wanted = call_of(stage, self._signatures[stage], self._spec, inputs, outputs)
        request = pb_utils.InferenceRequest(
            model_name=stage,
            inputs=to_triton(given, self.device),
            requested_output_names=wanted,
            preferred_memory=self._memory,
        )
        with self._calling():
            response = request.exec()
        if response.has_error():
            raise ServerError(f"{stage}: {response.error().message()}")
        results = {}
        for name, tensor in borrow(response.output_tensors()).items():
            self._on_receive(tensor)
            # Copied, or cached features would hold on to Triton's small memory pool.
            results[name] = tensor.to(self.device, copy=True)
        settle(self.device)
        return results


def borrow(tensors: Sequence[Any]) -> dict[str, Tensor]:
    """Views of Triton's memory, which it reuses once the request or response is gone."""
    return {tensor.name(): torch.from_dlpack(tensor.to_dlpack()) for tensor in tensors}


def to_triton(tensors: Mapping[str, Tensor], device: torch.device) -> list[Any]:
    settle(device)
    return [
        pb_utils.Tensor.from_dlpack(name, to_dlpack(tensor)) for name, tensor in tensors.items()
    ]
