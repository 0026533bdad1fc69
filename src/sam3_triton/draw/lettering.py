"""A line of text as a picture, in whichever installed fonts have its characters."""

import os
import unicodedata
from contextlib import suppress
from functools import cache, lru_cache
from itertools import groupby
from pathlib import Path
from threading import Lock

from PIL import Image, ImageDraw, ImageFont

Colour = tuple[int, int, int]

_BUILT_IN = ""  # Pillow's own font: Latin only, but the same on every machine
_PREFERRED = ("dejavusans", "notosans-regular", "notosanscjk-regular", "arial", "segoeui")
_NO_GLYPH = "\U0010fffd"
_EMOJI_SIZES = (109, 160)  # Noto's and Apple's emoji are bitmaps, which open at no other size
_FREETYPE = Lock()  # a face must not be used by two threads at once


@lru_cache(maxsize=512)
def render(text: str, size: int, ink: Colour, paper: Colour) -> Image.Image:
    """`text` on a plain ground, `line_height(size)` tall. Shared: do not draw on it."""
    with _FREETYPE:
        parts = [_render_run(run, path, size, ink, paper) for path, run in _runs(printable(text))]
    line = Image.new("RGB", (sum(part.width for part in parts), line_height(size)))
    left = 0
    for part in parts:
        line.paste(part, (left, 0))
        left += part.width
    return line


def line_height(size: int) -> int:
    return round(size * 1.35)


def printable(text: str) -> str:
    """One line, with accents composed and no control characters."""
    text = unicodedata.normalize("NFC", text)
    return "".join(" " if unicodedata.category(c) in ("Cc", "Cs", "Zl", "Zp") else c for c in text)


def font_folders() -> list[Path]:
    names = [
        *os.environ.get("SAM3_FONTS", "").split(os.pathsep),
        "/usr/share/fonts",
        "/usr/local/share/fonts",
        "~/.local/share/fonts",
        "~/.fonts",
        "/System/Library/Fonts",
        "/Library/Fonts",
        "~/Library/Fonts",
        "C:/Windows/Fonts",
        "~/AppData/Local/Microsoft/Windows/Fonts",
    ]
    return [Path(os.path.expanduser(name)) for name in names if name]  # noqa: PTH111 (never raises)


def _runs(text: str) -> list[tuple[str, str]]:
    """Pieces of `text` from left to right, each with its font. One font is best: it can shape."""
    letters = [c for c in text if not _joins(c)]
    fonts = dict.fromkeys(map(_font_for, letters))
    for path in fonts:
        if all(_has_glyph(path, c) for c in letters):
            return [(path, text)]
    chosen: list[str] = []
    for c in text:
        follows = chosen and (_joins(c) or (chosen[-1] and _has_glyph(chosen[-1], c)))
        chosen.append(chosen[-1] if follows else _font_for(c))
    groups = groupby(zip(chosen, text, strict=True), key=lambda pair: pair[0])
    runs = [(path, "".join(c for _, c in pairs)) for path, pairs in groups]
    directions = (d for d in map(unicodedata.bidirectional, text) if d in ("L", "R", "AL"))
    return runs if next(directions, "L") == "L" else runs[::-1]


def _joins(character: str) -> bool:
    """Spaces, joiners and variation selectors have no shape, and stay with their neighbour."""
    return unicodedata.category(character) in ("Zs", "Cf") or "\ufe00" <= character <= "\ufe0f"


@lru_cache(maxsize=4096)
def _font_for(character: str) -> str:
    if _has_glyph(_BUILT_IN, character):
        return _BUILT_IN
    return next((path for path in _installed() if _has_glyph(path, character)), _BUILT_IN)


@cache
def _installed() -> list[str]:
    def rank(path: Path) -> tuple[bool, ...]:
        name = path.stem.lower()
        styled = any(word in name for word in ("bold", "italic", "oblique", "light", "thin"))
        last_resort = "lastresort" in name or "unifont" in name
        return last_resort, name not in _PREFERRED, styled, "sans" not in name

    files = (path for folder in font_folders() for path in sorted(folder.rglob("*.[oOtT][tT]?")))
    return [str(path) for path in sorted(files, key=rank)]


@lru_cache(maxsize=65536)
def _has_glyph(path: str, character: str) -> bool:
    """Pillow has no character map to ask, but a missing glyph looks like any other missing one."""

    def shape(text: str) -> tuple[tuple[int, int], bytes]:
        mask = font.getmask(text, "L")
        return mask.size, bytes(mask)

    try:
        font = _open(path, 16, ImageFont.Layout.BASIC)
        return character.isascii() if path == _BUILT_IN else shape(character) != shape(_NO_GLYPH)
    except OSError:
        return False


@lru_cache(maxsize=32)
def _open(path: str, size: int, layout: ImageFont.Layout | None = None) -> ImageFont.FreeTypeFont:
    if path == _BUILT_IN:
        return ImageFont.load_default(size)  # type: ignore[return-value]
    for attempt in (size, *_EMOJI_SIZES):
        with suppress(OSError):
            return ImageFont.FreeTypeFont(path, attempt, layout_engine=layout)
    raise OSError(f"cannot open the font {path}")


def _render_run(text: str, path: str, size: int, ink: Colour, paper: Colour) -> Image.Image:
    font = _open(path, size)
    part = Image.new("RGB", (round(font.getlength(text)) + 1, line_height(int(font.size))), paper)
    ImageDraw.Draw(part).text((0, font.size), text, ink, font, anchor="ls", embedded_color=True)
    return part.resize((max(round(part.width * size / font.size), 1), line_height(size)))
