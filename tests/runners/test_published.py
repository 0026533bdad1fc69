"""ONNX files that others made, with the tensors that they publish."""

import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from support.exports import published_folder
from support.masks import mask_iou
from support.scenes import CASES, SCENE, SCENES, ask
from support.servers import serve

from sam3_triton import Client
from sam3_triton.artifacts.configs import stage_config
from sam3_triton.contract import DECODER, DETECTOR, GEOMETRY, TEXT, VISION
from sam3_triton.deployment import ModelOptions
from sam3_triton.errors import CheckpointError, InvalidInput
from sam3_triton.local import load
from sam3_triton.pipeline.preprocess import to_model_input
from sam3_triton.pipeline.tokenizer import Tokenizer
from sam3_triton.provision.materials import materialise
from sam3_triton.runners import open_runner


@pytest.fixture(scope="module")
def direct():
    """A case's scores from the files in plain ONNX Runtime, best first, with no runner of ours."""
    folder = published_folder()
    sessions = {stage: onnxruntime.InferenceSession(folder / f"{stage}.onnx") for stage in DETECTOR}
    tokenizer = Tokenizer(folder / "tokenizer.json", 32)

    def scores(case):
        image = Image.open(SCENES / case["image"]).convert("RGB")
        ids, mask = tokenizer.encode([case["text"] or "visual"])
        boxes = np.array(case["boxes"] or [[0, 0, 0, 0, -10]], float)
        centred = np.hstack([boxes[:, :2] + boxes[:, 2:4] / 2, boxes[:, 2:4]]) / (image.size * 2)
        known = {
            "images": to_model_input(image, 252).half().numpy(),
            "input_ids": ids.numpy(),
            "attention_mask": mask.numpy(),
            "input_boxes": centred[None].astype("float16"),
            "input_boxes_labels": boxes[None, :, 4].astype("int64"),
        }
        for stage, session in sessions.items():
            for part in ("features", "mask") * (stage == DECODER):
                parts = [known[f"text_{part}"], known[f"geometry_{part}"]]
                known[f"prompt_{part}"] = np.concatenate(parts, 1)
            outputs = session.run(None, {x.name: known[x.name] for x in session.get_inputs()})
            known |= zip([x.name for x in session.get_outputs()], outputs, strict=True)
        logits, presence = (
            torch.tensor(known[f"{x}_logits"]).float() for x in ("pred", "presence")
        )
        return (logits.sigmoid() * presence.sigmoid())[0].sort(descending=True).values.numpy()

    return scores


def test_types_and_sizes_come_from_the_files():
    deployment = materialise(ModelOptions(str(published_folder()), device="cpu"))
    assert (deployment.runtime, deployment.published, deployment.weights) == ("onnx", True, "")
    assert deployment.precision == "fp16"
    spec = deployment.spec
    assert (spec.image_size, spec.grid, spec.width, spec.queries) == (252, 18, 64, 30)
    graph = onnx.load(deployment.files[DECODER]).graph
    assert {port.type.tensor_type.shape.dim[0].dim_param for port in graph.input} == {"batch"}
    assert (len(graph.input), len(graph.output)) == (6, 4)


@pytest.mark.slow
def test_triton_serves_them_correctly(direct):
    flags = ("--checkpoint", str(published_folder()), "--device", "cpu", "--no-gate")
    with serve(*flags) as server, Client(server.grpc) as client:
        for case in CASES:
            found, scores = ask(client, case), direct(case)
            # Scores are held to the files' own: a decoder that is FP16 throughout has drifted.
            np.testing.assert_allclose(found.scores, scores[scores > 0.5], atol=2e-3)
            assert len(found) == len(case["detections"])
            for wanted in case["detections"]:
                overlaps = [mask_iou(counts, wanted["mask"]["counts"]) for counts in found.rles]
                assert max(overlaps) >= 0.97
                box = found.boxes[np.argmax(overlaps)]
                np.testing.assert_allclose(box, wanted["box"], atol=0.01 * found.width)
        with pytest.raises(InvalidInput, match="semantic"):
            client.segment(SCENE, "circle", semantic=True)


def test_many_prompts_give_what_each_gives_alone():
    model = load(str(published_folder()), device="cpu", gate=False)
    phrases = ["circle", "person", "square", "triangle", "ring"]
    together = model.segment(SCENE, phrases)
    alone = [model.segment(SCENE, phrase) for phrase in phrases]
    assert len(together) > 2
    assert sorted(together.rles) == sorted(counts for found in alone for counts in found.rles)
    assert sorted(model.segment(SCENE, phrases, masks=False).labels) == sorted(together.labels)


def with_fixed_axis(tmp_path, stage, axis, size, names=None):
    folder = shutil.copytree(published_folder(), tmp_path / "published")
    model = onnx.load(folder / f"{stage}.onnx")
    for port in model.graph.input:
        if names is None or port.name in names:
            port.type.tensor_type.shape.dim[axis].dim_value = size
    onnx.save(model, folder / f"{stage}.onnx")
    return ModelOptions(str(folder), device="cpu")


def test_a_batch_axis_fixed_at_one_works(tmp_path):
    deployment = materialise(with_fixed_axis(tmp_path, VISION, 0, 1))
    features = open_runner(deployment, [VISION]).run(VISION, {"images": torch.rand(3, 3, 252, 252)})
    assert features["fpn_feat_2"].shape == (3, 64, 18, 18)
    config = stage_config(deployment, VISION)
    assert (config.max_batch_size, config.input[0].dims) == (0, [1, 3, 252, 252])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ((GEOMETRY, 1, 3, ["input_boxes"]), r"input_boxes is float16 \[batch, 3, 4\]; it must be"),
        ((GEOMETRY, 2, 24, ["fpn_feat_2"]), r"it must be float16 \[images, 64, 18, 18\]"),
        ((TEXT, 0, 2), r"input_ids is int64 \[2, 32\]"),
    ],
)
def test_files_that_do_not_fit_are_named(tmp_path, change, message):
    with pytest.raises(CheckpointError, match=message):
        materialise(with_fixed_axis(tmp_path, *change))
