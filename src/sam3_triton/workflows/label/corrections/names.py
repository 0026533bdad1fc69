"""Which of our images another tool means by a path or an address."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from urllib.parse import parse_qs, unquote, urlsplit

from sam3_triton.workflows.label import layout
from sam3_triton.workflows.label.former import FormerPath
from sam3_triton.workflows.label.store import Entry
from sam3_triton.workflows.label.written import Written

Parts = tuple[str, ...]
Holder = Entry | FormerPath  # of a path

_UPLOADED = re.compile(r"^[0-9a-f]{8}(-|__)")  # Label Studio's prefix


class NoSuchImage(ValueError):
    pass


class Names:
    def __init__(
        self, entries: Sequence[Entry], written: Written, former: Iterable[FormerPath] = ()
    ) -> None:
        by_id = {entry.id: entry for entry in entries}
        present = {entry.name for entry in entries if entry.stamp}
        paths: list[tuple[str, Holder]] = [
            (entry.name, entry)
            for entry in entries
            if not (entry.page or layout.is_video(entry.name))
            and (entry.stamp or entry.name not in present)
        ]
        paths += [
            (file.path.partition("/")[2], by_id[file.image])
            for file in written.files()
            if file.kind in layout.COPIES and file.image in by_id
        ]
        paths += [(one.path, one) for one in former]
        self._exact: dict[str, set[Holder]] = defaultdict(set)
        self._by_end: dict[str, list[tuple[Parts, Holder]]] = defaultdict(list)
        self._by_picture: dict[str, list[Entry]] = defaultdict(list)
        for path, holder in paths:
            self._exact[path].add(holder)
            self._by_end[_loose(_parts(path)[-1])].append((_parts(path), holder))
        for entry in entries:
            self._by_picture[entry.picture].append(entry)

    def find(self, name: str, picture: str = "") -> Entry:
        """Raises a ValueError unless it can be only one."""
        holders = self._holders(name)
        found = {x for x in holders if isinstance(x, Entry)}
        # One that has lost the name may still have a copy of that name.
        earlier = {(x.image, x.version) for x in holders if isinstance(x, FormerPath)}
        found = {x for x in found if (x.id, x.version) not in earlier} or found
        if picture:  # which also finds it under a new name
            twins = set(self._by_picture.get(picture, ()))
            if not (found := found & twins or twins):
                raise ValueError("its picture has changed since, or is not in the folder")
        if len(found) > 1:
            raise ValueError(f"it could be {' or '.join(sorted(x.title for x in found)[:3])}")
        if not found:
            raise NoSuchImage("the folder has no such image")
        return found.pop()

    def former(self, name: str) -> list[FormerPath]:
        """The pictures that it meant in earlier runs."""
        found = sorted(x for x in self._holders(name) if isinstance(x, FormerPath))
        if len({(x.until, x.image) for x in found}) > len({x.until for x in found}):
            raise ValueError(f"it could have been {' or '.join(x.path for x in found[:3])}")
        return found

    def _holders(self, name: str) -> set[Holder]:
        return next(filter(None, self._guesses(name)), set())

    def _guesses(self, name: str) -> Iterator[set[Holder]]:
        """The surest first. Folders that contradict ours mean another image: names repeat."""
        yield set(self._exact.get(name, ()))
        if not (parts := _parts(_path_in(name))):
            return
        uploaded = _UPLOADED.sub("", parts[-1])
        tails = [parts, parts[1:]] if parts[0] == "images" and parts[1:] else [parts]
        tails += [(uploaded,)] * (uploaded != parts[-1])
        for spell in (str, str.casefold, _loose):
            for tail in tails:
                depths = defaultdict(set)
                for ours, holder in self._by_end.get(_loose(tail[-1]), ()):
                    depth = min(len(ours), len(tail))
                    if list(map(spell, ours[-depth:])) == list(map(spell, tail[-depth:])):
                        depths[depth, len(ours) <= len(tail) > 1].add(holder)
                yield depths[max(depths)] if depths else set()


def _path_in(address: str) -> str:
    if not address.startswith(("/data/", "/storage-data/")) and "://" not in address:
        return address
    split = urlsplit(address)
    query = parse_qs(split.query.replace("+", "%2B"), errors="surrogateescape")
    return (query.get("d") or query.get("filepath") or [unquote(split.path)])[0]


def _parts(path: str) -> Parts:
    parts = re.split(r"[/\\]", unicodedata.normalize("NFC", path))
    return tuple(part for part in parts if part not in ("", ".", ".."))


def _loose(part: str) -> str:
    """As an upload form leaves it, and in any file type."""
    stem = part.rpartition(".")[0] or part
    return re.sub(r"[^-\w.]", "", stem.strip().replace(" ", "_")).casefold()
