"""Files that grow during a run, and are worth keeping even if it does not finish."""

import os
from contextlib import suppress
from itertools import count
from pathlib import Path

from sam3_triton import outputs

_LONGEST_STEM = 220  # bytes, which leaves room for the rest in a name of 255


class Drafts:
    """For `out.mp4`, an `out.partial.mp4` that no other run writes to. Pipes stand for themselves.

    The files of one run take their own names together or not at all, so that they stay a pair.
    """

    def __init__(self, paths: list[Path]) -> None:
        self._targets = {
            path: path.resolve() if path.is_symlink() else path
            for path in paths
            if not outputs.is_stream(path)
        }
        self.places = {path: path for path in paths}  # where each is now
        for target in self._targets.values():
            target.parent.mkdir(parents=True, exist_ok=True)
        next(n for n in count(1) if self._claim(".partial" + f"-{n}" * (n > 1)))

    def show(self) -> None:
        """Give the drafts their own names as well, if those are free. A link replaces nothing."""
        if not any(target.exists() for target in self._targets.values()):
            for path, target in self._targets.items():
                with suppress(OSError):  # taken just now, or a disk without links
                    target.hardlink_to(self.places[path])

    def discard(self, path: Path) -> None:
        draft = self.places.pop(path)
        if target := self._targets.pop(path, None):
            if target.exists() and target.samefile(draft):
                target.unlink()
            draft.unlink()

    def settle(self, whole: bool) -> None:
        if not whole:
            self.show()
        for path, target in self._targets.items():
            draft = self.places[path]
            if target.exists() and target.samefile(draft):
                draft.unlink()
            elif whole:
                outputs.put_in_place(draft, target)
            else:
                continue
            self.places[path] = path

    def _claim(self, mark: str) -> bool:
        claimed: dict[Path, Path] = {}
        try:
            for path, target in self._targets.items():
                stem = os.fsdecode(os.fsencode(target.stem)[:_LONGEST_STEM])
                draft = target.with_name(stem + mark + target.suffix)
                mode = target.stat().st_mode | 0o600 if target.exists() else 0o666
                if draft in self._targets.values():
                    raise FileExistsError
                draft.touch(mode & 0o666, exist_ok=False)
                claimed[path] = draft
        except OSError as error:
            for draft in claimed.values():
                draft.unlink()
            if not isinstance(error, FileExistsError):
                raise
            return False
        self.places |= claimed
        return True
