"""What a tool was given, where its export does not say: a run's labels, or an earlier export.

One image cannot tell: with its weakest objects deleted, it is what a higher threshold writes. The
images of one upload can tell more, since anyone can delete an object, but nobody draws another's
to the pixel. So the base is the one that needs the least work, and any other that needs no more
drawing may be the true one.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sam3_triton.workflows.label.corrections.readings import Base
from sam3_triton.workflows.label.corrections.starts import Comparison

_DRAWING = 10  # deletions that are as likely as drawing a given object to the pixel
_LEAST_KEPT = 0.1  # of its objects. With fewer of a run's, a file was made from nothing


class Origin(NamedTuple):
    base: Base | None  # None if it was made from nothing
    rivals: list[tuple[Base, list[int]]]  # likeliest first, with the images that they would change


@dataclass(eq=False)
class _Fit:
    """The work that would make the export from one base. Counts are of objects."""

    base: Base
    drawn: int = 0
    easy: int = 0  # deleted or relabelled
    undone: int = 0  # put back as they were before the earlier export
    fresh: int = 0  # changed, and not only back to how they were before the earlier export
    held: int = 0  # that were drawn in the earlier export
    repeated: int = 0  # that had been deleted already
    kept: int = 0
    lacks_class: bool = False  # the tool has none for some of the base's objects, or two for one
    is_edited: bool = False  # the base has people's work
    effects: dict[int, Hashable] = field(default_factory=dict)  # by sheet

    @property
    def rank(self) -> tuple[int, int]:
        undoing = 1 if self.held else _DRAWING  # else it may as well be another person's
        work = self.easy + undoing * self.undone + _DRAWING * (self.drawn + self.lacks_class)
        return work, -self.repeated

    def add(self, number: int, witness: Comparison) -> None:
        start = witness.start_of(self.base)
        found = before = witness.against(start)
        if self.base.exports:
            before = witness.against(witness.start_of(Base(self.base.run)))
        undone = len(found.shaped - before.shaped)
        self.drawn += len(found.shaped) - undone + (not witness.may_be(start))
        self.easy += found.changes - len(found.shaped)
        self.undone += undone
        self.fresh += len(found.changed & before.changed)
        self.held += len(before.shaped - found.shaped)
        self.repeated += len(start.rejected - {thing.key for thing in found.own})
        self.kept += len(witness.drawn) - len(found.shaped)
        self.lacks_class |= bool(found.unoffered) and not witness.sheet.only_used
        self.lacks_class |= not number and witness.has_more_classes(start.recipe)
        self.is_edited |= start.is_edited
        if effect := witness.effect(found):
            self.effects[number] = effect


def likeliest(witnesses: Iterable[Comparison], bases: Sequence[Base], most: int) -> list[Base]:
    """In the order given."""
    best = sorted(_fits(witnesses, bases)[0], key=lambda fit: fit.rank)[:most]
    return [base for base in bases if any(fit.base == base for fit in best)]


def trace(
    witnesses: Callable[[], Iterable[Comparison]],
    bases: Sequence[Base],
    last: Base | None,
    is_sure: bool,
    too_new: Collection[Base],
    undated: Collection[Base],
) -> Origin:
    """Of equal bases the first, since taking an edit for a later one could hide a conflict.

    `last` is the last export of the same line. `is_sure` if more than a file's name says so.
    A base that is `too_new` by the files' dates is chosen only for shapes that no other has. The
    `undated` exports may be newer too.
    """
    tried, sheets = _fits(witnesses(), bases)
    tried.sort(key=lambda fit: fit.rank)
    fits = [fit for fit in tried if fit.drawn <= tried[0].drawn]
    fits.sort(key=lambda fit: fit.base in too_new)
    best = fits[0]
    if own := next((fit for fit in fits if fit.base == last and last not in too_new), None):
        later = [fit for fit in fits if fit.base.time >= own.base.time]
        best = best if best.base.time > own.base.time else own
        fits = later if is_sure else fits
    # An export that only takes back another's edits looks like an older one of its task.
    undone = (x for x in fits if x.base in undated and not (x.fresh or x.drawn))
    starts = {Base(x.base.run) for x in undone if x.effects and x.effects == best.effects}
    fits += [fit for fit in tried if fit.base in starts]
    objects = sum(count for _, count, _ in sheets)
    is_told = any(told for _, _, told in sheets)
    is_traced = bool(is_told or best.base.exports or best.kept > _LEAST_KEPT * objects)
    effects = best.effects
    if not is_traced:
        guessed = (witness.effect(witness.guessed()) for witness in witnesses())
        effects = {number: effect for number, effect in enumerate(guessed) if effect}
    rivals, met = [], [effects]
    for fit in fits:
        if fit.effects not in met and (is_traced or fit.is_edited):
            met.append(fit.effects)
            images = (
                image
                for number, (image, _, _) in enumerate(sheets)
                if fit.effects.get(number) != effects.get(number)
            )
            rivals.append((fit.base, list(dict.fromkeys(images))))
    return Origin(best.base if is_traced else None, rivals)


def _fits(
    witnesses: Iterable[Comparison], bases: Sequence[Base]
) -> tuple[list[_Fit], list[tuple[int, int, bool]]]:
    """Also each sheet's image, its number of objects, and whether it names a run's settings."""
    fits, sheets = list(map(_Fit, bases)), []
    for number, witness in enumerate(witnesses):
        sheets.append((witness.image, len(witness.drawn), bool(witness.marked)))
        for fit in fits:
            fit.add(number, witness)
    return fits, sheets
