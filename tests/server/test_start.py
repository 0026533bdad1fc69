"""What `sam3 serve` checks before it starts, and which Triton it finds."""

import json
import shutil
import socket
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.scenes import SCENE
from support.servers import assert_gone, serve, traces, triton_process

from sam3_triton import Client
from sam3_triton.cli.main import main
from sam3_triton.contract import DETECTOR, ModelSpec
from sam3_triton.deployment import Deployment, ModelOptions
from sam3_triton.errors import SetupError
from sam3_triton.host.ports import free_ports
from sam3_triton.server.launch import launched, temporary_server
from sam3_triton.server.serve import choose_runtime
from sam3_triton.server.shared.installation import Installation
from sam3_triton.server.shared.options import ServeOptions
from sam3_triton.server.supervisor import memory
from sam3_triton.server.supervisor.command import triton_command

FULL_SIZE = Deployment("torch", ModelSpec(), "cuda", dict.fromkeys(DETECTOR, "fp16"), "/t.json")


@pytest.fixture
def refusal(capsys):
    def run(*flags):
        names = ("--grpc-port", "--http-port", "--metrics-port")
        ports = [f"{name}={port}" for name, port in zip(names, free_ports(3), strict=True)]
        with pytest.raises(SystemExit) as ended:
            main(["serve", "--checkpoint=demo", *ports, *flags])
        assert ended.value.code in (1, 2)
        return capsys.readouterr().err

    return run


@pytest.fixture
def system_triton(tmp_path):
    """The wheel's server, laid out as in NVIDIA's image. Its TensorRT backend is only a name."""
    wheel = Installation.find()
    shutil.copytree(wheel.backend_folder(), tmp_path / "backends", symlinks=True)
    (tmp_path / "backends/tensorrt").mkdir()
    (tmp_path / "backends/tensorrt/libtriton_tensorrt.so").touch()
    program = tmp_path / "bin/tritonserver"
    program.parent.mkdir()
    program.write_text(f'#!/bin/sh\nexec "{wheel.executable}" "$@"\n')
    program.chmod(0o755)
    return program


@pytest.mark.parametrize("flag", ["--grpc-port", "--http-port", "--metrics-port"])
def test_port_in_use(refusal, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        said = refusal(f"{flag}={port}")
    assert f"port {port} is in use" in said and flag in said


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--runtime=tensorrt", "no TensorRT backend: `just serve`"),
        ("--max-queue=-1", "--max-queue is -1; it must be at least 0"),
        ("--max-boxes=33", "at most 32"),
        ("--http-port=70000", "from 1 to 65535"),
        ("--tls-cert=cert.pem", "needs both"),
        (f"--tls-cert={SCENE} --tls-key={SCENE}", "must be a PEM certificate"),
        ("--cuda-shared-memory --device=cpu", "needs a model that runs on a GPU"),
        ("--checkpoint=./nowhere", "no file or folder ./nowhere"),
    ],
)
def test_bad_flags(refusal, flags, words):
    assert words in refusal(*flags.split())


def test_numpy_2_in_the_servers_python(refusal, tmp_path, monkeypatch):
    (tmp_path / "numpy.py").write_text("__version__ = '2.3.1'")
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH="{tmp_path}" exec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    monkeypatch.setenv("SAM3_SERVER_PYTHON", str(python))
    said = refusal()
    assert f"{python} has NumPy 2.3.1" in said and "numpy<2" in said


def test_small_shared_memory(refusal, monkeypatch):
    disk = SimpleNamespace(free=64 * 2**20)
    monkeypatch.setattr(memory.shutil, "disk_usage", lambda path: disk)
    with pytest.raises(SetupError, match=r"64 MB free.*--shm-size"):
        memory.check_shared_memory(FULL_SIZE, ServeOptions(split=True))
    disk.free = 2**20
    assert "--shm-size" in refusal()


def test_a_public_address_without_a_key_is_warned_of(refusal, monkeypatch):
    monkeypatch.setattr("sam3_triton.host.ports.is_loopback", lambda listener: False)
    assert "with no API key" in refusal("--checkpoint=./nowhere")
    monkeypatch.setenv("SAM3_API_KEY", "a-key")
    assert "with no API key" not in refusal("--checkpoint=./nowhere")


def test_a_model_that_cannot_load_gives_its_cause(tmp_path):
    from sam3_triton import demo

    folder = shutil.copytree(demo.CHECKPOINT, tmp_path / "broken")
    (folder / "tokenizer.json").write_text("{}")
    with (
        pytest.raises(SetupError, match="cannot read the tokenizer"),
        temporary_server(ModelOptions(str(folder), device="cpu")),
    ):
        pass


def test_a_system_triton_serves_and_a_killed_parent_leaves_nothing(system_triton):
    env = {"SAM3_TRITONSERVER": str(system_triton)}
    with serve("--checkpoint=demo", "--device=cpu", env=env) as server:
        with Client(server.grpc) as client:
            assert len(client.segment(SCENE, "circle"))
        processes, files = traces(server)
        backends = f"--backend-directory={system_triton.parents[1]}/backends"
        assert any(backends in process.cmdline() for process in processes)
        server.process.kill()
        assert_gone(processes, files)


def test_odd_folder_names_a_bare_path_and_scripts_in_the_way(tmp_path, monkeypatch):
    for script in ("json.py", "tokenizers.py"):
        (tmp_path / script).write_text("raise SystemExit('a script of the user was run')")
    monkeypatch.chdir(tmp_path)
    odd = tmp_path / "Zoë's files (old)"
    odd.mkdir()
    env = {"SAM3_CACHE": str(odd), "TMPDIR": str(odd), "PATH": str(tmp_path / "nowhere")}
    with launched(["--checkpoint=demo", "--device=cpu"], env) as server:
        server.wait_until_ready(timeout=180)
        with Client(server.grpc) as client:
            assert len(client.segment(SCENE, "circle"))
        pulses = json.loads(triton_process(server).environ()["SAM3_SUPERVISION"])["pulses"]
    assert not Path(pulses).parent.exists()


def test_a_stub_that_cannot_start_is_an_error_and_not_a_hang(refusal, system_triton, monkeypatch):
    stub = system_triton.parents[1] / "backends/python/triton_python_backend_stub"
    stub.unlink()
    stub.write_text("#!/bin/sh\nexit 1\n")
    stub.chmod(0o755)
    monkeypatch.setenv("SAM3_TRITONSERVER", str(system_triton))
    monkeypatch.setattr("sam3_triton.server.supervisor.health._LAST_WORDS_SECONDS", 1)
    assert "ended while it was loading" in refusal("--device=cpu")


def test_auto_is_tensorrt_where_triton_has_it(system_triton, monkeypatch):
    auto = ModelOptions("demo")
    assert choose_runtime(auto, Installation.find(), gpus=1).runtime == "torch"
    monkeypatch.setenv("PATH", str(system_triton.parent), prepend=":")
    triton = Installation.find()
    assert choose_runtime(auto, triton, gpus=1).runtime == "tensorrt"
    assert choose_runtime(auto, triton, gpus=0).runtime == "torch"
    assert choose_runtime(replace(auto, precision="fp8"), triton, gpus=1).runtime == "torch"
    assert choose_runtime(replace(auto, runtime="onnx"), triton, gpus=1).runtime == "onnx"


def test_only_tensors_that_pass_through_it_show_triton_the_gpus(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    triton = Installation.find()
    alone = triton_command(triton, FULL_SIZE, ServeOptions(), [0, 1], (1, 2), "key", tmp_path)
    assert [alone.environment[name] for name in ("CUDA_VISIBLE_DEVICES", "SAM3_GPUS")] == [
        "",
        "2,3",
    ]
    assert not any("cuda-memory-pool" in flag for flag in alone.arguments)

    files = {stage: f"/plans/{stage}.plan" for stage in DETECTOR}
    plans = replace(FULL_SIZE, runtime="tensorrt", files=files, plugins=("/a.so", "/b.so"))
    command = triton_command(triton, plans, ServeOptions(), [0, 1], (1, 2), "key", tmp_path)
    assert command.environment["CUDA_VISIBLE_DEVICES"] == "2,3"
    assert "--backend-config=tensorrt,plugins=/a.so;/b.so" in command.arguments
    pools = [flag.split("=")[1].split(":") for flag in command.arguments if "cuda-mem" in flag]
    assert [gpu for gpu, _ in pools] == ["0", "1"]
    assert int(pools[0][1]) > 2 * 8 * 200 * 288 * 288 * 2  # two batches' masks
