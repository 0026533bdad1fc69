"""The stored run's tables, and the migration of those that an earlier release wrote."""

import ast
import json
import os
import zlib
from array import array
from pathlib import Path
from typing import Any

from sam3_triton.errors import InvalidInput
from sam3_triton.outputs import replacing
from sam3_triton.workflows.label.database import Database
from sam3_triton.workflows.label.layout import SPLITS
from sam3_triton.workflows.label.lineage import Lineage
from sam3_triton.workflows.label.metadata import without_metadata
from sam3_triton.workflows.label.recipe import LabelRecipe
from sam3_triton.workflows.label.written import checksum

VERSION = 3
_IMAGE = """id INTEGER PRIMARY KEY AUTOINCREMENT, name BLOB, page INT, stamp TEXT, content TEXT,
    pixels TEXT, version TEXT, split TEXT, pinned INT"""
_VERSION_2 = (
    "CREATE TABLE IF NOT EXISTS facts (key TEXT PRIMARY KEY, value TEXT)",
    # AUTOINCREMENT, so that the id of a pruned image is never given to another.
    f"CREATE TABLE images ({_IMAGE}, first_object INT)",
    "CREATE TABLE answers (image INTEGER PRIMARY KEY, start INT, length INT, checksum INT)",
    """CREATE TABLE files (
        path BLOB PRIMARY KEY, owner TEXT, image INT, kind TEXT, stamp TEXT, checksums TEXT,
        run TEXT
    )""",
    "CREATE INDEX files_of_images ON files (image)",
)
_VERSION_3 = (
    "ALTER TABLE images RENAME COLUMN first_object TO excluded",
    "UPDATE images SET excluded = 0",
    f"CREATE TABLE shelf ({_IMAGE}, excluded INT)",
    "CREATE TABLE runs (id INTEGER PRIMARY KEY AUTOINCREMENT, digest TEXT, settings TEXT)",
    "DROP TABLE answers",
    """CREATE TABLE answers (
        image INT, version TEXT, asker TEXT, run INT, start INT, length INT, checksum INT
    )""",
    "CREATE INDEX answers_of_images ON answers (image)",
    "CREATE TABLE numbers (image INTEGER PRIMARY KEY, pairs BLOB)",
    """CREATE TABLE corrections (
        id INTEGER PRIMARY KEY, image INT, version TEXT, run INT, line TEXT, state BLOB,
        pixels TEXT
    )""",
    "CREATE INDEX corrections_of_images ON corrections (image)",
    "CREATE TABLE traces (image INTEGER PRIMARY KEY, format TEXT, texts BLOB)",
    "CREATE TABLE seen (mark TEXT PRIMARY KEY) WITHOUT ROWID",
    "ALTER TABLE files ADD COLUMN made TEXT DEFAULT '1'",
    "ALTER TABLE files ADD COLUMN taken TEXT DEFAULT ''",
    "ALTER TABLE files ADD COLUMN modified INT DEFAULT 0",
    f"PRAGMA user_version = {VERSION}",
)


def prepare(database: Database) -> None:
    ((version,),) = database.ask("PRAGMA user_version")
    if version > VERSION:
        raise InvalidInput(
            f"{database.output} holds a run of format version {version}; "
            f"this sam3 reads up to {VERSION}"
        )
    if version == 1:
        _strip_copies(database)
    if version < VERSION:
        with database.transaction():
            for statement in _VERSION_2 if version < 2 else ():
                database.ask(statement)
            if version == 1:
                _from_version_1(database)
            _from_version_2(database)


def _from_version_2(database: Database) -> None:
    """It had one set of settings, which become the first run's. Its answers stay as they are."""
    ask = database.ask
    answers = ask(
        """SELECT id, version, first_object, start, length, checksum
        FROM images JOIN answers ON image = id"""
    )
    for statement in _VERSION_3:
        ask(statement)
    if not (settings := database.fact("settings")):
        return
    recipe = LabelRecipe(settings, Lineage(database))
    ask("INSERT INTO runs VALUES (1, ?, ?)", recipe.digest, json.dumps(settings))
    ask("DELETE FROM facts WHERE key = 'settings'")
    database.set_fact("finished", 1)
    with (database.folder / "results.bin").open("a+b") as results:
        for image, version, first, start, length, crc in answers:
            row = (image, version, recipe.asker, start, length, crc)
            ask("INSERT INTO answers VALUES (?, ?, ?, 1, ?, ?, ?)", *row)
            results.seek(start)
            if first and zlib.crc32(data := results.read(length)) == crc:
                things = enumerate(recipe.choose(recipe.read_answer(data)), first)
                pairs = array("q", (n for number, thing in things for n in (thing.key, number)))
                ask("INSERT INTO numbers VALUES (?, ?)", image, pairs.tobytes())


def _strip_copies(database: Database) -> None:
    """Version 1 copied images with their metadata. A copy that the user has edited is theirs."""
    for key, checksums in database.ask("SELECT path, checksums FROM outputs"):
        top, _, name = os.fsdecode(key).partition("/")
        moved = (f"{split}/{name.partition('/')[2]}" for split in SPLITS)  # by hand
        for place in {name, *moved} if top == "images" else ():
            path = database.output / top / place
            if path.is_symlink() or not path.is_file():
                continue
            data = path.read_bytes()
            if checksum(data) in checksums.split() and (bare := without_metadata(data)) != data:
                either = f"{checksums} {checksum(bare)}"
                database.ask("UPDATE outputs SET checksums = ? WHERE path = ?", either, key)
                with replacing(path) as partial:
                    partial.write_bytes(bare)


def _from_version_1(database: Database) -> None:
    """It knew images by name, and had ids and splits only in what it wrote."""
    ask = database.ask
    files, splits, copied = [], {}, {}
    for key, owner, stamp, checksums in ask("SELECT path, owner, stamp, checksums FROM outputs"):
        name = kind = None
        if stamp:  # of one image: its name as a literal, its hash, and the kind of label
            literal, content, variant = stamp.rsplit(" ", 2)
            name, stamp = ast.literal_eval(literal), f"{content} {variant}"
            kind, _, rest = os.fsdecode(key).partition("/")
            if owner == "yolo":
                kind, splits[name] = f"yolo-{kind}", rest.partition("/")[0]
            elif kind == "images":
                copied[rest] = name
        files.append((key, owner, name, kind, stamp, checksums))

    results = {os.fsdecode(row[0]): row[1:] for row in ask("SELECT * FROM results")}
    exported = _exported_images(database.output / "annotations.json")
    ids = {copied.get(name, name): number for number, name in sorted(exported.items())}
    unnumbered = sorted(results.keys() - ids.keys())
    ids |= {name: number for number, name in enumerate(unnumbered, max(exported, default=0) + 1)}
    objects = 0
    with (database.folder / "results.bin").open("a+b") as answers:
        for name in sorted(results, key=ids.__getitem__):
            stamp, content, start, length, crc = results[name]
            if name.lower().endswith((".tif", ".tiff")):
                stamp = "unread"  # it may have more pages
            image = (ids[name], os.fsencode(name), stamp, content, content, splits.get(name))
            ask("INSERT INTO images VALUES (?, ?, 0, ?, ?, NULL, ?, ?, 0, ?)", *image, objects + 1)
            ask("INSERT INTO answers VALUES (?, ?, ?, ?)", ids[name], start, length, crc)
            answers.seek(start)
            if zlib.crc32(answer := answers.read(length)) == crc:
                objects += answer.count(b"\n")  # a line for each mask
    database.set_fact("objects", objects)
    for key, owner, name, *columns in files:
        image_id = ids[name] if name in results else None
        ask("INSERT INTO files VALUES (?, ?, ?, ?, ?, ?, '')", key, owner, image_id, *columns)
    ask("DROP TABLE results")
    ask("DROP TABLE outputs")


def _exported_images(path: Path) -> dict[int, str]:
    """The file name of each id in a COCO file, if there is one."""

    def without_masks(entry: dict[str, Any]) -> dict[str, Any] | None:
        return None if "segmentation" in entry else entry

    try:
        images = json.loads(path.read_bytes(), object_hook=without_masks)["images"]
        return {int(image["id"]): str(image["file_name"]) for image in images}
    except (OSError, ValueError, LookupError, TypeError):
        return {}
