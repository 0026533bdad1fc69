"""One stage as a Triton model of its own, in PyTorch or ONNX Runtime."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import triton_python_backend_utils as pb_utils
from torch import Tensor

from sam3_triton.contract import axis_ranges, stage_specs
from sam3_triton.errors import InvalidInput
from sam3_triton.runners import bls, open_runner
from sam3_triton.runners.buffers import typed
from sam3_triton.server.models import instance
from sam3_triton.server.models.metrics import Metrics

log = logging.getLogger(__name__)


class TritonPythonModel:
    def initialize(self, arguments: Mapping[str, str]) -> None:
        settings, self._device = instance.set_up(arguments)
        deployment, self._stage = settings.deployment, arguments["model_name"]
        self._spec = stage_specs(deployment.spec)[self._stage]
        self._ranges = axis_ranges(deployment.spec, deployment.max_batch)
        self._types = settings.stages[self._stage].outputs
        self._runner = open_runner(deployment, [self._stage])
        self._metrics = Metrics()

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        if self._spec.batched and len(requests) > 1:
            try:
                return self._answer(requests)
            except Exception:
                log.info("%s: a batch failed; running its requests one by one", self._stage)
        return [self._answer_alone(request) for request in requests]

    def _answer_alone(self, request: Any) -> Any:
        try:
            return self._answer([request])[0]
        except InvalidInput as error:
            failure = pb_utils.TritonError(str(error), pb_utils.TritonError.INVALID_ARG)
        except Exception as error:
            log.exception("%s failed", self._stage)
            failure = pb_utils.TritonError(f"{type(error).__name__}: {error}".partition("\n")[0])
        return pb_utils.InferenceResponse(error=failure)

    def _answer(self, requests: Sequence[Any]) -> list[Any]:
        given = [bls.borrow(request.inputs()) for request in requests]
        for inputs in given:
            self._check(inputs)
            for tensor in inputs.values():
                self._metrics.received(tensor)
        wanted = [list(request.requested_output_names() or self._types) for request in requests]
        names = [name for name in self._types if any(name in each for each in wanted)]
        if len(requests) == 1:
            parts = [self._runner.run(self._stage, given[0], names)]
        else:
            joined = {
                name: torch.cat([inputs[name].to(self._device) for inputs in given])
                for name in given[0]
            }
            outputs = self._runner.run(self._stage, joined, names)
            sizes = [len(next(iter(inputs.values()))) for inputs in given]
            pieces = zip(*(outputs[name].split(sizes) for name in names), strict=True)
            parts = [dict(zip(names, piece, strict=True)) for piece in pieces]
        return [
            pb_utils.InferenceResponse(
                bls.to_triton(typed(part, {name: self._types[name] for name in own}), self._device)
            )
            for part, own in zip(parts, wanted, strict=True)
        ]

    def _check(self, inputs: Mapping[str, Tensor]) -> None:
        """Triton checks the fixed sizes. Anyone may call a stage, so check the others."""
        sizes: dict[str, int] = {}
        for spec in self._spec.inputs:
            shape = inputs[spec.name].shape if spec.name in inputs else ()
            for axis, size in zip(spec.dims, shape, strict=False):
                if isinstance(axis, str):
                    least, most = self._ranges[axis].min, self._ranges[axis].max
                    if not least <= size <= most:
                        raise InvalidInput(
                            f"{spec.name} has {size} {axis}; it must have from {least} to {most}"
                        )
                    if sizes.setdefault(axis, size) != size:
                        raise InvalidInput(
                            f"{spec.name} has {size} {axis}, and another input has {sizes[axis]}"
                        )
            if spec.picks and shape:
                indexes, count = inputs[spec.name].tolist(), self._ranges[str(spec.dims[0])].max
                if not 0 <= min(indexes) <= max(indexes) < count:
                    raise InvalidInput(f"{spec.name} must be from 0 to {count - 1}")
