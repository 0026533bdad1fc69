"""Bringing the stored images up to date with the folder, before the model is asked."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sam3_triton.errors import InvalidImage
from sam3_triton.workflows.label import former, layout, sources, splits
from sam3_triton.workflows.label.darkroom import Darkroom
from sam3_triton.workflows.label.frames import VideoSampler
from sam3_triton.workflows.label.labeller import Labeller
from sam3_triton.workflows.label.sources import Page, Source
from sam3_triton.workflows.label.store import Entry, Store

Key = Callable[[Entry | Source], Hashable]
_SAME_PICTURE: tuple[Key, ...] = (  # the surest first
    lambda image: (image.name, image.page, image.content),
    lambda image: image.pixels and (image.name, image.pixels),  # only its metadata has changed
    lambda image: (image.name.rpartition("/")[2], image.page, image.content),  # moved
    lambda image: (image.page, image.content),  # renamed
    lambda image: image.pixels,
    lambda image: image.version and (image.page, image.version),  # back from being damaged
)


@dataclass(eq=False)
class Inventory:
    folder: Path
    store: Store
    labeller: Labeller  # for its threads
    darkroom: Darkroom
    frames: VideoSampler

    def __post_init__(self) -> None:
        self.entries = self.store.entries()  # by id; those with a stamp have a file today
        self.stems: dict[int, str] = {}
        self._reader = sources.Reader()
        self._unplaced: list[Entry] = []

    def survey(
        self, names: Sequence[str], compare: bool, corrected: Collection[int] = ()
    ) -> tuple[list[Source], dict[str, str]]:
        """Today's images, and why any file cannot be read, or only in part.

        `compare` finds identical pictures. Frames that are `corrected` stay among the samples.
        """
        compare = compare or any(entry.pixels for entry in self.entries)
        known = defaultdict(list)
        for entry in self.entries:
            known[entry.name, entry.stamp].append(entry.as_source())
        wanted = defaultdict(set)
        for sign, entries in ((1, self.entries), (-1, self.store.entries("shelf"))):
            for entry in (entry for entry in entries if sign * entry.id in corrected):
                wanted[entry.name].add(entry.page)

        def sample(name: str) -> list[Source]:
            stamp = self.frames.stamp(self.folder / name)
            # One with a fault is read again, since that may have been the disk's.
            saved = None if self.frames.fault(name, stamp) else known.get((name, stamp))
            if saved and all(self.frames.file(name, stamp, one.page).exists() for one in saved):
                return saved
            return self.frames.sample(self.folder / name, name, stamp, wanted.get(name, ()))

        def look(name: str) -> list[Source] | str:
            try:
                if layout.is_video(name):
                    return sample(name)
                stamp = sources.stamp_of(self.folder / name)
                if (name, stamp) in known:
                    return known[name, stamp]
                pages = self._reader.pages(self.folder / name, stamp)
            except InvalidImage as error:
                return str(error)
            content = sources.content_of(pages[0].data)
            is_compared = compare or len(pages) > 1
            identities = (page.identity(self.darkroom) if is_compared else None for page in pages)
            return [Source(name, n, stamp, content, one) for n, one in enumerate(identities)]

        found: list[Source] = []
        unreadable = {}
        with self.labeller.map(look, names) as results:
            for name, result in zip(names, results, strict=True):
                if isinstance(result, str):
                    unreadable[name] = result
                    continue
                found += result
                if layout.is_video(name) and (fault := self.frames.fault(name, result[0].stamp)):
                    unreadable[name] = f"{fault}. Its other frames are labelled"
        self.frames.keep_only(source for source in found if layout.is_video(source.name))
        if compare:
            found = self._identify(found, ())
            identities = {s.pixels or "" for s in found} | {e.pixels or "" for e in self.entries}
            shapes = {sources.shape_in(one) for one in identities if sources.is_decoded(one)}
            found = self._identify(found, shapes)
        return found, unreadable

    def restart(self, found: Sequence[Source]) -> None:
        """Forget everything. A copy that is all that is left of its image is set aside."""
        pairs = match(self.entries, found).items()
        safe = {e for s, e in pairs if e.is_same_picture(s) and e.content == e.version}
        former.note(self.store, (entry for entry in self.entries if not entry.stamp))
        for entry in self.entries:
            if entry not in safe:
                self.store.written.retire(entry.id, layout.KINDS)
        self.store.discard()
        self.entries = []

    def update(self, found: Sequence[Source]) -> None:
        pairs = match(self.entries, found)
        with self.store.database.transaction():
            former.note(self.store, _displaced(self.entries, found, pairs))
            present = set(pairs.values())
            for entry in self.entries:
                entry.stamp = entry.stamp if entry in present else ""
            new = {source: self.store.add(source) for source in found if source not in pairs}
            for source, entry in pairs.items():
                entry.follow(source)
            self.entries += new.values()
            returned: dict[Source, Entry] = {}
            shelved = self.store.entries("shelf")
            for key in _SAME_PICTURE if shelved else ():
                shelved = _pair(shelved, list(new), key, returned)
            for source, entry in returned.items():
                self.store.unshelve(entry, new[source])
            self.store.recognise(self.entries)
            self._save()
        videos = {(x.name, x.content) for x in found if layout.is_video(x.name)}
        self._forget(  # a frame of a video that is here is only no longer sampled
            [
                x
                for x in self.entries
                if not x.stamp and (not x.version or (x.name, x.content) in videos)
            ]
        )

    def prune(self, unreadable: Collection[str]) -> int:
        """Forget the images whose file is gone. One that only cannot be read is not gone."""
        gone = [
            entry
            for entry in self.entries
            if not entry.stamp
            and not any(str(path) in unreadable for path in (entry.name, *Path(entry.name).parents))
        ]
        former.note(self.store, gone)
        self._forget(gone)
        return len(gone)

    def follow_moves(self) -> None:
        together = splits.stored(self.store.database).together
        with self.store.database.transaction():
            if splits.follow_moves(self.entries, together, self.store.written):
                self._save()

    def split(self, asked: splits.SplitPlan) -> bool:
        """Returns whether any image is held out, or is meant to be."""
        database = self.store.database
        self._unplaced = [entry for entry in self.entries if not entry.split]
        usable = [x for x in self.entries if not x.excluded and (x.stamp or self.copy_of(x))]
        with database.transaction():
            plan = splits.assign(usable, asked, splits.stored(database))
            splits.keep(database, plan)
            self._save()
        return bool(plan.val or plan.test) or any(entry.split != "train" for entry in usable)

    def split_again(self, exported: Collection[Entry]) -> bool:
        """New images that could not be labelled must not stand in for the held-out ones."""
        if all(entry in exported for entry in self._unplaced if entry.split in ("val", "test")):
            return False
        for entry in self._unplaced:
            entry.split = None
        with self.store.database.transaction():
            splits.assign(exported, splits.SplitPlan(), splits.stored(self.store.database))
            self._save()
        return True

    def arrange(self, kinds: Collection[str]) -> None:
        """Move the files of these kinds to where their image's name and split now put them."""
        self.stems = layout.stems((entry.id, entry.name, entry.page) for entry in self.entries)
        held = {entry.id: entry.split for entry in self.entries}
        places = {}
        for file in self.store.written.files():
            if file.kind and file.kind in kinds and file.image in self.stems:
                place = layout.place(file.kind, self.stems[file.image], held[file.image])
                if (path := place + Path(file.path).suffix) != file.path:
                    places[file] = path
        self.store.written.move(places)

    def copy_of(self, entry: Entry) -> Path | None:
        return self.store.written.copy_of(entry.id, entry.version)

    def read(self, image: Entry | Source, copy: Path | None = None) -> Page:
        if not copy and layout.is_video(image.name):
            copy = self.frames.file(image.name, image.stamp, image.page)
        if copy:
            return self._reader.pages(copy, sources.stamp_of(copy))[0]
        return self._reader.pages(self.folder / image.name, image.stamp)[image.page]

    def _identify(self, found: list[Source], shapes: Collection[str]) -> list[Source]:
        """Fill in `pixels`, also of images that have only a copy. Decode JPEGs of these shapes."""

        def is_due(image: Entry | Source) -> bool:
            if not shapes or not image.pixels:
                return not shapes and not image.pixels
            return not sources.is_decoded(image.pixels) and sources.shape_in(image.pixels) in shapes

        def identity(image: Entry | Source) -> str | None:
            with suppress(InvalidImage):
                copy = self.copy_of(image) if isinstance(image, Entry) else None
                if copy or isinstance(image, Source):
                    return self.read(image, copy).identity(self.darkroom, decode=bool(shapes))
            return image.pixels

        contents = {source.content for source in found}
        lost = [entry for entry in self.entries if entry.content not in contents]
        for entry in lost:
            if entry.version and entry.content != entry.version:  # a change that was not labelled
                entry.content, entry.pixels = entry.version, None
        due: list[Entry | Source] = [*filter(is_due, found), *filter(is_due, lost)]
        with self.labeller.map(identity, due) as results:
            learnt = dict(zip(due, results, strict=True))
        for entry in lost:
            entry.pixels = learnt.get(entry, entry.pixels)
        return [source._replace(pixels=learnt.get(source, source.pixels)) for source in found]

    def _forget(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            self.store.forget(entry)
        gone = set(entries)
        self.entries = [entry for entry in self.entries if entry not in gone]

    def _save(self) -> None:
        for entry in self.entries:
            self.store.save(entry)


def match(entries: Sequence[Entry], sources: Sequence[Source]) -> dict[Source, Entry]:
    """A source that is not in the result is new."""
    pairs: dict[Source, Entry] = {}
    free = sorted(entries, key=lambda entry: not entry.stamp)  # those last seen come first
    for key in _SAME_PICTURE:
        free = _pair(free, sources, key, pairs)
    # A new picture under a known name is an edit. Not so if the name has stood empty, or most of
    # the folder was emptied and filled again: cameras and frame grabbers use their names over.
    free = [entry for entry in free if entry.stamp]
    edited = dict(pairs)
    _pair(free, sources, lambda image: (image.name, image.page), edited)
    changed = {source.name for source in edited if source not in pairs}
    if len(changed) <= len({source.name for source in pairs}) or len({e.name for e in free}) == 1:
        return edited
    return pairs


def _displaced(
    entries: Sequence[Entry], found: Sequence[Source], pairs: dict[Source, Entry]
) -> Iterator[Entry]:
    """Those whose name will mean another picture, or none."""
    staying = {x for new, x in pairs.items() if new.name == x.name and x.is_same_picture(new)}
    arrived = {new.name for new in found if pairs.get(new) not in staying}
    moved = set(pairs.values()) - staying
    held = {x.name for x in entries if x.stamp}  # from which an earlier namesake has had to go
    for entry in entries:
        is_replaced = entry.name in arrived and (entry.stamp or entry.name not in held)
        if entry in moved or (is_replaced and entry not in staying):
            yield entry


def _pair(
    entries: list[Entry], sources: Sequence[Source], key: Key, pairs: dict[Source, Entry]
) -> list[Entry]:
    """Add to `pairs`, and return the entries that are left."""
    waiting: dict[Hashable, list[Entry]] = defaultdict(list)
    for entry in reversed(entries):
        if value := key(entry):
            waiting[value].append(entry)
    for source in sources:
        if source not in pairs and (candidates := waiting.get(key(source))):
            pairs[source] = candidates.pop()
    taken = set(pairs.values())
    return [entry for entry in entries if entry not in taken]
