"""Generated configs, read back with Triton's schema and held against their graphs."""

import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import product

import onnx
import pytest
from google.protobuf import text_format
from support.exports import assert_config_fits, exported, published_folder
from support.scenes import ROOT
from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelInstanceGroup

from sam3_triton.artifacts.configs import onnx_config, stage_config, to_text
from sam3_triton.contract import DECODER, DETECTOR, STAGES, TEXT, VISION
from sam3_triton.deployment import ModelOptions
from sam3_triton.errors import InvalidInput
from sam3_triton.provision.materials import materialise

BATCHES = dict.fromkeys(STAGES, 0) | {VISION: 4, TEXT: 8}


@pytest.mark.parametrize(
    ("stage", "kind"), [*product(STAGES, ["fp32", "fp16"]), *product(DETECTOR, ["published"])]
)
def test_stage_configs_agree_with_their_graphs(stage, kind):
    if kind == "published":
        deployment = materialise(ModelOptions(str(published_folder()), device="cpu"))
    else:
        deployment = exported(kind)
    config = text_format.Parse(to_text(stage_config(deployment, stage)), ModelConfig())
    assert_config_fits(config, deployment.files[stage], exact=kind != "published")
    assert (config.name, config.backend) == (stage, "tensorrt")
    assert config.max_batch_size == BATCHES[stage]
    assert config.HasField("dynamic_batching") == (BATCHES[stage] > 0)
    assert list(config.instance_group) == [ModelInstanceGroup(count=1, kind="KIND_GPU")]
    (warm_up,) = config.model_warmup
    assert set(warm_up.inputs) == {tensor.name for tensor in config.input}
    for tensor in config.input:
        sample = warm_up.inputs[tensor.name]
        assert sample.data_type == tensor.data_type and not tensor.optional
        assert all(
            n > 0 and dim in (-1, n) for dim, n in zip(tensor.dims, sample.dims, strict=True)
        )


def test_the_batch_size_follows_the_deployment():
    assert stage_config(replace(exported(), max_batch=2), VISION).max_batch_size == 2


@pytest.mark.parametrize("stage", DETECTOR)
def test_the_file_alone_gives_the_same_tensors(stage, own_export):
    derived, known = onnx_config(own_export / f"{stage}.onnx"), stage_config(exported(), stage)
    known.ClearField("model_warmup")
    assert derived == known


def test_one_number_a_row_is_reshaped_and_a_scalar_refused(tmp_path):
    def save(shape):
        ports = [onnx.helper.make_tensor_value_info(n, onnx.TensorProto.UINT8, shape) for n in "xy"]
        node = onnx.helper.make_node("Identity", ["x"], ["y"])
        graph = onnx.helper.make_graph([node], "g", ports[:1], ports[1:])
        onnx.save(onnx.helper.make_model(graph), tmp_path / "m.onnx")
        return tmp_path / "m.onnx"

    (tensor,) = onnx_config(save(["n"])).input
    assert tensor.dims == [1] and tensor.HasField("reshape")
    with pytest.raises(InvalidInput, match="Triton needs a shape for x"):
        onnx_config(save([]))


def test_the_script(tmp_path):
    def run(*arguments):
        command = [sys.executable, ROOT / "scripts/pbtxt_from_onnx.py", *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    decoder = exported().files[DECODER]
    assert run(decoder, "--backend", "onnxruntime", "--name", 'a"b', "-o", tmp_path).returncode == 0
    config = text_format.Parse((tmp_path / "config.pbtxt").read_text(), ModelConfig())
    assert_config_fits(config, decoder)
    assert config.name == 'a"b' and [x.name for x in config.input if x.optional] == ["mask_ranks"]
    refused = run(decoder, "--max-batch-size", "4")
    assert refused.returncode == 1 and refused.stderr.endswith("fpn_feat_0 has no batch axis\n")
    model = shutil.copy(decoder, tmp_path / "decoder.onnx")
    assert "it is the input" in run(model, "-o", model).stderr
    onnx.checker.check_model(model)
