"""`sam3 verify`, on checkpoints, folders and running servers."""

import json
import shutil
import sys
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file
from support.exports import built, export_folder
from support.scenes import SCENE

from sam3_triton import demo
from sam3_triton.artifacts.toolkit import Toolkit
from sam3_triton.contract import DETECTOR, STAGES
from sam3_triton.deployment import ModelOptions
from sam3_triton.errors import CheckpointError, SetupError
from sam3_triton.provision.prepare import prepare
from sam3_triton.verify import compare, hosted
from sam3_triton.verify.reference import load_reference

ON_CPU = ("--device", "cpu")
# Stands in for a Triton that has the TensorRT backend: it passes calls on to a real split server.
FORWARDER = """
import json, os, pathlib, socket, sys, threading
flags = dict(argument.split("=", 1) for argument in sys.argv[1:])
plans = pathlib.Path(flags["--model-repository"]).glob("*/1/model.plan")
seen = {p.parts[-3]: [str(p.resolve()), (p.parents[1] / "config.pbtxt").read_text()] for p in plans}
pathlib.Path(sys.argv[0] + ".json").write_text(json.dumps([os.getpid(), seen]))
def pump(source, sink):
    while data := source.recv(1 << 20):
        sink.sendall(data)
listener = socket.create_server((flags["--grpc-address"], int(flags["--grpc-port"])))
while True:
    ends = listener.accept()[0], socket.create_connection(("127.0.0.1", PORT))
    for pair in (ends, ends[::-1]):
        threading.Thread(target=pump, args=pair, daemon=True).start()
"""


def changed_demo(folder, change):
    shutil.copytree(demo.CHECKPOINT, folder)
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


@pytest.mark.slow
def test_the_table_on_the_users_own_image(verify, tmp_path):
    image = shutil.copy(SCENE, tmp_path / "[red]a.png")
    code, out, _ = verify(image, "--prompt", "ring,circle", "--checkpoint", "demo", *ON_CPU)
    assert code == 0
    assert all(word in out for word in (*DETECTOR, "batch 4", "batch 8", "[red]a.png", "mask IoU"))
    assert out.endswith(
        "Passed: demo (torch, fp32, cpu, 252 px) agrees with transformers in FP32.\n"
    )


def test_an_export_verified_against_its_weights_is_served_as_passed(verify, quick):
    folder = export_folder("fp16")
    code, out, _ = verify("--checkpoint", folder, "--reference", "demo", "--json", *ON_CPU)
    report = json.loads(out)
    assert (code, report["format"], report["verdict"], report["notes"]) == (0, 1, "passed", [])
    assert prepare(ModelOptions(str(folder), device="cpu")).verdict == "passed"
    assert len(quick) == 1


def test_a_server_is_compared_by_its_detections(verify, server):
    code, out, _ = verify("--url", server.http, "--json", *ON_CPU)
    report = json.loads(out)
    assert (code, report["verdict"]) == (0, "passed")
    assert {check["stage"] for check in report["checks"]} == {"detections", "selections", "tracks"}


def test_a_server_whose_weights_are_not_here_is_unverified(verify, server, monkeypatch, tmp_path):
    other = changed_demo(
        tmp_path / "other", lambda x: x["detector_model.text_projection.weight"].mul_(2)
    )
    monkeypatch.setattr(demo, "CHECKPOINT", other)
    code, out, _ = verify("--url", server.grpc, *ON_CPU)
    assert code == 3 and "UNVERIFIED" in out and "--reference" in out


@pytest.mark.slow
def test_a_split_server_with_other_weights_fails_at_the_stage_that_differs(
    verify, split_server, tmp_path
):
    name = "detector_model.geometry_encoder.output_layer_norm.weight"
    names = name, "tracker_model.memory_attention.layer_norm.weight"
    other = changed_demo(tmp_path / "other", lambda tensors: [tensors[x].mul_(1.5) for x in names])
    code, out, _ = verify("--url", split_server.grpc, "--reference", other, "--json", *ON_CPU)
    report = json.loads(out)
    assert (code, report["verdict"], report["diverges"]) == (1, "failed", "geometry-encoder")
    stages = {check["stage"] for check in report["checks"] if check["passed"]}
    assert set(STAGES) - stages == {"geometry-encoder", "memory-attention"}
    assert "Nothing shows that demo was made from" in report["notes"][0]


def test_without_bindings_plans_are_checked_in_a_triton(quick, split_server, monkeypatch, tmp_path):
    import psutil

    program = tmp_path / "tritonserver"
    port = split_server.grpc.rpartition(":")[2]
    program.write_text(f"#!{sys.executable}\n{FORWARDER.replace('PORT', port)}")
    program.chmod(0o755)
    monkeypatch.setenv("SAM3_TRITONSERVER", str(program))
    monkeypatch.setattr(hosted, "find_toolkit", lambda: Toolkit("11.0.0", trtexec="trtexec"))
    plans = replace(built(), device="cpu", weights=str(demo.CHECKPOINT))

    assert compare.verify_deployment(plans).verdict == "passed"
    pid, seen = json.loads(program.with_suffix(".json").read_text())
    assert {stage: plan for stage, (plan, _) in seen.items()} == plans.files
    assert all("tensorrt" in config for _, config in seen.values())
    assert not psutil.pid_exists(pid)

    program.write_text("#!/bin/sh\necho 'failed to deserialize the engine' >&2\nexit 1\n")
    with pytest.raises(SetupError, match="could not load the plans:\nfailed to deserialize"):
        compare.verify_deployment(plans)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([SCENE], "give images and --prompt together"),
        (["--prompt", "ring"], "give images and --prompt together"),
        ([SCENE, "--prompt", "a,b,c,d,e,f,g,h,i"], "9 prompts given; the limit is 8"),
        ([*[SCENE] * 17, "--prompt", "ring"], "17 images given; the limit is 16"),
        ([__file__, "--prompt", "ring"], "test_command.py"),
        ([SCENE, "--prompt", "z " * 41], "prompt 1 has 41 tokens; the limit is 30"),
        (["--url", "127.0.0.1:1"], "a server keeps the model that it was started with"),
    ],
)
def test_bad_input_is_named(verify, arguments, message):
    code, out, err = verify(*arguments, "--checkpoint", "demo", *ON_CPU)
    assert (code, out) == (2, "") and message in err


def test_a_reference_with_a_missing_tensor_is_refused(tmp_path):
    folder = changed_demo(
        tmp_path / "other", lambda tensors: tensors.pop("detector_model.text_projection.bias")
    )
    with pytest.raises(CheckpointError, match=r"no tensor text_projection\.bias"):
        load_reference(folder)
