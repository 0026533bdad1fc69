"""The entry point. Commands import heavy packages only when they run."""

import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

import typer

from sam3_triton import images
from sam3_triton.cli import commands, terminal
from sam3_triton.cli.options import flattened
from sam3_triton.errors import CheckpointError, InvalidInput, Sam3Error, SetupError
from sam3_triton.host.cache import cache_dir


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Find and outline every object that matches a phrase, a box or a click, with SAM 3.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(lambda: None)
    for module in pkgutil.iter_modules(commands.__path__):
        command = getattr(import_module(f"{commands.__name__}.{module.name}"), module.name)
        app.command(module.name.replace("_", "-"))(flattened(command))
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0 on success, 2 for bad input and 1 for any other failure."""
    terminal.set_up()
    images.lift_pillow_limit()
    try:
        build_app()(arguments, prog_name="sam3")
    except (Sam3Error, OSError) as error:
        given = sys.argv[1:] if arguments is None else arguments
        print(f"Error: {_message(error, given)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InvalidInput) else 1)


def _message(error: Exception, arguments: Sequence[str]) -> str:
    text = f"{error}{_hint(error)}"
    if not isinstance(error, SetupError | CheckpointError):
        return terminal.escape(text)
    # These give steps and logs on lines of their own. What they quote of the user is an argument.
    for value in filter(str.strip, (argument.split("=", 1)[-1] for argument in arguments)):
        text = text.replace(value, terminal.escape(value))
    return terminal.escape_lines(text)


def _hint(error: Exception) -> str:
    file, cache = getattr(error, "filename", None), cache_dir()
    if isinstance(file, str) and (Path(file).is_relative_to(cache) or cache.is_relative_to(file)):
        return f". The cache is {cache}: set SAM3_CACHE to a folder that you can write to"
    return ""
