"""What a stage takes and gives when it is a Triton model. Needs no torch until it is used."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tritonclient.grpc import model_config_pb2

from sam3_triton.errors import InvalidInput

if TYPE_CHECKING:
    from torch import Tensor

TRITON_TYPES = {
    "bool": model_config_pb2.TYPE_BOOL,
    "uint8": model_config_pb2.TYPE_UINT8,
    "int32": model_config_pb2.TYPE_INT32,
    "int64": model_config_pb2.TYPE_INT64,
    "float16": model_config_pb2.TYPE_FP16,
    "bfloat16": model_config_pb2.TYPE_BF16,
    "float32": model_config_pb2.TYPE_FP32,
    "object": model_config_pb2.TYPE_STRING,
}
_TYPE_NAMES = {number: name for name, number in TRITON_TYPES.items()}
_RANKS = "mask_ranks"


@dataclass(frozen=True)
class Signature:
    inputs: dict[str, str]  # each tensor's type, by torch's name for it
    outputs: dict[str, str]

    @classmethod
    def of(cls, config: Any) -> "Signature":
        """From a model's configuration."""
        return cls(
            {tensor.name: _TYPE_NAMES[tensor.data_type] for tensor in config.input},
            {tensor.name: _TYPE_NAMES[tensor.data_type] for tensor in config.output},
        )

    def call(
        self, inputs: "Mapping[str, Tensor]", outputs: Sequence[str] | None, queries: int
    ) -> "tuple[dict[str, Tensor], list[str]]":
        """The inputs as the model wants them, and the outputs to ask it for."""
        import torch

        wanted = list(outputs or self.outputs)
        if "semantic_seg" in wanted and "semantic_seg" not in self.outputs:
            raise InvalidInput("this model's files have no semantic mask: ask without --semantic")
        if _RANKS in self.inputs and _RANKS not in inputs:
            # A plan has no optional inputs, and paints masks whether they are fetched or not.
            inputs = {**inputs, _RANKS: torch.arange(queries if "pred_masks" in wanted else 1)}
        return typed(inputs, self.inputs), wanted


def typed(tensors: "Mapping[str, Tensor]", types: Mapping[str, str]) -> "dict[str, Tensor]":
    """Dense and in C order. Through a flat view, so that axes of size 1 get plain strides too."""
    import torch

    return {
        name: tensor.to(getattr(torch, types[name])).contiguous().view(-1).view(tensor.shape)
        for name, tensor in tensors.items()
    }
