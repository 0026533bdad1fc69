"""Errors that hold no pictures.

A traceback keeps every variable of its frames. An error that has passed through a future is also
in a cycle with them, which only the garbage collector ends, and that counts objects, not bytes.
"""

import sys
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from sam3_triton.errors import Sam3Error

P = ParamSpec("P")
T = TypeVar("T")


def drop(error: BaseException, handled: BaseException | None = None) -> None:
    """Forget where `error` and the errors behind it were raised, as far back as `handled`."""
    chain = [error]
    for link in chain:
        link.__traceback__ = None
        for earlier in link.__cause__, link.__context__:
            if earlier is not None and earlier is not handled and earlier not in chain:
                chain.append(earlier)


def dropped(function: Callable[P, T]) -> Callable[P, T]:
    """For a function that holds pixels. Errors that nobody raised on purpose keep their frames."""

    @wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        handled = sys.exception()  # the caller's own, if this is a call from an `except` block
        try:
            return function(*arguments, **options)
        except Sam3Error as error:
            drop(error, handled)
            raise

    return call
