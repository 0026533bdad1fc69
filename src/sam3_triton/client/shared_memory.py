"""Images that reach a server on this machine through Triton's shared memory."""

import base64
import itertools
import mmap
import os
import secrets
import shutil
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from tritonclient.grpc import service_pb2

from sam3_triton.attempts import RegionLost
from sam3_triton.client.grpc import GrpcTransport
from sam3_triton.client.transport import Address, Call
from sam3_triton.errors import (
    AuthenticationError,
    DeadlineExceeded,
    InvalidInput,
    Sam3Error,
    ServerError,
    ServerUnavailable,
    SetupError,
)
from sam3_triton.host import keys
from sam3_triton.protocol import kserve
from sam3_triton.protocol.claims import Claim

_SMALLEST = 2**21
_WORTHWHILE = range(2**20, 2**25)  # bytes: fewer gain nothing, and more would be kept for rare use
_FIRST_FEW = 2  # images, which do not repay a region
_LEFT_FREE = 2**30  # of /dev/shm, for the server's own tensors
_REST_SECONDS = 60.0  # after a server has refused a region


class SystemRegion:
    kind = "SystemSharedMemory"
    gpu = None

    def __init__(self, size: int) -> None:
        self.name, self.size = _name(), size
        self._path = Path("/dev/shm", self.name)
        try:
            descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            try:
                os.posix_fallocate(descriptor, 0, size)  # or a full /dev/shm would kill us later
                self._memory = mmap.mmap(descriptor, size)
            finally:
                os.close(descriptor)
        except OSError as error:
            self._path.unlink(missing_ok=True)
            raise SetupError(f"cannot put {size:,} bytes in /dev/shm: {error.strerror}") from None

    def registration(self) -> Any:
        return service_pb2.SystemSharedMemoryRegisterRequest(
            name=self.name, key=f"/{self.name}", byte_size=self.size
        )

    def registered(self) -> None:
        self._path.unlink(missing_ok=True)  # both sides have it mapped, and a crash leaves no file

    def write(self, image: Any) -> None:
        self._memory[: image.size] = kserve.to_buffer(image)

    def free(self) -> None:
        self._path.unlink(missing_ok=True)
        self._memory.close()


class CudaRegion:
    kind = "CudaSharedMemory"

    def __init__(self, size: int, gpu: int) -> None:
        try:
            from tritonclient.utils import cuda_shared_memory
        except RuntimeError:
            raise SetupError("an image on the GPU needs: pip install cuda-bindings") from None
        self.name, self.size, self.gpu = _name(), size, gpu
        self._cuda = cuda_shared_memory
        self._handle = cuda_shared_memory.create_shared_memory_region(self.name, size, gpu)

    def registration(self) -> Any:
        return service_pb2.CudaSharedMemoryRegisterRequest(
            name=self.name,
            raw_handle=base64.b64decode(self._cuda.get_raw_handle(self._handle)),
            device_id=self.gpu,
            byte_size=self.size,
        )

    def registered(self) -> None:
        pass

    def write(self, image: Any) -> None:
        # Flat, or tritonclient may take an axis of size 1 for a gap.
        flat = image.reshape(-1)
        self._cuda.set_shared_memory_region_from_dlpack(self._handle, [flat])

    def free(self) -> None:
        self._cuda.destroy_shared_memory_region(self._handle)
        self._handle = None


Region = SystemRegion | CudaRegion


def _name() -> str:
    return f"sam3-client-{secrets.token_hex(16)}"  # unguessable: knowing it is enough to read it


class SharedMemory:
    """One region for each call in flight, registered once and then reused."""

    def __init__(self, address: Address, ca_file: Path | None) -> None:
        if address.is_http or not address.is_loopback:
            raise InvalidInput(
                f"shared memory needs the gRPC port of a server on this machine, such as "
                f"localhost:8001; got {address.target}"
            )
        self.address = address
        self._port = int(address.target.rpartition(":")[2])
        self._transport = GrpcTransport(address, ca_file=ca_file)
        self._begin()

    def _begin(self) -> None:
        """Again after a fork: a parent and its child must not write to the same regions."""
        self._process = os.getpid()
        self._idle: list[Region] = []
        self._all: dict[Region, Claim] = {}
        self._lock = threading.Lock()

    @cached_property
    def _key_file(self) -> Path:
        return keys.admin_key_file(self._port)

    def suits(self, image: Any) -> bool:
        return bool(image.shape[1])

    def place(self, image: Any, timeout: float) -> "Lease | None":
        """`image` is one row of bytes, on the host or on a GPU. None leaves it to the socket."""
        if not self.suits(image):
            return None
        if self._process != os.getpid():
            self._begin()
        deadline, size = time.monotonic() + timeout, image.shape[1]
        gpu = image.__dlpack_device__()[1] if hasattr(image, "__cuda_array_interface__") else None
        with self._lock:
            alike = [region for region in self._idle if region.gpu == gpu]
            region = max(alike, key=lambda region: region.size, default=None)
            if region:
                self._idle.remove(region)
        if region and region.size < size:
            self._discard(region)
            region = None
        region = region or self._register(size, gpu, timeout)
        region.write(image)
        return Lease(self, region, deadline)

    def give_back(self, region: Region) -> None:
        with self._lock:
            self._idle.append(region)

    def forget(self, region: Region) -> None:
        """The server has restarted, and knows neither this region nor the idle ones."""
        with self._lock:
            lost, self._idle = [region, *self._idle], []
        for each in lost:
            self._discard(each)

    def close(self) -> None:
        if self._process != os.getpid():
            return
        for region in list(self._all):
            self._discard(region)
        self._idle.clear()
        self._transport.close()

    def _register(self, size: int, gpu: int | None, timeout: float) -> Region:
        size = max(_SMALLEST, 1 << (size - 1).bit_length())
        region = SystemRegion(size) if gpu is None else CudaRegion(size, gpu)
        with ExitStack() as undo:
            undo.callback(region.free)
            claim = Claim(self._port, region.name)  # first: a call that is late may yet register it
            undo.pop_all()
        try:
            self._call(f"{region.kind}Register", region.registration(), timeout)
        except BaseException as error:
            region.free()
            claim.release(isinstance(error, AuthenticationError | InvalidInput | ServerError))
            if isinstance(error, AuthenticationError):
                raise AuthenticationError(
                    f"shared memory needs the server's admin key, and {self._key_file} does not "
                    "hold it. Run as the server's user with its SAM3_CACHE, or set "
                    "SAM3_ADMIN_KEY_FILE on both sides"
                ) from None
            if isinstance(error, InvalidInput | ServerError):
                fix = (
                    "It must run as this user and see this /dev/shm (in Docker, --ipc=host)"
                    if gpu is None
                    else "Start it with --cuda-shared-memory and the same CUDA_VISIBLE_DEVICES"
                )
                raise SetupError(f"the server cannot map our memory. {fix} [{error}]") from None
            raise
        region.registered()
        with self._lock:
            self._all[region] = claim
        return region

    def _discard(self, region: Region) -> None:
        with self._lock:
            if (claim := self._all.pop(region, None)) is None:
                return
        method, unregistered = f"{region.kind}Unregister", False
        with suppress(Sam3Error):
            self._call(method, getattr(service_pb2, f"{method}Request")(name=region.name), 2)
            unregistered = True
        claim.release(unregistered)  # if the region is still in use, the server frees it later
        region.free()

    def _call(self, method: str, message: Any, timeout: float) -> None:
        try:
            key = self._key_file.read_text().strip()  # each time: every `sam3 serve` has its own
        except OSError:
            key = ""  # a stock tritonserver needs none
        self._transport.run(
            Call(method, message, bool, {keys.ADMIN_KEY: key} if key else {}), timeout
        )


class UnaskedSharedMemory(SharedMemory):
    """Used only where it pays, and where the server's key shows that it is this user's own."""

    def __init__(self, address: Address, ca_file: Path | None) -> None:
        super().__init__(address, ca_file)
        self._images, self._resting_until = itertools.count(), 0.0

    def suits(self, image: Any) -> bool:
        return image.shape[1] in _WORTHWHILE and time.monotonic() >= self._resting_until

    def place(self, image: Any, timeout: float) -> "Lease | None":
        if not self.suits(image) or next(self._images) < _FIRST_FEW:
            return None
        try:
            return super().place(image, timeout)
        except (DeadlineExceeded, ServerUnavailable):  # the socket would fare no better
            raise
        except _NotNow:
            return None
        except (SetupError, AuthenticationError, OSError, RuntimeError):  # or no home folder
            self._resting_until = time.monotonic() + _REST_SECONDS
            return None

    def _register(self, size: int, gpu: int | None, timeout: float) -> Region:
        if not self._key_file.is_file() or shutil.disk_usage("/dev/shm").free < _LEFT_FREE:
            raise _NotNow
        return super()._register(size, gpu, timeout)


class _NotNow(Exception):
    """The server is another's or is down, or /dev/shm is short of room."""


@dataclass(frozen=True)
class Lease:
    """A region that holds one call's image until the call ends."""

    owner: SharedMemory
    region: Region
    deadline: float

    @property
    def time_left(self) -> float:
        return max(self.deadline - time.monotonic(), 1e-3)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, Sam3Error) and self.region.name in str(error):
            self.owner.forget(self.region)
            raise RegionLost(str(self.owner.address.unavailable("it has restarted"))) from None
        self.owner.give_back(self.region)
