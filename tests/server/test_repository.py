import json
import shutil
from dataclasses import replace

import pytest
from google.protobuf import text_format
from support.scenes import ROOT
from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelInstanceGroup

from sam3_triton.contract import DETECTOR, ModelSpec
from sam3_triton.deployment import Deployment
from sam3_triton.errors import SetupError
from sam3_triton.server import repository
from sam3_triton.server.shared.options import ServeOptions
from sam3_triton.server.shared.settings import Settings


@pytest.fixture
def plans(tmp_path):
    """Only the files' places matter here."""
    files = {name: tmp_path / name for name in (*DETECTOR, "tokenizer")}
    for name, file in files.items():
        file.write_text(name)
    paths = {name: str(file) for name, file in files.items()}
    precisions = dict.fromkeys(DETECTOR, "fp16") | {"decoder": "fp32"}
    return Deployment(
        "tensorrt", ModelSpec(), "cuda", precisions, paths.pop("tokenizer"), "", paths
    )


def config(folder, model):
    return text_format.Parse((folder / model / "config.pbtxt").read_text(), ModelConfig())


def test_the_committed_repository_is_current():
    folder = ROOT / "model_repository"
    for name, text in repository.stock_texts().items():
        assert (folder / name).read_text() == text, "run: python -m sam3_triton.server.repository"
    for model in (*DETECTOR, "pipeline"):
        assert config(folder, model).name == model


def test_a_filled_repository_can_be_moved(plans, tmp_path):
    for _ in range(2):
        repository.fill(tmp_path / "here", plans)
    moved = (tmp_path / "here").rename(tmp_path / "there")
    for stage in DETECTOR:
        plan = moved / stage / "1/model.plan"
        assert (plan.is_symlink(), plan.read_text()) == (False, stage)
    assert str(tmp_path) not in (moved / "pipeline/1/settings.json").read_text()
    settings = Settings.read(moved / "pipeline/1")
    assert settings.deployment.tokenizer == str(moved / "pipeline/1/tokenizer.json")
    assert settings.stages["vision-encoder"].outputs["fpn_feat_0"] == "float16"
    assert settings.stages["decoder"].inputs["fpn_feat_0"] == "float32"


def test_stages_that_a_model_lacks_do_not_stay_in_its_repository(plans, tmp_path):
    folder = shutil.copytree(ROOT / "model_repository", tmp_path / "made")
    assert (folder / "click-neck/config.pbtxt").exists()
    repository.fill(folder, plans)
    assert {path.name for path in folder.iterdir()} == {*DETECTOR, "pipeline"}


def test_settings_of_another_format_are_refused(plans, tmp_path):
    repository.fill(tmp_path / "made", plans)
    file = tmp_path / "made/pipeline/1/settings.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 2}))
    with pytest.raises(SetupError, match="has format 2"):
        Settings.read(file.parent)


def test_split_stages_have_the_tensors_of_the_plans(plans):
    """So what the split server shows of the pipeline's calls holds for TensorRT."""
    tensorrt = repository.generate(plans, ServeOptions())
    split = repository.generate(replace(plans, runtime="torch"), ServeOptions(split=True))
    for stage in DETECTOR:
        plan, python = config(tensorrt, stage), config(split, stage)
        for tensor in python.input:
            tensor.optional = False
        assert (plan.backend, python.backend) == ("tensorrt", "python")
        assert (plan.input, plan.output) == (python.input, python.output)
        assert plan.max_batch_size == python.max_batch_size
        assert (tensorrt / stage / "1/model.plan").read_text() == stage
    (group,) = config(tensorrt, "pipeline").instance_group
    assert (group.kind, list(group.gpus)) == (ModelInstanceGroup.KIND_GPU, [])


def test_each_gpu_gets_an_instance_and_no_request_waits_for_company(plans):
    folder = repository.generate(replace(plans, runtime="torch"), ServeOptions(), hidden_gpus=3)
    pipeline = config(folder, "pipeline")
    assert [group.name for group in pipeline.instance_group] == ["gpu0", "gpu1", "gpu2"]
    assert pipeline.HasField("dynamic_batching") and not pipeline.dynamic_batching.ListFields()


def test_a_stub_that_triton_made_unreadable_is_mended(plans):
    deployment = replace(plans, runtime="torch")
    stub = repository.generate(deployment, ServeOptions()) / "pipeline" / repository.STUB
    stub.chmod(0o100)
    repository.generate(deployment, ServeOptions())
    assert stub.stat().st_mode & 0o777 == 0o755
