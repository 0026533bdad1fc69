"""A set of ONNX files or plans that belong together, made already or still to be made."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout

from sam3_triton.artifacts.manifest import BUILD, EXPORT, TOKENIZER, WHOLE, Manifest, Recipe, Record
from sam3_triton.contract import ModelSpec, StageSpec
from sam3_triton.host import files
from sam3_triton.host.cache import cache_dir, hold

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Graph:
    folder: Path
    recipe: Recipe
    tensors: StageSpec

    @property
    def name(self) -> str:
        return self.tensors.name

    @property
    def path(self) -> Path:
        """Plans lie as Triton wants them, so that a build folder is a model repository."""
        file = f"{self.name}/1/model.plan" if self.recipe.tensorrt else f"{self.name}.onnx"
        return self.folder / file

    @property
    def manifest_path(self) -> Path:
        return self.folder / (BUILD if self.recipe.tensorrt else EXPORT)

    @property
    def entry(self) -> Record | None:
        manifest = Manifest.find(self.manifest_path)
        return manifest.graphs.get(self.name) if manifest else None

    def faults(self) -> list[str] | None:
        """Why the file must be made again: nothing if it is current, None if it is new."""
        if (entry := self.entry) is None:
            return ["no finished run recorded it"] if self.path.exists() else None
        changes = entry.recipe.changes(self.recipe)
        if not changes and entry.tensors != self.tensors:
            changes = ["its tensors have changed"]
        return changes or list(filter(None, [entry.damage(self.folder)]))

    @property
    def is_current(self) -> bool:
        return self.faults() == []


@dataclass(frozen=True)
class Bundle:
    spec: ModelSpec
    tokenizer: Path
    graphs: dict[str, Graph]
    weights: Path | None = None  # the checkpoint's folder, if the graphs are exported from one
    published: bool = False

    def moved_to(self, folder: Path) -> "Bundle":
        graphs = {name: replace(graph, folder=folder) for name, graph in self.graphs.items()}
        return replace(self, graphs=graphs)

    def describe(self, graph: Graph, beside: Sequence[Path] = ()) -> Record:
        """The entry for a graph that has just been written, with the files `beside` it."""
        paths = (graph.path, *beside)
        hashes = {path.relative_to(graph.folder).as_posix(): files.digest(path) for path in paths}
        return Record(hashes, graph.recipe, graph.tensors)

    def record(self, graph: Graph, entry: Record) -> None:
        """The last step of writing a graph: until now, its hash shows that it is unfinished."""
        known = Manifest.find(graph.manifest_path)
        manifest = Manifest(self.spec, known.graphs if known else {}, self.published)
        if known and graph.name == WHOLE and set(known.graphs) - {WHOLE}:
            manifest = known  # the model that it describes is that of the stages
        manifest.graphs[graph.name] = entry
        manifest.write(graph.manifest_path)

    def copy(self, source: Graph, target: Graph) -> None:
        entry = source.entry
        assert entry is not None
        for name in entry.files:
            files.copy(source.folder / name, target.folder / name)
        self.record(target, entry)

    def add_tokenizer(self, folder: Path) -> None:
        if self.tokenizer.exists() and set(self.graphs) != {WHOLE}:
            files.copy(self.tokenizer, folder / TOKENIZER)


@contextmanager
def writing(*folders: Path) -> Iterator[None]:
    """Keep other writers out of these folders, and clear away what a killed one left."""
    if not folders:
        yield
        return
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
        hold(folder)
    first, *rest = sorted({folder.resolve() for folder in folders})
    cache_dir("locks").mkdir(parents=True, exist_ok=True)
    lock = FileLock(cache_dir("locks", files.short_hash(first)))
    try:
        held = lock.acquire(timeout=1)
    except Timeout:
        log.info("Waiting for another process to finish with %s.", first)
        held = lock.acquire()
    with held, writing(*rest):
        for pattern in (".partial-*.onnx", ".partial-*.data", "*/1/.partial-*.plan"):
            for leftover in first.glob(pattern):
                leftover.unlink()
        yield
