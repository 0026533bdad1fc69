"""Which model to run: as the user asks for it, and as it lies ready on disk."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from sam3_triton.contract import MAX_IMAGES, TASKS, VISION, ModelSpec, Precision, tasks_of
from sam3_triton.errors import InvalidInput
from sam3_triton.request import ModelInfo

DEFAULT_CHECKPOINT = "facebook/sam3"
LARGEST_BATCH = 16
IMAGE_CACHE_MB = 280  # four images at full size, in FP16
CLICKED_IMAGES = 32
STREAM_TIMEOUT = 60.0  # seconds

Runtime = Literal["tensorrt", "torch", "onnx"]
RuntimeChoice = Literal["auto", "tensorrt", "torch", "onnx"]
PrecisionChoice = Literal["auto", "fp32", "fp16", "bf16", "fp8"]
DeviceChoice = Literal["auto", "cpu", "cuda"]


@dataclass(frozen=True)
class ModelOptions:
    checkpoint: str = DEFAULT_CHECKPOINT
    runtime: RuntimeChoice = "auto"
    size: int | None = None  # the checkpoint's own
    precision: PrecisionChoice = "auto"  # FP16 on a GPU, FP32 on a CPU
    device: DeviceChoice = "auto"
    max_batch: int = MAX_IMAGES  # images in one vision call
    plugins: tuple[str, ...] = ()  # TensorRT plugin libraries
    gate: bool = True  # compare a new half-precision build with the reference before using it

    def __post_init__(self) -> None:
        choices = {"runtime": RuntimeChoice, "precision": PrecisionChoice, "device": DeviceChoice}
        for name, kind in choices.items():
            if (value := getattr(self, name)) not in get_args(kind):
                raise InvalidInput(f"{name} is {value!r}; choose from {', '.join(get_args(kind))}")
        if not 1 <= self.max_batch <= LARGEST_BATCH:
            raise InvalidInput(
                f"max_batch is {self.max_batch}; it must be from 1 to {LARGEST_BATCH}"
            )


@dataclass(frozen=True)
class Deployment:
    """Everything that a process needs to open a runner. Paths are absolute."""

    runtime: Runtime
    spec: ModelSpec
    device: Literal["cpu", "cuda"]
    precisions: dict[str, Precision]  # of each stage that it has: the gate may make one safer
    tokenizer: str
    weights: str = ""  # the checkpoint's folder; empty where only exported files are at hand
    files: dict[str, str] = field(default_factory=dict)  # each stage's ONNX file or plan
    max_batch: int = MAX_IMAGES
    fp8: bool = False  # the vision backbone's matrix products, in the `torch` runtime
    published: bool = False  # `files` have the tensors that others publish, not ours
    plugins: tuple[str, ...] = ()
    verdict: str = ""  # the gate's: "passed" or "unverified"; empty where it has not run

    @property
    def stages(self) -> tuple[str, ...]:
        return tuple(self.precisions)

    @property
    def tasks(self) -> tuple[str, ...]:
        return tasks_of(self.stages)

    @property
    def precision(self) -> str:
        """`fp16`, or `fp16 (decoder fp32)` where stages differ."""
        names = list(self.precisions.values())
        usual = max(names, key=names.count)
        notes = [f"{stage} {name}" for stage, name in self.precisions.items() if name != usual]
        notes += ["backbone fp8"] * self.fp8
        return f"{usual} ({', '.join(notes)})" if notes else usual

    def only(self, task: str) -> "Deployment":
        stages = TASKS[task].stages
        return replace(
            self,
            precisions={stage: x for stage, x in self.precisions.items() if stage in stages},
            files={stage: x for stage, x in self.files.items() if stage in stages},
        )

    def info(self, split: bool = False) -> ModelInfo:
        return ModelInfo(
            checkpoint=self.spec.name,
            fingerprint=self.spec.fingerprint,
            runtime=self.runtime,
            split=split,
            precision=self.precision,
            device=self.device,
            size=self.spec.image_size,
            verdict=self.verdict,
            tasks=self.tasks,
            masks=self.spec.masks,
            precisions={**self.precisions, **({VISION: "fp8"} if self.fp8 else {})},
        )

    @classmethod
    def from_dict(cls, raw: dict[str, Any]) -> "Deployment":
        typed: dict[str, Any] = {
            "spec": ModelSpec.from_dict(raw["spec"]),
            "plugins": tuple(raw["plugins"]),
        }
        return cls(**raw | typed)
