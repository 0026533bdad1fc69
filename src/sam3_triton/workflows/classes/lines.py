"""A text file of one class a line, as the mapping that YAML would give for the same classes."""

import re
from dataclasses import replace
from pathlib import Path

from sam3_triton.workflows.classes.tree import Node, tidy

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


def parse_lines(text: str, path: Path) -> Node:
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
