"""From an image's candidates to its objects: a run's thresholds, classes and filters."""

import json
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import xxhash

from sam3_triton.prompts import Prompt
from sam3_triton.selection import cap_warning
from sam3_triton.workflows.label import things
from sam3_triton.workflows.label.candidates import FLOOR, Candidate, Finds, KeptAnswer, single
from sam3_triton.workflows.label.lineage import Definition, Lineage
from sam3_triton.workflows.label.things import Thing
from sam3_triton.workflows.shapes import Size
from sam3_triton.workflows.tiles import join_views, tile_rects

_ASKED_WITH = ("weights", "size", "precision", "tile")


class _Phrase(NamedTuple):
    kind: int
    conf: float
    label: str


class LabelRecipe:
    """Made of a run's settings alone, so that what any earlier run wrote can be worked out."""

    def __init__(self, settings: dict[str, Any], lineage: Lineage | None = None) -> None:
        """`settings` are from `Criteria.describe`."""
        self.settings, self.digest = settings, _digest(settings)
        self.asker = _digest([settings[key] for key in _ASKED_WITH])  # who may share candidates
        classes: dict[str, list[str]] = {}
        for prompt in settings["prompts"]:
            classes.setdefault(prompt["class"], []).append(phrase_of(prompt))
        self.names = list(classes)
        definitions = (Definition(name, frozenset(own)) for name, own in classes.items())
        self.kinds = lineage.register(definitions) if lineage else tuple(range(len(classes)))
        self.index_of = {kind: index for index, kind in enumerate(self.kinds)}
        self.phrases = {
            phrase_of(prompt): _Phrase(
                self.kinds[self.names.index(prompt["class"])],
                single(prompt["conf"]),
                prompt["phrase"] or prompt["class"],
            )
            for prompt in settings["prompts"]
        }
        self.one_label, self.most = settings["one_label"], settings["max_detections"]
        self.has_masks: bool = settings.get("masks", True)  # else boxes stand in, for filters too
        self._shared = [
            kind for kind, own in zip(self.kinds, classes.values(), strict=True) if own[1:]
        ]
        self.filters = bool(
            self.one_label or settings["min_area"] or self._shared or settings["tile"]
        )

    def lacking(self, answer: KeptAnswer | None, in_full: bool = False) -> list[str]:
        """The phrases to ask for. `in_full` also wants what `max_detections` would cut off."""
        if answer is None:
            return list(self.phrases)
        floors = {}
        for text, phrase in self.phrases.items():
            finds = answer.finds.get(text)
            if finds is None or finds.only_for not in ("", self.digest):
                floors[text] = 1.0
            elif finds.floor > phrase.conf and not finds.only_for:
                floors[text] = finds.floor
        if floors and max(floors.values()) < 1 and self.most and not (in_full or self.filters):
            best = self.choose(answer)
            if len(best) == self.most and best[-1].score >= max(floors.values()):
                return []
        return list(floors)

    def candidates(self, answer: KeptAnswer) -> list[Thing]:
        """Those below their threshold too. Best first."""
        low = single(FLOOR)
        return self._above(answer, {text: min(x.conf, low) for text, x in self.phrases.items()})

    def choose(
        self, answer: KeptAnswer, but: Collection[str] = (), candidates: list[Thing] | None = None
    ) -> list[Thing]:
        """The objects of all phrases `but` these. `candidates` saves making them again."""
        thresholds = {
            text: -1.0 if answer.finds[text].only_for else phrase.conf
            for text, phrase in self.phrases.items()
        }
        if candidates is None or len(answer.views) > 1:  # a weak piece can change a strong object
            candidates = self._above(answer, thresholds)
        chosen = [x for x in candidates if x.score > thresholds[x.phrase] and x.phrase not in but]
        return self.filtered(chosen, answer.size)[: self.most]

    def filtered(self, found: list[Thing], size: Size) -> list[Thing]:
        """Without the small ones. An object that two phrases of one class find counts once."""
        if self.one_label:
            found = things.without_doubles(found, size, [thing.phrase for thing in found])
        found = [thing for thing in found if thing.area >= self.settings["min_area"]]
        for kind in self._shared:
            own = [thing for thing in found if thing.kind == kind]
            kept = {x.key for x in things.without_doubles(own, size, [x.phrase for x in own])}
            found = [thing for thing in found if thing.kind != kind or thing.key in kept]
        return found

    def best_scores(self, answer: KeptAnswer) -> list[float]:
        best = [0.0] * len(self.kinds)
        for text, phrase in self.phrases.items():
            index = self.index_of[phrase.kind]
            best[index] = max(best[index], answer.finds[text].best)
        return best

    def warnings(self, answer: KeptAnswer) -> list[str]:
        tiles, warnings = len(answer.views) - 1, list[str]()
        for text, phrase in self.phrases.items():
            finds = answer.finds[text]
            warnings += finds.warnings
            views = [
                [x for x in finds.candidates if x.view == n] for n in finds.full if n or not tiles
            ]
            full = [len(own) for own in views if own[-1].score > phrase.conf]
            if full and (self.filters or (self.most or full[0]) >= full[0]):
                where = f"in {len(full)} of {tiles} tiles: " if tiles else ""
                warnings.append(where + cap_warning(Prompt(phrase.label), full[0]))
        return list(dict.fromkeys(warnings))

    def read_answer(self, data: bytes) -> KeptAnswer:
        """One that a run with these settings stored."""
        first, *masks = data.decode().split("\n")
        header = json.loads(first)
        return (
            KeptAnswer.from_lines(header, masks)
            if "phrases" in header
            else self._old(header, masks)
        )

    def _old(self, header: dict[str, Any], masks: list[str]) -> KeptAnswer:
        """Up to format version 2, only the chosen objects were stored, and by class."""
        size = header["width"], header["height"]
        columns = (header["scores"], map(tuple, header["boxes"]), masks, header["areas"])
        rows = list(zip(header["classes"], map(Candidate, *columns), strict=True))
        only_for = self.digest if self.filters or self.most or header["warnings"] else ""
        finds, served = {}, set()
        for text, phrase in self.phrases.items():
            index = self.index_of[phrase.kind]
            own = [one for owner, one in rows if owner == index and index not in served]
            best = header["best_scores"][index]
            finds[text] = Finds(phrase.conf, best, own, (), header["warnings"], only_for)
            served.add(index)
        return KeptAnswer(size, [size], finds, header["turned"])

    def _above(self, answer: KeptAnswer, thresholds: dict[str, float]) -> list[Thing]:
        rows = [
            (text, one)
            for text, threshold in thresholds.items()
            for one in answer.finds[text].candidates
            if one.score > threshold
        ]
        if len(answer.views) > 1:
            rows = list(self._joined(answer, rows))
        return things.best_first(self._as_things(rows))

    def _as_things(self, rows: list[tuple[str, Candidate]]) -> Iterable[Thing]:
        keys = things.keys((text, x.mask if self.has_masks else str(x.box)) for text, x in rows)
        for key, (text, one) in zip(keys, rows, strict=True):
            shape = (one.mask, one.area) if self.has_masks else (None, things.box_area(one.box))
            yield Thing(key, self.phrases[text].kind, text, one.score, one.box, *shape)

    def _joined(
        self, answer: KeptAnswer, rows: list[tuple[str, Candidate]]
    ) -> Iterator[tuple[str, Candidate]]:
        texts = list(self.phrases)
        seen: list[list[Thing]] = [[] for _ in answer.views]
        for (_, one), thing in zip(rows, self._as_things(rows), strict=True):
            seen[one.view].append(thing)
        views = [
            things.as_detections(own, size, [texts.index(thing.phrase) for thing in own], texts)
            for own, size in zip(map(things.best_first, seen), answer.views, strict=True)
        ]
        rects = tile_rects(*answer.size, self.settings["tile"])
        found = join_views(answer.size, rects, views, range(len(texts)))
        columns = (found.scores.tolist(), map(tuple, found.boxes.tolist()), found.rles or ())
        return zip(found.labels, map(Candidate, *columns, found.areas.tolist()), strict=True)


def phrase_of(prompt: dict[str, Any]) -> str:
    """Equal for prompts that look for the same thing."""
    return f"{prompt['phrase']}\n{prompt['exemplar']}" if "exemplar" in prompt else prompt["phrase"]


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())
