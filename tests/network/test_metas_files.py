"""Meta's layouts: the mapping, and what each kind of file serves."""

import json
import os

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support.checkpoints import (
    CLICK,
    as_trainer,
    assert_detects_alike,
    beside_demo,
    demo_as_metas,
    image_model,
    metas_tensors,
    opened,
    tensors_of,
)
from support.commands import sam3
from support.scenes import SCENE, SCENES

from sam3_triton.errors import Unsupported
from sam3_triton.host.cache import unused_builds
from sam3_triton.network.checkpoint import Checkpoint
from sam3_triton.network.conversion import writer
from sam3_triton.network.conversion.naming import plain_name
from sam3_triton.network.conversion.places import places
from sam3_triton.network.sources import WeightFiles
from sam3_triton.network.stages import STAGE_MODULES
from sam3_triton.network.weights import Weights


def hollow(path, shapes):
    """Full-size tensors that take no room."""
    zero = torch.zeros(())
    torch.save({name: zero.expand(shape) for name, shape in shapes.items()}, path)
    return writer.Stack([WeightFiles.at(path)])


@pytest.mark.parametrize("version", ["3", "3.1"])
def test_every_tensor_of_metas_goes_where_the_list_says(version, tmp_path):
    listed = metas_tensors(version)
    stack = hollow(tmp_path / "sam3.pt", {name: shape for name, (shape, _) in listed.items()})
    assert ("video tracker" in stack.parts()) == (version == "3")
    assert {"mask head", "click decoder"} < stack.parts()
    assert stack.config.backbone.layer_norm_eps == 1e-5
    assert stack.config.clicks.iou_prediction_use_sigmoid == (version == "3")
    first = {}
    for place in places(stack.config, version == "3.1"):
        for source in place.sources:
            first.setdefault(source, place.name)
    wanted = {plain_name(x): to.replace("?", "q") for x, (_, to) in listed.items() if to}
    assert first == wanted


def test_the_table_has_exactly_what_the_stages_read():
    config, read = Checkpoint.open("demo").config, {}

    def note(name, shape):
        read[name] = shape
        return torch.zeros(shape)

    for module in STAGE_MODULES.values():
        module(config, Weights(note, torch.device("cpu"), torch.float32))
    assert {place.name: place.shape for place in places(config)} == read


def test_a_model_that_was_trained_at_another_size_keeps_it(tmp_path):
    shapes = {x: shape for x, (shape, _) in metas_tensors().items()}
    assert hollow(tmp_path / "a.pt", shapes).config.backbone.image_size == 1008
    shapes |= {x: (48 * 48, 32) for x, shape in shapes.items() if shape == (72 * 72, 32)}
    assert hollow(tmp_path / "b.pt", shapes).config.backbone.image_size == 672


def test_sam3_pt_gives_the_demos_answers(pipeline, tmp_path):
    path = beside_demo(tmp_path / "a b+c", demo_as_metas(), "sam3.pt")
    model = opened(path)
    assert (model.info().checkpoint, model.info().tasks) == ("sam3.pt", pipeline.info().tasks)
    assert_detects_alike(model, pipeline)
    assert model.select(SCENE, CLICK).rles == pipeline.select(SCENE, CLICK).rles
    ours, demos = tensors_of(path), tensors_of("demo")
    assert all(torch.equal(tensor, demos[name]) for name, tensor in ours.items())
    assert Checkpoint.open(path.parent).folder == Checkpoint.open(path).folder


def renamed(detector, tracker):
    names = {"detector": detector, "tracker": tracker}
    pairs = ((x.partition("."), tensor) for x, tensor in demo_as_metas().items())
    return {names[owner] + name: tensor for (owner, _, name), tensor in pairs}


def old_format(content, path):
    torch.save(content, path, _use_new_zipfile_serialization=False)


@pytest.mark.parametrize(
    ("detector", "tracker", "key", "save"),
    [
        ("detector.", "tracker.", None, save_file),
        ("module.detector._orig_mod.", "module.tracker.", "model", old_format),
        ("model.sam3_model.", "model.sam2_predictor.model.", "state_dict", torch.save),
        ("", "inst_interactive_predictor.model.", "model", torch.save),
    ],
)
def test_the_same_weights_are_the_same_model_however_saved(detector, tracker, key, save, tmp_path):
    state = renamed(detector, tracker)
    path = beside_demo(tmp_path, {key: state} if key else state, "weights", save)
    plain = beside_demo(tmp_path, demo_as_metas())
    assert Checkpoint.open(path).spec.fingerprint == Checkpoint.open(plain).spec.fingerprint


def test_a_trainers_file_detects_and_says_that_it_cannot_select(pipeline, tmp_path):
    model = opened(beside_demo(tmp_path, as_trainer(image_model(demo_as_metas()))))
    assert (model.info().tasks, model.info().masks) == (("detect",), True)
    assert_detects_alike(model, pipeline)
    with pytest.raises(Unsupported, match="cannot select"):
        model.select(SCENE, CLICK)


@pytest.fixture(scope="module")
def boxes_only(tmp_path_factory):
    """As Meta's own training configurations have it."""
    state = image_model(demo_as_metas(), ("sam2_convs", "segmentation_head"))
    return beside_demo(tmp_path_factory.mktemp("boxes"), as_trainer(state))


def test_a_model_without_a_mask_head_gives_boxes_and_never_a_mask(pipeline, boxes_only):
    model = opened(boxes_only)
    model.warm_up()
    assert (model.info().tasks, model.info().masks) == (("detect",), False)
    assert_detects_alike(model, pipeline, masks=False)
    unmasked = {"masks": False}
    for options in ({}, *(unmasked | x for x in ({"semantic": True}, {"one_label": True}))):
        with pytest.raises(Unsupported, match=r"no mask head.*masks=False"):
            model.segment(SCENE, ["circle", "ring"], **options)


def test_the_commands_serve_and_measure_its_boxes(boxes_only, monkeypatch):
    monkeypatch.setattr("sam3_triton.provision.prepare.needs_gate", lambda _: False)  # for time
    own = (f"--checkpoint={boxes_only}", "--device=cpu", "--json")
    found = json.loads(sam3("segment", SCENE, "--prompt=circle", *own).out)["detections"]
    assert found and "mask" not in found[0]
    asked = ("evaluate", SCENES / "truth.json", "--prompt=circle")
    ours, demos = (json.loads(sam3(*asked, *own, *x).out) for x in ([], ["--checkpoint=demo"]))
    assert ours["overall"]["box_ap"] == demos["overall"]["box_ap"] > 0.5
    assert ours["overall"]["mask_ap"] is None


def test_a_base_gives_what_a_fine_tune_lacks(pipeline, tmp_path, boxes_only, said):
    model = opened(f"demo+{boxes_only}")
    assert (model.info().checkpoint, model.info().masks) == ("demo+checkpoint.pt", True)
    assert model.info().tasks == pipeline.info().tasks
    assert_detects_alike(model, pipeline)
    assert "suit it less well" not in said.text  # its backbone was frozen
    name, bias = next(x for x in demo_as_metas().items() if x[0].endswith("attn.qkv.bias"))
    torch.save({name: bias + 1}, tmp_path / "trained.pt")
    tensors_of(f"demo+{tmp_path / 'trained.pt'}")
    assert "mask head" in said.text and "suit it less well" in said.text

    torch.save({"dot_prod_scoring.hs_proj.bias": torch.ones(64)}, tmp_path / "head.pt")
    ours, demos = tensors_of(f"demo+{tmp_path / 'head.pt'}"), tensors_of("demo")
    changed = [name for name in ours if not torch.equal(ours[name].half(), demos[name])]
    assert changed == ["dot_product_scoring.query_proj.bias"]


def test_sam_3_1_detects_and_selects_with_no_sigmoid(pipeline, tmp_path, said):
    metas = demo_as_metas("3.1")
    judge = "tracker.model.interactive_sam_mask_decoder.iou_prediction_head.layers.2."
    metas[f"{judge}weight"].zero_()
    metas[f"{judge}bias"] = torch.tensor([0.0, 0.25, 1.25, 1.5])
    model = opened(beside_demo(tmp_path, metas, "sam3.1_multiplex.pt"))
    assert model.info().tasks == ("detect", "select")
    assert "multiplex video tracker is not run: videos use the box tracker" in said.text
    assert_detects_alike(model, pipeline)
    found, demos = (x.select(SCENE, CLICK, alternatives=True) for x in (model, pipeline))
    assert sorted(found.rles) == sorted(demos.rles)
    np.testing.assert_array_equal(found.scores, [1, 1, 0.25])


def test_it_is_converted_once_and_again_when_it_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("SAM3_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(writer, "SHARD_BYTES", 1 << 19)
    metas = demo_as_metas()
    first = Checkpoint.open(path := beside_demo(tmp_path, metas))
    sizes = [file.stat().st_size for file in first.weight_files]
    assert len(sizes) > 2 and max(sizes) < 1.5 * (1 << 19)
    with monkeypatch.context() as patch:
        patch.delattr(writer, "write")
        assert Checkpoint.open(path).folder == first.folder
    metas["detector.dot_prod_scoring.hs_proj.bias"][0] += 1
    torch.save(metas, path)
    assert Checkpoint.open(path).spec.fingerprint != first.spec.fingerprint

    idle = first.folder.with_name("0" * 16)
    idle.mkdir()
    os.utime(idle, (0, 0))
    assert list(unused_builds(1)) == [idle]
