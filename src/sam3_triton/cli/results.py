"""One image's detections, for a person at a terminal."""

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from sam3_triton.cli.terminal import escape
from sam3_triton.detections import Detections
from sam3_triton.masks import rle


def print_detections(found: Detections) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    if len(found):
        console.print(_table(found))
    objects = "1 object" if len(found) == 1 else f"{len(found) or 'No'} objects"
    print(f"{objects} in {found.width} x {found.height} pixels.")
    for index, label in enumerate(map(escape, found.prompt_labels)):
        if index not in found.prompt_indexes:
            print(f'Nothing for "{label}": its best score is {found.best_scores[index]:.2f}.')
        if found.semantic_rles is not None:
            print(f'Semantic mask of "{label}": {rle.area(found.semantic_rles[index]):,} pixels.')
    if found.timings:
        steps = (f"{name.replace('_', ' ')} {ms:.1f}" for name, ms in found.timings.items())
        print(f"Time in ms: {', '.join(steps)}")


def _table(found: Detections) -> Table:
    names = ["score", "x1", "y1", "x2", "y2"] + ["mask pixels"] * (found.rles is not None)
    numbers = (Column(name, justify="right", no_wrap=True) for name in names)
    table = Table(Column("label", overflow="fold"), *numbers, box=None, pad_edge=False)
    for row, label in enumerate(found.labels):
        cells = [f"{found.scores[row]:.3f}", *(f"{value:.0f}" for value in found.boxes[row])]
        if found.rles is not None:
            cells.append(f"{rle.area(found.rles[row]):,}")
        table.add_row(Text(escape(label)), *cells)
    return table
