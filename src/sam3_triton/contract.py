"""What a model can do: its tasks, their stages, and all that is known of each stage's tensors.

Export, plan building, `config.pbtxt`, the runners and the pipeline all read these two tables.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, NamedTuple

from sam3_triton.tracker_rules import TrackerRules

Precision = Literal["fp32", "fp16", "bf16"]

VISION = "vision-encoder"
TEXT = "text-encoder"
GEOMETRY = "geometry-encoder"
DECODER = "decoder"
DETECTOR = (VISION, TEXT, GEOMETRY, DECODER)
CLICK_NECK = "click-neck"
CLICK_DECODER = "click-decoder"
MEMORY_ATTENTION = "memory-attention"
TRACK_DECODER = "track-decoder"
MEMORY_ENCODER = "memory-encoder"
TRACKING = (MEMORY_ATTENTION, TRACK_DECODER, MEMORY_ENCODER)
DETECT, SELECT, TRACK = "detect", "select", "track"
BACKBONE_FEATURES = "backbone_features"
PIPELINE, TRACKER = "pipeline", "tracker"  # the Triton models that take requests

MAX_IMAGES = 4  # in one vision call, by default
MAX_PROMPTS = 8  # in one call of the other stages; longer lists are chunked
MAX_BOXES = 32  # in one prompt
MAX_OBJECTS = 8  # in one call of the click decoder
MAX_CLICKS = 64  # for one object
CLICK_MASKS = 4  # of one object: one for hints that leave no doubt, and three guesses
MAX_TRACKS = 16  # in one call of the tracker's stages
PLANNED_TRACKS = 4  # in one run of a plan, which holds room for so many from its start
MEMORY_WIDTH = 64
PADDING_LABEL = -10  # marks a box, point, memory or pointer that holds nothing
NO_POINT = -1  # the one label of a tracked object that has no clicks on this frame
# `track_kinds`. The features of the first are memory attention's; the others' are the frame's own.
FOLLOWED, CLICKED, SEEDED = 0, 1, 2
LARGE = "large"  # a type: float16 in an FP16 model, else float32, since NumPy has no bfloat16


@dataclass(frozen=True)
class ModelSpec:
    """The sizes that fix the stage tensors, and which weights they belong to."""

    image_size: int = 1008
    grid: int = 72  # patches along one side
    width: int = 256  # channels of every feature that passes between stages
    queries: int = 200
    text_length: int = 32
    name: str = "facebook/sam3"
    fingerprint: str = ""  # equal for equal weights
    backbone_width: int = 0  # 0 where the vision stage's file has no `backbone_features`
    tracker: TrackerRules = field(default_factory=TrackerRules)
    masks: bool = True  # False for a fine-tune that has no mask head

    @classmethod
    def from_dict(cls, raw: dict[str, Any]) -> "ModelSpec":
        """Later releases may add fields."""

        def known(kind: Any, given: dict[str, Any]) -> dict[str, Any]:
            return {item.name: given[item.name] for item in fields(kind) if item.name in given}

        rules = TrackerRules(**known(TrackerRules, raw.get("tracker", {})))
        return cls(**known(cls, raw | {"tracker": rules}))


class Range(NamedTuple):
    """An axis whose size varies."""

    min: int
    opt: int
    max: int
    # For export. Above 1 and all different, or the tracer would take axes for fixed or for equal.
    example: int = 0
    one_more_than: str = ""  # of an axis that only outputs have


@dataclass(frozen=True)
class TensorSpec:
    """The fields that are not compared say what it means. Manifests do not store those."""

    name: str
    dtype: str  # NumPy's name for it, or LARGE
    dims: tuple[int | str, ...]  # a string is one of `fixed_sizes`, or an axis of `axis_ranges`
    optional: bool = False
    # It holds indexes, and this output has an entry for each. Left out, it means all of them.
    picks: str = field(default="", compare=False, repr=False)
    ours_only: bool = field(default=False, compare=False, repr=False)  # others' files lack it
    # An output that only some tasks read. Its module gives it, last, if called with `all_outputs`.
    on_request: bool = field(default=False, compare=False, repr=False)


@dataclass(frozen=True)
class StageSpec:
    name: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    batched: bool  # whether Triton may join requests along the first axis
    module: str = field(default="", compare=False)  # takes a Config and Weights
    attends_to_image: bool = field(default=False, compare=False)  # costly for each of its rows

    @property
    def input_names(self) -> list[str]:
        return [tensor.name for tensor in self.inputs]

    @property
    def output_names(self) -> list[str]:
        """Those that a call gives if it names none."""
        return [tensor.name for tensor in self.outputs if not tensor.on_request]

    @property
    def all_output_names(self) -> list[str]:
        return [tensor.name for tensor in self.outputs]

    @property
    def row_inputs(self) -> list[str]:
        """Those with an entry for each row of the outputs. The rows share all others."""
        return [x.name for x in self.inputs if x.dims[0] == self.outputs[0].dims[0]]


@dataclass(frozen=True)
class TaskSpec:
    stages: tuple[str, ...]
    request: str  # its subclass of `request.Request`
    handler: str  # its subclass of `pipeline.job.Handler`
    weights: tuple[str, ...] = ()  # a checkpoint can do it if it has tensors with each prefix
    model: str = PIPELINE


def fixed_sizes(spec: ModelSpec) -> dict[str, int]:
    return {
        "size": spec.image_size,
        "grid": spec.grid,
        "grid*2": spec.grid * 2,
        "grid*4": spec.grid * 4,
        "grid*grid": spec.grid**2,
        "backbone": spec.backbone_width,
        "width": spec.width,
        "width/4": spec.width // 4,
        "width/8": spec.width // 8,
        "queries": spec.queries,
        "text": spec.text_length,
    }


def axis_ranges(spec: ModelSpec, max_images: int = MAX_IMAGES) -> dict[str, Range]:
    text, memories, pointers = (
        spec.text_length,
        spec.tracker.most_memories,
        spec.tracker.most_pointers,
    )
    return {
        "images": Range(1, 1, max_images, example=2),
        "prompts": Range(1, 1, MAX_PROMPTS, example=3),
        "boxes": Range(1, 1, MAX_BOXES, example=5),
        "geometry_tokens": Range(2, 2, MAX_BOXES + 1, one_more_than="boxes"),
        "prompt_tokens": Range(text, text + 2, text + MAX_BOXES + 1, example=41),
        "masks": Range(1, min(32, spec.queries), spec.queries, example=7),
        "objects": Range(1, 1, MAX_OBJECTS, example=6),
        "points": Range(1, 2, MAX_CLICKS + 2, example=11),  # a box is two
        "tracks": Range(1, 4, min(4 * max_images, MAX_TRACKS), example=4),
        "memories": Range(1, memories, memories, example=8),
        "pointers": Range(1, pointers, pointers, example=13),
    }


def plan_ranges(spec: ModelSpec, max_images: int) -> dict[str, Range]:
    return axis_ranges(spec, max_images) | {"tracks": Range(1, PLANNED_TRACKS, PLANNED_TRACKS)}


def pyramid(rows: int | str) -> tuple[TensorSpec, ...]:
    """An image's features."""
    sides = {
        "fpn_feat_0": "grid*4",
        "fpn_feat_1": "grid*2",
        "fpn_feat_2": "grid",
        "fpn_pos_2": "grid",
    }
    return tuple(TensorSpec(name, LARGE, (rows, "width", x, x)) for name, x in sides.items())


_BACKBONE = TensorSpec(BACKBONE_FEATURES, LARGE, (1, "grid*grid", "backbone"))
_CLICK_FEATURES = (
    TensorSpec("click_feat_0", LARGE, (1, "width/8", "grid*4", "grid*4")),
    TensorSpec("click_feat_1", LARGE, (1, "width/4", "grid*2", "grid*2")),
    TensorSpec("click_feat_2", LARGE, (1, "width", "grid", "grid")),
)
_TRACK_FEATURES = TensorSpec("track_features", LARGE, ("tracks", "width", "grid", "grid"))


def _points(rows: str) -> tuple[TensorSpec, ...]:
    return (
        TensorSpec("points", "float32", (rows, "points", 2)),
        TensorSpec("point_labels", "int64", (rows, "points")),
    )


def _guesses(rows: str) -> tuple[TensorSpec, ...]:
    return (
        TensorSpec("click_masks", LARGE, (rows, CLICK_MASKS, "grid*4", "grid*4")),
        TensorSpec("click_scores", "float32", (rows, CLICK_MASKS)),
        TensorSpec("stability_margin", "float32", (rows, 1)),  # of the first mask
    )


_ROWS = (
    StageSpec(
        VISION,
        (TensorSpec("images", "float32", ("images", 3, "size", "size")),),
        (
            *pyramid("images"),
            replace(
                _BACKBONE, dims=("images", *_BACKBONE.dims[1:]), ours_only=True, on_request=True
            ),
        ),
        batched=True,
        module="sam3_triton.network.vision:VisionEncoder",
        attends_to_image=True,
    ),
    StageSpec(
        TEXT,
        (
            TensorSpec("input_ids", "int64", ("prompts", "text")),
            TensorSpec("attention_mask", "int64", ("prompts", "text")),
        ),
        (
            TensorSpec("text_features", "float32", ("prompts", "text", "width")),
            TensorSpec("text_mask", "bool", ("prompts", "text")),
        ),
        batched=True,
        module="sam3_triton.network.text:TextEncoder",
    ),
    StageSpec(
        GEOMETRY,
        (
            TensorSpec("input_boxes", "float32", ("prompts", "boxes", 4)),
            TensorSpec("input_boxes_labels", "int64", ("prompts", "boxes")),
            *pyramid(1)[2:],
        ),
        (
            TensorSpec("geometry_features", "float32", ("prompts", "geometry_tokens", "width")),
            TensorSpec("geometry_mask", "bool", ("prompts", "geometry_tokens")),
        ),
        batched=False,
        module="sam3_triton.network.geometry:GeometryEncoder",
    ),
    StageSpec(
        DECODER,
        (
            *pyramid(1),
            TensorSpec("prompt_features", "float32", ("prompts", "prompt_tokens", "width")),
            TensorSpec("prompt_mask", "bool", ("prompts", "prompt_tokens")),
            # Of the queries, sorted best first.
            TensorSpec("mask_ranks", "int64", ("masks",), True, picks="pred_masks", ours_only=True),
        ),
        (
            TensorSpec("pred_masks", LARGE, ("prompts", "masks", "grid*4", "grid*4")),
            TensorSpec("pred_boxes", "float32", ("prompts", "queries", 4)),
            TensorSpec("pred_logits", "float32", ("prompts", "queries")),
            TensorSpec("presence_logits", "float32", ("prompts", 1)),
            TensorSpec("semantic_seg", LARGE, ("prompts", 1, "grid*4", "grid*4"), ours_only=True),
        ),
        batched=False,
        module="sam3_triton.network.decoder:Decoder",
        attends_to_image=True,
    ),
    StageSpec(
        CLICK_NECK,
        (_BACKBONE,),
        _CLICK_FEATURES,
        batched=False,
        module="sam3_triton.network.clicks:ClickNeck",
    ),
    StageSpec(
        CLICK_DECODER,
        (*_CLICK_FEATURES, *_points("objects")),
        _guesses("objects"),
        batched=False,
        module="sam3_triton.network.clicks:ClickDecoder",
    ),
    StageSpec(
        MEMORY_ATTENTION,
        (
            _CLICK_FEATURES[2],
            TensorSpec("memories", LARGE, ("tracks", "memories", "grid*grid", MEMORY_WIDTH)),
            # In frames. A conditioning frame's memory has 0, but its pointer has its true age.
            TensorSpec("memory_ages", "int64", ("tracks", "memories")),
            TensorSpec("pointers", "float32", ("tracks", "pointers", "width")),
            TensorSpec("pointer_ages", "int64", ("tracks", "pointers")),
        ),
        (_TRACK_FEATURES,),
        batched=False,
        module="sam3_triton.network.memory:MemoryAttention",
        attends_to_image=True,
    ),
    StageSpec(
        TRACK_DECODER,
        (
            *_CLICK_FEATURES[:2],
            _TRACK_FEATURES,
            TensorSpec("track_kinds", "int64", ("tracks",)),
            *_points("tracks"),
            TensorSpec("seed_masks", "bool", ("tracks", "grid*4", "grid*4")),
        ),
        (
            *_guesses("tracks"),
            TensorSpec("object_logits", "float32", ("tracks", 1)),  # above 0 where it is in view
            TensorSpec("object_pointers", "float32", ("tracks", CLICK_MASKS, "width")),
        ),
        batched=False,
        module="sam3_triton.network.tracks:TrackDecoder",
    ),
    StageSpec(
        MEMORY_ENCODER,
        (
            _CLICK_FEATURES[2],
            TensorSpec("masks", "float32", ("tracks", "grid*4", "grid*4")),  # logits
            TensorSpec("prompted", "bool", ("tracks",)),  # such a mask is remembered as certain
        ),
        (TensorSpec("memory", LARGE, ("tracks", "grid*grid", MEMORY_WIDTH)),),
        batched=False,
        module="sam3_triton.network.memory:MemoryEncoder",
    ),
)
STAGES = {stage.name: stage for stage in _ROWS}
TASKS = {
    DETECT: TaskSpec(
        DETECTOR, "sam3_triton.request:DetectRequest", "sam3_triton.pipeline.detect:Detect"
    ),
    SELECT: TaskSpec(
        (VISION, CLICK_NECK, CLICK_DECODER),
        "sam3_triton.request:SelectRequest",
        "sam3_triton.pipeline.select:Select",
        weights=("tracker_neck.fpn_layers.", "tracker_model.mask_decoder."),
    ),
    TRACK: TaskSpec(
        (*DETECTOR, CLICK_NECK, *TRACKING),
        "sam3_triton.request:TrackRequest",
        "sam3_triton.pipeline.track:Follow",
        weights=("tracker_neck.fpn_layers.", "tracker_model.memory_attention."),
        model=TRACKER,
    ),
}


def stage_specs(spec: ModelSpec, precision: Precision = "fp32") -> dict[str, StageSpec]:
    """Every stage, with this model's sizes and types.

    >>> stage_specs(ModelSpec(), "fp16")["vision-encoder"].inputs[0].dims
    ('images', 3, 1008, 1008)
    """
    sizes = fixed_sizes(spec)
    types = {LARGE: "float16" if precision == "fp16" else "float32"}

    def sized(tensor: TensorSpec) -> TensorSpec:
        dims = tuple(sizes.get(str(dim), dim) for dim in tensor.dims)
        return replace(tensor, dtype=types.get(tensor.dtype, tensor.dtype), dims=dims)

    def whole(stage: StageSpec) -> StageSpec:
        outputs = tuple(x for x in map(sized, stage.outputs) if 0 not in x.dims)
        return replace(stage, inputs=tuple(map(sized, stage.inputs)), outputs=outputs)

    return {name: whole(stage) for name, stage in STAGES.items()}


def tasks_of(stages: Collection[str]) -> tuple[str, ...]:
    """Those that these stages are enough for."""
    return tuple(name for name, task in TASKS.items() if set(task.stages) <= set(stages))


def stages_of(tasks: Iterable[str]) -> tuple[str, ...]:
    needed = {stage for name in tasks for stage in TASKS[name].stages}
    return tuple(stage for stage in STAGES if stage in needed)


def is_published(decoder_inputs: Collection[str]) -> bool:
    """Whether a decoder with these inputs is one that others have exported."""
    return any(x.ours_only and x.name not in decoder_inputs for x in STAGES[DECODER].inputs)
