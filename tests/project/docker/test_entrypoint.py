"""The container's scripts, outside Docker."""

import re
import subprocess
import sys
import time

import pytest
from support.dockerfile import DALI, read_dockerfile
from support.scenes import ROOT, SCENE

from sam3_triton import Client
from sam3_triton.host.ports import free_ports

ENTRYPOINT = ROOT / "docker" / "entrypoint.sh"
SERVE = ["sam3", "serve", "--host=0.0.0.0"]
ODD = "a b/$(touch x); *"


@pytest.mark.parametrize(
    ("arguments", "variables", "wanted"),
    [
        ([], {"RUNTIME": "", "RESOLUTION": ""}, SERVE),
        (["--split"], {"CHECKPOINT": ODD}, [*SERVE, f"--checkpoint={ODD}", "--split"]),
        (
            ["serve", "--size", "336"],
            {"RUNTIME": "torch", "RESOLUTION": "672", "SERVE_FLAGS": "--max-queue 8 *"},
            [*SERVE, "--runtime=torch", "--size=672", "--max-queue", "8", "*", "--size", "336"],
        ),
        (["verify"], {"PRECISION": "bf16"}, ["sam3", "verify", "--precision=bf16"]),
        (["verify", "--url", "a:1"], {"RUNTIME": "torch"}, ["sam3", "verify", "--url", "a:1"]),
        (["app", "--url=a:1"], {"RUNTIME": "onnx"}, ["sam3", "app", "--host=0.0.0.0", "--url=a:1"]),
        (["export", ODD], {}, ["sam3", "export", ODD]),
        (["sam3", "doctor"], {}, ["sam3", "doctor"]),
    ],
)
def test_the_environment_becomes_flags(programs, arguments, variables, wanted):
    programs.add("sam3")
    assert programs.run(ENTRYPOINT, *arguments, **variables) == [wanted]


def test_nvidias_entry_point_runs_first_and_keeps_out_of_the_output(programs, tmp_path):
    nvidia = tmp_path / "nvidia_entrypoint.sh"
    nvidia.write_text('#!/bin/sh\necho banner\nexport COMPAT=on\nexec "$@"\n')
    nvidia.chmod(0o755)
    programs.run(ENTRYPOINT, "sh", "-c", "echo $COMPAT; exit 3", NVIDIA_ENTRYPOINT=str(nvidia))
    done = programs.done
    assert (done.returncode, done.stdout, done.stderr) == (3, "on\n", "banner\n")


def test_with_the_images_variables_it_serves_turns_healthy_and_stops_on_sigterm(tmp_path):
    (tmp_path / "numpy.py").write_text("__version__ = '2.3.1'")
    moved = {DALI: str(tmp_path), "/opt/sam3": sys.prefix, "/cache": str(tmp_path / "cache")}
    image = {
        name: re.sub("|".join(moved), lambda found: moved[found[0]], value)
        for name, value in read_dockerfile().state.variables.items()
    }
    grpc, http, metrics = free_ports(3)
    flags = f"--host=127.0.0.1 --grpc-port={grpc} --http-port={http} --metrics-port={metrics}"
    environment = image | {
        "CHECKPOINT": "demo",
        "RESOLUTION": "336",
        "SERVE_FLAGS": f"{flags} --device=cpu",
        "SAM3_API_KEY": "secret",
    }
    health = [ENTRYPOINT, "health", str(http)]
    container = subprocess.Popen([ENTRYPOINT], env=environment)
    try:
        assert subprocess.call(health) == 1
        while subprocess.call(health):
            assert container.poll() is None
            time.sleep(0.5)
        with Client(f"127.0.0.1:{grpc}", api_key="secret") as client:
            assert (client.info().checkpoint, client.info().size) == ("demo", 336)
            assert len(client.segment(SCENE, "circle", conf=0, max_detections=2)) == 2
    finally:
        container.terminate()
        status = container.wait(60)
    assert status == 0
    assert subprocess.call(health) == 1


@pytest.mark.parametrize(
    ("version", "published", "tried"),
    [
        ("10.16.1.11+cuda13.2", "10.16.1.11", ["10.16.1.11"]),
        ("11.4.1.5", "11.4", ["11.4.1.5", "11.4"]),
        ("11.5.0.9", None, ["11.5.0.9", "11.5"]),
        ("", None, []),
    ],
)
def test_bindings_match_the_images_tensorrt_or_trtexec_builds(programs, version, published, tried):
    programs.add("pip", fails=f"not arguments[-1].endswith('=={published}.*')")
    script = ROOT / "docker" / "install_tensorrt_bindings.sh"
    calls = programs.run(script, TRT_VERSION=version, CUDA_VERSION="13.4.3.001")
    assert [call[-1] for call in calls] == [f"tensorrt-cu13-bindings=={v}.*" for v in tried]
    assert programs.done.returncode == 0
    assert ("trtexec will build" in programs.done.stdout) == (published is None)
