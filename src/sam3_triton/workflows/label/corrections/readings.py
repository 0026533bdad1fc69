"""The exports that runs have read, and what each was compared with."""

import math
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from sam3_triton.errors import InvalidInput
from sam3_triton.workflows.label.corrections.exports import ToolExport
from sam3_triton.workflows.label.corrections.ledger import EditLedger, Revision
from sam3_triton.workflows.label.corrections.sheets import Sheet
from sam3_triton.workflows.label.database import Database
from sam3_triton.workflows.label.history import History

VERSION = 1


@dataclass(eq=False)
class ExportReading:
    digest: str
    file: str
    lines: list[str]  # see `Sheet.line`
    runs: list[int]  # that read it
    bases: dict[str, int | str] = field(default_factory=dict)  # by upload: see `Base.key`
    changed: list[str] = field(default_factory=list)  # images
    doubts: list[dict[str, Any]] = field(default_factory=list)  # the other bases that fit it
    saved: dict[str, float] = field(default_factory=dict)  # by line, where the file says
    outdated: dict[str, list[str]] = field(default_factory=dict)  # images, by the newer file

    def made(self, edit: Revision) -> bool:
        return edit.run in self.runs and edit.line in self._lines

    def follows(self, other: "ExportReading") -> bool:
        """Whether their dates say that it was exported later."""
        return max(self.saved.values(), default=0) > max(other.saved.values(), default=math.inf)

    @cached_property
    def _lines(self) -> set[str]:
        return set(self.lines)


class Base(NamedTuple):
    """What a person had before them: a run's labels, as these exports went on to change them."""

    run: int  # 0 where the labels were made from nothing
    exports: tuple[ExportReading, ...] = ()  # newest first

    @property
    def key(self) -> int | str:
        return self.exports[0].digest if self.exports else self.run

    @property
    def name(self) -> str:
        """As `--made-from` takes it."""
        return self.exports[0].file if self.exports else str(self.run)

    def holds(self, reading: ExportReading) -> bool:
        return self.run >= reading.runs[0] or reading in self.exports

    @property
    def time(self) -> float:
        """A run reads exports before it writes."""
        return self.exports[0].runs[0] - 0.5 if self.exports else self.run


class Readings:
    def __init__(self, database: Database, history: History, ledger: EditLedger) -> None:
        self._database, self._history = database, history
        lines = ledger.lines()
        self._first_edit = lines[0][0] if lines else history.run
        stored = database.fact("exports") or {"version": VERSION, "read": None}
        if stored["version"] > VERSION:
            raise InvalidInput(f"a later sam3 has read corrections into {database.output}")
        if stored["read"] is None:  # stores had no such list at first, but their edits have lines
            known = [
                ExportReading(f"{run} {line}", line, [line], [run], {"": history.before(run) or 0})
                for run, line in lines
                if Path(line).is_absolute() or line.startswith("cvat ")
            ]
        else:
            known = [ExportReading(**one) for one in stored["read"]]
        self.by_digest = {reading.digest: reading for reading in known}

    def of(self, export: ToolExport) -> ExportReading:
        """The one that it has had, or else a new one."""
        path, lines = export.path, {sheet.line for sheet in export.sheets}
        same = [x for x in self.by_digest.values() if x.digest.partition(" ")[0] == export.digest]
        own = same
        if (place := str(path.absolute())) in lines:
            # Such a file has no ids, so a task that is back in an earlier state gives its bytes.
            own = [x for x in self.by_digest.values() if place in x.lines]
            own = own or [x for x in same if Path(x.file).name == path.name]
        known = ExportReading(f"{export.digest} {len(same)}" if same else export.digest, "", [], [])
        known = own[-1] if own and own[-1] in same else known
        saved = {sheet.line: sheet.saved for sheet in export.sheets if sheet.saved} | known.saved
        return replace(known, file=str(path), lines=sorted({*known.lines, *lines}), saved=saved)

    def newer_of_line(self, sheet: Sheet) -> ExportReading | None:
        """A later export of the same work, if one has been read."""
        dates = ((x, x.saved.get(sheet.line, 0)) for x in self.by_digest.values())
        return next((x for x, saved in dates if saved > sheet.saved > 0), None)

    def newer(self, reading: ExportReading) -> list[ExportReading]:
        return [other for other in self.by_digest.values() if other.follows(reading)]

    def save(self, reading: ExportReading) -> None:
        self.by_digest[reading.digest] = reading
        read = list(map(asdict, self.by_digest.values()))
        self._database.set_fact("exports", {"version": VERSION, "read": read})

    def base(self, key: int | str, upload: str) -> Base:
        exports = []
        while isinstance(key, str):
            exports.append(reading := self.by_digest[key])
            key = reading.bases.get(upload, next(iter(reading.bases.values()), 0))
        return Base(key, tuple(exports))

    def exports(self, upload: str, but: ExportReading) -> list[Base]:
        """Those that it may continue, oldest first."""
        bases = (self.base(digest, upload) for digest, x in self.by_digest.items() if x.bases)
        return [base for base in bases if all(x.digest != but.digest for x in base.exports)]

    def find(self, name: str, reading: ExportReading) -> int | str:
        """The key of the base that a person names for this export."""
        if name.isdecimal() and 0 < int(name) < self._history.run:
            return int(name)
        for base in reversed(self.exports("", reading)):
            if Path(base.name).absolute() == Path(name).absolute():
                return base.key
        raise InvalidInput(
            f"{reading.file} cannot be made from {name}: give an earlier run's number, or another "
            "export's name as --corrections had it"
        )

    def describe(self, base: Base) -> str:
        if base.exports:
            return f"the earlier export {base.name}"
        if not base.run:
            return "each image's closest labels"
        recipe = self._history.recipe_of(base.run)
        names = ", ".join(recipe.names[:5]) + "..." * (len(recipe.names) > 5)
        scores = sorted({round(phrase.conf, 4) for phrase in recipe.phrases.values()})
        conf = f"{scores[0]:g}" + f" to {scores[-1]:g}" * (len(scores) > 1)
        corrected = ", with corrections" * (self._first_edit <= base.run)
        return f"the labels of run {base.run} ({names} at {conf}{corrected})"
