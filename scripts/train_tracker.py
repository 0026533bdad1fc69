"""Give a miniature SAM 3 its weights for clicks and tracking, and save all in the Hub's layout.

The detector stays as it is, and the tracker's sizes are read from the shipped demo. An ambiguous
hint's three masks are the object's filled box, the object and its left half, so code that picks
the wrong one is caught. Training stops by the clock, so no two runs give the same weights.
"""

import argparse
import random
import shutil
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from demo_clips import SLOTS, bounds_of, draw_clips, point_in
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import Sam3Model, Sam3VideoConfig, Sam3VideoModel

from sam3_triton import demo

LEARNING_RATE = 1.5e-3
VISIBLE = 40  # pixels, below which an object counts as gone

Memory = tuple[Tensor, Tensor]  # features and their positions, each [pixels, clips, width]


class Decoded(NamedTuple):
    logits: Tensor
    quality: Tensor
    tokens: Tensor
    presence: Tensor


class Judged(NamedTuple):
    loss: Tensor
    iou: Tensor  # of the mask that scores best, as are the next two
    logits: Tensor
    pointer: Tensor


class Frames(NamedTuple):
    coarse: Tensor  # [clips, frames, width, grid, grid]
    fine: dict[int, list[Tensor]]  # of the frames that get a mask
    truth: Tensor  # [clips, frames, size, size]: the object
    other: Tensor  # and a second one


def new_model(detector: Path) -> Any:
    model = Sam3VideoModel(Sam3VideoConfig.from_pretrained(demo.CHECKPOINT)).float()
    model.detector_model.load_state_dict(Sam3Model.from_pretrained(detector).state_dict())
    model.detector_model.requires_grad_(False)
    tracker = model.tracker_model
    for module in tracker.modules():  # the usual 0.02 suits wide layers and starves narrow ones
        if isinstance(module, nn.Linear | nn.Conv2d | nn.ConvTranspose2d | nn.Embedding):
            module.reset_parameters()
        if getattr(module, "data_format", None) == "channels_first":
            module.forward = partial(channel_norm, module)
    model.tracker_neck.load_state_dict(model.detector_model.vision_encoder.neck.state_dict())
    with torch.no_grad():
        rates = tracker.shared_image_embedding.positional_embedding.normal_()
        tracker.prompt_encoder.shared_embedding.positional_embedding.copy_(rates)
        tracker.no_memory_embedding.normal_(std=0.3)
        tracker.memory_temporal_positional_encoding.normal_(std=0.3)
        tracker.no_object_pointer.normal_(std=0.3)
        tracker.occlusion_spatial_embedding_parameter.normal_(std=0.3)
        # It starts by reading the remembered mask near each place. Else tracking never takes off.
        tracker.memory_encoder.feature_projection.weight *= 0.05
        tracker.memory_encoder.projection.weight *= 4
        for layer in tracker.memory_attention.layers:
            cross = layer.cross_attn_image
            cross.o_proj.weight *= 5
            for projection in (cross.q_proj, cross.k_proj):
                projection.weight *= 0.3
                projection.bias.view(2, -1, 2)[:, 1:4, 0] = 3.5
            cross.q_proj.bias.view(2, -1)[:, -8:] = 2
    return model


def channel_norm(norm: Any, x: Tensor) -> Tensor:
    """The stock layer norm is very slow over a few channels."""
    x = x - x.mean(1, keepdim=True)
    x = x * torch.rsqrt(x.square().mean(1, keepdim=True) + norm.eps)
    return x * norm.weight[:, None, None] + norm.bias[:, None, None]


def see(model: Any, count: int, times: Tensor) -> Frames:
    tracker, levels, clips = model.tracker_model, model.tracker_neck.fpn_layers, torch.arange(count)
    with torch.no_grad():
        images, masks = draw_clips(count, times, tracker.image_size)
        large_first = (masks[:, 0].flatten(2).sum(2) > 150) + torch.rand(count, SLOTS)
        order = large_first.argsort(1, descending=True)
        tokens = model.detector_model.vision_encoder.backbone(images.flatten(0, 1))[0]
        tokens = tokens.unflatten(1, tracker.prompt_encoder.image_embedding_size).movedim(3, 1)
    narrowing = tracker.mask_decoder.conv_s0, tracker.mask_decoder.conv_s1
    fine = {
        frame: [
            narrow(level(tokens.unflatten(0, (count, -1))[:, frame]))
            for narrow, level in zip(narrowing, levels, strict=False)
        ]
        for frame in (0, -2, -1)
    }
    coarse = levels[2](tokens).unflatten(0, (count, -1))
    return Frames(coarse, fine, masks[clips, :, order[:, 0]], masks[clips, :, order[:, 1]])


def decode(tracker: Any, fine: list[Tensor], coarse: Tensor, guess: bool, **hints: Any) -> Decoded:
    count = len(coarse)
    if not hints.keys() & {"points", "boxes"}:
        hints |= {"points": torch.zeros(count, 1, 1, 2), "labels": torch.full((count, 1, 1), -1)}
    sparse, dense = tracker.prompt_encoder(*map(hints.get, ("points", "labels", "boxes", "masks")))
    places = tracker.get_image_wide_positional_embeddings().repeat(count, 1, 1, 1)
    *parts, presence = tracker.mask_decoder(coarse, places, sparse, dense, guess, fine)
    return Decoded(parts[0][:, 0], parts[1][:, 0], parts[2][:, 0], presence.flatten())


def judge(tracker: Any, decoded: Decoded, truth: Tensor) -> Judged:
    logits, quality, tokens, presence = decoded
    goals, weights, seen = truth[:, None], [1.0], truth.flatten(1).sum(1) > VISIBLE
    if logits.shape[1] > 1:
        box = truth.any(1)[:, None] & truth.any(2)[..., None]
        left = torch.arange(truth.shape[-1]) < bounds_of(truth)[:, ::2].mean(1)[:, None, None]
        goals, weights = torch.stack([box, truth, truth & left], 1), [0.3, 1.0, 0.3]
    goals = F.interpolate(goals.float(), logits.shape[-1], mode="area")
    soft, hard, real = logits.sigmoid(), logits > 0, goals[:, [len(weights) // 2]] > 0.5
    dice = 1 - (2 * (soft * goals).sum((2, 3)) + 1) / ((soft + goals).sum((2, 3)) + 1)
    iou = (hard & real).sum((2, 3)) / (hard | real).sum((2, 3)).clamp(min=1)
    entropy = F.binary_cross_entropy_with_logits(logits, goals, reduction="none").mean((2, 3))
    each = (20 * entropy + dice + (quality - iou).abs()) @ torch.tensor(weights)
    loss = (each * seen).mean() + 0.5 * F.binary_cross_entropy_with_logits(presence, seen.float())
    best = torch.arange(len(logits)), quality.argmax(1)
    return Judged(
        loss,
        (iou[best] * seen).sum() / seen.sum(),
        torch.where(seen[:, None, None], logits[best], -20.0).detach(),
        tracker.object_pointer_proj(tokens[best]).where(seen[:, None], tracker.no_object_pointer),
    )


def several_hints(first: Tensor, other: Tensor, side: int) -> tuple[dict[str, Tensor], Tensor]:
    """A box, clicks or an earlier mask, and the mask that they ask for."""
    count, kind = len(first), random.choice(["box", "box and click", "clicks", "clicks", "mask"])
    if "box" in kind:
        hints = {"boxes": (bounds_of(first) + (torch.rand(count, 4) - 0.5) * 6)[:, None]}
        if "click" in kind:
            hints["points"] = point_in(~first)[:, None, None]
            hints["labels"] = torch.zeros(count, 1, 1).long()
        return hints, first
    both, clicks = (torch.rand(count) < 0.5) & other.flatten(1).any(1), random.randint(2, 4)
    goal, labels = (
        first | (other & both[:, None, None]),
        torch.tensor([1, 0, 0, 1]).repeat(count, 1),
    )
    labels[:, 1] = both
    points = torch.stack([point_in(mask) for mask in (first, other, ~goal, first)], 1)
    hints = {"points": points[:, None, :clicks], "labels": labels[:, None, :clicks]}
    if kind == "mask":
        before = torch.where((torch.rand(count) < 0.5)[:, None, None], first, first | other)
        hints["masks"] = F.interpolate(before[:, None].float(), side, mode="area") * 20 - 10
    return hints, goal


def begin(tracker: Any, frames: Frames) -> tuple[list[Judged], Tensor]:
    """On the first frame: one click, and several hints. Also gives the track's first pointer."""
    first, fine, coarse = frames.truth[:, 0], frames.fine[0], frames.coarse[:, 0]
    ask = partial(decode, tracker, fine, coarse + tracker.no_memory_embedding.view(1, -1, 1, 1))
    click = {
        "points": point_in(first)[:, None, None],
        "labels": torch.ones(len(first), 1, 1).long(),
    }
    hints, goal = several_hints(first, frames.other[:, 0], side := fine[0].shape[-1])
    results = [judge(tracker, ask(True, **click), first), judge(tracker, ask(False, **hints), goal)]
    if random.random() < 0.5:
        return results, results[0].pointer
    # A track that starts from a detector's mask.
    mask = F.interpolate(tracker.mask_downsample(first[:, None].float()), side, mode="bilinear")
    seeded = judge(tracker, decode(tracker, fine, coarse, True, masks=mask), first)
    results[1] = results[1]._replace(loss=results[1].loss + 0.3 * seeded.loss)
    return results, seeded.pointer


def remember(tracker: Any, features: Tensor, mask: Tensor) -> Memory:
    mask = F.interpolate(mask[:, None], 16 * features.shape[-1], mode="bilinear")
    memory, places = tracker.memory_encoder(features, mask * 20 - 10)
    gone = ((mask > 0.5).flatten(1).sum(1) <= VISIBLE).float()[:, None, None, None]
    memory = memory + gone * tracker.occlusion_spatial_embedding_parameter[..., None, None]
    return memory.flatten(2).permute(2, 0, 1), places.flatten(2).permute(2, 0, 1)


def follow(model: Any, probe: nn.Module, frames: Frames, pointer: Tensor, age: int) -> list[Judged]:
    """Through the last two frames. The first of them is `age` frames after the start."""
    tracker, (coarse, fine, truth, _) = model.tracker_model, frames
    count, pointers, results = len(coarse), [pointer], []
    places = model.tracker_neck.position_encoding(coarse[:, 0].shape, coarse.device, torch.float32)
    anchor = remember(tracker, coarse[:, 0], truth[:, 0].float())
    memories = [
        remember(tracker, coarse[:, frame], F.avg_pool2d(truth[:, frame].float(), 5, 1, 2))
        for frame in range(1, coarse.shape[1] - 2)
    ]
    for frame in (-2, -1):
        slots = [(-1, anchor), *enumerate(reversed(memories[-6:]))]
        ages = [age + frame + 2, *range(1, len(pointers))]
        tokens, token_places = tracker._process_object_pointers(
            ages, [x[:, None] for x in pointers], 16, count, tracker.hidden_dim, coarse.device
        )
        timed = [x[1] + tracker.memory_temporal_positional_encoding[slot] for slot, x in slots]
        memory = [*(x[0] for _, x in slots), tokens.reshape(-1, count, tracker.mem_dim)]
        fused = tracker.memory_attention(
            current_vision_features=coarse[:, frame].flatten(2).permute(2, 0, 1),
            current_vision_position_embeddings=places.flatten(2).permute(2, 0, 1),
            memory=torch.cat(memory),
            memory_posision_embeddings=torch.cat([*timed, token_places]),
            num_object_pointer_tokens=len(token_places),
        )
        fused = fused[0].transpose(1, 2).reshape(coarse[:, frame].shape)
        judged = judge(tracker, decode(tracker, fine[frame], fused, True), truth[:, frame])
        where = F.adaptive_avg_pool2d(truth[:, frame, None].float(), fused.shape[-1])
        shortcut = 20 * F.binary_cross_entropy_with_logits(probe(fused), where)
        results.append(judged._replace(loss=judged.loss + shortcut))
        if frame == -2:
            memories.append(remember(tracker, coarse[:, frame], judged.logits.sigmoid()))
            pointers += [judged.pointer] * min(15, age)
    return results


def train(model: Any, seconds: float, batch: int) -> None:
    probe = nn.Conv2d(model.tracker_model.hidden_dim, 1, 1)  # a short path for memory's gradient
    nn.init.constant_(probe.get_parameter("bias"), -3.5)
    learning = [x for x in (*model.parameters(), *probe.parameters()) if x.requires_grad]
    optimiser = torch.optim.AdamW(learning, betas=(0.9, 0.98), weight_decay=0.01)
    started, step = time.monotonic(), 0
    while (done := (time.monotonic() - started) / seconds) < 1:
        step += 1
        share = min(1, step / 100, (1 - done) / 0.35 + 0.01)
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * share
        near = [(1, 0), (1, random.randint(0, 5))]
        far = [(random.randint(1, 90), 6), (random.randint(1, 30), 6)]
        gap, recent = random.choice(near if done < 0.1 else near + far)
        frames = see(model, batch, torch.tensor([0, *range(gap, gap + recent + 2)]))
        results, pointer = begin(model.tracker_model, frames)
        results += follow(model, probe, frames, pointer, gap + recent)
        optimiser.zero_grad()
        torch.stack([result.loss for result in results]).sum().backward()
        nn.utils.clip_grad_norm_(learning, 1.0)
        optimiser.step()
        if step % 200 == 1:
            ious = ", ".join(f"{result.iou:.3f}" for result in results)
            print(f"step {step}, {done:.0%}, IoU of a click, hints, two frames: {ious}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("--detector", type=Path, default=demo.CHECKPOINT, help="from train_demo.py")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--batch", type=int, default=24 if torch.cuda.is_available() else 2)
    parser.add_argument("--resume", type=Path, help="a checkpoint to go on from")
    given = parser.parse_args()

    torch.manual_seed(2)
    random.seed(2)
    torch.set_float32_matmul_precision("high")
    model = new_model(given.detector)
    if given.resume:
        model.load_state_dict(load_file(given.resume / "model.safetensors"))
    model.eval().tracker_model.train()
    with torch.device("cuda" if torch.cuda.is_available() else "cpu") as device:
        train(model.to(device), given.seconds, given.batch)
    model.config.save_pretrained(given.output_dir)
    weights = {name: x.half().contiguous().cpu() for name, x in model.state_dict().items()}
    save_file(weights, given.output_dir / "model.safetensors", {"format": "pt"})
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(given.detector / name, given.output_dir / name)


if __name__ == "__main__":
    main()
