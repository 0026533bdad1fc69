"""What the app's routes share."""

from fastapi import Response
from fastapi.responses import JSONResponse

PRIVATE = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


def refusal(status: int, message: str) -> Response:
    return JSONResponse({"error": message}, status)
