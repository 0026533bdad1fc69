"""A stage, a task and an option that are added from outside the package: see support/toy."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.exports import export_folder, exported
from support.scenes import ROOT, SCENE
from support.servers import serve

from sam3_triton import demo, images
from sam3_triton.contract import DETECTOR, VISION
from sam3_triton.network.checkpoint import LINEAGE
from sam3_triton.pipeline.preprocess import to_model_input

TOY = ROOT / "tests/support/toy"
WITH_TOY = {"PYTHONPATH": os.pathsep.join(filter(None, [str(TOY), os.environ.get("PYTHONPATH")]))}
SCALE = 7.0
_FINGERPRINT = """import sys; from sam3_triton.network.checkpoint import Checkpoint
print(Checkpoint.open(sys.argv[1]).spec.fingerprint)"""  # here, its tensor would be unknown


def python(*arguments):
    return subprocess.check_output([sys.executable, *arguments], env=os.environ | WITH_TOY)


def ask(*flags):
    with serve(*flags, "--device=cpu", env=WITH_TOY) as server:
        return json.loads(python(TOY / "toy_client.py", server.grpc, SCENE)), server.log()


@pytest.mark.slow
def test_they_export_serve_and_cross_the_wire(pipeline, tmp_path):
    weights = shutil.copytree(demo.CHECKPOINT, tmp_path / "weights") / "model.safetensors"
    detector = {name: x for name, x in load_file(weights).items() if "tracker" not in name}
    save_file(detector | {"meter.scale": torch.tensor([SCALE])}, weights, {"format": "pt"})
    # The detector is the demo's, so its graphs are copied from the cache.
    own = python("-c", _FINGERPRINT, weights.parent).decode().strip()
    same = {own: exported().spec.fingerprint}
    (weights.parent / LINEAGE).write_text(json.dumps(same))
    export = tmp_path / "export"
    flags = (f"--checkpoint={weights.parent}", "--device=cpu", f"--output-dir={export}")
    python("-m", "sam3_triton", "export", *flags)
    assert {path.stem for path in export.glob("*.onnx")} == {*DETECTOR, "meter"}

    said, log = ask(f"--checkpoint={export}", "--split")
    pixels = to_model_input(images.load(SCENE), pipeline.info().size)
    level = (
        pipeline.runner.run(VISION, {"images": pixels})["fpn_feat_2"].abs().mean().item() * SCALE
    )
    assert said == {
        "tasks": ["detect", "measure"],
        "circles": 3,
        "encoded again": [False, False],
        "levels": pytest.approx([level, 3 * level, 5 * level], rel=1e-4),
    }
    assert "UNVERIFIED" in log and "There is no reference for measure" in log


def test_an_export_without_the_stage_is_whole_and_says_what_it_lacks():
    said, _ = ask(f"--checkpoint={export_folder()}", "--no-gate")
    assert (said["tasks"], said["circles"]) == (["detect", "select", "track"], 3)
    assert "cannot measure: it lacks meter" in said["refused"]
