"""Opening what `--corrections` names: a file or a zip, as a tool gives it."""

import json
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import xxhash

from sam3_triton.errors import InvalidInput
from sam3_triton.workflows.label.corrections import coco, cvat, label_studio
from sam3_triton.workflows.label.corrections.sheets import Sheet, seconds, text_of

MAX_BYTES = 2_000_000_000  # of labels in one file, unpacked
_FORMATS = "COCO, Label Studio's JSON, or CVAT for images"
_UNDATED = 1980  # the year that a zip has for none
_OTHER_COCO = ("captions_", "person_keypoints_", "image_info_", "labels_", "panoptic_", "stuff_")


class ToolExport(NamedTuple):
    path: Path
    digest: str
    sheets: list[Sheet]

    def has_ids(self, sheet: Sheet) -> bool:
        """Whether more than the file's name says which work the sheet continues."""
        return sheet.line != str(self.path.absolute())


def read_export(path: Path) -> ToolExport:
    digest, sheets = xxhash.xxh3_128(), list[Sheet]()
    try:
        for source, data, packed in _members(path):
            digest.update(data)
            own = _sheets(data, source, str(path.absolute()))
            sheets += (replace(sheet, saved=sheet.saved or packed) for sheet in own)
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror or error}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InvalidInput(f"cannot unpack {path}: {error}") from None
    if not sheets:
        raise InvalidInput(f"{path} holds no image's labels; give {_FORMATS}")
    return ToolExport(path, digest.hexdigest(), sheets)


def parse_json(data: bytes, source: str) -> Any:
    try:
        return json.loads(data)  # from bytes, it tells UTF-8 from UTF-16
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidInput(f"{source}, line {line}: this is not UTF-8; save it as that") from None
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{source} is not JSON: {error}") from None


def _members(path: Path) -> Iterator[tuple[str, bytes, float]]:
    """Each with its date in the zip. A file's own is only that of its download, or last copy."""
    with path.open("rb") as file:
        if file.peek(2)[:2] != b"PK":
            _check_length(path, path.stat().st_size)
            yield str(path), file.read(), 0
            return
        with zipfile.ZipFile(file) as archive:
            members = _with_labels(archive.infolist())
            _check_length(path, sum(member.file_size for member in members))
            for member in members:
                date = "{}-{:02}-{:02}T{:02}:{:02}:{:02}".format(*member.date_time)
                packed = seconds(date) if member.date_time[0] > _UNDATED else 0
                yield f"{path}: {member.filename}", archive.read(member), packed


def _with_labels(members: list[zipfile.ZipInfo]) -> list[zipfile.ZipInfo]:
    """Datumaro names CVAT's XML after its subset. Beside known files, other XML is no labels."""
    known, other = [], []
    for member in members:
        name = PurePosixPath(member.filename).name
        if name.startswith((".", *_OTHER_COCO)) or name in ("notes.json", "task.json"):
            continue
        if name.lower().endswith(".json") or name == "annotations.xml":
            known.append(member)
        elif name.lower().endswith(".xml"):
            other.append(member)
    return known or other


def _check_length(path: Path, length: int) -> None:
    if length > MAX_BYTES:
        raise InvalidInput(f"{path} has {length:,} bytes of labels; the limit is {MAX_BYTES:,}")


def _sheets(data: bytes, source: str, line: str) -> list[Sheet]:
    start = text_of(data[:4096]).lstrip()[:1]
    if start == "<":
        return cvat.read(data, source, line)
    if start not in ("[", "{"):
        raise InvalidInput(f"{source} is none of {_FORMATS}")
    raw = parse_json(data, source)
    if isinstance(raw, list) or "data" in raw:
        return label_studio.read(raw if isinstance(raw, list) else [raw], source)
    return coco.read(raw, source, line)
