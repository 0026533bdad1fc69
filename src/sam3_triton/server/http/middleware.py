"""What happens to every request: an id, a log line, JSON errors, and the API key."""

import base64
import hmac
import logging
import re
import secrets
import time

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sam3_triton import tracebacks
from sam3_triton.server.http.backend import HttpMetrics
from sam3_triton.server.http.statuses import failure, response_to

log = logging.getLogger(__name__)

_USABLE_ID = re.compile(r"[\w.:-]{1,64}", re.ASCII)
_HEALTH = re.compile(r"/v2/health/(live|ready)")
_FOR_BROWSERS = re.compile(r"/|/docs(/[\w.-]+)?|/openapi\.json")


class Recorded:
    """Gives each request an id, answers its errors as JSON, then logs and counts it."""

    def __init__(self, app: ASGIApp, metrics: HttpMetrics | None = None) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status = time.perf_counter(), 0
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if _USABLE_ID.fullmatch(given) else secrets.token_hex(8)
        scope.setdefault("state", {})["request_id"] = request_id

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                headers = MutableHeaders(scope=message)
                headers["X-Request-Id"] = request_id
                headers["X-Content-Type-Options"] = "nosniff"
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception as error:
            if (response := response_to(error)) is None:
                log.exception("request %s failed", request_id)
                response = failure(500, f"internal error; see request {request_id} in the log")
            tracebacks.drop(error)  # its frames hold the body, and perhaps a decoded picture
            if not status:
                await response(scope, receive, send_with_id)
        seconds = time.perf_counter() - started
        # The route's pattern, never the caller's URL: that may hold a key, and has no bound.
        route = getattr(scope.get("route"), "path", "other")
        if self._metrics:
            self._metrics.record(route, status, seconds)
        routine = status < 400 or _HEALTH.fullmatch(route)  # the model logs its own successes
        log.log(
            logging.DEBUG if routine else logging.INFO,
            "request %s: %.10s %s %d in %.1f ms",
            *(request_id, scope["method"], route, status, seconds * 1000),
        )


class KeyRequired:
    """Refuses all but health checks without the key, before any of the body is read."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and not _HEALTH.fullmatch(scope["path"]):
            self._check(scope)
        await self._app(scope, receive, send)

    def _check(self, scope: Scope) -> None:
        # A browser cannot send a bearer token to open a page, but it can ask for a password.
        page = scope["method"] == "GET" and _FOR_BROWSERS.fullmatch(scope["path"])
        scheme, _, value = Headers(scope=scope).get("authorization", "").partition(" ")
        given = b""
        if scheme.lower() == "bearer":
            given = value.strip().encode("latin-1")
        elif scheme.lower() == "basic" and page:
            given = _password(value)
        if not hmac.compare_digest(given, self._key):
            fault = "the API key is wrong" if given else "this server needs an API key"
            challenge = 'Basic realm="Give the API key as the password"' if page else "Bearer"
            raise HTTPException(
                401, f"{fault}; send 'Authorization: Bearer KEY'", {"WWW-Authenticate": challenge}
            )


def _password(credentials: str) -> bytes:
    try:
        return base64.b64decode(credentials).partition(b":")[2]
    except ValueError:
        return b""
