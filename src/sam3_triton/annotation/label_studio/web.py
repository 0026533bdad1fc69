"""The routes that Label Studio calls.

Of a failed call it shows only the status line. So this is the standard library's server, which
lets a message stand there.
"""

import base64
import hmac
import json
import logging
import re
import socket
from collections.abc import Iterator
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from sam3_triton.annotation.label_studio.backend import ONE_BY_ONE, MlBackend
from sam3_triton.errors import InvalidInput, Sam3Error, ServerUnavailable

log = logging.getLogger(__name__)

PASSWORD_VARIABLE = "SAM3_BACKEND_PASSWORD"
MAX_BODY = 64_000_000  # tasks come with all their annotations and predictions


class Server(ThreadingHTTPServer):
    def __init__(self, backend: MlBackend, listener: socket.socket, password: str = "") -> None:
        super().__init__(listener.getsockname()[:2], _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket, self.backend, self.password = listener, backend, password.encode()


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 30

    def handle(self) -> None:
        with suppress(ConnectionError):  # the caller has left
            super().handle()

    def log_message(self, format: str, *arguments: Any) -> None:
        log.debug(format, *arguments)

    def do_GET(self) -> None:
        if self._route() in ("", "/health"):
            self._send(200, {"status": "UP"})
        else:
            self._fail(404, "there is no such route")

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if not re.fullmatch(r"[0-9]{1,15}", length):
            return self._fail(411, "the request has no Content-Length")
        route, refusal = self._route(), self._refusal()
        chunks = self._chunks(int(length))
        if route in ("/setup", "/predict") and not refusal and int(length) <= MAX_BODY:
            return self._answer(route, b"".join(chunks))
        for _ in chunks:  # a caller sends it all before it reads the reply
            pass
        if route in ("/webhook", "/train"):  # sent without the password; nothing is trained
            self._send(200, {})
        elif refusal:
            self._fail(*refusal)
        elif route == "/predict":
            log.warning(f"A request is over {MAX_BODY:,} bytes: asking for its tasks one by one.")
            self._send(200, ONE_BY_ONE)
        elif route == "/setup":
            self._fail(413, f"the request is over {MAX_BODY:,} bytes")
        else:
            self._fail(404, "there is no such route")

    def _route(self) -> str:
        return self.path.partition("?")[0].rstrip("/")

    def _chunks(self, left: int) -> Iterator[bytes]:
        while left and (chunk := self.rfile.read(min(left, 1 << 20))):
            left -= len(chunk)
            yield chunk

    def _refusal(self) -> tuple[int, str] | None:
        if "Origin" in self.headers:  # any page that is open on this machine can reach the port
            return 403, "this port is for Label Studio's server, not for browsers"
        given = b""
        with suppress(ValueError):
            credentials = self.headers.get("Authorization", "").removeprefix("Basic ")
            given = base64.b64decode(credentials).partition(b":")[2]
        # Label Studio sends it in Latin-1, and most others in UTF-8.
        readings = given, given.decode("latin-1").encode()
        password = self.server.password
        if password and not any(hmac.compare_digest(each, password) for each in readings):
            return 401, f"choose Basic Authentication, with {PASSWORD_VARIABLE} as the password"
        return None

    def _answer(self, route: str, body: bytes) -> None:
        backend = self.server.backend
        try:
            answer = (backend.setup if route == "/setup" else backend.predict)(_parsed(body))
        except Sam3Error as error:
            log.error(str(error))
            statuses = {InvalidInput: 400, ServerUnavailable: 503}
            status = next((n for kind, n in statuses.items() if isinstance(error, kind)), 502)
            self._fail(status, str(error))
        except Exception:
            log.exception(f"{route} failed")
            self._fail(500, "internal error; see the back end's log")
        else:
            self._send(200, answer)

    def _fail(self, status: int, message: str) -> None:
        # Label Studio puts this line into a page as it is.
        self._send(status, {"error": message}, re.sub(r"[^ -;=?-~]", "?", message)[:500])

    def _send(self, status: int, answer: object, reason: str | None = None) -> None:
        body = json.dumps(answer, separators=(",", ":")).encode()
        self.send_response(status, reason)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def _parsed(body: bytes) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(request := json.loads(body), dict):
            return request
    raise InvalidInput("the request is not a JSON object")
