"""The reference's answers as a file, which lets an export or a build be checked without weights.

A safetensors file. For each picture it holds a PNG and, for each prompt, every query's box and
logit, best first, and the masks of the best. Where the model selects, it also holds the click
decoder's outputs for the picture's objects; and where it tracks, the track decoder's on each frame
of the first picture's clip.
"""

import io
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from sam3_triton.artifacts.manifest import NewerFormat
from sam3_triton.contract import CLICK_DECODER, STAGES, ModelSpec
from sam3_triton.errors import CheckpointError
from sam3_triton.outputs import replacing
from sam3_triton.prompts import Box, Prompt
from sam3_triton.verify.clip import FRAMES
from sam3_triton.verify.distances import BEST
from sam3_triton.verify.reference import Tensors
from sam3_triton.verify.samples import Sample

FORMAT = 1
_KEPT = ("pred_masks", "pred_boxes", "pred_logits", "presence_logits")
_CLICKED = STAGES[CLICK_DECODER].output_names
_TRACKED = (*_CLICKED, "object_logits", "guessing", "chosen", "hole_area")
_FRAME = "frame"


class StoredAnswers(NamedTuple):
    samples: Sequence[Sample]
    answers: Sequence[Tensors]
    selections: Sequence[Tensors] = ()
    tracks: Sequence[Tensors] = ()


def write(path: Path, spec: ModelSpec, stored: StoredAnswers) -> None:
    samples, answers, selections, tracks = stored
    tensors: Tensors = {
        f"{prefix}{number}.{name}": _halved(tensor) if name == "click_masks" else tensor
        for prefix, decoded in (("", selections), (_FRAME, tracks))
        for number, outputs in enumerate(decoded)
        for name, tensor in outputs.items()
    }
    listed = []
    for number, (sample, answer) in enumerate(zip(samples, answers, strict=True)):
        sample.image.save(png := io.BytesIO(), "PNG")
        picture = torch.frombuffer(bytearray(png.getvalue()), dtype=torch.uint8)
        kept = _best_first(answer) | {"png": picture}
        tensors |= {f"{number}.{name}": tensor.contiguous() for name, tensor in kept.items()}
        prompts = [{"text": x.text, "boxes": list(map(asdict, x.boxes))} for x in sample.prompts]
        listed.append({"name": sample.name, "prompts": prompts})
    about = {"format": FORMAT, "fingerprint": spec.fingerprint, "size": spec.image_size}
    with replacing(path) as partial:
        save_file(tensors, partial, {"sam3": json.dumps(about | {"samples": listed})})


def find(path: Path, fingerprint: str, size: int) -> StoredAnswers | None:
    """Nothing unless the file is there, and is for this very model."""
    if not path.exists():
        return None
    samples, answers, selections = [], [], []
    try:
        with safe_open(path, "pt") as file:
            about = json.loads(file.metadata()["sam3"])
            if about["format"] > FORMAT:
                raise NewerFormat(f"a later sam3-triton has written {path}: upgrade")
            if (about["fingerprint"], about["size"]) != (fingerprint, size):
                return None
            for number, entry in enumerate(about["samples"]):
                png = io.BytesIO(file.get_tensor(f"{number}.png").numpy().tobytes())
                prompts = [
                    Prompt(x["text"], [Box(**box) for box in x["boxes"]]) for x in entry["prompts"]
                ]
                samples.append(Sample(entry["name"], Image.open(png).copy(), tuple(prompts)))
                answers.append({name: file.get_tensor(f"{number}.{name}") for name in _KEPT})
                if f"{number}.{_CLICKED[0]}" in file.keys():  # noqa: SIM118 (not a dict)
                    selections.append({x: file.get_tensor(f"{number}.{x}") for x in _CLICKED})
            frames = range(FRAMES if f"{_FRAME}0.chosen" in file.keys() else 0)  # noqa: SIM118
            tracks = [{x: file.get_tensor(f"{_FRAME}{n}.{x}") for x in _TRACKED} for n in frames]
        return StoredAnswers(samples, answers, selections, tracks)
    except (SafetensorError, OSError, ValueError, LookupError, TypeError) as error:
        raise CheckpointError(
            f"the reference answers in {path} are damaged ({error}): copy or export them again"
        ) from None


def _halved(logits: Tensor) -> Tensor:
    limit = torch.finfo(torch.float16).max
    return logits.clamp(-limit, limit).half()


def _best_first(answer: Tensors) -> Tensors:
    order = answer["pred_logits"].argsort(dim=1, descending=True, stable=True)
    rows = torch.arange(len(order))[:, None]
    return {
        "pred_masks": _halved(answer["pred_masks"][rows, order[:, :BEST]]),
        "pred_boxes": answer["pred_boxes"][rows, order],
        "pred_logits": answer["pred_logits"][rows, order],
        "presence_logits": answer["presence_logits"].clone(),
    }
