"""`sam3-export.json` and `sam3-build.json`: what each file in a folder was made from."""

import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from sam3_triton.contract import ModelSpec, Precision, StageSpec, TensorSpec
from sam3_triton.deployment import Deployment
from sam3_triton.errors import CheckpointError
from sam3_triton.host import files
from sam3_triton.outputs import write_text

FORMAT = 1
EXPORT = "sam3-export.json"
BUILD = "sam3-build.json"
TOKENIZER = "tokenizer.json"
WHOLE = "whole"  # the graph that holds the whole detector, with its prompts baked in
ANSWERS, WHOLE_ANSWERS = "sam3-reference.safetensors", "sam3-reference-whole.safetensors"


def answers_beside(deployment: Deployment) -> Path:
    """Where its folder has the reference's answers, if it has any."""
    name = WHOLE_ANSWERS if WHOLE in deployment.files else ANSWERS
    return Path(deployment.tokenizer).with_name(name)


@dataclass(frozen=True)
class Recipe:
    """A file is current for as long as none of this changes."""

    checkpoint: str  # its fingerprint
    size: int
    precision: Precision
    graph: str  # the exporter's revision, or a hash of an ONNX file that we were given
    prompts: list[str] = field(default_factory=list)  # of the whole-model graph
    tensorrt: str = ""
    gpu: str = ""
    profiles: dict[str, list[list[int]]] = field(default_factory=dict)  # min, opt and max shapes
    plugins: dict[str, str] = field(default_factory=dict)  # file name and hash

    def changes(self, wanted: "Recipe") -> list[str]:
        """How `wanted` differs, in words."""
        labels = {"checkpoint": "the checkpoint", "tensorrt": "TensorRT", "gpu": "the GPU"}
        unquoted = {
            "graph": "the ONNX graph has changed",
            "profiles": "the shape profiles have changed",
            "plugins": "the plugins have changed",
        }
        old, new = asdict(self), asdict(wanted)
        names = [name for name in old if old[name] != new[name]]
        if {"checkpoint", "size", "precision"}.intersection(names):  # these explain the rest
            names = [name for name in names if name not in ("graph", "profiles")]
        return [
            unquoted.get(name)
            or f"{labels.get(name, f'the {name}')} changed from {old[name]} to {new[name]}"
            for name in names
        ]


@dataclass(frozen=True)
class Record:
    files: dict[str, str]  # paths within the folder, and their hashes; the first is the graph
    recipe: Recipe
    tensors: StageSpec
    source: str = ""  # a plan's: the folder of the ONNX file that it was built from
    workspace_mb: int | None = None

    @property
    def file(self) -> str:
        return next(iter(self.files))

    def damage(self, folder: Path) -> str:
        """What is wrong with the files, if anything."""
        for name, digest in self.files.items():
            if not (folder / name).is_file():
                return f"{name} is missing"
            if files.digest(folder / name) != digest:
                return f"{name} was cut short or changed"
        return ""


@dataclass
class Manifest:
    model: ModelSpec
    graphs: dict[str, Record] = field(default_factory=dict)
    published: bool = False  # the graphs have the tensors that others publish

    def write(self, path: Path) -> None:
        text = json.dumps(
            {"format": FORMAT} | _stored(self), indent=1, default=_stored, ensure_ascii=False
        )
        write_text(path, text + "\n")

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        try:
            raw = json.loads(path.read_bytes())
            if raw["format"] > FORMAT:
                raise NewerFormat(
                    f"{path} has format {raw['format']}, and this sam3-triton reads up to "
                    f"{FORMAT}: upgrade it"
                )
            graphs = {name: _entry(entry) for name, entry in raw["graphs"].items()}
            return cls(ModelSpec.from_dict(raw["model"]), graphs, raw["published"])
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            cause = f"{type(error).__name__}: {error}"
            raise CheckpointError(f"cannot read the manifest {path} ({cause})") from None

    @classmethod
    def find(cls, path: Path) -> "Manifest | None":
        """For those who write: a manifest that is absent or broken just means more to do."""
        try:
            return cls.read(path)
        except NewerFormat:
            raise
        except CheckpointError:
            return None


class NewerFormat(CheckpointError):
    """A later release wrote this manifest."""


def _stored(value: Any) -> dict[str, Any]:
    return {item.name: getattr(value, item.name) for item in fields(value) if item.compare}


def _known(kind: Any, raw: dict[str, Any]) -> dict[str, Any]:
    """Later releases may add fields without a new format number."""
    return {item.name: raw[item.name] for item in fields(kind) if item.name in raw}


def _entry(raw: dict[str, Any]) -> Record:
    if not raw["files"]:
        raise ValueError("a graph has no files")
    stage = _known(StageSpec, raw["tensors"])
    for side in ("inputs", "outputs"):
        stage[side] = tuple(
            TensorSpec(**_known(TensorSpec, item | {"dims": tuple(item["dims"])}))
            for item in stage[side]
        )
    parts = {"recipe": Recipe(**_known(Recipe, raw["recipe"])), "tensors": StageSpec(**stage)}
    return Record(**_known(Record, raw | parts))
