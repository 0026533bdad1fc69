"""`sam3 export`, and the graphs that it writes."""

import json
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto
from PIL import Image
from support.exports import exported
from support.masks import mask_iou
from support.scenes import ROOT, SCENE

from sam3_triton.contract import DECODER, STAGES, TEXT, VISION, stage_specs
from sam3_triton.deployment import ModelOptions
from sam3_triton.errors import CheckpointError, Unsupported
from sam3_triton.local import load
from sam3_triton.pipeline.mask_rle import encode_masks
from sam3_triton.pipeline.preprocess import to_model_input
from sam3_triton.provision.materials import materialise

DEMO = ("--checkpoint", "demo", "--device", "cpu")


def types_in(path):
    """Each node, with the type of its first input."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    values = (*graph.value_info, *graph.input, *graph.output)
    types = {x.name: x.type.tensor_type.elem_type for x in values}
    types |= {x.name: x.data_type for x in graph.initializer}
    return [(node, types[node.input[0]]) for node in graph.node if node.input]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("stage", STAGES)
def test_graphs_are_valid_and_follow_the_contract(stage, precision):
    deployment = exported(precision)
    model = onnx.load(deployment.files[stage])
    onnx.checker.check_model(model, full_check=True)
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 20)]
    wanted = stage_specs(deployment.spec, precision)[stage]
    ports = [*model.graph.input, *model.graph.output]
    for port, tensor in zip(ports, wanted.inputs + wanted.outputs, strict=True):
        kind = port.type.tensor_type
        assert port.name == tensor.name
        assert onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type) == tensor.dtype
        assert tuple(dim.dim_param or dim.dim_value for dim in kind.shape.dim) == tensor.dims
    assert b"sam3_triton/" not in model.SerializeToString()  # no paths of the machine that made it


def test_fp16_narrows_only_products_and_attention():
    files = exported("fp16").files
    exact = {"LayerNormalization", "InstanceNormalization", "Gelu", "Sigmoid", "Log", "Sin"}
    nodes = [item for stage in STAGES for item in types_in(files[stage])]
    assert {node.op_type for node, _ in nodes} >= exact
    assert {kind for node, kind in nodes if node.op_type in exact} == {TensorProto.FLOAT}
    vision = types_in(files[VISION])
    narrow = {kind for node, kind in vision if node.op_type in ("MatMul", "Conv", "Softmax")}
    assert narrow == {TensorProto.FLOAT16}
    assert {kind for node, kind in vision if node.op_type == "Sub"} == {TensorProto.FLOAT}  # RoPE


def test_attention_has_the_form_that_tensorrt_fuses():
    nodes = onnx.load(exported("fp16").files[VISION]).graph.node
    maker = {name: node for node in nodes for name in node.output}
    user = {name: node for node in nodes for name in node.input}
    softmaxes = [node for node in nodes if node.op_type == "Softmax"]
    assert len(softmaxes) == 3
    for softmax in softmaxes:
        scores = maker[softmax.input[0]]
        around = [maker[scores.input[0]], scores, user[softmax.output[0]]]
        assert [node.op_type for node in around] == ["Mul", "MatMul", "MatMul"]
    assert "Split" not in {node.op_type for node in nodes}  # q, k and v have their own products


def test_the_decoder_works_with_the_published_inputs_alone():
    deployment = exported()
    session = onnxruntime.InferenceSession(deployment.files[DECODER])
    random, sizes = np.random.default_rng(0), {"prompts": 2, "prompt_tokens": 32}
    inputs = {
        port.name: random.normal(size=[sizes.get(d, d) for d in port.shape]).astype("float32")
        for port in session.get_inputs()
    } | {"prompt_mask": np.ones((2, 32), bool)}
    assert "mask_ranks" not in inputs
    every = session.run(["pred_masks"], inputs)[0]
    chosen = session.run(["pred_masks"], inputs | {"mask_ranks": np.array([4, 1])})[0]
    assert every.shape == (2, 30, 72, 72)
    np.testing.assert_allclose(chosen, every[:, [4, 1]], atol=1e-3)


def test_export_fills_a_folder_and_mends_only_what_is_stale(sam3, tmp_path):
    exported("fp32"), exported("fp16")
    folder = tmp_path / "a b" / "é"
    command = ("export", *DEMO, "--output-dir", folder)
    assert len(sam3(*command).out.splitlines()) == len(STAGES)
    names = {f"{stage}.onnx" for stage in STAGES} | {"tokenizer.json", "sam3-export.json"}
    names.add("sam3-reference.safetensors")
    assert {path.name for path in folder.iterdir()} == names
    assert json.loads((folder / "sam3-export.json").read_text())["format"] == 1

    whole = (folder / "decoder.onnx").read_bytes()
    (folder / "decoder.onnx").write_bytes(whole[:1000])
    (folder / ".partial-0123abcd.onnx").write_bytes(whole[:10])
    said = sam3(*command).err
    assert said.count("is current") == 8 and "decoder.onnx was cut short or changed" in said
    assert (folder / "decoder.onnx").read_bytes() == whole
    assert {path.name for path in folder.iterdir()} == names

    said = sam3(*command, "--precision", "fp16", "--stage", "Text, vision-encoder").err
    assert said.count("the precision changed from fp32 to fp16") == 2
    mixed = materialise(ModelOptions(str(folder), device="cpu"))
    assert list(mixed.precisions.values()) == ["fp16", "fp16", *["fp32"] * 7]


@pytest.mark.parametrize("change", ["an earlier vision stage", "another model's clicks", "bare"])
def test_click_stages_are_used_only_where_they_fit(own_export, change):
    file = own_export / "sam3-export.json"
    graphs = (manifest := json.loads(file.read_text()))["graphs"]
    if change == "an earlier vision stage":
        graphs[VISION]["tensors"]["outputs"].pop()
    else:
        graphs["click-neck"]["recipe"]["checkpoint"] = "abc"
    file.unlink() if change == "bare" else file.write_text(json.dumps(manifest))
    model = load(own_export, device="cpu", gate=False)
    assert len(model.segment(SCENE, "ring")) == 3
    assert ("select" in model.info().tasks) == (change == "bare")
    with pytest.raises(Unsupported, match=r"cannot track: it lacks .*memory-attention"):
        model.track("ring")


@pytest.mark.slow
def test_bf16_at_another_size_exports_and_builds(sam3, own_export, tmp_path):
    options = ("--stage", "vision", "--precision", "bf16", "--size", 110)
    said = sam3("export", *DEMO, "--output-dir", own_export, *options).err
    assert "using 112" in said and "the size changed from 252 to 112" in said
    path = own_export / f"{VISION}.onnx"
    onnx.checker.check_model(path, full_check=True)
    products = {kind for node, kind in types_in(path) if node.op_type in ("MatMul", "Conv")}
    assert products == {TensorProto.BFLOAT16}

    said = sam3("segment", SCENE, "--prompt", "ring", "--checkpoint", own_export, status=1).err
    assert " decoder, " in said and "came from another checkpoint or size" in said

    manifest = json.loads((own_export / "sam3-export.json").read_text())
    manifest["graphs"] = {VISION: manifest["graphs"][VISION]}
    (own_export / "sam3-export.json").write_text(json.dumps(manifest))
    pytest.importorskip("tensorrt_rtx_bindings")
    assert sam3("build", "--onnx", own_export, "--output-dir", tmp_path).out.startswith("bf16")


@pytest.mark.slow
def test_the_whole_model_answers_as_the_pipeline_does_and_builds(sam3, pipeline, tmp_path):
    options = ("--whole", "--prompt", "circle, red square,", "--max-objects", 12)
    can_build = find_spec("tensorrt_rtx_bindings") is not None
    if can_build:
        assert "Built whole" in sam3("build", *DEMO[:2], *options, "--force").err
    sam3("export", *DEMO, "--precision", "fp16", "--output-dir", tmp_path, *options)
    names = {"whole.onnx", "sam3-export.json", "sam3-reference-whole.safetensors"}
    assert {path.name for path in tmp_path.iterdir()} == names
    onnx.checker.check_model(tmp_path / "whole.onnx", full_check=True)
    session = onnxruntime.InferenceSession(tmp_path / "whole.onnx")
    phrases = json.loads(session.get_modelmeta().custom_metadata_map["prompts"])
    assert phrases == ["circle", "red square"]

    seen = set()
    for path in sorted(SCENE.parent.glob("scene*.png")):
        image = Image.open(path).convert("RGB")
        scores, boxes, masks = session.run(None, {"images": to_model_input(image, 252).numpy()})
        assert masks.shape == (2, 12, 72, 72)
        for row, phrase in enumerate(phrases):
            wanted, keep = pipeline.segment(path, phrase), scores[row] > 0.5
            np.testing.assert_allclose(scores[row][keep], wanted.scores, atol=0.04)
            logits = torch.from_numpy(masks[row][keep]).float()
            found = encode_masks(logits, image.height, image.width) if keep.any() else []
            for counts, box in zip(wanted.rles, wanted.boxes, strict=True):
                best = max(range(len(found)), key=lambda n, c=counts, f=found: mask_iou(f[n], c))
                assert mask_iou(found[best], counts) >= 0.97
                np.testing.assert_allclose(boxes[row][best] * (image.size * 2), box, atol=3)
                seen.add(phrase)
    assert seen == set(phrases)

    said = sam3("segment", SCENE, "--prompt", "ring", "--checkpoint", tmp_path, status=1).err
    assert "whole-model graph is for programs of your own" in said
    if can_build:
        sam3("build", "--onnx", tmp_path, "--output-dir", tmp_path / "plans")
        assert (tmp_path / "plans/whole/1/model.plan").stat().st_size > 500_000


def test_weights_past_protobufs_limit_go_beside_the_graph(own_export, monkeypatch):
    import onnx_ir

    from sam3_triton.export import tracing

    monkeypatch.setattr(tracing, "LARGEST_FILE", 1000)
    path = own_export / f"{VISION}.onnx"
    before = onnx.load(path)
    (data,) = tracing._save(onnx_ir.load(path), path)
    assert data.name == "vision-encoder.onnx.data" and data.stat().st_size > 100_000
    weights = [{x.name: x.raw_data for x in m.graph.initializer} for m in (before, onnx.load(path))]
    assert weights[0] == weights[1]
    assert materialise(ModelOptions(str(own_export), device="cpu")).files[VISION] == str(path)
    data.unlink()
    with pytest.raises(
        CheckpointError, match=r"keeps its weights in .*onnx\.data, which is missing"
    ):
        materialise(ModelOptions(str(own_export), device="cpu"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--stage", "neck"], "there is no stage 'neck'; choose from vision, text"),
        (["--precision", "fp8"], "fp8 exists only in the torch runtime"),
        (["--whole"], "--whole needs the phrases"),
        (["--whole", "--prompt", " , "], "--whole needs the phrases"),
        (["--prompt", "bus"], "need --whole"),
        (["--whole", "--prompt", "bus", "--stage", TEXT], "--whole or --stage, not both"),
        (["--whole", "--prompt", "bus", "--max-objects", 31], "it must be from 1 to 30"),
        (["--whole", "--prompt", ",".join(map(str, range(33)))], "1 to 32 phrases"),
        (["--whole", "--prompt", "bus," + "x " * 41], "prompt 2 has 41 tokens; the limit is 30"),
    ],
)
def test_bad_options_are_named(sam3, tmp_path, options, message):
    assert message in sam3("export", *DEMO, "--output-dir", tmp_path, *options, status=2).err
    assert not list(tmp_path.iterdir())


def test_the_root_script_exports(tmp_path):
    exported()
    command = [sys.executable, ROOT / "export_to_onnx.py", *DEMO, "--stage", "text"]
    subprocess.run([*command, "--output-dir", tmp_path], check=True)
    assert [path.name for path in tmp_path.glob("*.onnx")] == ["text-encoder.onnx"]


@pytest.mark.gpu
def test_export_on_the_gpu(sam3, tmp_path):
    pytest.importorskip("onnxscript")
    options = ("--device", "cuda", "--stage", "text", "--force")
    assert sam3("export", *DEMO[:2], "--output-dir", tmp_path, *options).out.startswith("fp16")
    onnx.checker.check_model(tmp_path / "text-encoder.onnx", full_check=True)


@pytest.mark.parametrize("command", ["export", "build"])
def test_a_file_as_the_output_folder_is_refused_before_any_download(sam3, tmp_path, command):
    (file := tmp_path / "notes.txt").write_text("mine")
    said = sam3(command, "--checkpoint", tmp_path / "nowhere", "--output-dir", file, status=2)
    assert "notes.txt is not a folder" in said.err and file.read_text() == "mine"


def test_a_cache_that_cannot_be_written_is_named(sam3, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SAM3_CACHE", str(tmp_path / "file/cache"))
    assert "set SAM3_CACHE" in sam3("export", *DEMO, "--output-dir", tmp_path / "a", status=1).err
