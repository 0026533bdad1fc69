"""Finding a tritonserver, and the Python that its models will use."""

import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from sam3_triton.errors import SetupError
from sam3_triton.host.cache import build_once, cache_dir

_STUB = "triton_python_backend_stub"
_IN_NVIDIA_IMAGE = "/opt/tritonserver/bin/tritonserver"
_USE_DOCKER = "`just serve` runs it in NVIDIA's Triton image"
_DESCRIBE = """
import json, sys, sysconfig, numpy
libraries = [sysconfig.get_config_var("LIBDIR") or "", sys.base_prefix + "/lib"]
path = [folder for folder in sys.path if folder]
about = ["%d.%d" % sys.version_info[:2], numpy.__version__, numpy.__file__]
print(json.dumps([*about, libraries, path]))
"""


@dataclass(frozen=True)
class Interpreter:
    executable: Path
    version: str
    numpy: str
    numpy_file: str
    library_folders: list[str]  # where libpython may be
    path: list[str]

    @classmethod
    def find(cls) -> "Interpreter":
        """SAM3_SERVER_PYTHON, or this one."""
        named = os.environ.get("SAM3_SERVER_PYTHON") or sys.executable
        if not (executable := shutil.which(named)):
            raise SetupError(f"SAM3_SERVER_PYTHON is {named}, which is not a program")
        done = subprocess.run([executable, "-P", "-c", _DESCRIBE], capture_output=True, text=True)
        try:
            return cls(Path(executable).absolute(), *json.loads(done.stdout.splitlines()[-1]))
        except (ValueError, IndexError):
            cause = done.stderr.strip().rpartition("\n")[2] or "it is not Python"
            raise SetupError(f"{named} cannot run Triton's models: {cause}") from None


@dataclass(frozen=True)
class Installation:
    executable: Path
    backends: Path
    stub: Path
    python: Interpreter

    @classmethod
    def find(cls) -> "Installation":
        """SAM3_TRITONSERVER, a tritonserver on the PATH or in NVIDIA's image, or the wheel's."""
        if sys.platform != "linux":
            raise SetupError(
                "Triton runs on Linux only. Here, use the client against a server elsewhere, "
                "or `sam3 segment --checkpoint ...`, which needs no server"
            )
        python = Interpreter.find()
        executable = _system_server() or _wheel_server()
        root = executable.resolve().parents[1]
        stub = root / "backends" / "python" / _STUB
        if not stub.exists():  # the wheel has one for each Python
            stub = root / "python_backend_stubs" / python.version / _STUB
        if not stub.exists():
            raise SetupError(f"{executable} has no Python backend for Python {python.version}")
        check_numpy(python.numpy, python.numpy_file, str(python.executable), stub)
        found = cls(executable, root / "backends", stub, python)
        found._check_libraries()
        return found

    @property
    def version(self) -> str:
        """Empty where no file says it, as in the wheel."""
        file = self.backends.parent / "TRITON_VERSION"
        return file.read_text().strip() if file.exists() else ""

    @property
    def has_tensorrt(self) -> bool:
        return (self.backends / "tensorrt" / "libtriton_tensorrt.so").exists()

    def require_tensorrt(self) -> None:
        if not self.has_tensorrt:
            raise SetupError(
                f"{self.executable} has no TensorRT backend: {_USE_DOCKER}, which has. "
                "Or use --runtime torch"
            )

    def backend_folder(self) -> Path:
        """Triton wants a stub beside its Python backend, and the wheel has none there."""
        if self.stub.is_relative_to(self.backends):
            return self.backends

        def link(folder: Path) -> None:
            (folder / "python").mkdir()
            for file in (*(self.backends / "python").iterdir(), self.stub):
                (folder / "python" / file.name).symlink_to(file)

        name = hashlib.sha256(bytes(self.stub)).hexdigest()[:16]
        return build_once(cache_dir("backends", name), link)

    def knows_flag(self, flag: str) -> bool:
        done = subprocess.run([self.executable, "--help"], capture_output=True)
        return flag.encode() in done.stdout + done.stderr

    def environment(self) -> dict[str, str]:
        """The stub takes its packages from the `python3` on its PATH, and ignores PYTHONPATH."""

        def joined(*folders: object) -> str:
            return os.pathsep.join(str(folder) for folder in folders if folder)

        # Not the system's folders: put first, they would hide the libraries that wheels bring.
        libraries = [
            folder
            for folder in self.python.library_folders
            if not folder.startswith(("/usr/lib", "/lib"))
        ]
        return {
            # Triton starts each stub with `bash`, which a service's PATH may lack.
            "PATH": joined(self.python.executable.parent, os.environ.get("PATH"), os.defpath),
            "LD_LIBRARY_PATH": joined(os.environ.get("LD_LIBRARY_PATH"), *libraries),
            "SAM3_STUB": str(self.stub),
            "SAM3_SYS_PATH": json.dumps(self.python.path),
        }

    def _check_libraries(self) -> None:
        if not (ldd := shutil.which("ldd")):
            return
        done = subprocess.run(
            [ldd, self.stub], env=os.environ | self.environment(), capture_output=True, text=True
        )
        if any("libpython" in line and "not found" in line for line in done.stdout.splitlines()):
            version = self.python.version
            raise SetupError(
                f"Triton needs Python's shared library, which {self.python.executable} lacks. "
                f"Run `apt install libpython{version}`, or use a Python from `uv python install`"
            )


def check_numpy(version: str, file: str, python: str, stub: Path) -> None:
    """Up to Triton 2.51 the stub has a pybind11 that misreads NumPy 2's arrays.

    A stub tells no version, but one with the mended pybind11 names NumPy 2's inner module.
    """
    if int(version.partition(".")[0]) < 2 or b"numpy._core" in stub.read_bytes():
        return
    folder = Path(file).parents[1]
    fix = (
        "Run `pip install 'numpy<2'` (Python 3.12 at most), or set SAM3_SERVER_PYTHON to "
        "a Python that has NumPy 1 and sam3-triton"
    )
    if folder in (Path(p).absolute() for p in os.environ.get("PYTHONPATH", "").split(os.pathsep)):
        fix = "Take that folder out of PYTHONPATH"
    raise SetupError(
        f"{python} has NumPy {version}, from {folder}, under which this Triton corrupts tensors "
        f"(2.52 and later do not). {fix}"
    )


def _system_server() -> Path | None:
    if named := os.environ.get("SAM3_TRITONSERVER"):
        if not (found := shutil.which(named)):
            raise SetupError(f"SAM3_TRITONSERVER is {named}, which is not a program")
        return Path(found).absolute()
    found = shutil.which("tritonserver") or shutil.which(_IN_NVIDIA_IMAGE)
    return Path(found).absolute() if found else None


def _wheel_server() -> Path:
    library, version = platform.libc_ver()
    if library != "glibc" or tuple(map(int, version.split(".")[:2])) < (2, 35):
        raise SetupError(
            f"the local Triton needs glibc 2.35 or later, and this system has "
            f"{f'{library} {version}'.strip() or 'another C library'}: {_USE_DOCKER}"
        )
    spec = find_spec("pytriton")  # not imported: that needs packages which we do not
    if spec is None or spec.origin is None:
        raise SetupError(
            "no tritonserver was found. Under Python 3.11 or 3.12, in a checkout of sam3-triton, "
            f'run: pip install ".[server]". Or {_USE_DOCKER}'
        )
    return Path(spec.origin).parent / "tritonserver" / "bin" / "tritonserver"
