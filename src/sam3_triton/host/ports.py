"""Listening sockets and free ports."""

import errno
import ipaddress
import random
import socket
from collections.abc import Collection

from sam3_triton.errors import SetupError

LOOPBACK = "127.0.0.1"


def listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server(
            (host, port), family=family, backlog=1024, dualstack_ipv6=host == "::"
        )
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise SetupError(
                f"port {port} is in use; stop what listens there, or choose another with {flag}"
            ) from None
        raise SetupError(f"cannot listen on {join(host, port)} (--host, {flag}): {error}") from None
    # Connections inherit this. Without it, a reply's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def free_ports(count: int, besides: Collection[int] = ()) -> list[int]:
    """From below the range of outgoing connections, which could take one before it is used."""
    found: list[int] = []
    for port in random.SystemRandom().sample(range(15000, 30000), 1000):
        try:
            socket.create_server((LOOPBACK, port)).close()
        except OSError:
            continue
        if port not in besides:
            found.append(port)
        if len(found) == count:
            return found
    raise SetupError(f"found no free port on {LOOPBACK}")


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback
