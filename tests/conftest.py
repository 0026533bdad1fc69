import logging
import os
import shutil
import subprocess
from contextlib import ExitStack

import httpx
import pytest
from hypothesis import settings
from support.scenes import SCENE

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers already use every core


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """None with a GPU, whose memory some tests fill. One is spare, since they wait for exports."""
    return 0 if shutil.which("nvidia-smi") else min(os.cpu_count() + 1, 4)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    # A file stays on one worker. So do all that need the split server, which takes long to start.
    paths = {item.path for item in items}
    groups = {x: "split" if "split_server" in x.read_text() else str(x) for x in paths}
    items.sort(key=lambda item: groups[item.path] != "split" and item.path.stem != "test_contract")
    for item in items:
        item.add_marker(pytest.mark.xdist_group(groups[item.path]))
        if item.get_closest_marker("slow") and os.cpu_count() < 4 and not config.option.markexpr:
            item.add_marker(pytest.mark.skip(reason="slow on so few cores: run with -m slow"))
    if marked := [item for item in items if item.get_closest_marker("gpu")]:
        import torch

        if not torch.cuda.is_available():
            for item in marked:
                item.add_marker(pytest.mark.skip(reason="no GPU"))


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """One for the whole run, so that workers share their exports."""
    base = tmp_path_factory.getbasetemp()
    run = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ.setdefault("SAM3_CACHE", str(run / "cache"))


@pytest.fixture(autouse=True)
def _own_log_handlers():
    """The command line logs to the standard error of its time, which pytest then closes."""
    log = logging.getLogger("sam3_triton")
    before = log.handlers[:], log.propagate
    yield
    log.handlers[:], log.propagate = before


@pytest.fixture(scope="session")
def pipeline(_own_cache):
    """The demo model in this process, in FP32 on the CPU."""
    from sam3_triton.local import load

    return load("demo", device="cpu")


@pytest.fixture(scope="session")
def server(_own_cache):
    """`sam3 serve` with the demo model, in FP32 on the CPU. Shared: leave it running."""
    from support.servers import serve

    with serve("--checkpoint", "demo", "--device", "cpu") as running:
        yield running


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """A self-signed certificate for 127.0.0.1, and its key."""
    folder = tmp_path_factory.mktemp("tls")
    cert, key = folder / "cert.pem", folder / "key.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test"
    extra = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run([*command.split(), *extra], check=True, capture_output=True)
    return cert, key


@pytest.fixture(scope="session")
def holdable_server(_own_cache):
    from support.servers import holdable

    with holdable("--checkpoint=demo", "--device=cpu") as running:
        yield running


@pytest.fixture(scope="session")
def split_server(_own_cache):
    from support.servers import serve

    with serve("--checkpoint=demo", "--device=cpu", "--split") as running:
        yield running


@pytest.fixture
def own_export(tmp_path):
    """An FP32 export that the test may change."""
    from support.exports import export_folder

    return shutil.copytree(export_folder("fp32"), tmp_path / "my export")


class Caller(httpx.Client):
    def segment(self, image=SCENE, **fields):
        data = image if isinstance(image, bytes) else image.read_bytes()
        return self.post("/v1/segment", files={"image": data}, data=fields)


@pytest.fixture
def connect():
    with ExitStack() as stack:
        yield lambda url, **options: stack.enter_context(
            Caller(base_url=url, timeout=120, trust_env=False, verify=False, **options)
        )


@pytest.fixture
def http(server, connect):
    return connect(server.http)
