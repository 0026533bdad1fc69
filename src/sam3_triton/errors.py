"""Every error that the package raises on purpose. Each message names its cause."""

import re
from importlib.util import find_spec


class Sam3Error(Exception):
    """Base class. The command line prints these without a traceback.

    >>> InvalidInput("conf is 2").code
    'invalid_input'
    """

    code = "server_error"  # by which it crosses the wire


class InvalidInput(Sam3Error, ValueError):
    """The caller's image, prompts or options are wrong. Sending them again cannot help."""

    code = "invalid_input"


class InvalidImage(InvalidInput):
    """The fault is in this image. The same prompts may work on another."""

    code = "invalid_image"


class InvalidPrompt(InvalidInput):
    """The fault is in one prompt or object. `number` counts from 1."""

    code = "invalid_prompt"

    def __init__(self, message: str, number: int = 0) -> None:
        super().__init__(message)
        self.number = number


class UnknownImage(InvalidInput):
    """This server does not have the image of that `image_id`, or no longer. Send it again."""

    code = "unknown_image"


class UnknownStream(InvalidInput):
    """This server does not have that stream, or no longer. Start it again, with seeds."""

    code = "unknown_stream"


class OutOfOrder(InvalidInput):
    """A stream's frame is not the one that is due. It has changed nothing."""

    code = "out_of_order"


class Unsupported(InvalidInput):
    """The server does not know a field of the request, or its model cannot do the task."""

    code = "unsupported"


class ServerUnavailable(Sam3Error, ConnectionError):
    """The server is down, starting or overloaded."""

    code = "unavailable"


class Overloaded(ServerUnavailable):
    """The server's queue is full. The request was not run, and may be sent again."""

    code = "overloaded"


class AuthenticationError(Sam3Error):
    """The API key is missing or wrong. Sending it again cannot help."""

    code = "unauthenticated"


class DeadlineExceeded(Sam3Error, TimeoutError):
    """No answer came in time."""

    code = "deadline_exceeded"


class ServerError(Sam3Error):
    """A valid request failed while it ran."""


class CheckpointError(Sam3Error):
    """The weights or exported files cannot be fetched or read."""


class SetupError(Sam3Error):
    """This machine lacks something. The message gives the fix."""


class RuntimeFailed(SetupError):
    """A runtime could not build, load or run the model on this machine. Another one may."""

    stage = ""  # the one that it failed on, where that is known


class OutOfMemory(RuntimeFailed):
    """The GPU's, or the host's."""


class OutOfDisk(RuntimeFailed):
    """There is no room for an export or a plan."""


class Unloadable(RuntimeFailed, CheckpointError):
    """A runtime refuses one of the model's files."""


_BY_CODE = {
    kind.code: kind
    for kind in (
        *(InvalidInput, InvalidImage, InvalidPrompt, Unsupported, ServerUnavailable, Overloaded),
        *(UnknownImage, UnknownStream, AuthenticationError, DeadlineExceeded, ServerError),
        OutOfOrder,
    )
}


def to_wire(error: Sam3Error) -> str:
    """Triton passes on only a status and a line of text, so the text ends with the code."""
    number = f" {error.number}" if isinstance(error, InvalidPrompt) else ""
    line = str(error).encode(errors="replace").decode().replace("\n", " ")
    return f"{line} [{error.code}{number}]"


def from_wire(text: str) -> Sam3Error | None:
    """Nothing for the words of Triton itself, or of a proxy."""
    if not (found := re.fullmatch(r"(.*) \[(\w+)(?: (\d{1,9}))?]", text, re.DOTALL)):
        return None
    message, kind = found[1], _BY_CODE.get(found[2])
    return (
        InvalidPrompt(message, int(found[3] or 0))
        if kind is InvalidPrompt
        else kind and kind(message)
    )


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Raise with the install command unless all of `modules` are installed."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise SetupError(
            f"{purpose} needs the '{extra}' extra ({', '.join(missing)} not installed). "
            f'In a checkout of sam3-triton, run: pip install ".[{extra}]"'
        )
