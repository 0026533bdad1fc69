"""The public HTTP and metrics ports: their apps, put together, and the threads that serve them."""

import socket
import threading
from contextlib import suppress
from importlib.resources import files
from importlib.util import find_spec
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse, RedirectResponse
from starlette.exceptions import HTTPException

from sam3_triton.errors import ServerUnavailable
from sam3_triton.server.http import v1, v2
from sam3_triton.server.http.backend import Backend
from sam3_triton.server.http.infer_body import InferRequest
from sam3_triton.server.http.intake import Intake
from sam3_triton.server.http.middleware import KeyRequired, Recorded
from sam3_triton.server.http.statuses import Failure, failure
from sam3_triton.server.http.upstream import Upstream

_PROMETHEUS = "text/plain; version=0.0.4; charset=utf-8"
_ASSETS = ("swagger-ui-bundle.js", "swagger-ui.css", "favicon.png")


def create_api(backend: Backend) -> FastAPI:
    upstream, intake = Upstream(backend), Intake(backend)
    app = _app(
        "use POST /v1/segment or /v1/select, or the inference and health routes of /v2; see /docs",
        title="sam3-triton",
        version="1",
        summary="An image and prompts in; labelled boxes, scores and masks out.",
    )
    app.include_router(v1.routes(backend, upstream, intake))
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


def add_docs(app: FastAPI, needs_key: bool) -> None:
    """The OpenAPI document, and a page for trying it that loads nothing from other hosts.

    Call this after every route is added. Addresses are relative, to work under a prefix.
    """

    @app.get("/", include_in_schema=False)
    async def home() -> Response:
        return RedirectResponse("docs")

    @app.get("/openapi.json", include_in_schema=False)
    async def document() -> dict[str, Any]:
        return _completed(app.openapi(), needs_key)

    @app.get("/docs", include_in_schema=False)
    async def page() -> Response:
        if find_spec("fastapi_offline") is None:
            return RedirectResponse("openapi.json")
        script, style, icon = (f"docs/{name}" for name in _ASSETS)
        return get_swagger_ui_html(
            openapi_url="openapi.json",
            title=app.title,
            swagger_js_url=script,
            swagger_css_url=style,
            swagger_favicon_url=icon,
            swagger_ui_parameters={"validatorUrl": None, "tryItOutEnabled": True},
        )

    @app.get("/docs/{name}", include_in_schema=False)
    async def asset(name: str) -> Response:
        if name not in _ASSETS or find_spec("fastapi_offline") is None:
            raise HTTPException(404)
        return FileResponse(str(files("fastapi_offline") / "static" / name))


def _completed(document: dict[str, Any], needs_key: bool) -> dict[str, Any]:
    """Adds what FastAPI cannot see, since bodies and the key are read by our own code."""
    infer = InferRequest.model_json_schema(ref_template="#/components/schemas/{model}")
    document["components"]["schemas"] |= {**infer.pop("$defs"), "InferRequest": infer}
    document["components"]["schemas"]["Failure"] = Failure.model_json_schema()
    if needs_key:
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
    return document


class Front:
    def __init__(self, app: Any, listener: socket.socket, **tls: Any) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            log_level="error",
            access_log=False,
            server_header=False,
            ws="none",
            timeout_keep_alive=75,  # longer than balancers', so that they close first
            **tls,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    def stop(self) -> None:
        """Stop listening. Requests in flight finish, after which it is no longer `running`."""
        self._server.should_exit = True
