"""Which images people want in the data set, and which they hand back to the model.

They say so by deleting a copy, or in two lists that a run writes and reads back.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from sam3_triton.workflows.label import layout
from sam3_triton.workflows.label.corrections.intake import EditIntake
from sam3_triton.workflows.label.corrections.ledger import Revision
from sam3_triton.workflows.label.corrections.names import Names
from sam3_triton.workflows.label.corrections.sheets import text_of
from sam3_triton.workflows.label.store import Entry, Store
from sam3_triton.workflows.label.written import File, checksum

EXCLUDED, CORRECTED = "excluded.txt", "corrected.txt"
_HEADINGS = {
    EXCLUDED: "# Left out of the data set. Delete a line to bring its image back, or add one.",
    CORRECTED: "# Corrected by hand. Delete a line to give its image back to the model.",
}
_DELETED = "deleted"  # in the stamp of a copy that the user deleted, and may put back


def follow_deletions(entries: Sequence[Entry], store: Store) -> None:
    written, by_id = store.written, {entry.id: entry for entry in entries}
    copies: dict[str, list[tuple[File, Entry]]] = defaultdict(list)
    for file in written.files():
        if file.kind and file.kind in layout.COPIES and (entry := by_id.get(file.image or 0)):
            copies[file.kind].append((file, entry))
    with store.database.transaction():
        for kind, pairs in copies.items():
            present = {entry for file, entry in pairs if written.exists(file)}
            missing = []
            for file, entry in pairs:
                if is_tombstone(file) and entry in present:
                    written.update(file._replace(stamp=f"{file.version} "))
                    entry.excluded = False
                    store.save(entry)
                elif entry not in present and file.stamp == f"{entry.version} ":
                    missing.append((file, entry))
            # All at once is tidying up, or a folder that was copied without its pictures.
            folder = written.output / kind.removeprefix("yolo-")
            is_cleared = not present and (len(missing) > 1 or not folder.exists())
            for file, entry in missing:
                written.update(
                    file._replace(stamp=None if is_cleared else f"{file.version} {_DELETED}")
                )
                entry.excluded = entry.excluded or not is_cleared
                store.save(entry)


def is_tombstone(file: File) -> bool:
    return (file.stamp or "").endswith(_DELETED)


def read_lists(intake: EditIntake) -> None:
    store, ledger = intake.inventory.store, intake.ledger

    def exclude(entry: Entry, is_listed: bool) -> None:
        entry.excluded = is_listed
        store.save(entry)

    def correct(entry: Entry, is_listed: bool) -> None:
        results = [edit.result for edit in ledger.edits(entry.id, entry.version) if edit.result]
        if entry.version and results:
            edit = Revision(intake.history.run, "", [], results[-1] if is_listed else None, [])
            ledger.add(entry.id, entry.version, edit)

    for path, follow in ((EXCLUDED, exclude), (CORRECTED, correct)):
        with store.database.transaction():
            _read_list(intake, path, follow)


def write_list(store: Store, path: str, listed: Sequence[Entry], entries: Sequence[Entry]) -> None:
    """There is no file for an empty list."""
    if not listed:
        store.written.remove(store.written.at(path))
        return
    lines = _lines(entries)
    with store.written.writing(File(path, path)) as file:
        for line in (_HEADINGS[path], *(lines[entry] for entry in listed)):
            file.write(os.fsencode(f"{line}\n"))
    images = {lines[entry]: entry.id for entry in listed}
    store.database.set_fact(path, {"run": store.written.run, "images": images})


def _read_list(intake: EditIntake, path: str, follow: Callable[[Entry, bool], None]) -> None:
    store, entries = intake.inventory.store, intake.inventory.entries
    written = store.written
    (file,) = written.at(path) or [File(path, path)]  # the user may start one
    if not entries or not written.is_edited(file):
        return
    data, fact = (written.output / path).read_bytes(), store.database.fact(path) or {}
    before = fact["images"] if fact.get("run") in file.runs else {}
    by_id, names = {entry.id: entry for entry in entries}, Names(entries, written)
    by_line = {line: entry for entry, line in _lines(entries).items()}
    listed, faults = set(), len(intake.unread)
    lines = list(map(str.strip, text_of(data).split("\n")))
    for line in lines:
        try:
            if line in before:
                listed.add(before[line])
            elif line in by_line or (line and not line.startswith("#")):
                entry = by_line.get(line) or names.find(line)
                follow(entry, True)
                listed.add(entry.id)
        except ValueError as error:
            intake.pass_over(f"{path}: {line}", error)
    if is_sound := faults == len(intake.unread):  # else a line may only have been garbled
        for image in set(before.values()) - listed & by_id.keys():
            follow(by_id[image], False)
    notes = {x for x in lines if x.startswith("#")} - {_HEADINGS[path], *before, *by_line}
    if is_sound and not notes:  # writing it anew loses nothing
        written.update(file._replace(checksums=checksum(data), taken=""))
    else:
        written.update(file._replace(taken=checksum(data)))


def _lines(entries: Sequence[Entry]) -> dict[Entry, str]:
    titles = {entry: " ".join(entry.title.splitlines()).strip() for entry in entries}
    counts = Counter(titles.values())
    return {
        entry: title if counts[title] == 1 else f"{title} (image {entry.id})"
        for entry, title in titles.items()
    }
