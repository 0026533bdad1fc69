"""Random clips of moving shapes, and hints that point at them, as tensors for train_tracker.py."""

import torch
import torch.nn.functional as F
from demo_scenes import COLOURS
from torch import Tensor, rand

SLOTS = 5  # the most objects in a clip


def draw_clips(count: int, times: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Shapes that bounce, pass over each other and go behind a wall.

    Images are [clips, frames, 3, size, size], from -1 to 1, and masks have a slot for a channel.
    """
    half = (0.05 + 0.08 * rand(count, 1, SLOTS, 1)) * torch.exp((rand(count, 1, 1, 2) - 0.5) * 0.7)
    speed = (rand(count, 1, SLOTS, 2) - 0.5) * 0.1 * rand(count, 1, 1, 1)
    path = 2 * rand(count, 1, SLOTS, 2) + speed * times[None, :, None, None]
    centre = half + (path % 2 - 1).abs() * (1 - 2 * half)
    axis = (torch.arange(size) + 0.5) / size
    x = ((axis - centre[..., :1]) / half[..., :1])[..., None, :]
    y = ((axis - centre[..., 1:]) / half[..., 1:])[..., None]
    shapes, radius = torch.randint(4, (count, 1, SLOTS, 1, 1)), x * x + y * y
    whole = (shapes == 0) & (radius < 1)
    whole |= (shapes == 1) & (x.abs() < 1) & (y.abs() < 1)
    whole |= (shapes == 2) & (y < 1) & (2 * x.abs() < y + 1)
    whole |= (shapes == 3) & (radius < 1) & (radius > 0.3)
    whole &= rand(count, 1, SLOTS, 1, 1) < 0.85

    place, reach, has_wall, shade, contrast, wall_shade = rand(6, count, 1, 1, 1)
    wall = ((axis - place).abs() < 0.08 + 0.12 * reach) & (has_wall < 0.5)
    clouds = F.interpolate(rand(count, 3, 5, 5), size, mode="bilinear") - 0.5
    images = (shade + clouds * 0.3 * contrast + wall * (wall_shade - 0.5) * 0.3)[:, None]
    paint = torch.tensor(list(COLOURS.values()))[torch.randint(4, (count, SLOTS))] / 255
    paint = paint + (rand(count, SLOTS, 3) - 0.5) * 0.2
    covered, masks = wall, []
    for slot in range(SLOTS):
        masks.append(whole[:, :, slot] & ~covered)
        covered = covered | masks[-1]
        images = torch.where(masks[-1][:, :, None], paint[:, None, slot, :, None, None], images)
    images = images + torch.randn_like(images) * 0.04 * rand(count, 1, 1, 1, 1)
    return images.clamp(0, 1) * 2 - 1, torch.stack(masks, 2)


def point_in(masks: Tensor) -> Tensor:
    """[masks, 2]: x and y of a random pixel of each."""
    places, side = (rand(masks.shape) * masks).flatten(1).argmax(1), masks.shape[-1]
    return torch.stack([places % side, places // side], -1).float()


def bounds_of(masks: Tensor) -> Tensor:
    """[masks, 4]: xyxy."""
    lines = masks.any(1).float(), masks.any(2).float()
    starts = [line.argmax(1) for line in lines]
    ends = [line.shape[1] - line.flip(1).argmax(1) for line in lines]
    return torch.stack([*starts, *ends], -1).float()
