"""Which run's labels a tool was given, where its export does not say.

One image cannot tell: with its weakest objects deleted, it is what a higher threshold writes. The
images of one upload can, since people delete the model's objects but cannot draw them.
"""

from collections.abc import Iterable, Sequence

from sam3_triton.workflows.label.corrections.starts import Comparison, Start

WITNESSES = 500  # images of one upload, at most
_DRAWING = 10  # deletions that are as likely as drawing one of the model's objects to the pixel
_LEAST_KEPT = 0.1  # of its objects. With fewer of a run's, a file was made from nothing


def likeliest(witnesses: Iterable[Comparison], runs: Sequence[int]) -> list[int]:
    """Those of the runs that explain the images best. Empty if none does."""
    costs, kept, objects = dict.fromkeys(runs, 0), dict.fromkeys(runs, 0), 0
    for witness in witnesses:
        objects += len(witness.drawn)
        for run in runs:
            nothing = Start(witness.history.recipe_of(run), [])
            found = witness.closest(witness.starts([run])) or witness.against(nothing)
            costs[run] += found.changes + (_DRAWING - 1) * found.drawn
            kept[run] += len(found.own) - found.drawn
    least = min(costs.values(), default=0)
    return [run for run in runs if costs[run] == least and kept[run] > _LEAST_KEPT * objects]
