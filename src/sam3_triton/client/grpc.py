"""Triton's gRPC protocol."""

import asyncio
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from sam3_triton.client.transport import Call, Transport
from sam3_triton.errors import AuthenticationError, InvalidInput, Sam3Error, from_wire
from sam3_triton.host import keys
from sam3_triton.protocol import kserve
from sam3_triton.protocol.kserve import Arrays, Sequenced

T = TypeVar("T")
_INFER, _STREAM = "ModelInfer", "ModelStreamInfer"
_GONE = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
_PASSING = ("cancel", "not ready", "is stopping", "unknown model", "no longer accept")
_UNTRUSTED = ("certificate_verify_failed", "hostname verification", "peer name")
_VARINT, _BYTES = 0, 2  # protobuf's wire types; these messages have no others at their top level
_STREAM_REPLY = service_pb2.ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER << 3 | _BYTES
_INPUT_CONTENTS = service_pb2.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER << 3 | _BYTES
_OUTPUT_CONTENTS = service_pb2.ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER << 3 | _BYTES


class GrpcTransport(Transport):
    def infer(
        self,
        model: str,
        inputs: Arrays,
        request_id: str = "",
        outputs: Sequence[str] = (),
        region: str = "",
        *,
        sequence: Sequenced | None = None,
    ) -> Call[Arrays]:
        """`region` is the shared memory that holds `image`, if any does."""
        message = service_pb2.ModelInferRequest(model_name=model, id=request_id)
        sent = {name: x for name, x in inputs.items() if not (region and name == "image")}
        for name, array in sent.items():
            message.inputs.add(name=name, datatype=kserve.datatype(array), shape=array.shape)
        if region:
            entry = message.inputs.add(name="image", datatype="UINT8", shape=inputs["image"].shape)
            entry.parameters["shared_memory_region"].string_param = region
            entry.parameters["shared_memory_byte_size"].int64_param = entry.shape[1]
        for name in outputs:
            message.outputs.add(name=name)
        if sequence:
            message.parameters["sequence_id"].int64_param = sequence.sequence_id
            message.parameters["sequence_start"].bool_param = sequence.sequence_start
            message.parameters["sequence_end"].bool_param = sequence.sequence_end
        data = write_request(message, map(kserve.to_buffer, sent.values()))
        return Call(_INFER, data, _read_outputs)

    def parameters(self, model: str) -> Call[dict[str, str]]:
        return Call("ModelConfig", service_pb2.ModelConfigRequest(name=model), _read_parameters)

    def config(self, model: str) -> Call[Any]:
        return Call("ModelConfig", service_pb2.ModelConfigRequest(name=model), lambda r: r.config)

    def ready(self, model: str) -> Call[bool]:
        return Call("ModelReady", service_pb2.ModelReadyRequest(name=model), lambda r: r.ready)

    def run(self, call: Call[T], timeout: float) -> T:
        with self._plain_errors():
            return call.read(self._invoke(self._connection(), call, timeout))

    async def run_async(self, call: Call[T], timeout: float) -> T:
        if not _has_own_aio():
            return await asyncio.to_thread(self.run, call, timeout)
        stub = self._connection(asyncio.get_running_loop())
        with self._plain_errors():
            return call.read(await self._invoke(stub, call, timeout))

    async def close_async(self) -> None:
        if stub := self._connections.pop(asyncio.get_running_loop(), None):
            await stub.close()
        self.close()  # streams use that one

    def stream(
        self, messages: Iterator[bytes]
    ) -> tuple[Iterator[Arrays | Sam3Error], Callable[[], object]]:
        """The answers to `infer`'s messages, then why the stream has ended; and its cancelling."""
        call = self._connection().ModelStreamInfer(messages, metadata=self._metadata())

        def replies() -> Iterator[Arrays | Sam3Error]:
            try:
                yield from map(self._read_streamed, call)
                yield self.address.unavailable("it has ended the stream")
            except grpc.RpcError as error:
                yield self._translate(error.code(), error.details() or "")

        return replies(), call.cancel

    def _read_streamed(self, data: bytes) -> Arrays | Sam3Error:
        """A stream's failures have no status, only words."""
        if data and data[0] == _STREAM_REPLY:
            size, at = _read_varint(view := memoryview(data), 1)
            return _read_outputs(view[at : at + size])
        words = service_pb2.ModelStreamInferResponse.FromString(data).error_message
        if any(sign in words.lower() for sign in _PASSING):
            return from_wire(words) or self.address.unavailable(words)
        return self._translate(grpc.StatusCode.UNKNOWN, words)

    def _invoke(self, stub: Any, call: Call[Any], timeout: float) -> Any:
        metadata = self._metadata(call.headers)
        return getattr(stub, call.method)(call.message, timeout=timeout, metadata=metadata)

    def _metadata(self, headers: Mapping[str, str] | None = None) -> tuple[tuple[str, str], ...]:
        headers = headers or ({keys.API_KEY: self._api_key} if self._api_key else {})
        return tuple((keys.GRPC_PREFIX + name, value) for name, value in headers.items())

    def _connect(self, asynchronous: bool) -> Any:
        library, address = grpc.aio if asynchronous else grpc, self.address
        options = [
            ("grpc.max_send_message_length", -1),
            ("grpc.max_receive_message_length", -1),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 1000),
            ("grpc.enable_http_proxy", int(not address.is_loopback)),
            ("grpc.use_local_subchannel_pool", 1),  # or a new client inherits an old one's back-off
        ]
        if address.is_tls:
            roots = grpc.ssl_channel_credentials(self._ca_file and self._ca_file.read_bytes())
            channel = library.secure_channel(address.target, roots, options)
        else:
            channel = library.insecure_channel(address.target, options)
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        # Bytes in and out: `write_request` and `read_reply` frame these messages.
        stub.ModelInfer = channel.unary_unary(
            f"/inference.GRPCInferenceService/{_INFER}", _registered_method=True
        )
        stub.ModelStreamInfer = channel.stream_stream(
            f"/inference.GRPCInferenceService/{_STREAM}", _registered_method=True
        )
        stub.close = channel.close
        return stub

    @contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            raise self._translate(error.code(), error.details() or "") from None

    def _translate(self, code: grpc.StatusCode, details: str) -> Sam3Error:
        if ours := from_wire(details):
            return ours
        if code == grpc.StatusCode.INVALID_ARGUMENT:
            return InvalidInput(details)
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            return self.address.late()
        if "protocol is restricted" in details and keys.ADMIN_KEY in details:
            return AuthenticationError(f"the server at {self.address.target} refused the admin key")
        # Triton gives a wrong key the code of overload; a proxy may use the proper one.
        if "protocol is restricted" in details or code == grpc.StatusCode.UNAUTHENTICATED:
            return self.address.refused_key(bool(self._api_key))
        # A proxy resets the stream when its replica dies in mid-reply.
        if code in _GONE or "RST_STREAM" in details:
            if any(sign in details.lower() for sign in _UNTRUSTED):
                return self.address.untrusted(details[-100:])
            if "connect" in details or "resol" in details:
                return self.address.unreachable(details.rpartition(": ")[2])
            return self.address.unavailable(details)
        return self.address.failed(details)


@cache
def _first_process_with_aio() -> int:
    return os.getpid()


def _has_own_aio() -> bool:
    """In a fork of a process that has used it, grpc.aio hangs or crashes, even on a new channel."""
    return _first_process_with_aio() == os.getpid()


def _read_outputs(message: bytes | memoryview) -> Arrays:
    reply, contents = read_reply(message)
    return {
        output.name: kserve.from_bytes(data, output.datatype, output.shape)
        for output, data in zip(reply.outputs, contents, strict=True)
    }


def _read_parameters(reply: Any) -> dict[str, str]:
    return {key: value.string_value for key, value in reply.config.parameters.items()}


def write_request(head: Any, contents: Iterable[bytes | memoryview]) -> bytes:
    """The tensors are kept out of protobuf, which would copy them twice."""
    parts = [head.SerializeToString()]
    for data in contents:
        parts += [_varint(_INPUT_CONTENTS) + _varint(len(data)), data]
    return b"".join(parts)


def read_reply(data: bytes | memoryview) -> tuple[Any, list[memoryview]]:
    """The reply without its tensors' contents, and views of those."""
    view, at = memoryview(data), 0
    head, contents = [], []
    while at < len(view):
        start = at
        tag, at = _read_varint(view, at)
        if tag & 7 not in (_VARINT, _BYTES):
            whole = service_pb2.ModelInferResponse.FromString(bytes(data))
            return whole, [memoryview(each) for each in whole.raw_output_contents]
        value, at = _read_varint(view, at)
        if tag & 7 == _BYTES:
            at += value
        if tag == _OUTPUT_CONTENTS:
            contents.append(view[at - value : at])
        else:
            head.append(view[start:at])
    return service_pb2.ModelInferResponse.FromString(b"".join(head)), contents


def _varint(value: int) -> bytes:
    digits = bytearray()
    while value > 127:
        digits.append(value & 127 | 128)
        value >>= 7
    return bytes([*digits, value])


def _read_varint(view: memoryview, at: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        value |= (view[at] & 127) << shift
        at, shift = at + 1, shift + 7
        if view[at - 1] < 128:
            return value, at
