"""The stage models, called one by one. The server must run TensorRT, or with --split:

    python call_triton_models.py street.jpg --prompt "person,bus" --output marked.jpg
    python call_triton_models.py street.jpg --object "88,93 neg:40,50"

This shows what passes between the stages. call_triton_pipeline.py is much faster.
"""

import argparse
import sys
from pathlib import Path

import torch
from PIL import Image

import utils
from sam3_triton import Client, Detections, InvalidInput, Prompt, Sam3Error, outputs, selection
from sam3_triton.cli import terminal
from sam3_triton.cli.results import print_detections
from sam3_triton.hints import Hints, parse_objects, within
from sam3_triton.pipeline.select import as_detections, point_tensors, read_masks
from sam3_triton.pipeline.tokenizer import Tokenizer
from sam3_triton.prompts import check_conf, parse_prompts
from sam3_triton.runners.grpc import GrpcRunner


def segment(
    stages: GrpcRunner,
    tokenizer: Tokenizer,
    image: Image.Image,
    prompts: tuple[Prompt, ...],
    conf: float,
    group_similar: bool,
) -> Detections:
    pyramid = stages.run("vision-encoder", utils.preprocess_image(image, stages.spec))
    coarsest = {name: pyramid[name] for name in ("fpn_feat_2", "fpn_pos_2")}
    groups, answers = selection.separate(prompts, group_similar), []
    for prompt in (part for group in groups for part in group):
        text = stages.run("text-encoder", utils.preprocess_text(prompt, tokenizer))
        boxes = stages.run("geometry-encoder", utils.preprocess_boxes(prompt, image) | coarsest)
        tokens = {
            "prompt_features": torch.cat([text["text_features"], boxes["geometry_features"]], 1),
            "prompt_mask": torch.cat([text["text_mask"], boxes["geometry_mask"]], 1),
        }
        decoded = stages.run("decoder", pyramid | tokens)
        answers.append(utils.postprocess(decoded, prompt, image, conf, group_similar))
    return selection.rejoin(utils.merge(answers), groups)


def select(
    stages: GrpcRunner, image: Image.Image, objects: tuple[Hints, ...], alternatives: bool
) -> Detections:
    objects, pixels = (
        tuple(within(objects, *image.size)),
        utils.preprocess_image(image, stages.spec),
    )
    backbone = stages.run("vision-encoder", pixels, ["backbone_features"])
    features = stages.run("click-neck", backbone)  # these serve any number of clicks
    found = []
    for hints in objects:
        decoded = stages.run("click-decoder", features | point_tensors([hints], *image.size))
        found += read_masks(decoded, [hints], image.size, alternatives)
    return as_detections(image.size, len(objects), found)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("image", type=Path)
    parser.add_argument("--prompt", action="append", default=[], help="phrases, with commas")
    parser.add_argument("--boxes", action="append", default=[], help="pos:x,y,w,h neg:x,y,w,h")
    parser.add_argument("--group-similar", action="store_true", help="find all like the boxes")
    parser.add_argument("--conf", type=float, default=0.5)
    parser.add_argument("--object", action="append", default=[], help="x,y neg:x,y x,y,w,h")
    parser.add_argument("--alternatives", action="store_true", help="three masks for each object")
    parser.add_argument("--url", default="localhost:8001")
    parser.add_argument("--checkpoint", help="where the tokenizer is; by default, the server's")
    parser.add_argument("--output", type=Path, help="draw the result into this picture")
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args(arguments)

    check_conf(given.conf)
    if given.output:
        outputs.check_output(given.output, [given.image], outputs.PICTURE_SUFFIXES)
    if given.object and (given.prompt or given.boxes):
        raise InvalidInput("give --object, or --prompt and --boxes, not both")
    objects = parse_objects(given.object) if given.object else ()
    prompts = () if objects else parse_prompts(given.prompt, given.boxes)
    image = utils.load_image(given.image)
    with Client(given.url) as client, GrpcRunner(given.url) as stages:
        if not objects:
            file = utils.find_tokenizer(given.checkpoint or client.info().checkpoint)
            tokenizer = Tokenizer(file, stages.spec.text_length)
            found = segment(stages, tokenizer, image, prompts, given.conf, given.group_similar)
        elif "select" in client.info().tasks:
            found = select(stages, image, objects, given.alternatives)
        else:
            raise InvalidInput("this model cannot select: it lacks click-neck and click-decoder")
    if given.json:
        print(found.to_json())
    else:
        print_detections(found)
    if given.output:
        outputs.save_picture(utils.draw(image, found), given.output)


if __name__ == "__main__":
    terminal.set_up()
    try:
        main()
    except (Sam3Error, OSError) as error:
        sys.exit(f"Error: {terminal.escape(error)}")
