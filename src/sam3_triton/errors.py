"""Every error that the package raises on purpose. Each message names its cause."""

from importlib.util import find_spec


class Sam3Error(Exception):
    """Base class. The command line prints these without a traceback."""


class InvalidInput(Sam3Error, ValueError):
    """The caller's image, prompts or options are wrong. Sending them again cannot help."""


class ServerUnavailable(Sam3Error, ConnectionError):
    """The server is down, starting or overloaded."""


class Overloaded(ServerUnavailable):
    """The server's queue is full. The request was not run, and may be sent again."""


class AuthenticationError(Sam3Error):
    """The API key is missing or wrong. Sending it again cannot help."""


class DeadlineExceeded(Sam3Error, TimeoutError):
    """No answer came in time."""


class ServerError(Sam3Error):
    """A valid request failed while it ran."""


class CheckpointError(Sam3Error):
    """The weights or exported files cannot be fetched or read."""


class SetupError(Sam3Error):
    """This machine lacks something. The message gives the fix."""


class RuntimeFailed(SetupError):
    """A runtime could not build, load or run the model on this machine. Another one may."""


class OutOfMemory(RuntimeFailed):
    """The GPU's, or the host's."""


class OutOfDisk(RuntimeFailed):
    """There is no room for an export or a plan."""


class Unloadable(RuntimeFailed, CheckpointError):
    """A runtime refuses one of the model's files."""


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Raise with the install command unless all of `modules` are installed."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise SetupError(
            f"{purpose} needs the '{extra}' extra ({', '.join(missing)} not installed). "
            f'In a checkout of sam3-triton, run: pip install ".[{extra}]"'
        )
