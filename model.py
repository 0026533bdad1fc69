"""The stage modules by name. As a script, runs the detector's one by one in PyTorch.

python model.py src/sam3_triton/demo/sample.png --prompt circle --checkpoint demo
"""

import argparse
import sys

import torch
from torch import Tensor

import utils
from call_triton_models import segment
from sam3_triton import Sam3Error
from sam3_triton.cli.terminal import escape_lines
from sam3_triton.contract import DETECTOR, stage_specs
from sam3_triton.deployment import DEFAULT_CHECKPOINT
from sam3_triton.network.checkpoint import Checkpoint
from sam3_triton.network.decoder import Decoder
from sam3_triton.network.geometry import GeometryEncoder
from sam3_triton.network.stages import STAGE_MODULES, load_stages
from sam3_triton.network.text import TextEncoder
from sam3_triton.network.vision import VisionEncoder
from sam3_triton.pipeline.tokenizer import Tokenizer
from sam3_triton.prompts import check_conf, parse_prompts

__all__ = [
    "STAGE_MODULES",
    "Checkpoint",
    "Decoder",
    "GeometryEncoder",
    "TextEncoder",
    "VisionEncoder",
    "load_stages",
]


class Stages:
    """The modules, called as call_triton_models.py calls the stage models."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.spec = checkpoint.spec
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.modules = load_stages(checkpoint, DETECTOR, self.device)

    @torch.no_grad()
    def run(self, stage: str, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        outputs = self.modules[stage](**{name: x.to(self.device) for name, x in inputs.items()})
        names = stage_specs(self.spec)[stage].output_names
        return {name: tensor.cpu() for name, tensor in zip(names, outputs, strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description="Run the detector in PyTorch; print JSON.")
    parser.add_argument("image")
    parser.add_argument("--prompt", action="append", default=[], help="phrases, with commas")
    parser.add_argument("--boxes", action="append", default=[], help="pos:x,y,w,h neg:x,y,w,h")
    parser.add_argument("--group-similar", action="store_true", help="find all like the boxes")
    parser.add_argument("--conf", type=float, default=0.5)
    parser.add_argument("--checkpoint", default=DEFAULT_CHECKPOINT)
    parser.add_argument("--size", type=int)
    given = parser.parse_args()
    check_conf(given.conf)
    prompts = parse_prompts(given.prompt, given.boxes)
    checkpoint = Checkpoint.open(given.checkpoint, given.size)
    tokenizer = Tokenizer(checkpoint.tokenizer_file, checkpoint.spec.text_length)
    image = utils.load_image(given.image)
    found = segment(Stages(checkpoint), tokenizer, image, prompts, given.conf, given.group_similar)
    print(found.to_json())


if __name__ == "__main__":
    try:
        main()
    except Sam3Error as error:
        sys.exit(f"Error: {escape_lines(str(error))}")
