"""Where each image's files go in the output folder."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterable

# An image has at most one file of each kind. A kind is its folder, with a prefix if it is YOLO's.
FOLDERS = ("images", "pages", "frames", "labels", "masks", "instances", "overlays")
YOLO_IMAGES, YOLO_LABELS = "yolo-images", "yolo-labels"
COPIES = ("images", "pages", "frames", YOLO_IMAGES)
LABELS = ("masks", "instances", YOLO_LABELS)
KINDS = (*FOLDERS, YOLO_IMAGES, YOLO_LABELS)
SPLITS = ("train", "val", "test")
VIDEOS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".m2ts", ".wmv")
_LONGEST_STEM = 200  # bytes; file systems allow 255


def is_video(name: str) -> bool:
    return name.lower().endswith(VIDEOS)


def is_run_folder(name: str) -> bool:
    return name in FOLDERS or bool(re.fullmatch(r"(edited|replaced)-\d+", name))


def place(kind: str, stem: str, split: str | None) -> str:
    """The path without its suffix. YOLO's folders are flat, since some readers skip subfolders."""
    if kind in (YOLO_IMAGES, YOLO_LABELS):
        return f"{kind.removeprefix('yolo-')}/{split or SPLITS[0]}/{_flatten(stem)}"
    return f"{kind}/{stem}"


def stems(images: Iterable[tuple[int, str, int]]) -> dict[int, str]:
    """For each id, name and page: a path that differs even when flattened, and in any case.

    Of images with the very same name, the first has it.
    """
    ids: dict[str, int] = {}
    for number, name, page in images:
        if is_video(name):
            name = _tagged(name, f"frame{page:06}")
        elif page:
            name = _tagged(name, f"page{page + 1}")
        while name in ids:
            name = _tagged(name, number)
        ids[name] = number
    counts = Counter(map(_likeness, ids))
    return {number: _stem(name, counts[_likeness(name)] > 1) for name, number in ids.items()}


def _stem(name: str, is_shared: bool) -> str:
    stem = name.rpartition(".")[0]
    digest = hashlib.sha256(os.fsencode(name)).hexdigest()[:12]
    if len(os.fsencode(_flatten(stem))) > _LONGEST_STEM:
        return f"{stem.rpartition('/')[2][:40]}-{digest}"
    return f"{stem}-{digest}" if is_shared else stem


def _tagged(name: str, tag: object) -> str:
    stem, _, suffix = name.rpartition(".")
    return f"{stem}-{tag}.{suffix}"


def _flatten(stem: str) -> str:
    return stem.replace("/", "__")


def _likeness(name: str) -> str:
    return _flatten(name.rpartition(".")[0]).casefold()
