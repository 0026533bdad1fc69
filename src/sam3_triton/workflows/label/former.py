"""The paths that pictures had in earlier runs. Another tool's export may still use them."""

from collections.abc import Iterable
from typing import NamedTuple

from sam3_triton.errors import InvalidInput
from sam3_triton.workflows.label import layout
from sam3_triton.workflows.label.store import Entry, Store

VERSION = 1


class FormerPath(NamedTuple):
    path: str  # of the file, or of a copy within its folder
    image: int
    version: str
    until: int  # the run that found the picture renamed, changed or replaced


def paths(store: Store) -> list[FormerPath]:
    stored = store.database.fact("former") or {"version": VERSION, "paths": []}
    if stored["version"] > VERSION:
        raise InvalidInput(f"a later sam3 has followed images in {store.database.output}")
    return list(map(FormerPath._make, stored["paths"]))


def note(store: Store, entries: Iterable[Entry]) -> None:
    """Before they lose their names, or their pictures."""
    new: list[FormerPath] = []
    for entry in entries:
        copies = (file for file in store.written.files(entry.id) if file.kind in layout.COPIES)
        own = {file.path.partition("/")[2] for file in copies}
        own |= set() if entry.page or layout.is_video(entry.name) else {entry.name}
        if entry.version:
            new += (FormerPath(x, entry.id, entry.version, store.written.run) for x in sorted(own))
    if new:
        store.database.set_fact("former", {"version": VERSION, "paths": paths(store) + new})
