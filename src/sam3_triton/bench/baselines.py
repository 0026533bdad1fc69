"""The same job done with transformers, in this process."""

import io
import time
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image

from sam3_triton.bench import formats, meters, tracking
from sam3_triton.bench.workload import MASKS, Workload, row_of_spots, spot
from sam3_triton.contract import PADDING_LABEL, SELECT, TRACK
from sam3_triton.verify.click_reference import load_tracker
from sam3_triton.verify.reference import load_reference
from sam3_triton.verify.track_reference import load_video_tracker

_MOST_FRAMES = 10  # it keeps every one


class Baseline:
    """`kind` is `fp32`, `bf16` or `compiled`, which is BF16 under torch.compile."""

    def __init__(self, kind: str, folder: Path, size: int, device: str) -> None:
        from transformers import AutoTokenizer, Sam3ImageProcessor

        self._device, self._dtype = device, torch.float32 if kind == "fp32" else torch.bfloat16
        model = load_reference(folder, size, device, self._dtype)
        self.detector = model
        self._length = model.config.text_config.max_position_embeddings
        self._model = torch.compile(model) if kind == "compiled" else model
        self._processor = Sam3ImageProcessor(size={"height": size, "width": size})
        self._tokenizer = AutoTokenizer.from_pretrained(folder)
        # One padding box, so that the geometry encoder runs as it does in Meta's model and ours.
        self._no_boxes = {
            "input_boxes": torch.zeros(1, 1, 4, device=device, dtype=self._dtype),
            "input_boxes_labels": torch.full((1, 1), PADDING_LABEL, device=device),
        }

    @torch.inference_mode()
    def segment(self, file: bytes, prompt: str) -> tuple[tuple[torch.Tensor, ...], meters.Stages]:
        """The best scores, with their boxes and full-size masks, in host memory."""
        started = self._now()
        image, pixels = self._prepare(file)
        padding = {"padding": "max_length", "max_length": self._length}
        tokens = self._tokenizer([prompt], return_tensors="pt", **padding).to(self._device)
        prepared = self._now()
        out = self._model(pixel_values=pixels, **tokens, **self._no_boxes)
        answered = self._now()
        scores, best = (out.pred_logits.sigmoid() * out.presence_logits.sigmoid())[0].topk(MASKS)
        masks = F.interpolate(out.pred_masks[:, best], image.size[::-1], mode="bilinear")[0] > 0
        result = (scores.cpu(), out.pred_boxes[0, best].cpu(), masks.cpu())
        stages = {"prepare": prepared - started, "model": answered - prepared}
        return result, stages | {"masks": self._now() - answered}

    @torch.inference_mode()
    def click(self, tracker: Any, file: bytes, number: int) -> tuple[torch.Tensor, meters.Stages]:
        """The best of a click's masks at full size, in host memory."""
        started = self._now()
        image, pixels = self._prepare(file)
        prepared = self._now()
        place = (
            torch.tensor(spot(number, *image.size)) / torch.tensor(image.size) * pixels.shape[-1]
        )
        out = tracker(pixel_values=pixels, input_points=place.view(1, 1, 1, 2).to(self._device))
        best = out.pred_masks[0][:, out.iou_scores.argmax(), None]
        mask = (F.interpolate(best, image.size[::-1], mode="bilinear")[0, 0] > 0).cpu()
        return mask, {"prepare": prepared - started, "model": self._now() - prepared}

    @torch.inference_mode()
    def follow(self, tracker: Any, file: bytes, objects: int, count: int) -> dict[str, Any]:
        """A frame's time, to full-size masks in host memory. The detector does not run."""
        from transformers import Sam3TrackerVideoInferenceSession

        image, pixels = self._prepare(file)
        if (
            tracker.mem_dim == tracker.hidden_dim
        ):  # then it forgets to drop its pointers' spare axis
            process = type(tracker)._process_object_pointers
            tracker._process_object_pointers = lambda ages, pointers, *rest: process(
                tracker, ages, [pointer.flatten(1) for pointer in pointers], *rest
            )
        places = [self._device] * 3
        session = Sam3TrackerVideoInferenceSession(None, *image.size[::-1], *places, self._dtype)
        labels = torch.ones(1, 1, 1, dtype=torch.int32, device=self._device)
        for number, point in enumerate(row_of_spots(objects, *pixels.shape[2:])):
            place = torch.tensor([[[point]]], dtype=torch.float32, device=self._device)
            hints = {"point_coords": place, "point_labels": labels}
            session.add_point_inputs(session.obj_id_to_idx(number), 0, hints)
        session.obj_with_new_inputs = list(range(objects))

        def step(_: int) -> meters.Stages:
            logits = tracker(session, frame=self._prepare(file)[1][0]).pred_masks
            (F.interpolate(logits, image.size[::-1], mode="bilinear") > 0).cpu()
            return {}

        for number in range(tracking.FILLING - meters.WARM_UPS):
            step(number)
        return meters.latency(step, count)

    def _prepare(self, file: bytes) -> tuple[Image.Image, torch.Tensor]:
        image = Image.open(io.BytesIO(file)).convert("RGB")
        pixels = self._processor(image, return_tensors="pt")["pixel_values"]
        return image, pixels.to(self._device).to(self._dtype)

    def _now(self) -> float:
        if self._device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() * 1000


def measure(
    kind: str,
    folder: Path,
    size: int,
    device: str,
    workload: Workload,
    count: int,
    tasks: Collection[str],
    other_formats: bool = False,
) -> dict[str, Any]:
    def timed(baseline: Baseline) -> dict[str, Any]:
        result = meters.latency(
            lambda number: baseline.segment(workload.file(number), workload.prompt)[1], count
        )
        if other_formats:
            result["formats"] = formats.measure_baseline(
                lambda file: baseline.segment(file, workload.prompt)[1], workload, count
            )
        if SELECT in tasks:
            tracker = load_tracker(folder, baseline.detector)
            result["first_click"] = meters.latency(
                lambda number: baseline.click(tracker, workload.file(number), number)[1], count
            )
            if TRACK in tasks:
                follow = partial(baseline.follow, load_video_tracker(folder, tracker))
                result["tracking"] = {
                    str(objects): follow(workload.file(0), objects, min(count, _MOST_FRAMES))
                    for objects in tracking.OBJECTS
                }
        return result

    count = workload.whole_passes(count)
    result = timed(Baseline(kind, folder, size, device))
    torch.cuda.empty_cache()
    return result
