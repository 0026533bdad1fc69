"""The two keys: the API key for inference, and the admin key for shared memory and control."""

import os
import re
import socket
from pathlib import Path

from sam3_triton.errors import InvalidInput
from sam3_triton.host.cache import cache_dir

API_KEY_VARIABLE = "SAM3_API_KEY"
# Triton reads its gRPC keys from headers with this prefix.
GRPC_PREFIX = "triton-grpc-protocol-"
API_KEY = "api-key"
ADMIN_KEY = "admin-key"


def api_key(given: str | None = None) -> str | None:
    """`given`, or the environment's. A newline left by the file that it came from is dropped."""
    key = (os.environ.get(API_KEY_VARIABLE, "") if given is None else given).strip()
    if not re.fullmatch(r"[!-~]{0,512}", key):
        raise InvalidInput(
            f"the API key ({API_KEY_VARIABLE}) must be at most 512 ASCII characters, with no spaces"
        )
    return key or None


def admin_key_file(grpc_port: int) -> Path:
    """Where the server on this machine and port keeps its admin key while it runs."""
    if named := os.environ.get("SAM3_ADMIN_KEY_FILE"):
        return Path(named).expanduser().absolute()
    return cache_dir("keys", f"{socket.gethostname()}-{grpc_port}.key")
