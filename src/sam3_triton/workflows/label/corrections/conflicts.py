"""Edits that disagree, as they are stored and reported."""

from typing import Any

from sam3_triton.workflows.label.corrections.ledger import Revision
from sam3_triton.workflows.label.corrections.merge import Conflict
from sam3_triton.workflows.label.history import History
from sam3_triton.workflows.label.things import Thing


def described(conflict: Conflict, history: History) -> dict[str, Any]:
    """With this run's names for classes."""

    def side(edit: Thing | str) -> dict[str, Any]:
        if isinstance(edit, str):
            return {"file": edit, "deleted": True}
        name = history.lineage.name_among(edit.kind, history.recipe.kinds)
        return {"file": edit.source, "class": name, "box": [round(x, 2) for x in edit.box]}

    return {"kept": side(conflict.later), "other": side(conflict.earlier)}


def open_conflicts(edit: Revision, history: History) -> list[dict[str, Any]]:
    """With this run's names, in the place of those of the run that stored them."""

    def renamed(side: dict[str, Any]) -> dict[str, Any]:
        if "class" not in side:
            return side
        kind = history.lineage.named(side["class"], history.recipe_of(edit.run).kinds)
        return side | {"class": history.lineage.name_among(kind, history.recipe.kinds)}

    return [{key: renamed(side) for key, side in one.items()} for one in edit.conflicts]
