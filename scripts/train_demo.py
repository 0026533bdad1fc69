"""Train the demo's detector: transformers' Sam3Model in miniature, on drawn shapes.

The shipped one took a few minutes on one H100. Sizes and the tokenizer are read from it.
Training stops by the clock, so no two runs give the same weights.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from demo_scenes import KINDS, PHRASES, Questions, Scenes, ask_about, draw_scenes
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torchvision.ops import box_convert, box_iou, generalized_box_iou_loss
from transformers import AutoTokenizer, Sam3Model, Sam3VideoConfig

from sam3_triton import demo

LEARNING_RATE = 1.2e-3


def new_model() -> Sam3Model:
    model = Sam3Model(Sam3VideoConfig.from_pretrained(demo.CHECKPOINT).detector_config).float()
    for module in model.modules():  # the usual 0.02 suits wide layers and starves narrow ones
        if isinstance(module, nn.Linear | nn.Conv2d | nn.ConvTranspose2d | nn.Embedding):
            module.reset_parameters()
    start, last = model.detr_decoder.reference_points.weight, model.detr_decoder.box_head.layer3
    with torch.no_grad():
        centres = torch.quasirandom.SobolEngine(2).draw(len(start)) * 0.8 + 0.1
        start.copy_(torch.cat([centres, torch.full_like(centres, 0.22)], 1).logit())
        last.weight.zero_()
        last.bias.zero_()
    return model


def answer(model: Sam3Model, tokens: Any, count: int) -> tuple[Any, Scenes, Questions]:
    with model.device:
        scenes = draw_scenes(count, model.config.vision_config.backbone_config.image_size)
        asked = ask_about(scenes)
    out = model(
        pixel_values=scenes.images,
        input_ids=tokens.input_ids[asked.phrases],
        attention_mask=tokens.attention_mask[asked.phrases],
        input_boxes=asked.boxes,
        input_boxes_labels=asked.box_labels,
    )
    return out, scenes, asked


def match(out: Any, corners: Tensor, wanted: Tensor) -> Tensor:
    """[3, matches]: a scene, one of its wanted objects, and the query that is to find it."""
    with torch.no_grad():
        costs = 5 * torch.cdist(corners, out.pred_boxes, p=1) - out.pred_logits.sigmoid()[:, None]
    rows = []
    for scene, (cost, flags) in enumerate(zip(costs.cpu().numpy(), wanted.cpu(), strict=True)):
        (slots,) = flags.numpy().nonzero()
        pairs = zip(*linear_sum_assignment(cost[slots]), strict=True)
        rows += [(scene, slots[row], query) for row, query in pairs]
    return torch.tensor(rows, device=corners.device).long().view(-1, 3).T


def loss_of(out: Any, scenes: Scenes, asked: Questions, logits_by_layer: Tensor) -> Tensor:
    entropy = F.binary_cross_entropy_with_logits
    corners = box_convert(scenes.boxes, "cxcywh", "xyxy")
    scene, slot, query = match(out, corners, asked.wanted)
    hits = torch.zeros_like(out.pred_logits)
    hits[scene, query] = 1
    small = F.adaptive_avg_pool2d(scenes.masks, out.pred_masks.shape[-1])
    union = (small * asked.wanted[..., None, None]).sum(1, keepdim=True)
    loss = 8 * entropy(logits_by_layer, hits.expand_as(logits_by_layer))
    loss += entropy(out.presence_logits[:, 0], asked.wanted.any(1).float())
    loss += 10 * entropy(out.semantic_seg, union)
    if not len(scene):
        return loss

    earlier = box_convert(out.decoder_reference_boxes[1:], "cxcywh", "xyxy")
    steps = torch.cat([earlier, out.pred_boxes[None]])[:, scene, query]
    goal = corners[scene, slot].expand_as(steps)
    loss += 20 * F.l1_loss(steps, goal) + 2 * generalized_box_iou_loss(steps, goal).mean()
    logits, truth = out.pred_masks[scene, query], small[scene, slot]
    overlap, total = (logits.sigmoid() * truth).sum((1, 2)), (logits.sigmoid() + truth).sum((1, 2))
    return loss + 20 * entropy(logits, truth) + (1 - (2 * overlap + 1) / (total + 1)).mean()


@torch.no_grad()
def accuracy(model: Sam3Model, tokens: Any, count: int) -> str:
    """How often exactly the wanted objects are found, by kind of prompt."""
    out, scenes, asked = answer(model, tokens, count)
    kept = out.pred_logits.sigmoid() * out.presence_logits.sigmoid() > 0.5
    right: dict[str, list[bool]] = {}
    for scene, kind in enumerate(asked.kinds.tolist()):
        truth = box_convert(scenes.boxes[scene, asked.wanted[scene]], "cxcywh", "xyxy")
        iou = box_iou(truth, out.pred_boxes[scene, kept[scene]])
        exact = iou.shape[0] == iou.shape[1] and bool((iou > 0.5).any(1).all())
        right.setdefault(KINDS[kind], []).append(exact)
    return ", ".join(f"{kind} {sum(all_) / len(all_):.0%}" for kind, all_ in sorted(right.items()))


def train(model: Sam3Model, tokens: Any, seconds: float, batch: int) -> None:
    scored = {}  # transformers returns only the last layer's logits
    model.dot_product_scoring.register_forward_hook(lambda *call: scored.update(logits=call[2]))
    optimiser = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), weight_decay=0.01)
    started, step = time.monotonic(), 0
    while (done := (time.monotonic() - started) / seconds) < 1:
        step += 1
        share = min(1, step / 300, (1 - done) / 0.35 + 0.01)
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * share
        loss = loss_of(*answer(model, tokens, batch), scored["logits"][..., 0])
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        if step % 600 == 1:
            print(f"step {step}, {done:.0%}, loss {loss.item():.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--batch", type=int, default=96 if torch.cuda.is_available() else 8)
    parser.add_argument("--resume", type=Path, help="a checkpoint to go on from")
    given = parser.parse_args()

    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Sam3Model.from_pretrained(given.resume).float() if given.resume else new_model()
    tokenizer = AutoTokenizer.from_pretrained(demo.CHECKPOINT)
    tokens = tokenizer(PHRASES, padding="max_length", max_length=32, return_tensors="pt").to(device)
    train(model.to(device).train(), tokens, given.seconds, given.batch)
    print("Exactly right:", accuracy(model.eval(), tokens, 4 * given.batch))
    model.half().save_pretrained(given.output_dir)
    tokenizer.save_pretrained(given.output_dir)


if __name__ == "__main__":
    main()
