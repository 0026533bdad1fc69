"""An image's labels in one run: a person's corrections, and the model's objects for the rest."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations

import numpy as np
import xxhash

from sam3_triton.detections import Detections, box_iou
from sam3_triton.masks.doubles import SAME_OBJECT_IOU
from sam3_triton.workflows.label import things
from sam3_triton.workflows.label.candidates import KeptAnswer
from sam3_triton.workflows.label.lineage import Lineage
from sam3_triton.workflows.label.recipe import LabelRecipe
from sam3_triton.workflows.label.things import Thing
from sam3_triton.workflows.shapes import Size


@dataclass(frozen=True)
class Correction:
    """An image as people have left it."""

    things: list[Thing]
    frozen: list[int]  # the kinds that they have seen in it, to which the model adds nothing
    rejected: list[Thing] = field(default_factory=list)  # what they deleted


@dataclass(frozen=True, eq=False)
class Labelled:
    recipe: LabelRecipe
    size: Size
    things: list[Thing]  # best first, each of one of the recipe's kinds
    candidates: list[Thing] = field(default_factory=list)
    answer: KeptAnswer | None = None
    corrected: bool = False
    frozen: set[int] = field(default_factory=set)  # the classes to which no phrase adds
    waiting: list[Thing] = field(default_factory=list)  # corrected, and of no class of this run

    @classmethod
    def of(
        cls,
        recipe: LabelRecipe,
        answer: KeptAnswer,
        correction: Correction | None,
        lineage: Lineage,
    ) -> "Labelled":
        size, candidates = answer.size, recipe.candidates(answer)
        if correction is None:
            return cls(recipe, size, recipe.choose(answer, (), candidates), candidates, answer)
        hidden = merged_away(correction, recipe, lineage, size)
        shown = (thing for thing in correction.things if thing not in hidden)
        kept, waiting = placed(_sorted_out(shown, candidates, recipe, lineage), recipe, lineage)
        unseen = lineage.unseen(frozenset(correction.frozen), recipe.kinds)
        closed = recipe.phrases.keys() - unseen.apart - unseen.wider
        frozen = set(recipe.kinds) - {recipe.phrases[x].kind for x in unseen.apart | unseen.wider}
        taken = {thing.key for thing in kept}
        new = [x for x in recipe.choose(answer, closed, candidates) if x.key not in taken]
        for kind in {recipe.phrases[phrase].kind for phrase in closed} - frozen:
            new = _besides(kept, new, size, kind)
        if unseen.wider:  # these may only be other words for what was deleted or relabelled
            unjudged = set(_besides(correction.things + correction.rejected, new, size))
            new = [x for x in new if x in unjudged or x.phrase not in unseen.wider]
        if recipe.one_label:
            new = _besides(kept, new, size)
        new = new[: recipe.most and max(recipe.most - len(kept), 0)]
        chosen = things.best_first(kept + new)
        return cls(recipe, size, chosen, candidates, answer, True, frozen, waiting)

    @property
    def is_whole(self) -> bool:
        """Whether the recipe has a class for every object. Only a person's sheet may not."""
        return all(thing.kind in self.recipe.index_of for thing in self.things)

    @cached_property
    def warnings(self) -> list[str]:
        return self.recipe.warnings(self.answer) if self.answer else []

    @cached_property
    def indexes(self) -> list[int]:
        return [self.recipe.index_of[thing.kind] for thing in self.things]

    @cached_property
    def found(self) -> Detections:
        """Its prompts are the classes. A box that has no mask is its own mask."""
        return things.as_detections(self.things, self.size, self.indexes, self.recipe.names)

    def digest(self, boxes: bool = False, masks: bool = False, more: object = None) -> str:
        """Of the objects' classes and of these parts: a file of them is written if it changes."""
        found, state = self.found, xxhash.xxh3_64(repr((self.indexes, more)).encode())
        state.update(found.boxes.tobytes() if boxes else b"")
        for counts in (found.rles or ()) if masks else ():
            state.update(f"{counts}\n".encode())
        return state.hexdigest()


def merged_away(
    correction: Correction, recipe: LabelRecipe, lineage: Lineage, size: Size
) -> set[Thing]:
    """The second label of an object that two classes had, where these are now one."""
    classes: dict[int | None, list[Thing]] = defaultdict(list)
    for thing in correction.things:
        classes[lineage.place(thing, recipe.kinds)].append(thing)
    classes.pop(None, None)
    hidden: set[Thing] = set()
    for own in classes.values():
        for pair in combinations(sorted({thing.kind for thing in own}), 2):
            if lineage.were_apart(*pair):
                both = [thing for thing in own if thing.kind in pair and thing not in hidden]
                once = things.without_doubles(both, size, [thing.kind for thing in both])
                hidden |= set(both) - set(once)
    return hidden


def _sorted_out(
    corrected: Iterable[Thing], candidates: list[Thing], recipe: LabelRecipe, lineage: Lineage
) -> Iterator[Thing]:
    """An object of a class that was split goes to the part whose phrase finds it best."""
    for thing in corrected:
        if len(parts := lineage.parts(thing, recipe.kinds)) > 1:
            own = [candidate for candidate in candidates if candidate.kind in parts]
            overlaps = box_iou(things.boxes_of([thing]), things.boxes_of(own))[0]
            for row in np.flatnonzero(overlaps >= SAME_OBJECT_IOU)[:1]:
                thing = thing._replace(kind=own[row].kind, phrase=own[row].phrase)
        yield thing


def _besides(
    people: list[Thing], new: list[Thing], size: Size, kind: int | None = None
) -> list[Thing]:
    """The `new` objects, without those of the `kind`, or of any, that people have labelled."""
    theirs = [thing._replace(score=2.0) for thing in people if kind in (None, thing.kind)]
    own = [thing for thing in new if kind in (None, thing.kind)]
    finders = [False] * len(theirs) + [True] * len(own)
    doubles = set(own) - set(things.without_doubles(theirs + own, size, finders))
    return [thing for thing in new if thing not in doubles]


def placed(
    corrected: Iterable[Thing], recipe: LabelRecipe, lineage: Lineage
) -> tuple[list[Thing], list[Thing]]:
    """Those that have a class in this recipe, under it; and the others."""
    kept, waiting = [], []
    for thing in corrected:
        if (kind := lineage.place(thing, recipe.kinds)) is None:
            waiting.append(thing)
        else:
            kept.append(thing._replace(kind=kind))
    return kept, waiting
