"""A `Program` whose CUDA source runs on the CPU, for machines without a GPU."""

import ctypes
import subprocess
from pathlib import Path

from sam3_triton.kernels import nvrtc


class CpuProgram:
    def __init__(self, program, folder):
        self._program, self._folder, self._built = program, folder, {}

    def launch(self, kernel, blocks, threads, *arguments):
        if kernel not in self._built:
            self._built[kernel] = self._build(kernel)
        values = [nvrtc.plain(argument) for argument in arguments]
        places = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        self._built[kernel].launch(blocks, threads, places)

    def _build(self, kernel):
        library = self._folder / f"{kernel}.so"
        included = (Path(__file__).with_suffix(".h"), self._program.path)
        command = ["g++", "-std=c++17", "-O1", "-fwrapv", "-w", "-shared", "-fPIC", "-o", library]
        command += [*self._program.definitions, *(f"-include{path}" for path in included)]
        entry = f'extern "C" void launch(int b, int t, void** a) {{ run({kernel}, b, t, a); }}'
        subprocess.run([*command, "-xc++", "-"], input=entry, text=True, check=True)
        return ctypes.CDLL(library)
