"""Finding a folder's images."""

import os
from collections.abc import Set
from pathlib import Path
from typing import NamedTuple

from sam3_triton.errors import InvalidInput
from sam3_triton.workflows.label.database import STATE_FOLDER
from sam3_triton.workflows.label.layout import is_run_folder

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".bmp"),
    *(".tif", ".tiff", ".gif", ".avif", ".heic", ".heif"),
)


class Walk(NamedTuple):
    """Paths within the folder."""

    names: list[str]  # of the images, sorted
    unlisted: dict[str, str]  # why a subfolder could not be listed
    ignored: dict[str, str]  # why a file or a subfolder was left out
    in_output: list[str]  # images in the run's own output folder, where a run puts none

    def with_known(self, known: Set[str]) -> "Walk":
        """Of those in the output folder, the ones that a run has labelled stay inputs."""
        names = sorted([*self.names, *known & set(self.in_output)])
        others = {name: "in the output folder" for name in self.in_output if name not in known}
        return Walk(names, self.unlisted, dict(sorted((self.ignored | others).items())), [])


def check_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise InvalidInput(f"{folder} {'is not a folder' if folder.exists() else 'does not exist'}")


def find_images(folder: Path, output: Path | None = None) -> Walk:
    check_folder(folder)
    walk = Walk([], {}, {}, [])
    visited = set()
    own = output.resolve() if output else None
    if own and folder.resolve().is_relative_to(own):
        own = None

    def note(error: OSError) -> None:
        name = Path(error.filename).relative_to(folder).as_posix()
        walk.unlisted[name] = f"cannot list the folder: {error.strerror}"

    for root, subfolders, files in os.walk(folder, onerror=note, followlinks=True):
        place, real = Path(root).relative_to(folder), Path(root).resolve()
        is_output = bool(place.parts) and STATE_FOLDER in subfolders
        is_own = own is not None and real.is_relative_to(own)
        ignored = {} if is_own else walk.ignored
        if real in visited or (is_output and real != own):
            why = "the output of a labelling run" if is_output else "a folder met already"
            ignored[place.as_posix()] = why
            subfolders.clear()
            continue
        visited.add(real)
        prefix = "".join(f"{part}/" for part in place.parts)
        hidden = {name for name in (*subfolders, *files) if name[0] == "." or name == "__MACOSX"}
        ignored |= {prefix + name: "hidden" for name in hidden}
        written = set(filter(is_run_folder, subfolders)) if is_output else set()
        # Links come last, so that a folder with a link beside it keeps its own name.
        subfolders[:] = sorted(
            set(subfolders) - hidden - written,
            key=lambda name: (Path(root, name).is_symlink(), name),
        )
        for name in set(files) - hidden:
            if name.lower().endswith(SUFFIXES):
                (walk.in_output if is_own else walk.names).append(prefix + name)
            else:
                ignored[prefix + name] = "not named as an image"
    return walk._replace(names=sorted(walk.names), in_output=sorted(walk.in_output))


def no_images(folder: Path, walk: Walk) -> InvalidInput:
    cause = next(iter(walk.unlisted.values()), f"no file ends in {', '.join(SUFFIXES)}")
    return InvalidInput(f"{folder} has no images: {cause}")
