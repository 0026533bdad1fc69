"""`POST /v1/segment` and `/v1/select`: those commands, for any language that can send a form."""

import json
from asyncio import to_thread, wrap_future
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar
from urllib.parse import parse_qsl

import fastapi
from fastapi import APIRouter, HTTPException, Response
from PIL import Image

from sam3_triton import images
from sam3_triton.detections import Detections
from sam3_triton.errors import InvalidImage, InvalidInput
from sam3_triton.exemplars import Exemplar
from sam3_triton.hints import parse_objects
from sam3_triton.limits import Limits
from sam3_triton.prompts import parse_boxes, parse_prompts
from sam3_triton.request import DetectRequest, SelectRequest
from sam3_triton.server.http import form, rendering
from sam3_triton.server.http.backend import Backend
from sam3_triton.server.http.intake import Intake, while_wanted
from sam3_triton.server.http.schema import Answer, Form, SegmentForm, SelectForm
from sam3_triton.server.http.statuses import documented
from sam3_triton.server.http.upstream import Upstream
from sam3_triton.workflows.tiles import count_tiles, segment_tiled_async

F = TypeVar("F", bound=Form)
Find = Callable[[bytes, F, str], Awaitable[Detections]]  # the last is the request's id

_BODY_TYPES = ("multipart/form-data", "image/", "application/octet-stream")
_BYTES_BESIDE_IMAGE = 2_000_000
_LONGEST_WARNINGS = 2000  # nginx refuses a reply whose headers pass 4 kB
_SUCCESS: dict[str, Any] = {
    "description": "What was found",
    "content": {"image/png": {}, "image/jpeg": {}, "application/zip": {}},
    "headers": {
        "X-Object-Count": {
            "description": "How many objects were found, and so drawn or blurred.",
            "schema": {"type": "integer"},
        },
        "X-Image-Id": {
            "description": "The `image_id`. Left out if the server has not kept the image.",
            "schema": {"type": "string"},
        },
        "X-Warnings": {
            "description": "The first warnings, as a JSON list. Left out if there are none.",
            "schema": {"type": "string"},
        },
    },
}


def routes(backend: Backend, upstream: Upstream, intake: Intake) -> APIRouter:
    router = APIRouter(tags=["Segment"])
    limits = backend.limits
    # Few threads, since each may hold a whole decoded picture.
    painters, tilers = ThreadPoolExecutor(2, "painter"), ThreadPoolExecutor(2, "tiler")
    # malloc gives back only blocks above 32 MB, so each thread would keep its largest picture.
    Image.core.set_block_size(64 << 20)

    async def detect(image: bytes, asked: SegmentForm, request_id: str) -> Detections:
        question = await to_thread(_detect_request, image, asked, limits)
        run = partial(upstream.run, request_id=request_id)
        if not asked.tile:
            return await run(question)
        what = question.image, question.prompts, asked.tile
        return await segment_tiled_async(run, tilers, *what, limits=limits, **asked.options())

    async def outline(image: bytes, asked: SelectForm, request_id: str) -> Detections:
        question = await to_thread(_select_request, image, asked, limits)
        return await upstream.run(question, request_id)

    async def answer(find: Find[F], image: bytes, asked: F, request_id: str) -> Response:
        rendering.check(asked)
        found = await find(image, asked, request_id)
        render = partial(rendering.body, image, found, asked, limits)
        is_quick = asked.format == "json" and not asked.polygons
        content = render() if is_quick else await wrap_future(painters.submit(render))
        timings = ", ".join(f"{name};dur={value:.2f}" for name, value in found.timings.items())
        # A picture cannot say that nothing was found in it, and so nothing blurred.
        headers = {"Server-Timing": timings, "X-Object-Count": str(len(found))}
        if found.image_id:
            headers["X-Image-Id"] = found.image_id
        if found.warnings:
            headers["X-Warnings"] = _as_header(found.warnings)
        return Response(content, headers=headers, media_type=rendering.MEDIA_TYPES[asked.format])

    async def serve(request: fastapi.Request, kind: type[F], find: Find[F]) -> Response:
        content_type = request.headers.get("content-type", "")
        if not content_type.lower().startswith(_BODY_TYPES):
            raise HTTPException(
                415,
                f"Content-Type is {content_type[:60]!r}; send multipart/form-data "
                f"({kind.example}), or the image itself as image/* or application/octet-stream",
            )
        async with intake.body(request, limits.max_bytes + _BYTES_BESIDE_IMAGE) as body:
            query = request.scope["query_string"]
            image, asked = await to_thread(_read, kind, body, content_type, query)
            with images.naming(image.file_name or image.content):
                work = answer(find, image.content, asked, request.state.request_id)
                return await while_wanted(request, work, asked.timeout)

    @router.post("/v1/segment", **_described(SegmentForm))
    async def segment(request: fastapi.Request) -> Response:
        """Find every object in an image that matches a phrase or an example box.

        The body may also be the image itself, with the other fields in the query string.
        """
        return await serve(request, SegmentForm, detect)

    @router.post("/v1/select", **_described(SelectForm))
    async def select(request: fastapi.Request) -> Response:
        """Outline each object that clicks or a box point at.

        For a further click, send the answer's `image_id` in place of the image.
        """
        return await serve(request, SelectForm, outline)

    return router


def _described(kind: type[Form]) -> dict[str, Any]:
    return {
        "response_model": Answer,
        "responses": {200: _SUCCESS, **documented(400, 401, 408, 413, 415, 500, 503, 504)},
        "openapi_extra": {"requestBody": kind.openapi()},
    }


def _read(kind: type[F], body: bytes, content_type: str, query: bytes) -> tuple[form.Field, F]:
    # Latin-1 keeps the bytes as they are, for the one strict check of UTF-8.
    pairs = parse_qsl(query.decode("latin-1"), keep_blank_values=True, encoding="latin-1")
    fields = [form.Field(name, value.encode("latin-1")) for name, value in pairs]
    is_form = content_type.lower().startswith("multipart/")
    fields += form.parse(body, content_type) if is_form else [form.Field("image", body)]
    files = [field for field in fields if field.name == "image"]
    if len(files) > 1 or not (files or any(x.name.replace("-", "_") == "image_id" for x in fields)):
        raise InvalidInput(f"the form has {len(files)} fields named image; give 1: {kind.example}")
    asked = kind.read([field for field in fields if field.name != "image"])
    return files[0] if files else form.Field("image", b""), asked


# These refuse what they can, so that a bad request need not wait in the queue to be told.


def _detect_request(image: bytes, asked: SegmentForm, limits: Limits) -> DetectRequest:
    # Counted first: each phrase gets every box, so the two multiply.
    limits.check_box_count(1, len(parse_boxes(asked.boxes)))
    prompts = parse_prompts(asked.prompt, asked.boxes, map(Exemplar.from_json, asked.exemplar))
    question = DetectRequest(image, prompts, image_id=asked.image_id, **asked.options())
    limits.check_prompts(prompts)
    _check_image(image, asked, limits)
    if asked.tile and asked.image_id:
        raise InvalidInput("tile needs the image itself: an image_id keeps no pixels")
    if asked.tile:
        count_tiles(image, asked.tile, limits)
    return question


def _select_request(image: bytes, asked: SelectForm, limits: Limits) -> SelectRequest:
    limits.check_object_count(len(asked.object))
    objects = parse_objects(asked.object)
    question = SelectRequest(image, objects, image_id=asked.image_id, **asked.options())
    _check_image(image, asked, limits)
    return question


def _check_image(image: bytes, asked: Form, limits: Limits) -> None:
    if image.isascii() and image.strip() and b"\0" not in image:
        raise InvalidImage(
            "the image is text, not a picture; the server opens no path and fetches no URL, "
            f"so send the file itself: {asked.example}"
        )
    if not asked.image_id:
        images.inspect(image, limits)


def _as_header(warnings: list[str]) -> str:
    """JSON in ASCII, since warnings quote the caller's phrases."""
    sizes = accumulate(len(json.dumps(warning)) + 2 for warning in warnings)
    fitting = sum(size <= _LONGEST_WARNINGS for size in sizes)
    rest = [f"{len(warnings) - fitting} more"] if fitting < len(warnings) else []
    return json.dumps(warnings[:fitting] + rest)
