"""A stream's frames on their way to a server's `tracker` model."""

import os
import queue
import threading
from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sam3_triton.client.transport import Call, Transport
from sam3_triton.contract import TRACKER
from sam3_triton.detections import Detections
from sam3_triton.errors import InvalidInput, Sam3Error, ServerError, UnknownStream
from sam3_triton.protocol import compact
from sam3_triton.protocol.kserve import Arrays, Sequenced
from sam3_triton.request import TrackRequest
from sam3_triton.streams.channel import Channel

if TYPE_CHECKING:
    from sam3_triton.client.shared_memory import Lease, SharedMemory

_PARTING_SECONDS = 2.0
_NO_SEQUENCE = "must specify the START flag"  # Triton's words


class _Owed(NamedTuple):
    call: Call[Arrays]
    lease: "Lease | None"


class RemoteChannel(Channel):
    def __init__(
        self,
        transport: Transport,
        check: Callable[[], None],
        shared: "SharedMemory | None",
        timeout: float,
    ) -> None:
        """`check` raises unless the server can track."""
        self._transport, self._check, self._shared = transport, check, shared
        self._timeout = timeout
        self._owed: deque[_Owed | Sam3Error] = deque()

    def send(self, name: int, request: TrackRequest) -> None:
        tensors, starts = compact.encode_request(request), request.frame_number == 1
        try:
            if starts:
                self._check()
            lease = self._shared.place(tensors["image"], self._timeout) if self._shared else None
        except Sam3Error as error:
            return self._owed.append(error)
        more = {"region": lease.region.name} if lease else {}
        call = self._call(tensors, Sequenced(name, starts, False), **more)
        self._owed.append(_Owed(call, lease))
        self._begin(call)

    def receive(self, timeout: float) -> Detections:
        if isinstance(owed := self._owed[0], Sam3Error):
            self._owed.popleft()
            raise owed
        try:
            reply = self._finish(owed.call, timeout)
        except (InvalidInput, ServerError) as error:  # the server has done with the frame
            with self._owed.popleft().lease or nullcontext():  # type: ignore[union-attr]
                if _NO_SEQUENCE in str(error):
                    raise UnknownStream("the server does not have the stream") from None
                raise
        with owed.lease or nullcontext():
            self._owed.popleft()
        return compact.decode_answer(reply)

    def hang_up(self) -> None:
        while self._owed:
            # The server may yet read such a region, so no other frame may be put there.
            if isinstance(owed := self._owed.pop(), _Owed) and owed.lease:
                owed.lease.owner.forget(owed.lease.region)

    def end(self, name: int) -> None:
        call = self._call({"image": np.empty((1, 0), np.uint8)}, Sequenced(name, False, True))
        with suppress(Sam3Error):
            self._begin(call)
            self._finish(call, _PARTING_SECONDS)

    def _call(self, tensors: Arrays, sequence: Sequenced, **more: Any) -> Call[Arrays]:
        outputs = [compact.OUTPUT.name]
        return self._transport.infer(
            TRACKER, tensors, os.urandom(8).hex(), outputs, sequence=sequence, **more
        )

    @abstractmethod
    def _begin(self, call: Call[Arrays]) -> None: ...

    @abstractmethod
    def _finish(self, call: Call[Arrays], timeout: float) -> Arrays: ...


class HttpChannel(RemoteChannel):
    depth = 1  # two calls could overtake each other

    def _begin(self, call: Call[Arrays]) -> None:
        pass

    def _finish(self, call: Call[Arrays], timeout: float) -> Arrays:
        return self._transport.run(call, timeout)


class GrpcChannel(RemoteChannel):
    """One gRPC stream, which keeps the frames in order, and on one replica behind a balancer."""

    _transport: Any
    _open: "_Pipe | None" = None

    def hang_up(self) -> None:
        if self._open:
            self._open.close()
            self._open = None
        super().hang_up()

    def _begin(self, call: Call[Arrays]) -> None:
        if self._open and self._open.ended and len(self._owed) <= 1:  # while the stream was idle
            self._open.close()
            self._open = None
        self._open = self._open or _Pipe(self._transport)
        self._open.requests.put(call.message)

    def _finish(self, call: Call[Arrays], timeout: float) -> Arrays:
        assert self._open
        try:
            reply = self._open.replies.get(timeout=timeout)
        except queue.Empty:
            raise self._transport.address.late() from None
        if isinstance(reply, Sam3Error):
            raise reply
        return reply


class _Pipe:
    def __init__(self, transport: Any) -> None:
        self.requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self.replies: queue.SimpleQueue[Arrays | Sam3Error] = queue.SimpleQueue()
        self.ended = False
        replies, self._cancel = transport.stream(iter(self.requests.get, None))
        threading.Thread(target=self._read, args=(replies,), daemon=True).start()

    def close(self) -> None:
        self.requests.put(None)
        self._cancel()

    def _read(self, replies: Any) -> None:
        for reply in replies:
            self.replies.put(reply)
        self.ended = True
