"""What `label` and `evaluate` share: their classes, their progress bar and their tables."""

import logging
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Annotated

from typer import Option

from sam3_triton.cli.options import read_prompts
from sam3_triton.workflows.classes import Classes

log = logging.getLogger(__name__)

ClassesFile = Annotated[
    Path | None,
    Option("--classes", help="One phrase a line, or YAML that gives classes their phrases."),
]
MinArea = Annotated[int, Option(help="Drop objects whose mask has fewer pixels than this.")]
Concurrency = Annotated[int, Option(help="Images to ask about at once.")]
SOME_SKIPPED = 3  # the exit status
_LOG_EVERY = 10.0  # seconds, where there is no terminal for a bar


def read_classes(
    file: Path | None, phrases: Sequence[str] | None, exemplars: Sequence[Path] | None
) -> Classes | None:
    """The file's classes, and then one for each phrase and each exemplar's label."""
    entries = Classes.load(file).entries if file else ()
    if phrases or exemplars:
        entries += Classes.of(read_prompts(phrases, None, exemplars)).entries
    return Classes(entries) if entries else None


@contextmanager
def progress() -> Iterator[Callable[[int, int], None]]:
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True)
    bar = bars.Progress(
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        "images,",
        bars.TimeRemainingColumn(),
        "left",
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    task = bar.add_task("", total=None)
    logged = time.monotonic()

    def update(done: int, total: int) -> None:
        nonlocal logged
        bar.update(task, completed=done, total=total)
        if bar.disable and time.monotonic() - logged > _LOG_EVERY and done < total:
            logged, left = time.monotonic(), bar.tasks[0].time_remaining
            estimate = f", {timedelta(seconds=left)} left" if left else ""
            log.info(f"{done:,} of {total:,} images{estimate}")

    handlers = [
        handler
        for handler in logging.getLogger("sam3_triton").handlers
        if isinstance(handler, logging.StreamHandler) and handler.stream is sys.stderr
    ]
    try:
        with bar:
            for handler in handlers:  # the bar has replaced sys.stderr, to print above itself
                handler.setStream(sys.stderr)
            yield update
    finally:
        for handler in handlers:
            handler.setStream(sys.stderr)
