"""The runs that a store has seen, from which the labels that each one wrote follow."""

import json
import threading
from bisect import bisect_right
from collections.abc import Iterable
from typing import Any

from sam3_triton.workflows.label.candidates import KeptAnswer
from sam3_triton.workflows.label.labelled import Correction, Labelled
from sam3_triton.workflows.label.lineage import Lineage
from sam3_triton.workflows.label.recipe import LabelRecipe
from sam3_triton.workflows.label.store import Store


class History:
    """Making one starts a run. Safe across threads."""

    def __init__(self, store: Store, settings: dict[str, Any]) -> None:
        self._store, self._ask = store, store.database.ask
        self._lock = threading.RLock()
        self._by_run: dict[int, LabelRecipe] = {}
        self._by_text: dict[str, LabelRecipe] = {}
        self.lineage = Lineage(store.database)
        self.finished: int | None = store.database.fact("finished")  # the last run that did
        self.previous = self.recipe_of(self.finished) if self.finished else None
        self.recipe = LabelRecipe(settings, self.lineage)
        row = (self.recipe.digest, json.dumps(settings))
        ((self.run,),) = self._ask("INSERT INTO runs VALUES (NULL, ?, ?) RETURNING id", *row)
        store.written.run = self.run

    def finish(self) -> None:
        self._store.database.set_fact("finished", self.run)

    def recipe_of(self, run: int) -> LabelRecipe:
        with self._lock:
            if run not in self._by_run:
                ((text,),) = self._ask("SELECT settings FROM runs WHERE id = ?", run)
                if text not in self._by_text:
                    self._by_text[text] = LabelRecipe(json.loads(text), self.lineage)
                self._by_run[run] = self._by_text[text]
            return self._by_run[run]

    def last_with(self, digest: str) -> int | None:
        """The last earlier run that had these settings."""
        query = "SELECT max(id) FROM runs WHERE digest = ? AND id < ?"
        return self._ask(query, digest, self.run)[0][0]

    def distinct(self, edited: Iterable[int]) -> list[int]:
        """The earlier runs whose labels may differ, given those that have `edited` any.

        Answers can be renewed, so the last run of each set of settings is among them.
        """
        turns, firsts, lasts = sorted(edited), dict[tuple[str, int], int](), {}
        for run, digest in self._ask(
            "SELECT id, digest FROM runs WHERE id < ? ORDER BY id", self.run
        ):
            firsts.setdefault((digest, bisect_right(turns, run)), run)
            lasts[digest] = run
        return sorted({*firsts.values(), *lasts.values()})

    def before(self, run: int) -> int | None:
        return self._ask("SELECT max(id) FROM runs WHERE id < ?", run)[0][0]

    def answer(
        self, image: int, version: str | None, run: int, until: int = 0
    ) -> KeptAnswer | None:
        """All that the model of that run had said of the picture by its end, or by `until`'s."""
        known, asker = None, self.recipe_of(run).asker
        for asked_in, data in self._store.answers(image, version, asker, until or run):
            answer = self.recipe_of(asked_in).read_answer(data)
            known = known.then(answer) if known else answer
        return known

    def labels(
        self, image: int, version: str | None, run: int, correction: Correction | None
    ) -> Labelled | None:
        """As that run had them. Where its answers are gone, the same model's later ones serve."""
        recipe = self.recipe_of(run)
        for until in (run, self.run):
            if (answer := self.answer(image, version, run, until)) and not recipe.lacking(answer):
                return Labelled.of(recipe, answer, correction, self.lineage)
        return None
