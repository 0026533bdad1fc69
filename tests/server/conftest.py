import subprocess

import pytest
from support.servers import holdable, serve


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """A self-signed certificate for 127.0.0.1, and its key."""
    folder = tmp_path_factory.mktemp("tls")
    cert, key = folder / "cert.pem", folder / "key.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test"
    extra = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run([*command.split(), *extra], check=True, capture_output=True)
    return cert, key


@pytest.fixture(scope="package")
def holdable_server():
    with holdable("--checkpoint=demo", "--device=cpu") as running:
        yield running


@pytest.fixture(scope="package")
def split_server():
    with serve("--checkpoint=demo", "--device=cpu", "--split") as running:
        yield running
