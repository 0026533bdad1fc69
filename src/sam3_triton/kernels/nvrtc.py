"""Compiling and launching CUDA C++, with the compiler and the bindings that PyTorch installs."""

import ctypes
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc
from torch import Tensor

from sam3_triton.errors import SetupError
from sam3_triton.host import files
from sam3_triton.host.cache import cache_dir
from sam3_triton.outputs import replacing

_HOPPER = 90
_HEADER = Path(__file__).with_name("hopper.cuh")


class Program:
    """The kernels of `name`.cu, beside this file. They are compiled on first use, and cached."""

    def __init__(self, name: str, **constants: int) -> None:
        self.path = Path(__file__).with_name(f"{name}.cu")
        self.definitions = [f"-D{key}={value:d}" for key, value in constants.items()]
        self._functions: dict[tuple[str, int], Any] = {}

    def compile(self, capability: int) -> bytes:
        """Machine code. It needs no GPU."""
        target = f"-arch=sm_{capability}{'a' * (capability == _HOPPER)}"
        options = [option.encode() for option in (target, "-std=c++17", *self.definitions)]
        source, header = self.path.read_bytes(), _HEADER.read_bytes()
        key = files.short_hash(source, header, options, nvrtc.nvrtcVersion()[1:])
        kept = cache_dir("kernels", key)
        if not kept.exists():
            with replacing(kept) as partial:
                partial.write_bytes(_compile(source, header, self.path.name, options))
        return kept.read_bytes()

    def launch(
        self,
        kernel: str,
        blocks: int,
        threads: int,
        *arguments: Any,  # tensors or None, tensor maps, structures and 32-bit numbers
        shared_bytes: int = 0,
        early: bool = False,  # see `early.py`
    ) -> None:
        """On the current stream."""
        gpu = torch.cuda.current_device()
        if (kernel, gpu) not in self._functions:
            self._functions[kernel, gpu] = self._load(kernel, gpu, shared_bytes)
        values = [plain(argument) for argument in arguments]
        places = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        stream = torch._C._cuda_getCurrentRawStream(gpu)
        config = _config(blocks, threads, shared_bytes, stream, early)
        function = self._functions[kernel, gpu]
        _call(driver.cuLaunchKernelEx, config, function, ctypes.addressof(places), 0)

    def _load(self, kernel: str, gpu: int, shared_bytes: int) -> Any:
        major, minor = torch.cuda.get_device_capability(gpu)
        module = _call(driver.cuModuleLoadData, self.compile(major * 10 + minor))
        function = _call(driver.cuModuleGetFunction, module, kernel.encode())
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _call(driver.cuFuncSetAttribute, function, limit, shared_bytes)
        return function


@lru_cache(256)
def _config(blocks: int, threads: int, shared_bytes: int, stream: int, early: bool) -> Any:
    config, overlap = driver.CUlaunchConfig(), driver.CUlaunchAttribute()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, stream
    if early:
        overlap.id = (
            driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        )
        overlap.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [overlap], 1
    return config


@cache
def knows(capability: tuple[int, int]) -> bool:
    """Whether the compiler is there, and can compile for such a GPU."""
    try:
        return capability[0] * 10 + capability[1] in _call(nvrtc.nvrtcGetSupportedArchs)
    except RuntimeError:
        return False


def tensor_map(tensor: Tensor, *box: int) -> Any:
    """How the tensor memory accelerator moves boxes of 16-bit numbers, swizzled by their rows.

    A row has 64 or 128 bytes.
    """
    return _call(
        driver.cuTensorMapEncodeTiled,
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
        tensor.ndim,
        tensor.data_ptr(),
        [driver.cuuint64_t(size) for size in tensor.shape[::-1]],
        [driver.cuuint64_t(step * tensor.element_size()) for step in tensor.stride()[-2::-1]],
        [driver.cuuint32_t(size) for size in box[::-1]],
        [driver.cuuint32_t(1)] * tensor.ndim,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{2 * box[-1]}B"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )


def plain(argument: Any) -> Any:
    """A kernel's argument as C has it."""
    if isinstance(argument, int):
        return ctypes.c_int32(argument)
    if isinstance(argument, float):
        return ctypes.c_float(argument)
    if isinstance(argument, ctypes.Structure):
        return argument
    if isinstance(argument, driver.CUtensorMap):
        return (ctypes.c_char * 128).from_address(argument.getPtr())
    return ctypes.c_void_p(None if argument is None else argument.data_ptr())


def _compile(source: bytes, header: bytes, name: str, options: list[bytes]) -> bytes:
    program = _call(
        nvrtc.nvrtcCreateProgram, source, name.encode(), 1, [header], [_HEADER.name.encode()]
    )
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = bytes(_call(nvrtc.nvrtcGetProgramLogSize, program))
            _call(nvrtc.nvrtcGetProgramLog, program, log)
            raise SetupError(f"cannot compile {name}: {log.decode(errors='replace')}")
        code = bytes(_call(nvrtc.nvrtcGetCUBINSize, program))
        _call(nvrtc.nvrtcGetCUBIN, program, code)
        return code
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status:
        raise SetupError(f"{function.__name__} failed: {status.name}")
    return results[0] if results else None
