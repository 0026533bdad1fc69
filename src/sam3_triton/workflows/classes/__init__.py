"""The classes of a data set, each with the prompts that find it, and the files that list them."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from sam3_triton.errors import InvalidInput, InvalidPrompt
from sam3_triton.prompts import Prompt, Prompts, as_prompts
from sam3_triton.workflows.classes.tree import Node, read_tree

# Controls, line breaks, and what else XML or UTF-8 cannot hold.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")

Pairs = list[tuple[Node, Node]]
Phrase = tuple[str, Node, float | None]  # its class, itself and its threshold

# Other tools' keys: those that hold the classes, those found beside them, and a label's name.
_LISTS = ("names", "id2label", "label2id", "categories", "classes", "labels")
_BESIDE = {
    *("path", "train", "val", "test", "nc", "images", "annotations", "info", "version"),
    *("tags", "model_type", "id2label"),
}
_NAMES = ("name", "label", "title", "class", "class_name", "display_name")
_SETTINGS = {"conf", "confidence", "threshold", "phrase", "phrases", "prompt", "prompts"}
_NOT_CLASSES = {"__ignore__", "_background_", "__background__", "N/A"}

_ID = re.compile(r"-1|\d{1,9}")
_FLOAT_ID = re.compile(r"\d{1,9}\.0")  # as pandas writes a column that had a gap
_NOT_PHRASE = re.compile(r"true|false|none|nan|-?inf(inity)?|[01]?\.\d+", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|[-+]?\.(nan|inf)", re.IGNORECASE)
_UNSPACED = re.compile(r"(.*[^\d\s]) ?[:=] ?([01]?\.\d+)")  # circle:0.7
_COLOUR = re.compile(r"#[\da-f]{6}|\d+ \d+ \d+", re.IGNORECASE)
_EXAMPLE = "write `class: [phrase, phrase]`, or `class: {phrase: 0.4}` with thresholds"


class ClassPrompt(NamedTuple):
    name: str
    prompt: Prompt
    origin: str = ""  # its file and line, for errors


@dataclass(frozen=True)
class Classes:
    """Prompts, each under a class's name. Classes are numbered as their names first appear."""

    entries: tuple[ClassPrompt, ...]

    def __post_init__(self) -> None:
        _check(self.entries)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(entry.name for entry in self.entries))

    @classmethod
    def of(cls, classes: "ClassesLike") -> "Classes":
        """From a mapping of names to prompts, or from prompts, each named by its label."""
        if isinstance(classes, Classes):
            return classes
        if isinstance(classes, os.PathLike):
            return cls.load(classes)
        if isinstance(classes, Mapping) and classes:
            named = [(name, p) for name, prompts in classes.items() for p in as_prompts(prompts)]
        else:
            named = [(prompt.label, prompt) for prompt in as_prompts(classes)]
        return cls(tuple(ClassPrompt(name, prompt) for name, prompt in named))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Classes":
        """Read YAML (.yaml or .yml), JSON (.json), or any other file as one class a line."""
        entries = tuple(
            ClassPrompt(name, Prompt(phrase.text, conf=conf), phrase.origin)
            for name, phrase, conf in _read_phrases(Path(path))
        )
        if not entries:
            raise InvalidInput(f"{os.fspath(path)} names no classes")
        return cls(entries)

    def prompts(self, conf: float) -> list[Prompt]:
        """Every prompt, with `conf` where it has no threshold of its own."""
        prompts = (entry.prompt for entry in self.entries)
        return [replace(p, conf=conf) if p.conf is None else p for p in prompts]

    def locate(self, error: InvalidPrompt) -> InvalidPrompt:
        """Add the file and line to the model's complaint."""
        origin = self.entries[error.number - 1].origin
        return InvalidPrompt(f"{origin}: {error}", error.number) if origin else error


ClassesLike = Classes | os.PathLike[str] | Mapping[str, Prompts] | Prompts


def _check(entries: Iterable[ClassPrompt]) -> None:
    owners: dict[str, ClassPrompt] = {}
    for entry in entries:
        where = f"{entry.origin}: " if entry.origin else ""
        if not isinstance(entry.name, str) or not entry.name.strip():
            raise InvalidInput(f"{where}a class needs a name; got {entry.name!r}")
        if control := _CONTROL.search(entry.name):
            raise InvalidInput(
                f"{where}the class {entry.name!r} has the control character {control[0]!r}"
            )
        if entry.prompt.boxes:
            raise InvalidInput(
                f"the class {entry.name!r} has boxes, which mean something in one image only; "
                "save them as an exemplar"
            )
        phrase = " ".join(entry.prompt.text.casefold().split())
        if not entry.prompt.exemplar and (first := owners.setdefault(phrase, entry)) is not entry:
            also = f" ({first.origin})" if first.origin else ""
            raise InvalidInput(
                f"{where}the phrase {entry.prompt.text!r} already belongs to "
                f"the class {first.name!r}{also}"
            )


def _read_phrases(path: Path) -> Iterator[Phrase]:
    """From our own form, with phrases and thresholds, or from another tool's names."""
    root = read_tree(path)
    listed = _class_list(root)
    if (names := numbered_names(listed, literal=listed is not root)) is None:
        phrases = _phrases(listed)
    else:
        phrases = ((_text(name), name, None) for name in names.values())
    return (phrase for phrase in phrases if phrase[0] not in _NOT_CLASSES)


def numbered_names(node: Node, literal: bool) -> dict[int, Node] | None:
    """Names in the order of their ids, or None for a list that has phrases or thresholds.

    `literal` says that the list is known to be another tool's, whatever its ids and punctuation.
    """
    if node.items and all(item.is_word for item in node.items):
        return dict(enumerate(node.items)) if literal else None
    if node.items and any(map(_is_label, node.items)):
        names = [_label_name(item) for item in node.items]
        ids = [_whole(item.fields().get("id", item)) for item in node.items]
        if all(_ID.fullmatch(number.text) for number in ids):
            return _by_id(list(zip(ids, names, strict=True)), literal=True)
        return dict(enumerate(names))
    if not (pairs := list(_pairs(node))):
        return None
    if all(_ID.fullmatch(key.text) and _is_label(value) for key, value in pairs):
        return _by_id([(key, _label_name(value)) for key, value in pairs], literal=True)
    if all(_ID.fullmatch(key.text) and value.is_word for key, value in pairs) and (
        literal or not all(value.is_empty or _NUMBER.fullmatch(value.text) for _, value in pairs)
    ):
        return _by_id(pairs, literal)
    if len({value.text for _, value in pairs}) == len(pairs) > 1:  # `bus: 0.0` is a threshold
        pairs = [(key, _whole(value)) for key, value in pairs]
    if all(_ID.fullmatch(value.text) for _, value in pairs):
        return _by_id([(value, key) for key, value in pairs], literal)
    if all(_is_colour(value) for _, value in pairs):
        return dict(enumerate(key for key, _ in pairs))
    return None


def _whole(number: Node) -> Node:
    return replace(number, text=number.text[:-2]) if _FLOAT_ID.fullmatch(number.text) else number


def _class_list(root: Node) -> Node:
    """The list within a file that holds more, such as a data.yaml."""
    if root.is_word:  # YAML would fold plain lines into one long phrase
        raise root.mistake(f"expected a list or a mapping; {_EXAMPLE}")
    fields = root.fields()
    for key in _LISTS:
        if key in fields and not fields[key].is_word:
            if len(fields) == 1 or (fields.keys() & _BESIDE and not fields.keys() & _SETTINGS):
                return fields[key]
            if key != "labels":  # which is also a thing to look for
                other = next(word for word, _ in root.pairs or () if word.text.casefold() != key)
                raise other.mistake(
                    f"{other.text!r} stands beside {key!r}, which holds the classes"
                )
    if "nc" in fields or {"train", "val"} <= fields.keys():
        raise root.mistake("this data set has no list of `names`")
    return root


def _is_label(node: Node) -> bool:
    fields = node.fields()
    return "id" in fields or any(key in fields and not _is_blank(fields[key]) for key in _NAMES)


def _is_blank(node: Node) -> bool:
    """`- label: 0.7` and `- label: [tag]` give a class called "label", not a label's name."""
    return node.is_empty or not node.is_word or ("." in node.text and _is_number(node))


def _label_name(label: Node) -> Node:
    fields = label.fields()
    for key in sorted(fields.keys() & _SETTINGS):
        raise fields[key].mistake(f"{key!r} is not a setting; {_EXAMPLE}")
    for key in _NAMES:
        if key in fields and not fields[key].is_empty:
            return fields[key]
    raise label.mistake("this label has no `name`")


def _is_colour(node: Node) -> bool:
    return bool(_COLOUR.fullmatch(node.text or " ".join(item.text for item in node.items or ())))


def _by_id(pairs: Pairs, literal: bool) -> dict[int, Node]:
    advice = "If it is no id, write a threshold as `bus: 0.0` and a name as `30: [phrase]`"
    names: dict[int, Node] = {}
    for number, name in sorted(pairs, key=lambda pair: int(pair[0].text)):
        if not names and not literal and int(number.text) > 1:
            raise number.mistake(f"ids start at 0 or 1, not at {number.text}. {advice}")
        if int(number.text) in names:
            raise number.mistake(f"the id {number.text} is used twice. {advice}")
        if name.is_empty:
            raise number.mistake(f"the id {number.text} has no name")
        if not literal:
            _check_punctuation(name)
        names[int(number.text)] = name
    return names


def _phrases(listed: Node) -> Iterator[Phrase]:
    names = set()
    for key, value in _pairs(listed):
        if (name := _text(key)) in names:
            raise key.mistake(f"the class {name!r} is listed twice")
        names.add(name)
        if value.is_empty or _is_number(value):
            yield name, _check_punctuation(key), _threshold(key, value)  # the name is the phrase
            continue
        for phrase, conf in _pairs(value):
            if not conf.is_empty and _text(phrase).casefold() in {*_SETTINGS, "name", "id"}:
                raise phrase.mistake(f"{phrase.text!r} is not a setting; {_EXAMPLE}")
            if (phrase.bare and _NOT_PHRASE.fullmatch(phrase.text)) or phrase.text.upper() == "N/A":
                raise phrase.mistake(f"{phrase.text} is not a phrase; {_EXAMPLE}")
            yield name, _check_punctuation(phrase), _threshold(phrase, conf)


def _pairs(node: Node) -> Iterable[tuple[Node, Node]]:
    """`a`, `[a, b: 1]` and `{a: , b: 1}` all hold keys that may have a value."""
    for item in [node] if node.items is None else node.items:
        if item.is_null:
            raise item.mistake(f"expected a name or a phrase, not {item.text}; {_EXAMPLE}")
        for key, value in [(item, Node(item.origin))] if item.pairs is None else item.pairs:
            if key.bare and value.is_empty and (match := _UNSPACED.fullmatch(key.text)):
                yield replace(key, text=match[1]), replace(key, text=match[2])
            else:
                yield key, value


def _threshold(phrase: Node, conf: Node) -> float | None:
    if conf.is_empty:
        return None
    if not (_is_number(conf) and conf.text[-1] in ".0123456789" and 0 <= float(conf.text) <= 1):
        given = repr(conf.text) if conf.is_word else "a list or a mapping"
        raise conf.mistake(
            f"the threshold of {phrase.text!r} is {given}; it must be a number from 0 to 1"
        )
    return float(conf.text)


def _is_number(node: Node) -> bool:
    if re.fullmatch(r"\d*,\d+|[\d.,]+ ?%", node.text):
        raise node.mistake(f"write a threshold like 0.4, not {node.text}")
    return bool(_NUMBER.fullmatch(node.text))


def _text(node: Node) -> str:
    if not node.text:
        raise node.mistake(f"expected a name or a phrase; {_EXAMPLE}")
    if "\n" in node.text:
        raise node.mistake("a phrase runs over several lines; start each with `- `")
    return node.text


def _check_punctuation(phrase: Node) -> Node:
    slip = r"[,;|\t](?!\d{3}\b)|[^\d\s]:|^-\D| \(?0?\.\d+\)?$"
    if re.search(slip, _text(phrase)) and phrase.bare:
        raise phrase.mistake(f"put {phrase.text!r} in quotes if it is one phrase, or {_EXAMPLE}")
    return phrase
