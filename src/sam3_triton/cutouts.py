"""Objects as PNG files: cut out of their picture, or as black and white masks."""

import os
import re
import time
import zipfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO

import xxhash
from PIL import Image, PngImagePlugin

from sam3_triton import outputs
from sam3_triton.errors import InvalidInput
from sam3_triton.masks.spans import Spans

_LONGEST_STEM = 100  # bytes; a file's name has two, and may have 255
_SEAL = "sam3-triton"  # a PNG text field, by which a later run knows what it may replace


def safe_stem(text: str) -> str:
    """Letters and digits of any script, which no file system or shell reads as anything else."""
    short = re.sub(r"\W+", "-", text).encode()[:_LONGEST_STEM].decode(errors="ignore")
    return short.strip("-") or "untitled"


@dataclass(frozen=True)
class Pieces:
    """One picture for each mask: its cut-out from `source` or, without one, the mask itself."""

    size: tuple[int, int]
    labels: Sequence[str]
    rles: Sequence[str]
    source: Image.Image | None = None

    def picture(self, row: int) -> Image.Image:
        mask = Spans.from_rle(self.rles[row], self.size[1])
        if self.source is None:
            return Image.fromarray(mask.painted((0, 0, *self.size))).convert("L")
        # Pasted, not just given an alpha channel: that would keep the background in the file.
        crop = self.source.crop(bounds := mask.bounds or (0, 0, 1, 1))
        cutout = Image.new("RGBA", crop.size)
        cutout.paste(crop, mask=Image.fromarray(mask.painted(bounds)))
        return cutout

    def zip(self, file: IO[bytes]) -> None:
        with zipfile.ZipFile(file, "w") as archive:
            for row, label in enumerate(self.labels):
                name = f"{row + 1:03}-{safe_stem(label)}.png"
                with archive.open(zipfile.ZipInfo(name, time.localtime()[:6]), "w") as member:
                    self.picture(row).save(member, "PNG", compress_level=1)


@dataclass(frozen=True)
class Series:
    """The files of one picture in one folder, as NAME-LABEL-001.png or NAME-LABEL-001-mask.png.

    Only a file that was written for this very picture, and not edited since, is ever replaced.
    """

    folder: Path
    name: str | os.PathLike[str]
    picture: Image.Image
    masks: bool

    def save(self, labels: Sequence[str], rles: Sequence[str], asked: Sequence[str]) -> list[Path]:
        """What an earlier run found for the `asked` labels, and this one has not, is removed."""
        outputs.check_folder(self.folder)
        counts, paths = Counter[str](), []
        for stem in map(self._stem, labels):
            counts[stem] += 1
            paths.append(self.folder / f"{stem}-{counts[stem]:03}{self._ending}")
        for path in paths:
            if path.exists() and not self._is_ours(path):
                raise InvalidInput(
                    f"cannot write {path}: it has been edited, or is not of this picture. "
                    "Move it, or choose another folder"
                )
        self.folder.mkdir(parents=True, exist_ok=True)
        pieces = Pieces(self.picture.size, labels, rles, None if self.masks else self.picture)
        for row, path in enumerate(paths):
            piece, notes = pieces.picture(row), PngImagePlugin.PngInfo()
            notes.add_text(_SEAL, self._seal(piece))
            with outputs.replacing(path) as partial:
                piece.save(partial, "PNG", pnginfo=notes, compress_level=3)
        stems = "|".join(re.escape(self._stem(label)) for label in asked)
        earlier = re.compile(rf"(?:{stems})-\d{{3,}}{re.escape(self._ending)}")
        for path in set(self.folder.iterdir()) - set(paths):
            if earlier.fullmatch(path.name) and self._is_ours(path):
                path.unlink()
        return paths

    @property
    def _ending(self) -> str:
        return "-mask.png" if self.masks else ".png"

    def _stem(self, label: str) -> str:
        # In one case, since some file systems know no other.
        return f"{safe_stem(Path(self.name).stem)}-{safe_stem(label.lower())}"

    @cached_property
    def _origin(self) -> int:
        return xxhash.xxh3_64_intdigest(self.picture.tobytes())

    def _seal(self, piece: Image.Image) -> str:
        return xxhash.xxh3_64_hexdigest(piece.tobytes(), seed=self._origin)

    def _is_ours(self, path: Path) -> bool:
        try:
            with Image.open(path, formats=["PNG"]) as piece:
                return _SEAL in piece.info and bool(piece.info[_SEAL] == self._seal(piece))
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
            return False
