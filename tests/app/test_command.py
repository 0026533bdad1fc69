import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from support.scenes import ROOT
from support.servers import wait_for

from sam3_triton.cli.main import main

pytest.importorskip("gradio")
psutil = pytest.importorskip("psutil")


@pytest.mark.slow
def test_the_app_starts_and_stops_a_server_of_its_own():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [sys.executable, ROOT / "gradio_app.py", "--checkpoint", "demo", "--device", "cpu"]
    environment = os.environ | {"GRADIO_PORT": str(port), "GRADIO_ANALYTICS_ENABLED": "True"}
    with psutil.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as app:
        try:
            address = f"http://127.0.0.1:{port}"
            assert any(address in line for line in app.stderr)
            with httpx.Client(base_url=address, trust_env=False, timeout=60) as http:
                wait_for(lambda: http.get("/sam3/status").json()["ready"])
                assert http.get("/sam3/status").json()["summary"].startswith("demo")
                assert http.get("/config").json()["analytics_enabled"] is False
            listening = [c.laddr for c in app.net_connections() if c.status == psutil.CONN_LISTEN]
            assert listening == [("127.0.0.1", port)]
            assert "libtorch" not in Path(f"/proc/{app.pid}/maps").read_text()
            children = app.children(recursive=True)
            assert children
        finally:
            app.terminate()
        assert app.wait(60) == 0
    for child in children:
        with suppress(psutil.NoSuchProcess):
            assert child.status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--url", "localhost:1", "--checkpoint", "demo"], 2, "not both"),
        (["--size", "644"], 2, "need --checkpoint"),
        (["--checkpoint", "demo"], 1, "choose another with --port"),
    ],
)
def test_mistakes_are_named_before_anything_starts(capsys, flags, status, message):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit) as stopped:
        main(["app", "--port", str(taken.getsockname()[1]), *flags])
    assert stopped.value.code == status
    assert message in capsys.readouterr().err
