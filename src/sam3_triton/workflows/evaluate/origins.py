"""Which picture each image of a labelling run is. Its name in the output need not tell."""

import os
from collections import defaultdict
from contextlib import closing
from pathlib import Path

from sam3_triton.errors import Sam3Error
from sam3_triton.workflows.evaluate.dataset import Dataset, Key
from sam3_triton.workflows.label.database import STATE_FOLDER, Database
from sam3_triton.workflows.label.written import file_checksum

Origins = dict[Key, tuple[str, int]]  # the hash of each image's source file, and its page


def origins(path: Path, dataset: Dataset) -> Origins:
    """Empty unless the data set at `path` lies beside the run that wrote it."""
    file = path / "annotations.json" if path.is_dir() else path
    if not (file.parent / STATE_FOLDER / "run.sqlite").is_file():
        return {}
    try:
        with closing(Database(file.parent)) as database:
            rows = database.ask("SELECT id, version, page FROM images WHERE version IS NOT NULL")
            written = database.ask("SELECT path, image, checksums FROM files")
    except Sam3Error:  # of an earlier format, or in use
        return {}
    by_id = {number: (version, page) for number, version, page in rows}
    known: Origins = {}
    is_coco = not any(image.file for image in dataset.images.values())
    for name, image, checksums in written:
        if not is_coco and image in by_id:
            known[os.fsdecode(name)] = by_id[image]
        elif is_coco and os.fsdecode(name) == file.name:
            # An annotation tool may have numbered the images anew.
            known = by_id if file_checksum(file) in checksums.split() else {}
    return {key: known[key] for key in dataset.images if key in known}


def same_pictures(truth: Origins, guessed: Origins) -> dict[Key, Key]:
    """The truth's id for each predicted image that was made from the same file."""
    waiting = defaultdict(list)
    for key, origin in reversed(truth.items()):
        waiting[origin].append(key)
    return {key: waiting[origin].pop() for key, origin in guessed.items() if waiting[origin]}
