"""What gRPC and HTTP have in common: the address, the calls, and the words for their failures."""

import asyncio
import ctypes
import os
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, TypeVar
from urllib.parse import urlsplit
from weakref import WeakSet

from sam3_triton.contract import PIPELINE
from sam3_triton.detections import Detections
from sam3_triton.errors import (
    AuthenticationError,
    DeadlineExceeded,
    InvalidInput,
    Sam3Error,
    ServerError,
    ServerUnavailable,
)
from sam3_triton.protocol import compact
from sam3_triton.protocol.kserve import Arrays, Sequenced

T = TypeVar("T")
DEFAULT_URL = "localhost:8001"


@dataclass(frozen=True)
class Address:
    target: str  # HOST:PORT for gRPC, a base URL for HTTP
    is_http: bool
    is_loopback: bool  # then proxies named in the environment are ignored
    is_tls: bool

    @classmethod
    def parse(cls, url: str, tls: bool = False) -> "Address":
        """`tls` settles it for an address without a scheme."""
        try:
            parts = urlsplit(url if "://" in url else f"grpc{'s' * tls}://{url}")
            port = parts.port
            if parts.scheme not in ("grpc", "grpcs", "http", "https") or not parts.hostname:
                raise ValueError
        except ValueError:
            raise InvalidInput(
                f"cannot read the address {url!r}; write HOST:PORT for gRPC or http://HOST:PORT "
                "(with TLS, grpcs:// or https://)"
            ) from None
        loopback = parts.hostname in ("localhost", "127.0.0.1", "::1")
        tls = parts.scheme.endswith("s")
        if parts.scheme.startswith("grpc"):
            return cls(parts.netloc if port else f"{parts.netloc}:8001", False, loopback, tls)
        # People paste the route that they gave curl. Any other path may be a proxy's prefix.
        return cls(re.sub(r"(/v1/(segment|select))?/*$", "", url), True, loopback, tls)

    def unavailable(self, cause: object) -> ServerUnavailable:
        return ServerUnavailable(f"the server at {self.target} is not available: {cause}")

    def failed(self, cause: str) -> Sam3Error:
        if "Stub process" in cause:  # Triton's words for a model that died, and will be restarted
            return self.unavailable("its model is restarting")
        return ServerError(f"the server at {self.target} failed: {cause}")

    def refused_key(self, sent_one: bool) -> AuthenticationError:
        problem = "refused the API key" if sent_one else "needs an API key"
        return AuthenticationError(f"the server at {self.target} {problem}; set SAM3_API_KEY")

    def untrusted(self, cause: object) -> AuthenticationError:
        return AuthenticationError(
            f"the certificate of {self.target} is not trusted for that name; "
            f"set SAM3_CA_FILE to its authority's PEM file [{cause}]"
        )

    def unreachable(self, cause: object) -> ServerUnavailable:
        protocol, port = ("HTTP", 8000) if self.is_http else ("gRPC", 8001)
        return ServerUnavailable(
            f"cannot reach a server at {self.target}. Is `sam3 serve` running and ready, "
            f"and is this its {protocol} port ({port} by default), "
            f"{'with' if self.is_tls else 'without'} TLS? [{cause}]"
        )

    def late(self) -> DeadlineExceeded:
        return DeadlineExceeded(f"the server at {self.target} did not answer before the deadline")


def authority(address: Address, given: str | os.PathLike[str] | None) -> Path | None:
    """The PEM file to trust for this address, if not the system's."""
    if not (address.is_tls and (named := given or os.environ.get("SAM3_CA_FILE"))):
        return None
    try:
        if b"-----BEGIN CERTIFICATE-----" not in Path(named).read_bytes():
            raise InvalidInput(f"{named} holds no PEM certificate")
    except OSError as error:
        raise InvalidInput(f"cannot read the authority's file {named}: {error.strerror}") from None
    return Path(named)


@dataclass(frozen=True)
class Call(Generic[T]):
    method: str  # gRPC's method, or HTTP's path
    message: Any
    read: Callable[[Any], T]
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)


class Transport(ABC):
    """Most methods only describe a call; `run` or `run_async` makes it."""

    def __init__(
        self, address: Address, api_key: str | None = None, ca_file: Path | None = None
    ) -> None:
        self.address, self._api_key, self._ca_file = address, api_key, ca_file
        # An asyncio connection belongs to its event loop, so each loop gets one.
        self._connections: dict[asyncio.AbstractEventLoop | None, Any] = {}
        self._connecting = threading.Lock()
        _transports.add(self)

    def leave_to_parent(self) -> None:
        """After a fork. On a shared socket, one process would read the other's answers."""
        # Never freed, even at exit: gRPC would wait for threads that the fork does not have.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._connections))
        self._connections, self._connecting = {}, threading.Lock()

    def ask(self, tensors: Arrays, request_id: str, **more: Any) -> Call[Detections]:
        """The one way in which our own callers ask the model. `tensors` are the compact form's."""
        call: Call[Any] = self.infer(PIPELINE, tensors, request_id, [compact.OUTPUT.name], **more)
        return replace(call, read=lambda reply: compact.decode_answer(call.read(reply)))

    @abstractmethod
    def infer(
        self,
        model: str,
        inputs: Arrays,
        request_id: str = "",
        outputs: Sequence[str] = (),
        *,
        sequence: Sequenced | None = None,
    ) -> Call[Arrays]: ...

    @abstractmethod
    def parameters(self, model: str) -> Call[dict[str, str]]: ...

    @abstractmethod
    def ready(self, model: str) -> Call[bool]: ...

    @abstractmethod
    def run(self, call: Call[T], timeout: float) -> T: ...

    @abstractmethod
    async def run_async(self, call: Call[T], timeout: float) -> T: ...

    @abstractmethod
    async def close_async(self) -> None: ...

    @abstractmethod
    def _connect(self, asynchronous: bool) -> Any: ...

    def close(self) -> None:
        if connection := self._connections.pop(None, None):
            connection.close()

    def _connection(self, loop: asyncio.AbstractEventLoop | None = None) -> Any:
        with self._connecting:
            if loop not in self._connections:
                for ended in [each for each in self._connections if each and each.is_closed()]:
                    del self._connections[ended]
                self._connections[loop] = self._connect(loop is not None)
            return self._connections[loop]


_transports: WeakSet[Transport] = WeakSet()


def _after_fork() -> None:
    for transport in _transports:
        transport.leave_to_parent()


if hasattr(os, "register_at_fork"):  # not on Windows
    os.register_at_fork(after_in_child=_after_fork)
