"""Triton's gRPC protocol. Each method describes a call; `run` or `run_async` makes it."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from sam3_triton.client.address import Address
from sam3_triton.errors import AuthenticationError, InvalidInput, Sam3Error
from sam3_triton.host import keys
from sam3_triton.protocol import kserve
from sam3_triton.protocol.plain import Tensors

T = TypeVar("T")
_INFER = "ModelInfer"
_GONE = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
_UNTRUSTED = ("certificate_verify_failed", "hostname verification", "peer name")


@dataclass(frozen=True)
class Call(Generic[T]):
    method: str
    message: Any
    read: Callable[[Any], T]
    admin_key: str = field(default="", repr=False)


@dataclass(frozen=True)
class Placed:
    """A uint8 tensor that lies in a region of shared memory which the server knows."""

    region: str
    size: int


class GrpcTransport:
    def __init__(
        self,
        address: Address,
        asynchronous: bool = False,
        api_key: str | None = None,
        ca_file: Path | None = None,
    ) -> None:
        self._address = address
        self._library = grpc.aio if asynchronous else grpc
        self._metadata = ((keys.GRPC_PREFIX + keys.API_KEY, api_key),) if api_key else ()
        self._roots = ca_file.read_bytes() if ca_file and address.is_tls else None
        self._channel: Any = None
        self._stub: Any = None
        self._connecting = threading.Lock()

    def infer(
        self,
        model: str,
        inputs: Tensors,
        request_id: str = "",
        outputs: Sequence[str] = (),
        placed: Mapping[str, Placed] | None = None,
    ) -> Call[Tensors]:
        message = service_pb2.ModelInferRequest(model_name=model, id=request_id)
        for name, array in inputs.items():
            message.inputs.add(name=name, datatype=kserve.datatype(array), shape=array.shape)
        for name, place in (placed or {}).items():
            entry = message.inputs.add(name=name, datatype="UINT8", shape=(1, place.size))
            entry.parameters["shared_memory_region"].string_param = place.region
            entry.parameters["shared_memory_byte_size"].int64_param = place.size
        for name in outputs:
            message.outputs.add(name=name)
        return Call(
            _INFER,
            kserve.write_request(message, map(kserve.to_buffer, inputs.values())),
            _read_outputs,
        )

    def parameters(self, model: str) -> Call[dict[str, str]]:
        return Call("ModelConfig", service_pb2.ModelConfigRequest(name=model), _read_parameters)

    def config(self, model: str) -> Call[Any]:
        return Call("ModelConfig", service_pb2.ModelConfigRequest(name=model), lambda r: r.config)

    def ready(self, model: str) -> Call[bool]:
        return Call("ModelReady", service_pb2.ModelReadyRequest(name=model), lambda r: r.ready)

    def run(self, call: Call[T], timeout: float) -> T:
        with self._plain_errors():
            return call.read(self._invoke(call, timeout))

    async def run_async(self, call: Call[T], timeout: float) -> T:
        with self._plain_errors():
            return call.read(await self._invoke(call, timeout))

    def close(self) -> None:
        if self._channel:
            self._channel.close()

    async def close_async(self) -> None:
        if self._channel:
            await self._channel.close()

    def _invoke(self, call: Call[Any], timeout: float) -> Any:
        # Connected on first use, since an asyncio channel belongs to the loop that is running then.
        with self._connecting:
            if self._stub is None:
                self._channel = self._connect()
                self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
                # Bytes in and out: `frames` writes and reads these messages.
                self._stub.ModelInfer = self._channel.unary_unary(
                    f"/inference.GRPCInferenceService/{_INFER}", _registered_method=True
                )
        metadata = self._metadata
        if call.admin_key:
            metadata = ((keys.GRPC_PREFIX + keys.ADMIN_KEY, call.admin_key),)
        return getattr(self._stub, call.method)(call.message, timeout=timeout, metadata=metadata)

    def _connect(self) -> Any:
        options = {
            "grpc.max_send_message_length": -1,
            "grpc.max_receive_message_length": -1,
            "grpc.initial_reconnect_backoff_ms": 100,
            "grpc.max_reconnect_backoff_ms": 1000,
            "grpc.enable_http_proxy": int(not self._address.is_loopback),
            "grpc.use_local_subchannel_pool": 1,  # or a new client inherits an old one's back-off
        }
        if not self._address.is_tls:
            return self._library.insecure_channel(self._address.target, list(options.items()))
        credentials = grpc.ssl_channel_credentials(self._roots)
        return self._library.secure_channel(
            self._address.target, credentials, list(options.items())
        )

    @contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            raise self._translate(error.code(), error.details() or "") from None

    def _translate(self, code: grpc.StatusCode, details: str) -> Sam3Error:
        if code == grpc.StatusCode.INVALID_ARGUMENT:
            return InvalidInput(details)
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            return self._address.late()
        if "protocol is restricted" in details and keys.ADMIN_KEY in details:
            return AuthenticationError(
                f"the server at {self._address.target} refused the admin key"
            )
        # Triton gives a wrong key the code of overload; a proxy may use the proper one.
        if "protocol is restricted" in details or code == grpc.StatusCode.UNAUTHENTICATED:
            return self._address.refused_key(bool(self._metadata))
        # A proxy resets the stream when its replica dies in mid-reply.
        if code in _GONE or "RST_STREAM" in details:
            if any(sign in details.lower() for sign in _UNTRUSTED):
                return self._address.untrusted(details[-100:])
            if "connect" in details or "resol" in details:
                return self._address.unreachable(details.rpartition(": ")[2])
            return self._address.unavailable(details)
        return self._address.failed(details)


def _read_outputs(message: bytes) -> Tensors:
    reply, contents = kserve.read_reply(message)
    return {
        output.name: kserve.from_bytes(data, output.datatype, output.shape)
        for output, data in zip(reply.outputs, contents, strict=True)
    }


def _read_parameters(reply: Any) -> dict[str, str]:
    return {key: value.string_value for key, value in reply.config.parameters.items()}
