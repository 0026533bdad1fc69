"""SAM 3 on Triton: an image and prompts in, labelled boxes, scores and masks out."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from sam3_triton.errors import (
    AuthenticationError,
    DeadlineExceeded,
    InvalidImage,
    InvalidInput,
    InvalidPrompt,
    Overloaded,
    Sam3Error,
    ServerError,
    ServerUnavailable,
    UnknownImage,
    Unsupported,
)

# Imported on first use: this file runs before the `sam3` command can catch a Ctrl-C.
_HOMES = {
    "AsyncClient": "client",
    "Box": "prompts",
    "Client": "client",
    "Detections": "detections",
    "Exemplar": "exemplars",
    "Point": "hints",
    "Prompt": "prompts",
    "Step": "streams",
}

if TYPE_CHECKING:
    from sam3_triton.client import AsyncClient, Client
    from sam3_triton.detections import Detections
    from sam3_triton.exemplars import Exemplar
    from sam3_triton.hints import Point
    from sam3_triton.prompts import Box, Prompt
    from sam3_triton.streams import Step
else:

    def __getattr__(name: str) -> object:
        if name in _HOMES:
            return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        if not (name.isidentifier() and find_spec(f"{__name__}.{name}")):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module(f"{__name__}.{name}")

    def __dir__() -> list[str]:
        return [*globals(), *_HOMES]


__all__ = [
    "AsyncClient",
    "AuthenticationError",
    "Box",
    "Client",
    "DeadlineExceeded",
    "Detections",
    "Exemplar",
    "InvalidImage",
    "InvalidInput",
    "InvalidPrompt",
    "Overloaded",
    "Point",
    "Prompt",
    "Sam3Error",
    "ServerError",
    "ServerUnavailable",
    "Step",
    "UnknownImage",
    "Unsupported",
]
