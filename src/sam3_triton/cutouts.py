"""Objects as PNG files: cut out of their picture, or as black and white masks."""

import os
import re
import time
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO

import xxhash
from PIL import Image

from sam3_triton import outputs
from sam3_triton.masks import rle
from sam3_triton.masks.spans import Spans

_LONGEST_STEM = 100  # bytes; a file's name has two, and may have 255


def safe_stem(text: str) -> str:
    """Letters and digits of any script, which no file system or shell reads as anything else."""
    short = re.sub(r"\W+", "-", text).encode()[:_LONGEST_STEM].decode(errors="ignore")
    return short.strip("-") or "untitled"


def mask_picture(counts: str, size: tuple[int, int]) -> Image.Image:
    return Image.fromarray(rle.decode(counts, size[1], size[0])).convert("L")


def cut_out(counts: str, source: Image.Image) -> Image.Image:
    # Pasted, not just given an alpha channel: that would keep the background in the file.
    mask = Spans.from_rle(counts, source.height)
    crop = source.crop(bounds := mask.bounds or (0, 0, 1, 1))
    cutout = Image.new("RGBA", crop.size)
    cutout.paste(crop, mask=Image.fromarray(mask.painted(bounds)))
    return cutout


def write_zip(file: IO[bytes], labels: Sequence[str], pictures: Iterable[Image.Image]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for number, (label, picture) in enumerate(zip(labels, pictures, strict=True), 1):
            entry = zipfile.ZipInfo(f"{number:03}-{safe_stem(label)}.png", time.localtime()[:6])
            with archive.open(entry, "w") as member:
                picture.save(member, "PNG", compress_level=1)


def write_folder(
    folder: Path,
    name: str | os.PathLike[str],
    source: Image.Image,
    objects: Iterable[tuple[str, str]],  # each label and mask
    masks: bool,
) -> list[Path]:
    """As NAME-001-LABEL-HASH.png, or -mask.png, where the hash is of the picture and the mask.

    So no name ever stands for two things, and nothing need be replaced or removed.
    """
    outputs.check_folder(folder)
    folder.mkdir(parents=True, exist_ok=True)
    origin, paths = xxhash.xxh3_64_intdigest(source.tobytes()), []
    for number, (label, counts) in enumerate(objects, 1):
        tag = xxhash.xxh3_64_hexdigest(counts.encode(), seed=origin)[:8] + "-mask" * masks
        stem = f"{safe_stem(Path(name).stem)}-{number:03}-{safe_stem(label)}"
        paths.append(path := folder / f"{stem}-{tag}.png")
        if not path.exists():  # if it does, it may have been retouched
            picture = mask_picture(counts, source.size) if masks else cut_out(counts, source)
            outputs.save_picture(picture, path)
    return paths
