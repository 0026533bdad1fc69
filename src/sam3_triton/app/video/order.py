"""What a visitor asks of a clip, and the `sam3 video` command that does the same."""

import shlex
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, Literal

from sam3_triton.cutouts import safe_stem
from sam3_triton.hints import Hints, parse_objects
from sam3_triton.prompts import format_phrases, parse_phrases
from sam3_triton.workflows.video import Sampling

_ENDINGS = {"mark": "marked", "blur": "blurred", "fill": "filled"}


@dataclass(frozen=True)
class Order:
    phrases: str = ""
    objects: tuple[str, ...] = ()  # each as `--object` takes it
    at: int = 0
    conf: float = 0.5
    effect: Literal["mark", "blur", "fill"] = "mark"
    stride: int = 1
    sound: bool = True

    @property
    def hints(self) -> tuple[Hints, ...]:
        return parse_objects(self.objects) if self.objects else ()

    @property
    def asked(self) -> dict[str, Any]:
        """The arguments that a plan and a run share."""
        return {
            "prompts": parse_phrases(self.phrases),
            "sampling": Sampling(self.stride),
            "objects": self.hints,
            "at": self.at if self.objects else 0,
            "conf": self.conf,
        }

    def file_names(self, clip_name: str, whole: bool = True) -> dict[str, str]:
        stem, mark = safe_stem(PurePosixPath(clip_name).stem), "" if whole else ".partial"
        return {
            "output": f"{stem}-{_ENDINGS[self.effect]}{mark}.mp4",
            "jsonl": f"{stem}-tracks{mark}.jsonl",
            "mot": f"{stem}-mot{mark}.txt",
        }

    def command(self, clip_name: str, url: str) -> str:
        source = f"./{clip_name}" if clip_name.startswith("-") else clip_name
        phrases = format_phrases(parse_phrases(self.phrases))
        lines = [
            ["sam3", "video", source],
            ["--url", url],
            ["--prompt", phrases] * bool(phrases),
            *(["--object", " ".join(map(str, hints))] for hints in self.hints),
            ["--at", str(self.at)] * bool(self.objects and self.at),
            ["--conf", repr(self.conf)],
            ["--stride", str(self.stride)] * (self.stride != 1),
            [f"--{self.effect}"] * (self.effect != "mark"),
            ["--no-audio"] * (not self.sound),
            *([f"--{flag}", name] for flag, name in self.file_names(clip_name).items()),
        ]
        return " \\\n  ".join(shlex.join(line) for line in lines if line)
