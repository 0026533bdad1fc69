"""The video tab's routes. All that change something are PUT or DELETE, as for pictures."""

import threading
from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from fastapi import APIRouter, Body, Depends, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect

from sam3_triton import draw
from sam3_triton.app.backend import Service
from sam3_triton.app.clips import Clip
from sam3_triton.app.pictures import base_name
from sam3_triton.app.replies import PRIVATE, refusal
from sam3_triton.app.screen import svg_path
from sam3_triton.app.video import example, runs
from sam3_triton.app.video.frames import Frames
from sam3_triton.app.video.order import Order
from sam3_triton.errors import InvalidInput, Sam3Error
from sam3_triton.hints import parse_objects, within
from sam3_triton.workflows.video.plan import VideoPlan

_MEDIA_TYPES = {"output": "video/mp4", "jsonl": "application/jsonl", "mot": "text/plain"}


class _Refused(Exception):
    """With a status and a message."""


class _Explaining(APIRoute):
    """Turns errors into replies that the page can show."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def explain(request: Request) -> Response:
            try:
                return await handle(request)
            except _Refused as refused:
                return refusal(*refused.args)
            except Sam3Error as error:
                clip = getattr(request.state, "clip", None)
                message = clip.public(error) if clip else str(error)
                return refusal(400 if isinstance(error, InvalidInput) else 503, message)

        return explain


def router(backend: Service) -> APIRouter:
    router, clips = APIRouter(route_class=_Explaining), backend.clips
    turns, starting = threading.Semaphore(runs.AT_ONCE), threading.Lock()

    async def named(token: str, request: Request) -> Clip:
        if (clip := clips.get(token)) is None:
            raise _Refused(404, "The app no longer has this clip.")
        request.state.clip = clip
        return clip

    Named = Annotated[Clip, Depends(named)]

    @router.get("/example-clip")
    def example_clip() -> Response:
        return Response(example.clip(), media_type="video/mp4")

    @router.get("/example-clip/orders")
    def example_orders(can_click: bool) -> list[dict[str, Any]]:
        return example.orders(can_click)

    @router.put("/clips")
    async def upload(request: Request, name: str = "") -> dict[str, Any]:
        name, most = base_name(name or "clip"), clips.max_bytes
        too_large = _Refused(413, f"{name}: the video is over the limit of {most:,} bytes")
        if (size := int(request.headers.get("content-length", most))) > most:
            raise too_large
        clip = None
        try:
            request.state.clip = clip = await run_in_threadpool(clips.add, name, size)
            with clip.path.open("wb") as file:
                async for chunk in request.stream():
                    if file.tell() + len(chunk) > most:
                        raise too_large
                    await run_in_threadpool(file.write, chunk)
                    clips.get(clip.token)  # a slow upload is not an idle one
                clip.size = file.tell()
            frames = await run_in_threadpool(Frames, clip.path, backend.limits, clip.closed)
            clip.work = runs.Work(frames)
            return _state(clip)
        except ClientDisconnect:
            raise _Refused(400, f"{name}: the upload broke off") from None
        except OSError as error:
            if isinstance(error, Sam3Error):
                raise
            raise _Refused(507, f"{name}: the app cannot store it: {error.strerror}") from None
        finally:
            if clip is not None and clip.work is None:
                clips.remove(clip.token)

    @router.get("/clips/{token}")
    async def state(clip: Named) -> dict[str, Any]:
        return _state(clip)

    @router.delete("/clips/{token}", status_code=204)
    def remove(token: str) -> None:
        clips.remove(token)

    @router.get("/clips/{token}/frames/{index}")
    def frame(clip: Named, index: int) -> Response:
        frames = clip.work.frames
        preview = frames.preview(index)
        headers = PRIVATE | {"Sam3-Time": str(frames.times[index])}
        return Response(preview, media_type="image/jpeg", headers=headers)

    @router.put("/clips/{token}/frames/{index}/outlines")
    def outlines(
        clip: Named, index: int, objects: Annotated[list[str], Body()]
    ) -> list[dict[str, str]]:
        """What the clicks select, so that they can be put right before a run."""
        found = backend.client.select(clip.work.frames.pixels(index), parse_objects(objects))
        return [
            {
                "path": svg_path(counts, found.height, found.width),
                "colour": "rgb({} {} {})".format(*draw.colour(number)),  # as in the result
            }
            for number, counts in enumerate(found.rles or (), 1)
        ]

    @router.put("/clips/{token}/run")
    def start(clip: Named, order: Order) -> dict[str, Any]:
        frames, plan = clip.work.frames, VideoPlan(**order.asked)
        within(plan.objects, frames.width, frames.height)
        with starting:
            if clip.work.run is not None and clip.work.run.phase != "ended":
                raise _Refused(409, "This clip is being worked on. Cancel that run first.")
            clip.work.run = runs.Run(backend, clip, order)
            clip.work.run.start(turns)
        return _state(clip)

    @router.delete("/clips/{token}/run")
    async def cancel(clip: Named) -> dict[str, Any]:
        clip.stop.set()
        return _state(clip)

    @router.get("/clips/{token}/results/{run}/{kind}")
    def download(clip: Named, run: str, kind: str) -> Response:
        result = clip.work.result
        if result is None or result.id != run or (file := result.file(kind)) is None:
            raise _Refused(404, "The app no longer has this result.")
        return FileResponse(file[0], 200, PRIVATE, _MEDIA_TYPES[kind], filename=file[1])

    return router


def _state(clip: Clip) -> dict[str, Any]:
    work: runs.Work = clip.work
    frames = work.frames
    return {
        "token": clip.token,
        "name": clip.name,
        **{fact: getattr(frames, fact) for fact in ("width", "height", "ratio", "has_sound")},
        "counted": frames.counted,
        "frames": len(frames.times),
        "faults": list(map(clip.public, frames.faults)),
        "run": work.run and work.run.progress(),  # first: once it has ended, its result is there
        "result": work.result and work.result.report(),
    }
