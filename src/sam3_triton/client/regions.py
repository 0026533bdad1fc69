"""Blocks of system and CUDA memory that a Triton on this machine can map."""

import base64
import mmap
import os
import secrets
from pathlib import Path
from typing import Any

from tritonclient.grpc import service_pb2

from sam3_triton.errors import SetupError
from sam3_triton.protocol import kserve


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
