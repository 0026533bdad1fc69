"""The `sam3` command, and `python -m sam3_triton`."""

import os
import signal
import sys


def start() -> None:
    """Ctrl-C ends it quietly with 130 from here on, as it does once a command runs."""
    usual = signal.getsignal(signal.SIGINT)
    if usual is signal.default_int_handler:  # a background job ignores it
        # Not by an exception, which an extension's import may turn into another, or swallow.
        signal.signal(signal.SIGINT, lambda *_: os._exit(130))
    from sam3_triton.cli.main import main

    try:
        signal.signal(signal.SIGINT, usual)
        main()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    start()
