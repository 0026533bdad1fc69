"""`sam3 doctor`, against stand-ins for the driver, Docker and the Hub."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy
import pytest
from support.drivers import fake_driver

from sam3_triton.cli.main import main
from sam3_triton.deployment import ModelOptions
from sam3_triton.doctor import examine, hub, libraries, machine
from sam3_triton.doctor.findings import Finding
from sam3_triton.errors import RuntimeFailed
from sam3_triton.host import gpus
from sam3_triton.host.gpus import Driver, Gpu
from sam3_triton.provision.ladder import Attempt, Setback

H100 = Gpu("NVIDIA H100", (9, 0), 80 * 10**9)
DISPLAY = Gpu("GeForce GT 710", (3, 5), 2 * 10**9)
SOUND = '{"ServerVersion": "28.2.2", "Runtimes": {"runc": {}, "nvidia": {}}, "DockerRootDir": "/"}'
DRIVER = """
#include <string.h>
int cuDriverGetVersion(int *v) { *v = 13020; return 0; }
int cuInit(unsigned flags) { return STATUS; }
int cuGetErrorName(int code, const char **name) { *name = "CUDA_ERROR_NO_DEVICE"; return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int size, int d) { strcpy(name, d ? "T4" : "H200"); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int d) { *bytes = d ? 16e9 : 141e9; return 0; }
int cuDeviceGetAttribute(int *v, int a, int d) { *v = a == 75 ? 9 - 2 * d : 5 * d; return 0; }
"""


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        answers = {"Bearer good": 200, "Bearer unapproved": 403}
        known = self.path == "/facebook/sam3/resolve/main/config.json"
        self.send_response(answers.get(self.headers["Authorization"], 401) if known else 404)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub_server(monkeypatch, tmp_path):
    """Every test speaks to this Hub, and finds only the programs that it writes itself."""
    for name in list(os.environ):
        if name.startswith(("HF_", "CHECKPOINT")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub home"))
        monkeypatch.setenv("SAM3_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("PATH", str(tmp_path))
        yield server
        server.shutdown()


@pytest.fixture
def preflight(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(gpus, "find_driver", lambda: Driver("580.65", (13, 0), (H100,)))
    monkeypatch.setenv("HF_TOKEN", "good")

    def run(info=f"echo '{SOUND}'", compose="echo 2.40.0", volume="exit 1", flags=()):
        script = f"case $1 in info) {info};; compose) {compose};; volume) {volume};; esac"
        (tmp_path / "docker").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "docker").chmod(0o755)
        with pytest.raises(SystemExit) as end:
            main(["doctor", "--docker", *flags])
        return end.value.code, " ".join(capsys.readouterr().out.split())

    return run


def test_a_sound_host_is_ready_for_docker(preflight):
    code, out = preflight()
    assert code == 0 and "NVIDIA H100, 80 GB, compute 9.0" in out
    assert out.endswith("Ready for Docker.")


@pytest.mark.parametrize(
    ("docker", "fix"),
    [
        ({"info": "echo 'permission denied while connecting' >&2; exit 1"}, "usermod -aG docker"),
        ({"info": """echo '{"ServerErrors": ["Cannot connect"]}'"""}, "systemctl start docker"),
        ({"info": """echo '{"Runtimes": {"runc": {}}}'"""}, "nvidia-ctk runtime configure"),
        ({"compose": "exit 1"}, "Install the plugin"),
    ],
)
def test_each_lack_in_docker_stops_the_start_and_has_its_fix(preflight, docker, fix):
    code, out = preflight(**docker)
    assert code == 1 and fix in out


@pytest.mark.parametrize(
    ("version", "cuda", "card", "starts"),
    [
        ("570.153.02", (12, 8), "NVIDIA GeForce RTX 4090", False),
        ("535.247.01", (12, 2), "NVIDIA TITAN RTX", False),
        ("", (12, 9), "NVIDIA RTX A4000", False),  # WSL
        ("525.147.05", (12, 0), "Tesla T4", False),
        ("535.247.01", (12, 2), "Tesla T4", True),
        ("580.65.06", (13, 0), "NVIDIA GeForce RTX 4090", True),
    ],
)
def test_a_driver_that_the_image_cannot_use_stops_the_start(
    preflight, monkeypatch, version, cuda, card, starts
):
    driver = Driver(version, cuda, (Gpu(card, (7, 5), 16 * 10**9),))
    monkeypatch.setattr(gpus, "find_driver", lambda: driver)
    code, out = preflight()
    assert code == (0 if starts else 1)
    assert out.endswith("Ready for Docker." if starts else "Mend: Driver.")
    in_docker = examine.outlooks(examine.examine_for_docker(driver))[-1]
    assert in_docker.needs == ([] if starts else ["Driver"])


def test_the_json_describes_the_machine(preflight, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("UNRELATED", "x")
    report = json.loads(preflight(flags=["--json"])[1])
    assert report["format"] == 1 and report["python"]["version"] == platform.python_version()
    assert platform.machine() in report["platform"]["system"]
    assert report["packages"]["numpy"] == numpy.__version__
    assert {"sam3-triton", "torch", "transformers", "nvidia-pytriton"} <= set(report["packages"])
    assert (report["driver"]["version"], report["driver"]["cuda"]) == ("580.65", [13, 0])
    card = {"name": "NVIDIA H100", "capability": [9, 0], "memory": 80 * 10**9}
    assert card.items() <= report["driver"]["gpus"][0].items()
    assert report["environment"]["CUDA_VISIBLE_DEVICES"] == "0"
    assert "UNRELATED" not in report["environment"]


def test_the_cache_has_its_size_and_its_failures_reported(preflight, tmp_path):
    assert machine.cache_size().detail == f"0.00 GB in {tmp_path / 'cache'}"
    Setback(Attempt(ModelOptions("demo", "onnx", device="cpu"))).remember(RuntimeFailed("no op"))
    (plan := tmp_path / "cache" / "plans" / "one" / "model.plan").parent.mkdir(parents=True)
    plan.touch()
    os.truncate(plan, 1_250_000_000)
    assert re.match("1.25 GB in .*sam3 prune", machine.cache_size().detail)
    cache = json.loads(preflight(flags=["--json"])[1])["cache"]
    assert (cache["folder"], cache["bytes"]["plans"]) == (str(tmp_path / "cache"), 1_250_000_000)
    assert [failure["message"] for failure in cache["failures"]] == ["no op"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HF_TOKEN", "hunter2"),
        ("SAM3_API_KEY", "hunter2"),
        ("SAM3_NOT_FORESEEN", "hunter2"),
        ("SERVE_FLAGS", "--flag hunter2"),
        ("HF_ENDPOINT", "http://me:hunter2@{hub}"),
        ("HF_ENDPOINT", "http://me:hunter2/x@{hub}"),
        ("http_proxy", "http://me:hunter2@{hub}"),
        ("ALL_PROXY", "ftp://hunter2@{hub}"),
        ("ALL_PROXY", "socks5://me:hunter2@{hub}"),
    ],
)
def test_no_secret_is_shown(preflight, monkeypatch, hub_server, name, value):
    monkeypatch.setenv(name, value.format(hub=f"127.0.0.1:{hub_server.server_port}"))
    out = preflight(flags=["--json"])[1]
    assert "hunter2" not in out and json.loads(out)["environment"][name] == "(set)"


def test_a_token_is_only_needed_for_the_first_start(preflight, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    code, out = preflight()
    assert code == 1 and "set HF_TOKEN" in out and out.endswith("Mend: Weights.")
    assert preflight(volume="exit 0")[0] == 0
    monkeypatch.setenv("CHECKPOINT", "demo")
    assert preflight()[0] == 0


def test_a_folder_on_the_host_must_be_mounted(preflight, monkeypatch, tmp_path):
    monkeypatch.setenv("CHECKPOINT", str(tmp_path))
    code, out = preflight()
    assert code == 1 and "Give it as CHECKPOINT_DIR" in out
    monkeypatch.setenv("CHECKPOINT_DIR", os.environ.pop("CHECKPOINT"))
    assert preflight()[0] == 0


@pytest.mark.parametrize(
    ("repository", "token", "status", "detail"),
    [
        ("facebook/sam3", "good\n", "ok", "gives access"),
        ("facebook/sam3", "", "failed", "needs a token, and there is none"),
        ("facebook/sam3", "expired", "failed", "refuses HF_TOKEN"),
        ("facebook/sam3", "unapproved", "failed", "no access"),
        ("facebook/sam3", "hf_\u201cx", "failed", "odd characters"),
        ("facebook/sam4", "good", "failed", "has no facebook/sam4"),
        ("./missing", "good", "failed", "no folder and no Hub repository"),
    ],
)
def test_the_hubs_answers(repository, token, status, detail):
    found = hub.access(repository, token)
    assert found.status == status and detail in found.detail
    assert bool(found.fix) == (status != "ok")


def test_a_file_counts_as_weights_and_so_must_its_base(tmp_path, hub_server, monkeypatch):
    (file := tmp_path / "checkpoint.pt").touch()
    assert hub.weights(str(file)).status == hub.weights(f"demo+{file}").status == "ok"
    assert "needs a token" in hub.weights(f"facebook/sam3+{file}").detail
    assert "no file runs/last.pt" in hub.weights("demo+runs/last.pt").detail
    monkeypatch.setenv("CHECKPOINT_DIR", str(file))
    assert hub.weights_in_docker().status == "ok"
    monkeypatch.setenv("CHECKPOINT", "facebook/sam3+/checkpoint")
    assert "needs a token" in hub.weights_in_docker().detail


def test_saved_tokens_and_downloaded_weights_count(tmp_path, hub_server):
    snapshot = tmp_path / "hub home" / "hub" / "models--facebook--sam3" / "snapshots" / "1"
    snapshot.mkdir(parents=True)
    assert hub.weights("facebook/sam3").status == "failed"
    (tmp_path / "hub home" / "token").write_text("good\n")
    assert hub.weights("facebook/sam3").status == "ok"
    hub_server.shutdown()
    hub_server.server_close()
    assert hub.weights("facebook/sam3").detail.startswith("cannot reach http://127.0.0.1")
    (snapshot / "model.safetensors").touch()
    assert hub.weights("facebook/sam3").status == "ok"


@pytest.mark.skipif(not shutil.which("gcc"), reason="no C compiler")
def test_the_drivers_answers_are_read(tmp_path, monkeypatch):
    def driver(status):
        library = tmp_path / f"libcuda{status}.so"
        command = ["gcc", "-shared", "-fPIC", f"-DSTATUS={status}", "-xc", "-", "-o", library]
        subprocess.run(command, input=DRIVER.encode(), check=True, env={"PATH": os.defpath})
        return gpus.find_driver(str(library))

    version = tmp_path / "version"
    version.write_text("NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  580.65.06  Rel")
    monkeypatch.setattr(gpus, "_KERNEL_MODULE", version)
    cards = Gpu("H200", (9, 0), 141 * 10**9), Gpu("T4", (7, 5), 16 * 10**9)
    assert driver(0) == Driver("580.65.06", (13, 2), cards)
    assert driver(100) == Driver("580.65.06", (13, 2), (), "CUDA_ERROR_NO_DEVICE")
    assert gpus.find_driver(str(tmp_path / "absent.so")) is None


@pytest.mark.parametrize(
    ("driver", "statuses", "fix"),
    [
        (None, ["failed", "failed"], "version 580"),
        (Driver("550.1", (12, 4), (H100,)), ["warning", "ok"], "version 580"),
        (Driver("580.1", (13, 0), ()), ["ok", "failed"], "CUDA_VISIBLE_DEVICES is '7'"),
        (Driver("580.1", (13, 0), (Gpu("V100", (7, 0), 1),)), ["ok", "failed"], "compute 7.5"),
        (Driver("580.1", (13, 0), (H100, Gpu("T4", (7, 5), 2**34))), ["ok", "warning"], "one type"),
        (Driver("550.1", (12, 4), (DISPLAY, H100)), ["warning", "warning"], "out: the GeForce"),
    ],
)
def test_drivers_and_gpus_that_will_not_do(monkeypatch, driver, statuses, fix):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    found = list(machine.gpu(driver))
    assert [finding.status for finding in found] == statuses
    assert any(fix in finding.fix for finding in found)


def test_libraries_are_tried_on_the_gpu_that_a_server_would_use(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", os.defpath)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("LD_LIBRARY_PATH", fake_driver(tmp_path, DISPLAY, H100)["LD_LIBRARY_PATH"])
    (tmp_path / "torch.py").write_text(
        "import os; exit(f'on {os.getenv(\"CUDA_VISIBLE_DEVICES\")}')"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert next(libraries.pytorch(has_gpu=True)).detail == "on 1"


def test_a_compiler_that_cannot_compile_is_noticed(tmp_path):
    assert "no C compiler" in machine.compiler().detail
    for status, wanted in ((1, "warning"), (0, "ok")):
        (tmp_path / "gcc").write_text(f"#!/bin/sh\nexit {status}\n")
        (tmp_path / "gcc").chmod(0o755)
        assert machine.compiler().status == wanted


def test_a_library_that_crashes_is_a_finding(monkeypatch, tmp_path):
    (tmp_path / "onnxruntime.py").write_text("import os; os.abort()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (found,) = libraries.onnx_runtime(has_gpu=True)
    assert found.status == "failed" and '".[gpu]"' in found.fix


def test_the_runtimes_follow_from_the_findings():
    def outlooks(*names):
        basics = ("PyTorch", "Disk", "Shared memory", "ONNX export", "Triton")
        found = examine.outlooks([Finding(name, "ok", "") for name in (*basics, *names)])
        return {each.runtime: each.needs or [each.device, *each.uses] for each in found}

    assert outlooks("ONNX Runtime") == {
        "torch": ["cpu", "in process", "sam3 serve"],
        "onnx": ["cpu", "in process", "sam3 serve"],
        "tensorrt": ["GPU", "TensorRT bindings"],
        "docker": ["GPU", "Docker"],
    }
    gpu = ("GPU", "PyTorch on the GPU")
    wheel = outlooks(*gpu, "TensorRT bindings", "TensorRT builder")
    assert (wheel["tensorrt"], wheel["onnx"]) == (["cuda", "in process"], ["ONNX Runtime"])
    image = outlooks(*gpu, "trtexec", "Triton's TensorRT backend")
    assert image["tensorrt"] == ["cuda", "sam3 serve"]


def test_it_runs_with_nothing_optional_installed(tmp_path):
    optional = "torch transformers onnx onnxscript onnxruntime huggingface_hub fastapi psutil scipy"
    optional += " tensorrt tensorrt_bindings tensorrt_rtx tensorrt_rtx_bindings pytriton"
    hiding = f"import sys; sys.modules.update(dict.fromkeys({optional.split()}))"
    (tmp_path / "sitecustomize.py").write_text(hiding)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "sam3_triton", "doctor", "--json"]
    report = json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}))

    findings = {finding["name"]: finding for finding in report["findings"]}
    assert all(bool(each["fix"]) == (each["status"] != "ok") for each in findings.values())
    for name, extra in {"PyTorch": "torch", "Reference": "build", "Triton": "server"}.items():
        assert f'pip install ".[{extra}]"' in findings[name]["fix"]
    assert findings["Docker"]["detail"] == "not installed"
    assert all(runtime["needs"] for runtime in report["runtimes"])


def test_the_installed_libraries_are_found():
    found = [*libraries.onnx_runtime(has_gpu=False), *libraries.triton()]
    assert [finding.status for finding in found[:2]] == ["ok", "ok"]
    assert "CPU" in found[0].detail and "NumPy 1." in found[1].detail


@pytest.mark.gpu
def test_the_driver_and_pytorch_agree_on_the_gpu():
    import torch

    card = gpus.find_driver().gpus[0]
    assert card.name == torch.cuda.get_device_name(0)
    assert card.capability == torch.cuda.get_device_capability(0)
    assert [finding.status for finding in libraries.pytorch(has_gpu=True)] == ["ok", "ok"]
