"""Printing. Names of files and classes are users' text, which must not steer a terminal.

Log messages and errors are escaped here. Text for `print` or rich goes through `escape`.
"""

import io
import logging
import re
import sys
from collections.abc import Iterable, Sequence

# Controls, line breaks, overrides of direction, and the stand-ins for bytes that are not text.
_UNSAFE = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape(text: object) -> str:
    r"""One line, with control characters written out as Python does: `\n`, `\x1b`."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def escape_lines(text: str) -> str:
    """For text whose line breaks are the program's own."""
    return "\n".join(map(escape, text.split("\n")))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A name, and then numbers."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    numbers = (Column(heading, justify="right", no_wrap=True) for heading in headings[1:])
    table = Table(Column(headings[0], overflow="fold"), *numbers, box=None, pad_edge=False)
    for name, *cells in rows:
        table.add_row(Text(escape(name)), *cells)
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 1000
    console.print(table)


def set_up() -> None:
    """Let any text be printed, and send the log to standard error, which leaves output clean."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a terminal can only show its own encoding
            encoding = None if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace")
    handler = logging.StreamHandler()
    handler.setFormatter(_Escaping())
    log = logging.getLogger("sam3_triton")
    log.handlers[:] = [handler]
    log.setLevel(logging.INFO)
    log.propagate = False


class _Escaping(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        laid_out = record.args and "\n" in record.msg  # by a template, which is never a user's
        return escape_lines(record.message) if laid_out else escape(record.message)

    def format(self, record: logging.LogRecord) -> str:
        return escape_lines(super().format(record))  # with its traceback
