"""The same job done with transformers, in this process."""

import io
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image

from sam3_triton.bench import meters
from sam3_triton.bench.workload import MASKS, Workload, spot
from sam3_triton.contract import PADDING_LABEL
from sam3_triton.verify.click_reference import load_tracker
from sam3_triton.verify.reference import load_reference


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

    def _prepare(self, file: bytes) -> tuple[Image.Image, torch.Tensor]:
        image = Image.open(io.BytesIO(file)).convert("RGB")
        pixels = self._processor(image, return_tensors="pt")["pixel_values"]
        return image, pixels.to(self._device).to(self._dtype)

    def _now(self) -> float:
        if self._device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() * 1000


def measure(
    kind: str, folder: Path, size: int, device: str, workload: Workload, count: int, clicks: bool
) -> dict[str, Any]:
    def timed(baseline: Baseline) -> dict[str, Any]:
        result = meters.latency(
            lambda number: baseline.segment(workload.file(number), workload.prompt)[1], count
        )
        if clicks:
            tracker = load_tracker(folder, baseline.detector)
            result["first_click"] = meters.latency(
                lambda number: baseline.click(tracker, workload.file(number), number)[1], count
            )
        return result

    count = workload.whole_passes(count)
    result = timed(Baseline(kind, folder, size, device))
    torch.cuda.empty_cache()
    return result
