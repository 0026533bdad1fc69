"""The page and the app's own routes as one web server."""

import asyncio
import logging
import mimetypes
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from ipaddress import ip_address

import gradio as gr
import uvicorn
from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles

from sam3_triton.app import page, routes
from sam3_triton.app.backend import Service

log = logging.getLogger(__name__)

_SWEEP_SECONDS = 30
_SESSIONS_KEPT = 200  # Gradio keeps each one's last screen, by default for 10,000


def create_app(backend: Service) -> FastAPI:
    async def sweep() -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            backend.pictures.remove_idle()

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        sweeping = asyncio.create_task(sweep())
        yield
        sweeping.cancel()

    mimetypes.add_type("text/javascript", ".js")  # Windows may say text/plain, which cannot run
    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.include_router(routes.create_router(backend), prefix=f"/{page.PREFIX}")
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
    if not ip_address(host).is_loopback:
        log.warning("The app has no login: whoever can reach port %d can use the model.", port)
    if ip_address(host).is_unspecified:
        host = "localhost"
    log.info("The app is at http://%s:%d", f"[{host}]" if ":" in host else host, port)
    uvicorn.Server(config).run([listener])
