"""Which class of today a class of an earlier run has become, through renaming and regrouping."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import NamedTuple

from sam3_triton.workflows.classes.tree import tidy
from sam3_triton.workflows.label.database import Database
from sam3_triton.workflows.label.things import Thing

Kinds = tuple[int, ...]  # the classes of one run, in order


class Definition(NamedTuple):
    name: str
    phrases: frozenset[str]  # none for a label that only a person has used


class Unseen(NamedTuple):
    """The phrases that go on adding objects to a corrected image."""

    apart: frozenset[str]  # of a class that the person did not have, even if it is merged since
    wider: frozenset[str]  # that came with a new class, which has taken in one of theirs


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
        self._heirs, self.unseen = cache(self._find_heirs), cache(self._find_unseen)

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
        if (finder := self._finder(thing, among)) is not None:
            return finder
        heirs = self._heirs(thing.kind, among)
        return heirs[0] if len(heirs) == 1 else None

    def parts(self, thing: Thing, among: Kinds) -> set[int]:
        """The classes that it may be of: several if its own was split, and its phrase is gone."""
        if (finder := self._finder(thing, among)) is not None:
            return {finder}
        phrases = self.definitions[thing.kind].phrases
        sharing = {kind for kind in among if self.definitions[kind].phrases & phrases}
        return sharing.union(self._heirs(thing.kind, among))

    def were_apart(self, first: int, second: int) -> bool:
        """Whether some run had them as two classes."""
        heirs = ((self._heirs(first, kinds), self._heirs(second, kinds)) for kinds in self._lists)
        return any(one and other and set(one).isdisjoint(other) for one, other in heirs)

    def _finder(self, thing: Thing, among: Kinds) -> int | None:
        """The class that has its phrase."""
        finders = (kind for kind in among if thing.phrase in self.definitions[kind].phrases)
        return next(finders, None) if thing.phrase else None

    def _find_unseen(self, frozen: frozenset[int], among: Kinds) -> Unseen:
        """A phrase that is only added to a `frozen` class is another word for what they saw."""
        seen, apart, synonyms = self._phrases(frozen), set[str](), set[str]()
        for kinds in self._lists:
            heirs = {heir for kind in frozen for heir in self._heirs(kind, kinds)}
            apart |= self._phrases(set(kinds) - heirs)
            synonyms |= self._phrases(x for kind in frozen for x in self._as_named(kind, kinds))
        unseen = self._phrases(among) - seen
        return Unseen(unseen & apart, unseen - apart - synonyms)

    def _phrases(self, kinds: Iterable[int]) -> frozenset[str]:
        return frozenset(phrase for kind in kinds for phrase in self.definitions[kind].phrases)

    def _find_heirs(self, kind: int, among: Kinds) -> list[int]:
        if same := self._as_named(kind, among):
            return same
        phrases, beside = self._phrases(self._aliases(kind)), self._beside(kind)
        return [x for x in among if x not in beside and self.definitions[x].phrases & phrases]

    def _as_named(self, kind: int, among: Kinds) -> list[int]:
        """The class itself, under its name or with its phrases, if it is among these."""
        if kind in among:
            return [kind]
        beside = self._beside(kind)
        return self._same(self._aliases(kind), [other for other in among if other not in beside])

    def _beside(self, kind: int) -> set[int]:
        return {other for kinds in self._lists if kind in kinds for other in kinds} - {kind}

    def _aliases(self, kind: int) -> list[int]:
        first = next((n for n, kinds in enumerate(self._lists) if kind in kinds), 0)
        aliases, beside = [kind], self._beside(kind)
        for kinds in self._lists[first:]:  # it may have been renamed, and only later rephrased
            aliases += self._same(aliases, [other for other in kinds if other not in beside])
        return aliases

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
