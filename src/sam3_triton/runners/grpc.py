"""The stages of a running server (`--split`, or TensorRT), called one by one over gRPC."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from sam3_triton.artifacts.signature import Signature
from sam3_triton.client.address import Address
from sam3_triton.client.clients import DEFAULT_URL
from sam3_triton.client.grpc import GrpcTransport
from sam3_triton.contract import DECODER, STAGES, TEXT, VISION, ModelSpec
from sam3_triton.errors import InvalidInput, ServerError
from sam3_triton.host import keys


class GrpcModels:
    """Features cross the network twice, so this is for study and checks, not for speed."""

    device = torch.device("cpu")
    _queries = 0

    def __init__(self, url: str, names: Sequence[str], timeout: float = 120.0) -> None:
        address = Address.parse(url)
        if address.is_http:
            raise InvalidInput(f"stages are called over gRPC: give HOST:PORT, not {url}")
        authority = os.environ.get("SAM3_CA_FILE")
        self._transport = GrpcTransport(
            address, api_key=keys.api_key(), ca_file=Path(authority) if authority else None
        )
        self._timeout = timeout
        try:
            self._configs = {
                name: self._transport.run(self._transport.config(name), timeout) for name in names
            }
        except ServerError:
            raise InvalidInput(
                f"the server at {url} does not serve the stages; start it with --split"
            ) from None
        self._signatures = {name: Signature.of(config) for name, config in self._configs.items()}

    def run(
        self, stage: str, inputs: Mapping[str, Tensor], outputs: Sequence[str] | None = None
    ) -> dict[str, Tensor]:
        given, wanted = self._signatures[stage].call(inputs, outputs, self._queries)
        arrays = {name: tensor.cpu().numpy() for name, tensor in given.items()}
        call = self._transport.infer(stage, arrays, outputs=wanted)
        results = self._transport.run(call, self._timeout)
        return {name: torch.tensor(array) for name, array in results.items()}

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class GrpcRunner(GrpcModels):
    """The four stages, and what their configs say of the model."""

    def __init__(self, url: str = DEFAULT_URL, timeout: float = 120.0) -> None:
        super().__init__(url, STAGES, timeout)
        configs = self._configs
        self.max_batch: int = max(configs[VISION].max_batch_size, 1)
        self.published = "mask_ranks" not in self._signatures[DECODER].inputs
        self.spec = ModelSpec(
            image_size=_last_axis(configs[VISION], "images"),
            grid=_last_axis(configs[VISION], "fpn_feat_2"),
            width=_last_axis(configs[TEXT], "text_features"),
            queries=_last_axis(configs[DECODER], "pred_logits"),
            text_length=_last_axis(configs[TEXT], "input_ids"),
            name=url,
        )
        self._queries = self.spec.queries


def _last_axis(config: Any, name: str) -> int:
    return next(
        tensor.dims[-1] for tensor in (*config.input, *config.output) if tensor.name == name
    )
