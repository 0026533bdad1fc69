"""`sam3 app`."""

import os
import signal
from contextlib import ExitStack, suppress
from typing import Annotated

from typer import Option

from sam3_triton.app import clips
from sam3_triton.cli import options
from sam3_triton.client import DEFAULT_URL, Client
from sam3_triton.errors import require_extra
from sam3_triton.host.ports import listen
from sam3_triton.limits import Limits


def app(
    model: options.Model = options.Model(),
    host: Annotated[str, Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[
        int, Option(envvar="GRADIO_PORT", min=0, max=65535, help="0 is any free port.")
    ] = 7860,
    http_url: Annotated[
        str | None,
        Option(help="The server's HTTP address, for the curl call that is shown."),
    ] = None,
    max_bytes: Annotated[int, Option(min=1, help="The largest picture.")] = Limits.max_bytes,
    max_pixels: Annotated[int, Option(min=1, help="The most pixels in one.")] = Limits.max_pixels,
    max_video_bytes: Annotated[int, Option(min=1, help="The largest video.")] = clips.MAX_BYTES,
) -> None:
    """Open a web page for trying phrases, boxes and clicks on your own pictures and videos.

    With --checkpoint, it starts a server of its own.
    """
    url, own = model.url, model.own()
    require_extra("app", "sam3 app", "gradio")
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    os.environ["MPLBACKEND"] = "agg"  # or Gradio's first event spends seconds looking for one

    with suppress(KeyboardInterrupt), ExitStack() as stack:
        # First, since a server takes long to start.
        listener = stack.enter_context(listen(host.strip("[]"), port, "--port"))
        # SIGTERM unwinds as Ctrl-C does, so that the app's own server is stopped too.
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGTERM, previous)
        if own:
            from sam3_triton.server.launch import temporary_server

            flags = ("--max-bytes", str(max_bytes), "--max-pixels", str(max_pixels))
            server = stack.enter_context(temporary_server(own, *flags))
            url, http_url = server.grpc, http_url or server.http
        # No retries: the page says at once that the server is away, and asks again when it is back.
        client = stack.enter_context(Client(url or DEFAULT_URL, retries=0))

        from sam3_triton.app import web
        from sam3_triton.app.backend import Service

        limits = Limits(max_bytes, max_pixels)
        web.run(Service(client, http_url, limits, clips=clips.Clips(max_video_bytes)), listener)
