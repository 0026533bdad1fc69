"""compose.yaml, the Dockerfile and the hashed dependencies."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import version

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support.dockerfile import read_dockerfile
from support.scenes import ROOT

from sam3_triton.doctor.machine import VOLUME

DOCKERFILE = (ROOT / "Dockerfile").read_text()
HASHED = (ROOT / "docker" / "requirements.txt").read_text()


def compose(**variables):
    """`config` only reads the file: it needs no Docker engine."""
    programs = [["docker-compose"], ["docker", "compose"]]
    for program in (program for program in programs if shutil.which(program[0])):
        if subprocess.run([*program, "version"], capture_output=True).returncode == 0:
            command = [*program, "--env-file", os.devnull, "config", "--format", "json"]
            environment = {"PATH": os.environ["PATH"], "HOME": os.environ["HOME"], **variables}
            return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))
    pytest.skip("Docker Compose is not installed")


def published(service):
    return [(port["host_ip"], int(port["published"]), port["target"]) for port in service["ports"]]


def test_by_default_every_port_is_on_loopback():
    config = compose()
    server, app = config["services"]["server"], config["services"]["app"]
    ports = published(server) + published(app)
    assert ports == [("127.0.0.1", port, port) for port in (8000, 8001, 8002, 7860)]
    assert int(server["shm_size"]) >= 2**30
    assert config["volumes"]["cache"]["name"] == VOLUME
    assert f"ARG TRITON_TAG={server['build']['args']['TRITON_TAG']}\n" in DOCKERFILE


def test_the_variables_reach_the_containers(tmp_path):
    given = {"HF_TOKEN": "hf_x", "RESOLUTION": "672", "RUNTIME": "torch", "SAM3_KERNELS": "off"}
    services = compose(
        **given, GRADIO_PORT="9000", BIND_ADDRESS="0.0.0.0", CHECKPOINT_DIR=str(tmp_path)
    )["services"]
    server, app = services["server"], services["app"]
    assert (given | {"CHECKPOINT": "/checkpoint"}).items() <= server["environment"].items()
    assert server["volumes"][1]["source"] == str(tmp_path)
    assert {address for address, *_ in published(server)} == {"0.0.0.0"}
    assert published(app) == [("127.0.0.1", 9000, 9000)]
    assert "HF_TOKEN" not in app["environment"]


def test_label_studios_back_end_stays_on_loopback_and_alone_gets_the_token():
    given = {"LABEL_STUDIO_URL": "http://studio:8080", "LABEL_STUDIO_API_KEY": "token"}
    services = compose(**given, BIND_ADDRESS="0.0.0.0")["services"]
    backend = services.pop("label-studio-backend")
    assert published(backend) == [("127.0.0.1", 9090, 9090)]
    assert given.items() <= backend["environment"].items()
    assert not any(given.keys() & service["environment"].keys() for service in services.values())


def test_a_named_tokenizer_is_mounted(tmp_path):
    server = compose(SAM3_TOKENIZER=str(tmp_path))["services"]["server"]
    mounts = {volume["target"]: volume["source"] for volume in server["volumes"]}
    assert mounts[server["environment"]["SAM3_TOKENIZER"]] == str(tmp_path)
    assert not compose()["services"]["server"]["environment"]["SAM3_TOKENIZER"]


def test_all_that_the_dockerfile_copies_is_in_its_context():
    allowed = re.findall(r"^!(.+?)/?$", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    lines = re.findall(r"^COPY (.+) \S+$", DOCKERFILE, re.MULTILINE)
    sources = " ".join(lines).split()
    assert "src" in sources
    for source in sources:
        assert (ROOT / source).exists() and source.partition("/")[0] in allowed


def test_no_step_of_the_build_sees_the_base_images_packages():
    assert not any(state.variables["PYTHONPATH"] for *_, state in read_dockerfile().steps)


@pytest.mark.parametrize("hider", ["2.3.1", version("numpy")])
def test_the_build_fails_on_a_pin_that_is_missing_or_hidden(tmp_path, hider):
    record = tmp_path / f"numpy-{hider}.dist-info" / "METADATA"
    record.parent.mkdir()
    record.write_text(f"Name: numpy\nVersion: {hider}\n")
    pins = [f"{name}=={version(name)}" for name in ("numpy", "pillow")]
    pins += ["absent==1", "elsewhere==1 ; sys_platform == 'win32'"]
    (tmp_path / "pins").write_text("".join(f"{pin} \\\n    --hash=sha256:0\n" for pin in pins))
    command = [sys.executable, ROOT / "docker" / "check_image.py", tmp_path / "pins"]
    done = subprocess.run(command, env={"PYTHONPATH": tmp_path}, capture_output=True, text=True)
    wanted = [f"{pins[0]} is pinned, but {tmp_path} has {hider}", "absent is not installed"]
    assert (done.returncode, done.stderr.splitlines()) == (1, wanted)


@pytest.mark.parametrize(
    ("machine", "admitted"), [("x86_64", ["1.27.0", "1.28.0"]), ("aarch64", ["1.32.0"])]
)
def test_only_onnx_runtimes_with_cuda_13_and_code_for_the_b200_are_admitted(machine, admitted):
    """As read from each wheel's CUDA provider: the libraries it links, and its fat binaries."""
    published = ["1.22.0", "1.26.0", "1.27.0", "1.28.0", "1.29.0", "1.30.0", "1.31.1", "1.32.0"]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (bound,) = (
        each.specifier
        for each in map(Requirement, project["optional-dependencies"]["gpu"])
        if each.marker.evaluate({"sys_platform": "linux", "platform_machine": machine})
    )
    assert list(bound.filter(published)) == admitted


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_the_hashed_set_meets_pyproject(machine):
    """If this fails after a change to pyproject.toml, run `just requirements`."""
    image = {"sys_platform": "linux", "platform_machine": machine, "python_version": "3.12"}
    image["python_full_version"] = "3.12.3"

    def applying(lines):
        parsed = map(Requirement, lines)
        return [each for each in parsed if not each.marker or each.marker.evaluate(image)]

    entries = HASHED.replace("\\\n", "").splitlines()
    assert all("--hash=sha256:" in entry for entry in entries) and "://" not in HASHED
    pins = applying(entry.partition("--hash")[0] for entry in entries)
    versions = {pin.name: next(iter(pin.specifier)).version for pin in pins}
    assert not [name for name in versions if name.startswith(("tensorrt", "nvidia-pytriton"))]

    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project, extras = settings["project"], settings["project"]["optional-dependencies"]
    wanted = applying(project["dependencies"] + settings["dependency-groups"]["docker"])
    for requirement in wanted:
        name = canonicalize_name(requirement.name)
        if name == "sam3-triton":
            wanted += applying(line for extra in requirement.extras for line in extras[extra])
        elif name != "nvidia-pytriton":
            assert name in versions and versions[name] in requirement.specifier, requirement
    for constraint in applying(settings["tool"]["uv"]["constraint-dependencies"]):
        assert constraint.name not in versions or versions[constraint.name] in constraint.specifier
