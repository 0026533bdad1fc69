"""Who may call what: keys and TLS, as flags for tritonserver."""

import os
import secrets
import ssl
import tempfile
from contextlib import suppress
from pathlib import Path

from sam3_triton.errors import SetupError
from sam3_triton.host import keys
from sam3_triton.outputs import put_in_place
from sam3_triton.server.shared.options import ServeOptions

_LOG_FLAG = "--log-file=/dev/stdout"
_USE = "metadata,inference,model-config,statistics"
_ADMIN = "shared-memory,model-repository,trace,logging"


def new_admin_key(path: Path) -> str:
    key = secrets.token_hex(32)
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(dir=path.parent)  # only its owner can read it
    with os.fdopen(descriptor, "w") as file:
        file.write(key)
    put_in_place(Path(partial), path)
    return key


def check_tls(options: ServeOptions) -> None:
    if options.tls_cert is None:
        return
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(options.tls_cert, options.tls_key, password="")
    except OSError as error:
        raise SetupError(
            f"{options.tls_cert} and {options.tls_key} must be a PEM certificate and its "
            f"unencrypted key: {error}"
        ) from None


def triton_flags(options: ServeOptions, admin_key: str) -> list[str]:
    flags = [
        _LOG_FLAG,
        f"--grpc-restricted-protocol={_ADMIN}:{keys.ADMIN_KEY}={admin_key}",
        f"--http-restricted-api={_ADMIN}:{keys.ADMIN_KEY}={admin_key}",
    ]
    if key := options.api_key:
        flags += [
            f"--grpc-restricted-protocol={_USE}:{keys.API_KEY}={key}",
            f"--http-restricted-api={_USE}:Authorization=Bearer {key}",
        ]
    if options.tls_cert and options.tls_key:
        flags += [
            "--grpc-use-ssl=true",
            f"--grpc-server-cert={options.tls_cert.absolute()}",
            f"--grpc-server-key={options.tls_key.absolute()}",
        ]
    return flags


def has_read_flags(pid: int) -> bool:
    """Triton opens `_LOG_FLAG`'s file, which is its standard output, straight after it has."""
    with suppress(OSError):
        files = [entry.readlink() for entry in Path("/proc", str(pid), "fd").iterdir()]
        return files.count(Path("/proc", str(pid), "fd", "1").readlink()) > 2
    return False


def hide_keys(pid: int) -> None:
    """Blank the keys in our tritonserver's command line, which any local user can read.

    Triton takes them in no other way. Call this once it has parsed its flags. Where the
    kernel does not let a parent write to its child, they stay.
    """
    with suppress(OSError, IndexError, ValueError):
        process = Path("/proc", str(pid))
        address = int((process / "stat").read_text().rpartition(")")[2].split()[45])  # arg_start
        with (process / "mem").open("r+b", buffering=0) as memory:
            for argument in (process / "cmdline").read_bytes().split(b"\0"):
                if argument.startswith((b"--grpc-restricted-", b"--http-restricted-")):
                    key = argument.split(b"=", 2)[2]
                    os.pwrite(memory.fileno(), b"*" * len(key), address + len(argument) - len(key))
                address += len(argument) + 1
