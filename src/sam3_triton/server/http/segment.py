"""`POST /v1/segment`: what `sam3 segment` does, for any language that can send a form."""

import io
import json
from asyncio import to_thread, wrap_future
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate
from typing import Any
from urllib.parse import parse_qsl

import fastapi
from fastapi import APIRouter, HTTPException, Response
from PIL import Image

from sam3_triton import draw, images
from sam3_triton.detections import Detections
from sam3_triton.errors import InvalidImage, InvalidInput
from sam3_triton.exemplars import Exemplar
from sam3_triton.limits import Limits
from sam3_triton.prompts import Prompt, parse_boxes, parse_prompts
from sam3_triton.request import DetectRequest
from sam3_triton.server.http import form
from sam3_triton.server.http.backend import Backend
from sam3_triton.server.http.intake import Intake, while_wanted
from sam3_triton.server.http.schema import Answer, SegmentForm
from sam3_triton.server.http.statuses import documented
from sam3_triton.server.http.upstream import Upstream
from sam3_triton.workflows.tiles import count_tiles, segment_tiled_async

_EXAMPLE = "curl -F image=@photo.jpg -F prompt=person"
_BODY_TYPES = ("multipart/form-data", "image/", "application/octet-stream")
_BYTES_BESIDE_IMAGE = 2_000_000
_LONGEST_JPEG_SIDE = 65_500  # that libjpeg writes
_LONGEST_WARNINGS = 2000  # nginx refuses a reply whose headers pass 4 kB
_SUCCESS: dict[str, Any] = {
    "description": "What was found",
    "content": {"image/png": {}, "image/jpeg": {}},
    "headers": {
        "X-Object-Count": {
            "description": "How many objects were found, and so drawn or blurred.",
            "schema": {"type": "integer"},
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

    async def find(question: DetectRequest, asked: SegmentForm, request_id: str) -> Detections:
        run = partial(upstream.run, request_id=request_id)
        if not asked.tile:
            return await run(question)
        what = question.image, question.prompts, asked.tile
        return await segment_tiled_async(run, tilers, *what, limits=limits, **asked.options())

    async def answer(image: bytes, asked: SegmentForm, request_id: str) -> Response:
        question = await to_thread(_question, image, asked, limits)
        found = await find(question, asked, request_id)
        timings = ", ".join(f"{name};dur={value:.2f}" for name, value in found.timings.items())
        content: str | bytes
        if asked.format != "json":
            content = await wrap_future(painters.submit(_picture, question, found, asked, limits))
        elif asked.polygons:
            content = await wrap_future(painters.submit(_with_polygons, found, asked))
        else:
            content = found.to_json()
        kind = "application/json" if asked.format == "json" else f"image/{asked.format}"
        # A picture cannot say that nothing was found in it, and so nothing blurred.
        headers = {"Server-Timing": timings, "X-Object-Count": str(len(found))}
        if found.warnings:
            headers["X-Warnings"] = _as_header(found.warnings)
        return Response(content, headers=headers, media_type=kind)

    @router.post(
        "/v1/segment",
        response_model=Answer,
        responses={200: _SUCCESS, **documented(400, 401, 408, 413, 415, 500, 503, 504)},
        openapi_extra={"requestBody": SegmentForm.openapi()},
    )
    async def segment(request: fastapi.Request) -> Response:
        """Find every object in an image that matches a phrase or an example box.

        The body may also be the image itself, with the other fields in the query string.
        """
        content_type = request.headers.get("content-type", "")
        if not content_type.lower().startswith(_BODY_TYPES):
            raise HTTPException(
                415,
                f"Content-Type is {content_type[:60]!r}; send multipart/form-data ({_EXAMPLE}), "
                "or the image itself as image/* or application/octet-stream",
            )
        async with intake.body(request, limits.max_bytes + _BYTES_BESIDE_IMAGE) as body:
            query = request.scope["query_string"]
            image, asked = await to_thread(_read, body, content_type, query)
            with images.naming(image.file_name or image.content):
                work = answer(image.content, asked, request.state.request_id)
                return await while_wanted(request, work, asked.timeout)

    return router


def _read(body: bytes, content_type: str, query: bytes) -> tuple[form.Field, SegmentForm]:
    # Latin-1 keeps the bytes as they are, for the one strict check of UTF-8.
    pairs = parse_qsl(query.decode("latin-1"), keep_blank_values=True, encoding="latin-1")
    fields = [form.Field(name, value.encode("latin-1")) for name, value in pairs]
    is_form = content_type.lower().startswith("multipart/")
    fields += form.parse(body, content_type) if is_form else [form.Field("image", body)]
    files = [field for field in fields if field.name == "image"]
    if len(files) != 1:
        raise InvalidInput(f"the form has {len(files)} fields named image; give 1: {_EXAMPLE}")
    return files[0], SegmentForm.read([field for field in fields if field.name != "image"])


def _question(image: bytes, asked: SegmentForm, limits: Limits) -> DetectRequest:
    """Refuses what it can here, so that a bad request need not wait in the queue to be told."""
    if asked.blur and asked.format == "json":
        raise InvalidInput("blur needs a picture to blur: add format=png or format=jpeg")
    question = DetectRequest(image, _prompts(asked, limits), **asked.options())
    limits.check_prompts(question.prompts)
    if image.isascii() and image.strip() and b"\0" not in image:
        raise InvalidImage(
            "the image is text, not a picture; the server opens no path and fetches no URL, "
            f"so send the file itself: {_EXAMPLE}"
        )
    images.inspect(image, limits)
    if asked.tile:
        count_tiles(image, asked.tile, limits)
    return question


def _prompts(asked: SegmentForm, limits: Limits) -> tuple[Prompt, ...]:
    # Counted first: each phrase gets every box, so the two multiply.
    limits.check_box_count(1, len(parse_boxes(asked.boxes)))
    return parse_prompts(asked.prompt, asked.boxes, map(Exemplar.from_json, asked.exemplar))


def _as_header(warnings: list[str]) -> str:
    """JSON in ASCII, since warnings quote the caller's phrases."""
    sizes = accumulate(len(json.dumps(warning)) + 2 for warning in warnings)
    fitting = sum(size <= _LONGEST_WARNINGS for size in sizes)
    rest = [f"{len(warnings) - fitting} more"] if fitting < len(warnings) else []
    return json.dumps(warnings[:fitting] + rest)


def _picture(
    question: DetectRequest, found: Detections, asked: SegmentForm, limits: Limits
) -> bytes:
    if asked.format == "jpeg" and max(found.width, found.height) > _LONGEST_JPEG_SIDE:
        raise InvalidInput(f"a JPEG's side is at most {_LONGEST_JPEG_SIDE:,} pixels; ask for png")
    picture = images.decode(question.image, limits)
    if asked.blur:
        drawn = draw.blur(picture, found)
    else:
        drawn = draw.draw(picture, found, masks=asked.masks, semantic=asked.semantic)
    file = io.BytesIO()
    drawn.save(file, asked.format, quality=90, compress_level=1)
    return file.getvalue()


def _with_polygons(found: Detections, asked: SegmentForm) -> str:
    from sam3_triton.masks.polygons import from_rle

    result = found.to_dict()
    for entry in (*result["detections"], *result.get("semantic", ())):
        pieces = from_rle(entry["mask"]["counts"], found.height, found.width)
        entry["polygons"] = [piece.astype(float).round(2).ravel().tolist() for piece in pieces]
    if not asked.masks:
        for entry in result["detections"]:
            del entry["mask"]
    return json.dumps(result)
