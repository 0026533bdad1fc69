"""The page, with its uploads and downloads, as one web server.

Gradio's own uploads would be files in one folder that all visitors share, named by their content,
and its image component turns and converts pictures by other rules than the server's.
"""

import asyncio
import logging
import mimetypes
import socket
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from ipaddress import ip_address
from typing import IO, Any
from urllib.parse import quote

import gradio as gr
import uvicorn
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.staticfiles import StaticFiles
from starlette.requests import ClientDisconnect

from sam3_triton.app import examples, page
from sam3_triton.app.backend import Service
from sam3_triton.app.clips import remove_orphans
from sam3_triton.app.downloads import DOWNLOADS
from sam3_triton.app.pictures import Picture, base_name
from sam3_triton.app.replies import PRIVATE, refusal
from sam3_triton.errors import InvalidInput
from sam3_triton.host import ports

log = logging.getLogger(__name__)

_SWEEP_SECONDS = 30
_SESSIONS_KEPT = 200  # Gradio keeps each one's last screen, by default for 10,000
_DECODED_AT_ONCE = 2  # the largest picture takes half a gigabyte


def create_app(backend: Service) -> FastAPI:
    async def sweep() -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            backend.pictures.remove_idle()
            await run_in_threadpool(backend.clips.remove_idle)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        remove_orphans()
        sweeping = asyncio.create_task(sweep())
        yield
        sweeping.cancel()
        backend.clips.clear()

    mimetypes.add_type("text/javascript", ".js")  # Windows may say text/plain, which cannot run
    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.include_router(_router(backend), prefix=f"/{page.PREFIX}")
    if not backend.no_video:
        from sam3_triton.app.video import routes

        app.include_router(routes.router(backend), prefix=f"/{page.PREFIX}")
    app.mount(f"/{page.PREFIX}/static", StaticFiles(directory=page.STATIC))
    blocks = page.build(backend)
    blocks.state_session_capacity = _SESSIONS_KEPT
    gr.mount_gradio_app(
        app,
        blocks,
        "/",
        theme=page.theme(),
        head=page.styles(),
        favicon_path=str(page.STATIC / "icon.svg"),
        footer_links=[],
        run_history=False,
        enable_monitoring=False,
        ssr_mode=False,
        mcp_server=False,
        show_error=False,
        max_file_size=0,  # Gradio's own upload route, which would write to disk
    )
    return app


def run(backend: Service, listener: socket.socket) -> None:
    """Serve until Ctrl-C or SIGTERM."""
    config = uvicorn.Config(create_app(backend), log_level="warning", timeout_graceful_shutdown=2)
    host, port = listener.getsockname()[:2]
    if not ports.is_loopback(listener):
        log.warning("The app has no login: whoever can reach port %d can use the model.", port)
    if ip_address(host).is_unspecified:
        host = "localhost"
    log.info("The app is at http://%s", ports.join(host, port))
    try:
        uvicorn.Server(config).run([listener])
    finally:
        backend.clips.clear()  # a second Ctrl-C skips the usual ending


def _router(backend: Service) -> APIRouter:
    router = APIRouter()
    pictures, limits = backend.pictures, backend.limits
    decoding = asyncio.Semaphore(_DECODED_AT_ONCE)

    @router.get("/status")
    def status(picture: str = "") -> dict[str, Any]:
        pictures.get(picture)
        return backend.status()

    @router.get("/examples/{name}")
    def example(name: str) -> Response:
        if (data := examples.picture(name)) is None:
            return refusal(404, "There is no such example.")
        return Response(data, media_type=mimetypes.guess_type(name)[0])

    # PUT, which a browser does not let another site's page send.
    @router.put("/pictures")
    async def upload(request: Request, name: str = "") -> Response:
        if (data := await _body(request, limits.max_bytes)) is None:
            limit = f"the limit of {limits.max_bytes:,} bytes"
            return refusal(413, f"{base_name(name)}: the image is over {limit}")
        try:
            async with decoding:
                picture = await run_in_threadpool(Picture.decode, name, data, limits)
        except InvalidInput as error:
            return refusal(400, str(error))
        pictures.add(picture)
        facts = ("token", "name", "width", "height")
        return JSONResponse({fact: getattr(picture, fact) for fact in facts})

    @router.delete("/pictures/{token}", status_code=204)
    def remove(token: str) -> None:
        pictures.remove(token)

    @router.get("/pictures/{token}/preview")
    def preview(token: str) -> Response:
        if (picture := pictures.get(token)) is None:
            return refusal(404, "The app no longer has this picture. Try again.")
        return Response(picture.preview, media_type="image/jpeg", headers=PRIVATE)

    @router.get("/pictures/{token}/downloads/{kind}")
    async def download(token: str, kind: str) -> Response:
        picture, wanted = pictures.get(token), DOWNLOADS.get(kind)
        if picture is None or wanted is None or (shown := picture.shown) is None:
            return refusal(404, "The app no longer has this result. Try again.")
        file = tempfile.SpooledTemporaryFile(limits.max_bytes)  # noqa: SIM115 - closed once sent
        async with decoding:
            await run_in_threadpool(wanted.write, file, picture, shown, limits)
        disposition = f"attachment; filename*=UTF-8''{quote(wanted.file_name(picture))}"
        headers = PRIVATE | {"Content-Disposition": disposition}
        return StreamingResponse(_chunks(file), media_type=wanted.media_type, headers=headers)

    return router


async def _body(request: Request, limit: int) -> bytes | None:
    if int(request.headers.get("content-length", 0)) > limit:
        return None
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                return None
    except ClientDisconnect:
        return None
    return bytes(body)


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        while chunk := file.read(1 << 20):
            yield chunk
