"""The two apps, put together."""

from contextlib import suppress
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from sam3_triton.errors import ServerUnavailable
from sam3_triton.server.http import segment, v2
from sam3_triton.server.http.backend import Backend
from sam3_triton.server.http.docs import add_docs
from sam3_triton.server.http.intake import Intake
from sam3_triton.server.http.middleware import KeyRequired, Recorded
from sam3_triton.server.http.statuses import failure
from sam3_triton.server.http.upstream import Upstream

_PROMETHEUS = "text/plain; version=0.0.4; charset=utf-8"


def create_api(backend: Backend) -> FastAPI:
    upstream, intake = Upstream(backend), Intake(backend)
    app = _app(
        "use POST /v1/segment, or the inference, metadata and health routes of /v2; see /docs",
        title="sam3-triton",
        version="1",
        summary="An image and prompts in; labelled boxes, scores and masks out.",
    )
    app.include_router(segment.routes(backend, upstream, intake))
    app.include_router(v2.routes(backend, upstream, intake))
    add_docs(app, needs_key=bool(backend.api_key))
    if backend.api_key:
        app.add_middleware(KeyRequired, key=backend.api_key)
    app.add_middleware(Recorded, metrics=backend.http_metrics)
    return app


def create_metrics(backend: Backend) -> FastAPI:
    upstream = Upstream(backend)
    app = _app("this port only has GET /metrics")

    @app.get("/metrics")
    async def metrics() -> Response:
        parts = [backend.http_metrics.text(), backend.extra_metrics()]
        with suppress(ServerUnavailable):  # ours matter most while Triton is down
            parts.append(await upstream.metrics())
        text = "".join(part.rstrip("\n") + "\n" for part in parts if part)
        return Response(text, media_type=_PROMETHEUS)

    app.add_middleware(Recorded)
    return app


def _app(directions: str, **options: Any) -> FastAPI:
    async def refuse(request: Request, error: Any) -> Response:
        message = {
            "Not Found": f"there is no such route: {directions}",
            "Method Not Allowed": f"this route does not take {request.method}: {directions}",
        }.get(error.detail, error.detail)
        return failure(error.status_code, message, error.headers)

    return FastAPI(
        openapi_url=None,  # FastAPI's own pages load their scripts from a CDN
        redirect_slashes=False,
        exception_handlers={HTTPException: refuse},
        **options,
    )
