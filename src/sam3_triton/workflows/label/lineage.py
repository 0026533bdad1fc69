"""Which class of today a class of an earlier run has become, through renaming and regrouping."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from typing import NamedTuple

from sam3_triton.workflows.classes.tree import tidy
from sam3_triton.workflows.label.database import Database
from sam3_triton.workflows.label.things import Thing

Kinds = tuple[int, ...]  # the classes of one run, in order


class Definition(NamedTuple):
    name: str
    phrases: frozenset[str]  # none for a label that only a person has used


_SAME_CLASS: tuple[Callable[[Definition, Definition], bool], ...] = (  # the surest first
    lambda old, new: old.phrases == new.phrases,
    lambda old, new: old.name == new.name,
    lambda old, new: not old.phrases and _plain(old.name) == _plain(new.name),
)


class Lineage:
    """A kind is the number of one definition of a class. Corrections are stored with kinds."""

    def __init__(self, database: Database) -> None:
        self._database = database
        stored = database.fact("classes") or {"definitions": [], "lists": []}
        self.definitions = [Definition(name, frozenset(x)) for name, x in stored["definitions"]]
        self._lists: list[Kinds] = list(map(tuple, stored["lists"]))  # oldest first
        self._heirs = cache(self._find_heirs)

    def register(self, classes: Iterable[Definition]) -> Kinds:
        kinds = tuple(map(self._kind, classes))
        if kinds not in self._lists:
            self._lists.append(kinds)
            self._save()
        return kinds

    def name(self, kind: int) -> str:
        return self.definitions[kind].name

    def name_among(self, kind: int, among: Kinds) -> str:
        """That of the class which it has become. Its own, if it is gone or was split."""
        heirs = self._heirs(kind, among)
        return self.name(heirs[0] if len(heirs) == 1 else kind)

    def named(self, name: str, among: Kinds) -> int:
        """The class that a person means, who may have had an earlier or a later list."""
        known = [*among, *(kind for kinds in reversed(self._lists) for kind in kinds)]
        for spell in (str, _plain):
            for kind in known:
                if spell(self.name(kind)) == spell(name):
                    heirs = self._heirs(kind, among)
                    return heirs[0] if len(heirs) == 1 else kind
        kind = self._kind(Definition(name, frozenset()))
        self._save()
        return kind

    def place(self, thing: Thing, among: Kinds) -> int | None:
        """Its class among these. None if that is gone, or was split and nothing says how."""
        if thing.phrase:
            for kind in among:
                if thing.phrase in self.definitions[kind].phrases:
                    return kind
        heirs = self._heirs(thing.kind, among)
        return heirs[0] if len(heirs) == 1 else None

    def covered(self, frozen: Collection[int], among: Kinds) -> set[int]:
        """The classes among these that are no newer than the `frozen` ones."""
        phrases = {phrase for kind in frozen for phrase in self.definitions[kind].phrases}
        heirs = {heir for kind in frozen for heir in self._heirs(kind, among)}
        return heirs | {kind for kind in among if self.definitions[kind].phrases <= phrases}

    def _find_heirs(self, kind: int, among: Kinds) -> list[int]:
        if kind in among:
            return [kind]
        beside = {other for kinds in self._lists if kind in kinds for other in kinds} - {kind}
        first = next((n for n, kinds in enumerate(self._lists) if kind in kinds), 0)
        aliases = [kind]
        for kinds in self._lists[first:]:  # it may have been renamed, and only later rephrased
            aliases += self._same(aliases, [other for other in kinds if other not in beside])
        others = [other for other in among if other not in beside]
        phrases = {phrase for alias in aliases for phrase in self.definitions[alias].phrases}
        return self._same(aliases, others) or [
            other for other in others if self.definitions[other].phrases & phrases
        ]

    def _same(self, aliases: Sequence[int], among: Sequence[int]) -> list[int]:
        for is_same in _SAME_CLASS:
            for alias in aliases:
                for kind in among:
                    if is_same(self.definitions[alias], self.definitions[kind]):
                        return [kind]
        return []

    def _kind(self, definition: Definition) -> int:
        if definition not in self.definitions:
            self.definitions.append(definition)
        return self.definitions.index(definition)

    def _save(self) -> None:
        definitions = [(name, sorted(phrases)) for name, phrases in self.definitions]
        self._database.set_fact("classes", {"definitions": definitions, "lists": self._lists})


def _plain(name: str) -> str:
    return tidy(name).casefold()
