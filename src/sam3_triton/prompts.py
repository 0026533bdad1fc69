"""What to look for: phrases and example boxes, and their command-line syntax."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from sam3_triton.errors import InvalidInput, InvalidPrompt
from sam3_triton.exemplars import Exemplar

BOX_LABEL = "object"  # of what a prompt without text finds


def set_pixels(mark: Any, names: str, noun: str) -> None:
    """Make plain values of a frozen box's or click's fields."""
    for name in names:
        value = getattr(mark, name)
        if not isinstance(value, Real):
            raise InvalidInput(f"a {noun}'s {name} must be a number; got {value!r}")
        try:
            object.__setattr__(mark, name, float(value))
        except OverflowError:
            raise InvalidInput(f"a {noun}'s {name} is too large to be pixels") from None
    object.__setattr__(mark, "positive", bool(mark.positive))


@dataclass(frozen=True)
class Box:
    """An example, in pixels of the upright image. A negative one says "not like this".

    >>> print(Box(10, 20, 80, 60, positive=False))
    neg:10,20,80,60
    """

    x: float
    y: float
    w: float
    h: float
    positive: bool = True

    def __post_init__(self) -> None:
        set_pixels(self, "xywh", "box")

    def __str__(self) -> str:
        sign = "pos" if self.positive else "neg"
        return f"{sign}:{self.x:.7g},{self.y:.7g},{self.w:.7g},{self.h:.7g}"

    def clipped(self, width: int, height: int) -> "Box":
        """The part inside the image. Raises if that leaves no usable box."""
        numbers = (self.x, self.y, self.w, self.h)
        left, right = max(self.x, 0), min(self.x + self.w, width)
        top, bottom = max(self.y, 0), min(self.y + self.h, height)
        if not all(map(math.isfinite, numbers)):
            fault = "has a number that is not finite"
        elif self.w <= 0 or self.h <= 0:
            fault = "has no area: its width and height must be positive"
        elif max(numbers) <= 1:
            fault = "has no number above 1: boxes are in pixels, not fractions"
        elif right <= left or bottom <= top:
            fault = "lies wholly outside the image"
        else:
            return replace(self, x=left, y=top, w=right - left, h=bottom - top)
        raise InvalidInput(f"box {self} {fault} (the image is {width} x {height})")


@dataclass(frozen=True)
class Prompt:
    """One concept: a phrase, example boxes, or both. `conf` overrides the request's.

    >>> Prompt("ring", [Box(0, 0, 40, 40, positive=False)], conf=0.7).label
    'ring'
    """

    text: str = ""
    boxes: Sequence[Box] = ()
    conf: float | None = None
    exemplar: Exemplar | None = None  # boxes from another image, in place of `boxes`

    def __post_init__(self) -> None:
        text = "" if self.text is None else self.text
        if not isinstance(text, str):
            raise InvalidInput(f"a prompt's text must be a string; got {text!r}")
        if re.search("[\ud800-\udfff]", text):
            raise InvalidInput(f"the prompt {text!r} is not valid Unicode")
        given: object = () if self.boxes is None else self.boxes
        boxes = tuple(given) if isinstance(given, Iterable) else (given,)
        for box in boxes:
            if not isinstance(box, Box):
                raise InvalidInput(f"a prompt's boxes must be Box(x, y, w, h); got {box!r}")
        if self.exemplar is not None and not isinstance(self.exemplar, Exemplar):
            raise InvalidInput(f"a prompt's exemplar must be an Exemplar; got {self.exemplar!r}")
        if self.exemplar is not None and boxes:
            raise InvalidInput("a prompt has both boxes and an exemplar; give one of them")
        if self.conf is not None:
            check_conf(self.conf)
        object.__setattr__(self, "text", text.strip())
        object.__setattr__(self, "boxes", boxes)

    @property
    def label(self) -> str:
        return self.text or (self.exemplar.label if self.exemplar else "") or BOX_LABEL


PromptLike = str | Box | Exemplar | Prompt
Prompts = PromptLike | Iterable[PromptLike]


def identity(prompt: Prompt) -> tuple[object, ...]:
    """Equal for prompts that look for the same thing, whatever their thresholds."""
    return prompt.text, prompt.boxes, prompt.exemplar and prompt.exemplar.to_json()


def check_conf(conf: float) -> None:
    if not isinstance(conf, Real) or not 0 <= conf <= 1:
        raise InvalidInput(f"conf is {conf!r}; it must be a number between 0 and 1")


def as_prompts(prompts: Prompts) -> tuple[Prompt, ...]:
    """Checked prompts. A string is one phrase and is never split."""
    items = [prompts] if isinstance(prompts, str) or not isinstance(prompts, Iterable) else prompts
    result = tuple(_as_prompt(item) for item in items)
    if not result:
        raise InvalidInput("0 prompts given; give at least 1 phrase or positive box")
    for number, prompt in enumerate(result, 1):
        if prompt.text or prompt.exemplar or any(box.positive for box in prompt.boxes):
            continue
        fault = "has only negative boxes" if prompt.boxes else "is empty (0 tokens, 0 boxes)"
        raise InvalidPrompt(
            f"prompt {number} {fault}; give it text or at least 1 positive box", number
        )
    return result


def _as_prompt(item: PromptLike) -> Prompt:
    if isinstance(item, Prompt):
        return item
    if isinstance(item, Exemplar):
        return Prompt(exemplar=item)
    return Prompt(boxes=[item]) if isinstance(item, Box) else Prompt(item)


def clipped(prompts: Iterable[Prompt], width: int, height: int) -> list[Prompt]:
    """With only the parts of their boxes that lie inside the image."""
    result = []
    for number, prompt in enumerate(prompts, 1):
        try:
            boxes = [box.clipped(width, height) for box in prompt.boxes]
        except InvalidInput as error:
            raise InvalidPrompt(str(error), number) from None
        result.append(replace(prompt, boxes=boxes) if boxes else prompt)
    return result


def parse_phrases(text: str) -> list[str]:
    r"""Split at commas, dropping blanks and repeats. `\,` is a comma and `\\` a backslash."""
    pieces = re.findall(r"(?:\\[\\,]|[^,])+", text)
    phrases = (re.sub(r"\\([\\,])", r"\1", piece).strip() for piece in pieces)
    return list(dict.fromkeys(filter(None, phrases)))


def format_phrases(phrases: Iterable[str]) -> str:
    """The inverse of `parse_phrases`."""
    return ",".join(re.sub(r"([\\,])", r"\\\1", phrase) for phrase in phrases)


def read_marks(text: str) -> Iterator[tuple[str, list[float], bool]]:
    """Each `pos:1,2,...` as it stands, its numbers (none if it is unreadable) and its sign."""
    for piece in re.sub(" ?([,:]) ?", r"\1", " ".join(text.split())).replace(";", " ").split():
        sign, _, numbers = piece.rpartition(":")
        try:
            positive = {"": True, "pos": True, "neg": False}[sign.lower()]
            values = list(map(float, numbers.split(",")))
        except (KeyError, ValueError):
            positive, values = True, []
        yield piece, values, positive


def parse_boxes(texts: str | Iterable[str]) -> list[Box]:
    """Read `pos:x,y,w,h neg:x,y,w,h`. A box without a prefix is positive; `;` also parts boxes."""
    boxes = []
    for piece, values, positive in read_marks(texts if isinstance(texts, str) else ";".join(texts)):
        if len(values) != 4:
            raise InvalidInput(
                f"cannot read the box {piece[:80]!r}; write pos:x,y,w,h or neg:x,y,w,h "
                "in pixels, with spaces between boxes"
            )
        x, y, w, h = values
        boxes.append(Box(x, y, w, h, positive))
    return boxes


def parse_prompts(
    phrases: Iterable[str], boxes: Iterable[str] = (), exemplars: Iterable[Exemplar] = ()
) -> tuple[Prompt, ...]:
    """From `--prompt` and `--boxes` values. Each phrase gets every box; the exemplars come last.

    >>> [(p.text, len(p.boxes)) for p in parse_prompts(["cat,dog"], ["neg:0,0,9,9"])]
    [('cat', 1), ('dog', 1)]
    """
    examples = parse_boxes(boxes)
    texts = all_phrases(phrases) or [""] * bool(examples)
    return as_prompts([*(Prompt(text, examples) for text in texts), *exemplars])


def all_phrases(values: Iterable[str] | None) -> list[str]:
    """Those of any number of `--prompt` values, each once."""
    values = [values] if isinstance(values, str) else values or ()
    return list(dict.fromkeys(phrase for text in values for phrase in parse_phrases(text)))
