"""A file of lines, YAML or JSON as a tree that keeps each word as written, with its line."""

import json
import logging
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from sam3_triton.errors import InvalidInput

log = logging.getLogger(__name__)

MAX_BYTES = 1_000_000
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]  # the first that fits is meant
_GIBBERISH = 0.2  # charset-normalizer's own limit for a text's "chaos"
_JSON_VALUE = re.compile(r'"(?:[^"\\]|\\.)*"|[\[{]|[^\s,:\]}]+')

# For a file of one class a line.
_LONGEST_LINE = 1_000
_QUOTED = re.compile(r""""((?:[^"]|"")*)"|'([^']*)'|“(.*)”""")
_COMMENT = re.compile(  # but not within quotes, and `jersey #7` is a phrase
    rf"(?<![^\s,;:=|])(?P<kept>{_QUOTED.pattern})|(?:^|(?<=\s)(?!#\d{{1,4}}\b))#.*"
)
_QUOTED_NUMBER = re.compile(r'^"([\d.]+)"(?=[,;\t].)|(?<=[,;\t])"([\d.,]+)"$')  # a CSV's cell
_FAILED_CELL = re.compile(r"(?:^|[,;\t])(#(?:N/A\b|NAME\?|(?:DIV/0|NULL|NUM|REF|VALUE)!))")
_LABELMAP = re.compile(r"([^:]+):(?:\d+, ?\d+, ?\d+)?:[^:]*:[^:]*")  # name:colour:parts:actions
_ID_FIRST = re.compile(r"(-?\d+)(?:\.0(?=[\t,;]))?(?: *\t| *[:,;=|](?!\d)|[.)] | - )(.+)")
_NUMBER_LAST = re.compile(r"(.*?[^\d\s]|.*?(?=\t|: ))[ \t]?[\t:,;=|]\s*([-+]?[.\d][-.,\deE]* ?%?)")
_YAML = re.compile(r"^[-*•] |^[\[{]|^---$|[:{]$|: ")
_HEADINGS = {"category", "class", "class name", "class_name", "classes", "name", "names"}
_QUOTE_IT = "put it in quotes if it is one phrase"


@dataclass(frozen=True)
class Node:
    """A word, a list or a mapping. Words are never converted: `no` and `007` are names."""

    origin: str  # its file and line
    text: str = ""
    bare: bool = False  # a word without quotes, whose punctuation may be a slip
    items: list["Node"] | None = field(default=None, repr=False)
    pairs: list[tuple["Node", "Node"]] | None = field(default=None, repr=False)

    @property
    def is_word(self) -> bool:
        return self.items is None and self.pairs is None

    @property
    def is_null(self) -> bool:
        return self.bare and self.text in ("null", "Null", "NULL", "~")

    @property
    def is_empty(self) -> bool:
        return self.is_null or not (self.text or self.items or self.pairs)

    def fields(self) -> dict[str, "Node"]:
        return {key.text.casefold(): value for key, value in self.pairs or ()}

    def mistake(self, fault: str) -> InvalidInput:
        return InvalidInput(f"{self.origin}: {fault}")


def read_tree(path: Path) -> Node:
    parsers = {".json": _parse_json, ".yaml": _parse_yaml, ".yml": _parse_yaml}
    return parsers.get(path.suffix.lower(), _parse_lines)(read_text(path), path)


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    from charset_normalizer import from_bytes

    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    if len(data) > limit:
        raise InvalidInput(f"{path} is over the limit of {limit:,} bytes")
    # Not its `best`, which takes some short lists in UTF-8 for Windows-1252.
    fits = from_bytes(data, threshold=float("inf"), cp_isolation=_ENCODINGS)
    fit = min(fits, key=lambda fit: _ENCODINGS.index(fit.encoding), default=None)
    if fit is None or (fit.encoding == "cp1252" and fit.chaos >= _GIBBERISH):
        raise InvalidInput(f"{path} is not text in an encoding that is read; save it as UTF-8")
    text = re.sub(r"\r\n?", "\n", str(fit)).replace("\ufeff", "").removesuffix("\x1a")
    if match := re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", text):
        line = text.count("\n", 0, match.start()) + 1
        raise InvalidInput(
            f"{path}, line {line}: the control character {match[0]!r} is not text; "
            "remove it, or save the file as UTF-8"
        )
    if fit.encoding == "cp1252":
        sample = next((line for line in text.split("\n") if not line.isascii()), "")
        log.warning("%s is not UTF-8, so it is read as Windows-1252: %r", path, sample[:60])
    return text


def tidy(name: str) -> str:
    """Without the differences that cannot be seen."""
    name = re.sub("[\u00ad\u200b\u2060]", "", re.sub("[\u00a0\u202f]", " ", name))
    return unicodedata.normalize("NFC", name).strip()


def _parse_json(text: str, path: Path) -> Node:
    def starts() -> Iterator[tuple[str, str]]:
        for number, line in enumerate(text.split("\n"), 1):
            yield from ((f"{path}, line {number}", word) for word in _JSON_VALUE.findall(line))

    def convert(value: Any) -> Node:
        origin, word = next(places)  # values come in the order of the text
        if isinstance(value, tuple):
            return Node(origin, pairs=[(convert(key), convert(item)) for key, item in value])
        if isinstance(value, list):
            return Node(origin, items=[convert(item) for item in value])
        return _word(origin, value, False) if word[0] == '"' else Node(origin, word, bare=True)

    places = starts()
    try:
        return convert(json.loads(text, object_pairs_hook=tuple, parse_int=str))
    except json.JSONDecodeError as error:
        raise InvalidInput(f"{path}, line {error.lineno}: bad JSON: {error.msg}") from None
    except RecursionError:
        raise InvalidInput(f"{path} is nested too deeply") from None


def _parse_yaml(text: str, path: Path) -> Node:
    import yaml

    text = text.replace("\u00a0", " ")  # as pasted from a web page; YAML takes it for a letter

    @cache  # an alias is its anchor's node
    def convert(node: yaml.Node) -> Node:
        origin = f"{path}, line {node.start_mark.line + 1}"
        if isinstance(node, yaml.MappingNode):
            return Node(origin, pairs=[(convert(key), convert(item)) for key, item in node.value])
        if isinstance(node, yaml.ScalarNode):
            folded = not node.style and node.start_mark.line != node.end_mark.line
            # YAML joins such lines with a space, which would hide a list that lacks its dashes.
            written = text[node.start_mark.index : node.end_mark.index]
            return _word(origin, written if folded else node.value, not node.style)
        return Node(origin, items=[convert(item) for item in node.value])

    @cache
    def size(node: yaml.Node) -> int:
        if isinstance(node, yaml.ScalarNode):
            return len(node.value) + 1
        parts = chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
        return 1 + sum(map(size, parts))

    try:
        if (root := yaml.compose(text, yaml.BaseLoader)) is None:
            return Node(str(path), items=[])
        if size(root) > 2 * MAX_BYTES:
            raise InvalidInput(f"with its aliases, {path} is over the limit of {MAX_BYTES:,} bytes")
        return convert(root)
    except yaml.MarkedYAMLError as error:
        lines = sorted({mark.line + 1 for mark in (error.context_mark, error.problem_mark) if mark})
        where = f"line {lines[0]}" if len(lines) == 1 else f"lines {lines[0]} to {lines[1]}"
        raise InvalidInput(f"{path}, {where}: bad YAML: {error.problem}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InvalidInput(f"{path}, line {line}: bad YAML: {error.reason}") from None
    except RecursionError:
        raise InvalidInput(f"{path} is nested too deeply") from None


def _word(origin: str, text: str, bare: bool) -> Node:
    try:  # an emoji may be written as two escapes, which YAML does not join
        return Node(origin, tidy(text.encode("utf-16", "surrogatepass").decode("utf-16")), bare)
    except UnicodeDecodeError:
        raise InvalidInput(f"{origin}: {text!r} is not valid Unicode") from None


def _parse_lines(text: str, path: Path) -> Node:
    """One class a line, as the mapping that YAML would give for the same classes."""
    written = (Node(f"{path}, line {n}", line) for n, line in enumerate(text.split("\n"), 1))
    lines = [line for line in map(_content, written) if line.text]
    if lines and all(_LABELMAP.fullmatch(line.text) for line in lines):
        names = [_part(line, line.text.partition(":")[0]) for line in lines]
        return Node(str(path), items=[name for name in names if name.text != "background"])
    if lines and lines[0].text.casefold() in _HEADINGS:
        raise lines[0].mistake(f"{lines[0].text!r} looks like a heading; remove it, or quote it")
    if numbered := _numbered(lines):
        return Node(str(path), pairs=numbered)
    _check_no_ids_last(lines)
    return Node(str(path), pairs=[_name_and_number(line) for line in lines])


def _content(line: Node) -> Node:
    """Without its comment, and the separators that a spreadsheet's empty cells leave."""
    text = re.sub("  +", " ", tidy(line.text)).strip(",;\t ")
    if len(text) > _LONGEST_LINE and text[0] != "#":
        raise line.mistake(f"a line may have at most {_LONGEST_LINE:,} characters")
    if failed := _FAILED_CELL.search(text):  # which would pass for a comment
        raise line.mistake(f"{failed[1]} is a spreadsheet's error; mend its cell")
    text = _COMMENT.sub(r"\g<kept>", text).strip(",;\t ")
    text = re.sub(r'(^|[,;\t])""(?=[,;\t]|$)', "", text).strip(",;\t ")
    return replace(line, text=_QUOTED_NUMBER.sub(r"\1\2", text))


def _numbered(lines: list[Node]) -> list[tuple[Node, Node]]:
    """`0: circle`. A space alone parts them only in a list from 0, for `2 wheeler` is a phrase."""
    spaced = [line.text.partition(" ") for line in lines]
    if all(number == str(n) and name for n, (number, _, name) in enumerate(spaced)):
        pattern = re.compile(r"(\d+) (?:[-:=|] )?(.+)")
    elif lines[1:] and all(
        number == str(n) and name[:1].isalpha() for n, (number, _, name) in enumerate(spaced, 1)
    ):
        raise lines[0].mistake(f"if 1 is an id, write `1: {spaced[0][2]}`; {_QUOTE_IT}")
    else:
        pattern = _ID_FIRST
    pairs = []
    for line in lines:
        if match := pattern.fullmatch(line.text):
            _check_one_phrase(line, match[2].strip())
            pairs.append((_part(line, match[1]), _part(line, match[2])))
    if 0 < len(pairs) < len(lines):
        odd = next(line for line in lines if not pattern.fullmatch(line.text))
        raise odd.mistake(f"{odd.text!r} has no id, though other lines have; give all or none")
    return pairs


def _check_no_ids_last(lines: list[Node]) -> None:
    """`circle 0` above `ring 1` may be ids, unlike `gate 1` above `gate 2`."""
    spaced = [line.text.rpartition(" ") for line in lines]
    names = {name for name, _, _ in spaced if name[-1:].isalnum()}
    for first in (0, 1):
        if len(names) == len(lines) > 1 and all(
            number == str(n) for n, (_, _, number) in enumerate(spaced, first)
        ):
            raise lines[0].mistake(
                f"if {first} is an id, write `{first}: {spaced[0][0]}`; {_QUOTE_IT}"
            )


def _name_and_number(line: Node) -> tuple[Node, Node]:
    match = _NUMBER_LAST.fullmatch(line.text)
    name, number = (match[1].strip(), match[2]) if match else (line.text, "")
    _check_one_phrase(line, name)
    return _part(line, name), _part(line, number)


def _check_one_phrase(line: Node, text: str) -> None:
    if _QUOTED.fullmatch(text):
        return
    if _YAML.search(text):
        raise line.mistake(f"this looks like YAML: give the file the suffix .yaml, or {_QUOTE_IT}")
    if re.search(r"[\t;|=]|,(?!\d{3}\b)|[^\d\s]:", text):
        raise line.mistake(
            f"{text!r} has several parts: give each class its own line, or {_QUOTE_IT}"
        )
    if re.search(r" \(?0?\.\d+\)?$", text):
        raise line.mistake(
            f"{text!r} ends in a number: write a threshold as `bus: 0.7`, or {_QUOTE_IT}"
        )
    if text.startswith("<"):
        raise line.mistake("XML is not read; write one class a line")


def _part(line: Node, text: str) -> Node:
    if quoted := _QUOTED.fullmatch(text.strip()):
        text = quoted[0][1:-1].replace('""', '"')
    return replace(line, text=text.strip())
