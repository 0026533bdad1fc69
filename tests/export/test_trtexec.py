"""The build in an image with no bindings. trtexec needs a GPU, so a script stands in for it."""

import json
import os
import sys

import pytest
from support.exports import export_folder

from sam3_triton.artifacts import toolkit
from sam3_triton.errors import SetupError

STAND_IN = """#!{python}
import json, sys
print("&&&& RUNNING TensorRT.trtexec [TensorRT {banner} # trtexec")
for flag in sys.argv:
    if flag.startswith("--saveEngine="):
        open(flag.partition("=")[2], "w").write(json.dumps(sys.argv[1:]))
        if {fails}:
            print("[12/25/2026-10:00:02] [E] first cause\\n[I] noise\\n[E] second cause")
            sys.exit(1)
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(banner, fails=False):
        export_folder("fp32"), export_folder("fp16")
        program = tmp_path / "trtexec"
        program.write_text(STAND_IN.format(python=sys.executable, banner=banner, fails=fails))
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.setenv("SAM3_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(toolkit, "_bindings", lambda *_: None)
        monkeypatch.setattr(
            "sam3_triton.export.target.first_gpu", lambda: "NVIDIA L4 (compute 8.9)"
        )

    return install


@pytest.mark.parametrize(
    ("banner", "version", "precision"),
    [("v101601] [b11]", "10.16.1.11", "fp32"), ("v110300]", "11.3.0", "fp16")],
)
def test_flags(install, sam3, tmp_path, banner, version, precision):
    install(banner)
    (plugin := tmp_path / "a b.so").write_text("")
    options = ("--output-dir", tmp_path / "out", "--workspace", 2048, "--plugin", plugin)
    assert f"TensorRT {version}" in sam3("build", "--onnx", export_folder(precision), *options).err
    flags = json.loads((tmp_path / "out/text-encoder/1/model.plan").read_text())
    assert {
        f"--onnx={export_folder(precision)}/text-encoder.onnx",
        "--minShapes=input_ids:1x32,attention_mask:1x32",
        "--maxShapes=input_ids:8x32,attention_mask:8x32",
        "--memPoolSize=workspace:2048",
        f"--staticPlugins={plugin}",
    } <= set(flags)
    assert ("--stronglyTyped" in flags) == version.startswith("10")
    assert ("--noTF32" in flags) == (precision == "fp32")


def test_a_failure_shows_every_error_and_leaves_no_plan(install, sam3, tmp_path):
    install("v110300]", fails=True)
    said = sam3("build", "--onnx", export_folder(), status=1).err
    assert "first cause" in said and "second cause" in said and "noise" not in said
    assert not list(tmp_path.rglob("model.plan*"))


def test_tensorrt_8_is_refused(install):
    install("v8601]")
    with pytest.raises(SetupError, match=r"TensorRT 8\.6\.1 is too old"):
        toolkit.find_toolkit()
