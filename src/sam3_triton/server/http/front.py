"""The public HTTP and metrics ports, each on a thread beside the supervisor."""

import socket
import threading
from typing import Any

import uvicorn


class Front:
    def __init__(self, app: Any, listener: socket.socket, **tls: Any) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            log_level="error",
            access_log=False,
            server_header=False,
            ws="none",
            timeout_keep_alive=75,  # longer than balancers', so that they close first
            **tls,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    def stop(self) -> None:
        """Stop listening. Requests in flight finish, after which it is no longer `running`."""
        self._server.should_exit = True
