"""Every failure as a status and `{"error": "...", "code": "..."}`. Triton's have no `code`."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from sam3_triton.errors import DeadlineExceeded, InvalidInput, Sam3Error, ServerUnavailable

CALLER_LEFT = 499  # nginx's convention; only logs and metrics ever see it
_LONGEST_MESSAGE = 1000
_STATUSES = {InvalidInput: 400, ServerUnavailable: 503, DeadlineExceeded: 504}
_MEANINGS = {
    400: "The image, a prompt or an option is wrong, or past a limit",
    401: "The API key is missing or wrong",
    404: "There is no such model",
    408: "The body stopped arriving",
    413: "The body is too large",
    415: "The body's type or encoding is not supported",
    500: "A valid request failed while it ran",
    503: "The server is starting, stopping or overloaded: try again",
    504: "No answer came within the timeout",
}


class Failure(BaseModel):
    error: str = Field(description="The cause, in one sentence.")
    code: str | None = Field(None, description="Its kind, such as `invalid_image`.")


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """These failures as a route's `responses`."""
    content = {"application/json": {"schema": {"$ref": "#/components/schemas/Failure"}}}
    return {status: {"content": content, "description": _MEANINGS[status]} for status in statuses}


def failure(
    status: int, message: str, headers: Mapping[str, str] | None = None, code: str = ""
) -> Response:
    headers = {**(headers or {}), **({"Retry-After": "1"} if status == 503 else {})}
    body = json.dumps({"error": message[:_LONGEST_MESSAGE]} | ({"code": code} if code else {}))
    return Response(body, status, headers, "application/json")


def response_to(error: Exception) -> Response | None:
    """None for an error that nobody raised on purpose, whose text is not for callers."""
    match error:
        case HTTPException():
            return failure(error.status_code, error.detail, error.headers)
        case ClientDisconnect():
            return failure(CALLER_LEFT, "the caller closed the connection")
        case Sam3Error():
            status = next((n for kind, n in _STATUSES.items() if isinstance(error, kind)), 500)
            return failure(status, str(error), code=error.code)
    return None
