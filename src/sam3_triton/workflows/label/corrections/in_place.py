"""Reading what people have changed in the files that a run wrote."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from sam3_triton.errors import InvalidInput
from sam3_triton.workflows.classes import numbered_names
from sam3_triton.workflows.classes.tree import read_tree
from sam3_triton.workflows.label import formats, layout
from sam3_triton.workflows.label.corrections import coco, png, yolo
from sam3_triton.workflows.label.corrections.exports import parse_json
from sam3_triton.workflows.label.corrections.intake import FAULTS, EditIntake, Taken
from sam3_triton.workflows.label.corrections.pictures import SheetPictures
from sam3_triton.workflows.label.corrections.sheets import Sheet
from sam3_triton.workflows.label.store import Entry
from sam3_triton.workflows.label.summary import some_of
from sam3_triton.workflows.label.written import File, checksum

log = logging.getLogger(__name__)

_STALE = (
    "Warning: %s was saved from a copy that lacks the corrections of %s. They are kept: to drop "
    "them, delete their lines in corrected.txt."
)


class InPlace:
    """An edit is stored, and its file marked as read, in one transaction."""

    def __init__(self, intake: EditIntake) -> None:
        self._intake, self._history = intake, intake.history
        self._store = intake.inventory.store
        self._written = self._store.written
        self._entries = {entry.id: entry for entry in intake.inventory.entries}
        self._yaml_names: dict[int, str] = {}
        self._moved: set[int] = set()  # to another split's COCO file
        self._dropped: set[int] = set()  # from a COCO file

    def take_all(self) -> None:
        """In the order in which they were saved, since of two that disagree the later one holds."""
        for _, take in sorted(self._due(), key=lambda due: due[0]):
            with self._store.database.transaction():
                take()

    def _due(self) -> Iterator[tuple[int, Callable[[], None]]]:
        maps: dict[int, list[File]] = defaultdict(list)
        for file in self._written.files():
            entry = self._entries.get(file.image or 0)
            is_labels = entry and file.kind in layout.LABELS
            is_whole = file.owner == "coco" and file.image is None and not file.kind
            if not (is_labels or is_whole or file.path == "data.yaml"):
                continue
            if not self._written.is_edited(file):
                continue
            if file.path == "data.yaml":
                self._read_names(file)
            elif is_whole:
                yield self._time(file), partial(self._take_coco, file)
            elif entry and file.kind == layout.YOLO_LABELS:
                yield self._time(file), partial(self._take_yolo, entry, file)
            elif entry:
                maps[entry.id].append(file)
        for image, files in maps.items():
            yield max(map(self._time, files)), partial(self._take_png, self._entries[image], files)

    def _take_yolo(self, entry: Entry, file: File) -> None:
        intake, data = self._intake, self._read(file)
        version, polygons = self._version(entry, file), formats.POLYGONS in (file.stamp or "")
        try:
            size = intake.size_of(entry, version, file.runs)
            sheet = yolo.read(data, self._names(file) | self._yaml_names, size, polygons)
            own, is_edit, *_ = intake.take(entry, version, sheet, file.path, file.runs)
        except FAULTS as error:
            intake.pass_over(file.path, error)
            # It stays for the person to mend, for as long as the image's labels do.
            if not file.taken and (labels := intake.written(entry, version, file.runs[0])):
                stamp = f"{version} {formats.yolo_variant(labels, polygons)}"
                self._written.update(file._replace(stamp=stamp))
            return
        can_stay = yolo.is_plain(data, polygons) and own.is_whole and not self._yaml_names
        variant = formats.yolo_variant(own if can_stay else None, polygons)
        self._mark(file._replace(stamp=f"{version} {variant}"), data, is_edit or b"#" in data)

    def _take_png(self, entry: Entry, files: list[File]) -> None:
        intake, version, runs = self._intake, self._version(entry, files[0]), files[0].runs
        pair = [f for f in self._written.files(entry.id) if f.kind in ("masks", "instances")]
        edited = {
            f.kind: self._read(f)
            for f in pair
            if f in files or (f.taken and self._is_since(f, entry))
        }
        try:
            if (labels := intake.written(entry, version, runs[0])) is None:
                raise ValueError("the answer that it was made from is damaged")
            maps = (edited.get("masks"), edited.get("instances"))
            if b"" in maps:
                raise ValueError("it is empty (0 bytes)")
            drawn = png.objects(labels, *maps, self._names(files[0]))
            sheet = Sheet("", lambda size: drawn, "png", masks_only=True)
            own, is_edit, *_ = intake.take(entry, version, sheet, files[0].path, runs[:1])
        except FAULTS as error:
            intake.pass_over(" and ".join(file.path for file in files), error)
            return
        for file in files:
            if is_edit:  # objects are numbered anew, but the classes' picture can stay
                can_stay = (
                    list(edited) == ["masks"] and png.is_plain(edited["masks"]) and own.is_whole
                )
                variant = formats.map_variant(own) if can_stay else "?"
                file = file._replace(stamp=f"{version} {variant}")
            elif not png.is_plain(edited[file.kind]):
                file = file._replace(stamp=f"{version} ?")
            self._mark(file, edited[file.kind], is_edit)

    def _is_since(self, file: File, entry: Entry) -> bool:
        """Whether it holds an edit that no run has written out yet."""
        last = self._intake.ledger.last(entry.id, self._version(entry, file))
        return bool(last and last.run > file.runs[0] and self._written.exists(file))

    def _take_coco(self, file: File) -> None:
        intake, data = self._intake, self._read(file)
        classes = self._history.recipe_of(file.runs[0]).names
        try:
            raw = parse_json(data, "it")
            sheets = coco.read(raw, "it", file.path, classes)
        except InvalidInput as error:
            intake.pass_over(file.path, f"{error}. Mend it, and give it to --corrections")
            return
        listing = self._store.database.fact("listed") or {}
        listed = listing["images"] if listing.get("run") in file.runs else {}
        pictures = SheetPictures(intake, file.path, sheets, listed, in_place=True)
        splits = {image: was for image, _, was in listed.values()}
        split, met, faults = file.path.removesuffix(".json"), set(), len(intake.unread)
        is_edit, stale = coco.has_more(raw, classes), []
        for sheet in sheets:
            try:
                entry, version = pictures.find(sheet)
                was = splits.get(entry.id, entry.split)
                met.add(entry.id)
                if split in layout.SPLITS and was != split:
                    entry.split, entry.pinned, is_edit = split, True, True
                    entry.excluded = entry.excluded and entry.id not in self._dropped
                    self._moved.add(entry.id)
                    self._store.save(entry)
                taken = intake.take(entry, version, sheet, file.path, file.runs)
                is_edit |= taken.is_edit
                if sheet.was_corrected is False and self._lacks_corrections(entry, version, taken):
                    stale.append(entry.title)
            except FAULTS as error:
                intake.pass_over(f"{file.path}: {sheet.name}", error)
        if stale:
            log.warning(_STALE, file.path, some_of(stale))
        is_sound = faults == len(intake.unread)
        given = {image for image, _, was in listed.values() if split in ("annotations", was)}
        # A tool may have saved an earlier version, which never had the images that are missing.
        is_current = coco.images_written(raw) in (None, len(given)) and met <= splits.keys()
        for image in given - met & self._entries.keys():
            is_edit = True
            if is_sound and is_current and met and image not in self._moved:
                self._entries[image].excluded = True
                self._dropped.add(image)
                self._store.save(self._entries[image])
        self._mark(file, data, is_edit or not is_sound)

    def _lacks_corrections(self, entry: Entry, version: str, taken: Taken) -> bool:
        if taken.is_edit or not (known := self._intake.ledger.correction(entry.id, version)):
            return False
        own = {(x.key, x.source) for x in taken.own.things}
        is_short = any((x.key, x.source) not in own for x in known.things if x.source)
        return is_short or any((x.key, "") in own for x in known.rejected)

    def _mark(self, file: File, data: bytes, is_edit: bool) -> None:
        """A file that was only saved again is still ours to replace."""
        if is_edit or file.taken:
            self._written.update(file._replace(taken=checksum(data)))
        else:
            self._written.update(file._replace(checksums=f"{file.checksums} {checksum(data)}"))

    def _names(self, file: File) -> dict[int, str]:
        """A number past the classes of its time is one that this run adds."""
        then = self._history.recipe_of(file.runs[0]).names
        return dict(enumerate(self._history.recipe.names)) | dict(enumerate(then))

    def _read_names(self, file: File) -> None:
        """Where data.yaml now has other numbers for classes. One that is only renamed stays."""
        known = self._history.recipe_of(file.runs[0]).names
        with suppress(InvalidInput, KeyError):
            listed = read_tree(self._written.output / file.path).fields()["names"]
            names = {n: name.text for n, name in (numbered_names(listed, True) or {}).items()}
            self._yaml_names = {
                n: name
                for n, name in names.items()
                if n >= len(known) or name in set(known) - {known[n]}
            }

    def _version(self, entry: Entry, file: File) -> str:
        return file.version or entry.version or entry.content

    def _read(self, file: File) -> bytes:
        return (self._written.output / file.path).read_bytes()

    def _time(self, file: File) -> int:
        return (self._written.output / file.path).stat().st_mtime_ns
