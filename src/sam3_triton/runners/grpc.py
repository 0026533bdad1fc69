"""The stages of a running server (`--split`, or TensorRT), called one by one over gRPC."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from sam3_triton.artifacts.configs import Signature
from sam3_triton.client.grpc import GrpcTransport
from sam3_triton.client.transport import DEFAULT_URL, Address, authority
from sam3_triton.contract import DECODER, DETECTOR, TEXT, VISION, ModelSpec, is_published
from sam3_triton.errors import InvalidInput, ServerError
from sam3_triton.host import keys
from sam3_triton.runners.base import Runner
from sam3_triton.runners.buffers import call_of, few_tracks_at_a_time


class GrpcModels(Runner):
    """Features cross the network twice, so this is for study and checks, not for speed."""

    device = torch.device("cpu")
    spec = ModelSpec()

    def __init__(self, url: str, names: Sequence[str], timeout: float = 120.0) -> None:
        address = Address.parse(url)
        if address.is_http:
            raise InvalidInput(f"stages are called over gRPC: give HOST:PORT, not {url}")
        self._transport = GrpcTransport(address, keys.api_key(), authority(address, None))
        self._timeout = timeout
        self._configs: dict[str, Any] = {}
        try:
            for name in names:
                self._config(name)
        except ServerError:
            raise InvalidInput(
                f"the server at {url} does not serve the stages; start it with --split"
            ) from None

    def _config(self, stage: str) -> Any:
        if stage not in self._configs:
            self._configs[stage] = self._transport.run(self._transport.config(stage), self._timeout)
        return self._configs[stage]

    @few_tracks_at_a_time
    def run(
        self, stage: str, inputs: Mapping[str, Tensor], outputs: Sequence[str] | None = None
    ) -> dict[str, Tensor]:
        signature = Signature.of(self._config(stage))
        given, wanted = call_of(stage, signature, self.spec, inputs, outputs)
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
    """Any of its stages, and what the detector's configs say of the model.

    >>> with GrpcRunner(split_url) as stages:
    ...     images = torch.zeros(1, 3, stages.spec.image_size, stages.spec.image_size)
    ...     len(stages.run("vision-encoder", {"images": images}))
    4
    """

    def __init__(self, url: str = DEFAULT_URL, timeout: float = 120.0) -> None:
        super().__init__(url, DETECTOR, timeout)
        configs = self._configs
        self.max_batch: int = max(configs[VISION].max_batch_size, 1)
        self.published = is_published(Signature.of(configs[DECODER]).inputs)
        self.spec = ModelSpec(
            image_size=_last_axis(configs[VISION], "images"),
            grid=_last_axis(configs[VISION], "fpn_feat_2"),
            width=_last_axis(configs[TEXT], "text_features"),
            queries=_last_axis(configs[DECODER], "pred_logits"),
            text_length=_last_axis(configs[TEXT], "input_ids"),
            name=url,
        )


def _last_axis(config: Any, name: str) -> int:
    return next(
        tensor.dims[-1] for tensor in (*config.input, *config.output) if tensor.name == name
    )
