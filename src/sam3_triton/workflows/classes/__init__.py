"""The classes of a data set, each with the prompts that find it, and the files that list them."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from sam3_triton.errors import InvalidInput, InvalidPrompt
from sam3_triton.prompts import Prompt, Prompts, as_prompts
from sam3_triton.workflows.classes.forms import read_phrases

# Controls, line breaks, and what else XML or UTF-8 cannot hold.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")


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
            for name, phrase, conf in read_phrases(Path(path))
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
