"""The parts of Triton's own protocol that are public: health, metadata and inference."""

import re
from asyncio import wrap_future
from concurrent.futures import ThreadPoolExecutor

from fastapi import APIRouter, HTTPException, Request, Response

from sam3_triton.client.http import Reply
from sam3_triton.contract import PIPELINE, STAGES, TRACKER
from sam3_triton.errors import ServerUnavailable
from sam3_triton.protocol.kserve import JSON_LENGTH
from sam3_triton.server.http import infer_body
from sam3_triton.server.http.backend import Backend
from sam3_triton.server.http.intake import NOT_READY, Intake, while_wanted
from sam3_triton.server.http.statuses import documented
from sam3_triton.server.http.upstream import Upstream

_MODELS = (PIPELINE, TRACKER, *STAGES)
_INLINE_BYTES = 100_000  # JSON that takes less time to read than a thread takes to wake
_INFER_BODY = {
    "required": True,
    "content": {"application/json": {"schema": {"$ref": "#/components/schemas/InferRequest"}}},
}


def routes(backend: Backend, upstream: Upstream, intake: Intake) -> APIRouter:
    router = APIRouter(tags=["Triton"], default_response_class=Response)  # health has no body
    reader = ThreadPoolExecutor(1, "json")  # one, since JSON takes many times its size to read
    failures = documented(400, 401, 404, 503)

    @router.get("/v2/health/live", responses=documented(503), openapi_extra={"security": []})
    async def live() -> Response:
        """200 unless the server should be replaced. Needs no key."""
        if not backend.is_live():
            raise ServerUnavailable("the server has failed and cannot restart its model")
        return Response()

    @router.get("/v2/health/ready", responses=documented(503), openapi_extra={"security": []})
    async def ready() -> Response:
        """200 once the server is warm, and while inference works. Needs no key."""
        if not backend.is_ready():
            raise ServerUnavailable(NOT_READY)
        return Response()

    @router.get("/v2", responses=documented(401, 503))
    async def server_metadata() -> Response:
        """Triton's name and version."""
        return _relay(await upstream.get("/v2"))

    async def model_metadata(request: Request) -> Response:
        """The model's input and output tensors."""
        return await describe(_model_path(request))

    async def model_config(request: Request) -> Response:
        """The model's configuration. The parameter `model_info` names its weights and runtime."""
        return await describe(_model_path(request) + "/config")

    async def model_ready(request: Request) -> Response:
        """200 if the model can take requests."""
        return await describe(_model_path(request) + "/ready")

    async def describe(path: str) -> Response:
        reply = await upstream.get(path)
        # Triton calls a model ready whose process has died, and unknown while it loads.
        if (reply.status != 200 or path.endswith("/ready")) and not backend.is_ready():
            raise ServerUnavailable(NOT_READY)
        return _relay(reply)

    async def infer(request: Request) -> Response:
        """Run a model on tensors, given as JSON or with Triton's binary extension."""
        path = _model_path(request) + "/infer"
        async with intake.body(request, infer_body.size_limit(backend.limits)) as body:
            head, tensors = infer_body.split(body, request.headers.get(JSON_LENGTH))
            arguments = head, len(tensors), request.state.request_id
            if len(head) > _INLINE_BYTES:
                head, seconds = await wrap_future(reader.submit(infer_body.checked, *arguments))
            else:
                head, seconds = infer_body.checked(*arguments)
            call = upstream.infer(path, head, tensors)
            return _relay(await while_wanted(request, call, seconds))

    model = {"name": "model", "in": "path", "required": True}
    described = {"parameters": [model | {"schema": {"enum": list(_MODELS)}}]}
    for base, listed in ("/v2/models/{model}", True), ("/v2/models/{model}/versions/{n}", False):
        for tail, read in ("", model_metadata), ("/config", model_config), ("/ready", model_ready):
            router.get(
                base + tail, responses=failures, include_in_schema=listed, openapi_extra=described
            )(read)
        router.post(
            base + "/infer",
            responses=failures | documented(408, 413, 415, 500, 504),
            include_in_schema=listed,
            openapi_extra=described | {"requestBody": _INFER_BODY},
        )(infer)
    return router


def _model_path(request: Request) -> str:
    """Built from known names, so that no caller's text can steer the call to another route."""
    model, version = request.path_params["model"], request.path_params.get("n")
    if model not in _MODELS:
        raise HTTPException(404, f"there is no model {model[:40]!r}; use {PIPELINE!r}")
    if version is None:
        return f"/v2/models/{model}"
    if not re.fullmatch("[0-9]{1,9}", version):
        raise HTTPException(404, f"there is no version {version[:40]!r}")
    return f"/v2/models/{model}/versions/{version}"


def _relay(reply: Reply) -> Response:
    names = ("content-type", JSON_LENGTH.lower())
    headers = {name: reply.headers[name] for name in names if name in reply.headers}
    if reply.status == 503:
        headers["Retry-After"] = "1"
    return Response(reply.body, reply.status, headers)
