"""A request on its way to the server, kept for as many tries as it takes."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sam3_triton.contract import PIPELINE
from sam3_triton.errors import InvalidInput
from sam3_triton.protocol import compact, plain
from sam3_triton.request import Request


@dataclass(frozen=True)
class Outgoing:
    tensors: plain.Tensors
    on_gpu: Any = None  # the image, where it is a GPU array
    id: str = field(default_factory=lambda: os.urandom(8).hex())  # as in the server's log

    @classmethod
    def of(cls, image: Any, make: Callable[[Any], Request], gpu_allowed: bool) -> "Outgoing":
        if not hasattr(image, "__cuda_array_interface__"):
            return cls(compact.encode_request(make(image)))
        if not gpu_allowed:
            raise InvalidInput(
                "the image is on a GPU: copy it to the host, or use Client(shared_memory=True)"
            )
        described = image.__cuda_array_interface__
        shape = tuple(described["shape"])
        if len(shape) != 3 or shape[2] != 3 or 0 in shape or described["typestr"] != "|u1":
            raise InvalidInput(
                f"the image on the GPU has shape {shape} and type {image.dtype}; "
                "give one H x W x 3 uint8 RGB array"
            )
        if described.get("strides") not in (None, (shape[1] * 3, 3, 1)):
            image = image.contiguous() if hasattr(image, "contiguous") else image.copy()
        wait_for_writers(image)
        request = replace(make(np.zeros((1, 1, 3), np.uint8)), image=image)
        return cls(compact.encode_request(request, with_image=False), image)

    @property
    def size(self) -> int:
        """The image's bytes."""
        return self.tensors["image"].size if self.on_gpu is None else math.prod(self.on_gpu.shape)

    def call(self, transport: Any, placed: Any = None) -> Any:
        """`placed` says where in shared memory the image lies."""
        outputs = [compact.OUTPUT.name]
        if placed is None:
            return transport.infer(PIPELINE, self.tensors, self.id, outputs)
        others = {name: array for name, array in self.tensors.items() if name != "image"}
        return transport.infer(PIPELINE, others, self.id, outputs, {"image": placed})


def wait_for_writers(image: Any) -> None:
    """Our copy of a GPU array follows the default stream. Make that follow this thread's stream."""
    if hasattr(image, "__cuda_array_interface__"):
        image.__dlpack__(stream=1)
