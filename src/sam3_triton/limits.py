"""What one request may ask for."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

from sam3_triton.contract import MAX_BOXES
from sam3_triton.errors import InvalidImage, InvalidInput, InvalidPrompt
from sam3_triton.prompts import Prompt

LONGEST_SIDE = 65_535  # JPEG's own limit. Resizing and mask encoding grow with a side's length


@dataclass(frozen=True)
class Limits:
    """A server has its own. These are for what runs in this process.

    >>> images.load(demo.SAMPLE, Limits(max_pixels=10**9)).mode
    'RGB'
    """

    max_bytes: int = 64_000_000  # of an encoded image
    max_pixels: int = 120_000_000
    max_prompts: int = 256  # or objects to select
    max_boxes: int = MAX_BOXES  # for each prompt
    max_track_mb: int = 4000  # of what all streams together remember of their objects

    def __post_init__(self) -> None:
        for field in fields(self):
            if (value := getattr(self, field.name)) < 1:
                raise InvalidInput(f"{field.name} is {value}; it must be at least 1")
        if self.max_boxes > MAX_BOXES:
            raise InvalidInput(
                f"max_boxes is {self.max_boxes}; the model takes at most {MAX_BOXES}"
            )

    def check_pixels(self, width: int, height: int) -> None:
        if width * height > self.max_pixels:
            raise InvalidImage(
                f"the image has {width * height:,} pixels ({width} x {height}); "
                f"the limit is {self.max_pixels:,}"
            )
        if max(width, height) > LONGEST_SIDE:
            raise InvalidImage(
                f"the image is {width} x {height}; the limit is {LONGEST_SIDE:,} pixels a side"
            )

    def check_prompts(self, prompts: Sequence[Prompt]) -> None:
        self.check_prompt_count(len(prompts))
        for number, prompt in enumerate(prompts, 1):
            self.check_box_count(number, len(prompt.boxes))

    def check_prompt_count(self, count: int, noun: str = "prompts") -> None:
        if count > self.max_prompts:
            raise InvalidInput(f"the request has {count} {noun}; the limit is {self.max_prompts}")

    def check_object_count(self, count: int) -> None:
        self.check_prompt_count(count, "objects")

    def check_box_count(self, number: int, count: int) -> None:
        if count > self.max_boxes:
            raise InvalidPrompt(
                f"prompt {number} has {count} boxes; the limit is {self.max_boxes}", number
            )
