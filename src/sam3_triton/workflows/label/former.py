"""The paths that pictures had in earlier runs. Another tool's export may still use them."""

from collections.abc import Iterable
from typing import NamedTuple

from sam3_triton.errors import InvalidInput
from sam3_triton.workflows.label import layout
from sam3_triton.workflows.label.store import Entry, Store

VERSION = 1


class FormerPath(NamedTuple):
    path: str  # of the file, or of a copy within its folder
    image: int  # its id then, which a restart may have given to another
    version: str
    page: int
    until: int  # the run that found the picture renamed or replaced, or forgot it


def paths(store: Store) -> list[FormerPath]:
    stored = store.database.fact("former") or {"version": VERSION, "paths": []}
    if stored["version"] > VERSION:
        raise InvalidInput(f"a later sam3 has followed images in {store.database.output}")
    return list(map(FormerPath._make, stored["paths"]))


def note(store: Store, entries: Iterable[Entry]) -> None:
    """Before they lose their names or their pictures, or are forgotten."""
    if not (labelled := [entry for entry in entries if entry.version]):
        return
    known = paths(store)
    ended = {(x.path, x.version, x.page) for x in known}
    for entry in labelled:
        copies = (file for file in store.written.files(entry.id) if file.kind in layout.COPIES)
        own = {file.path.partition("/")[2] for file in copies}
        own |= set() if entry.page or layout.is_video(entry.name) else {entry.name}
        picture = (entry.version or "", entry.page)
        known += (
            FormerPath(path, entry.id, *picture, store.written.run)
            for path in sorted(own)
            if entry.stamp or (path, *picture) not in ended
        )
    store.database.set_fact("former", {"version": VERSION, "paths": known})
