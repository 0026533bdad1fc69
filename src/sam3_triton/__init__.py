"""SAM 3 on Triton: an image and prompts in, labelled boxes, scores and masks out."""

from sam3_triton.client import AsyncClient, Client
from sam3_triton.detections import Detections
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
from sam3_triton.exemplars import Exemplar
from sam3_triton.hints import Point
from sam3_triton.prompts import Box, Prompt
from sam3_triton.streams import Step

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
