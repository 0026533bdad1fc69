"""The OpenAPI document, and a page for trying it that loads nothing from other hosts."""

from importlib.resources import files
from importlib.util import find_spec
from typing import Any

from fastapi import FastAPI, HTTPException, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse, RedirectResponse

from sam3_triton.server.http.infer_body import InferRequest
from sam3_triton.server.http.statuses import Failure

_ASSETS = ("swagger-ui-bundle.js", "swagger-ui.css", "favicon.png")


def add_docs(app: FastAPI, needs_key: bool) -> None:
    """Call this after every route is added. Addresses are relative, to work under a prefix."""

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
