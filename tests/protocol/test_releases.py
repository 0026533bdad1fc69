"""This release and the first one, on the two ends of a real connection."""

import io
import json
import os
import subprocess
import sys
import tarfile

import pytest
from support.scenes import ROOT, SCENE
from support.servers import serve

from sam3_triton import Box, Client, InvalidInput, Prompt

FIRST = "bf0d07d"
ASK = """
import json, sys
import sam3_triton
from sam3_triton import Box, Client, InvalidInput, Prompt
assert sam3_triton.__file__.startswith(sys.argv[1])
with Client(sys.argv[2]) as client:
    nut = client.exemplar(sys.argv[3], Box(286, 168, 107, 107))
    found = client.segment(sys.argv[3], [Prompt("circle", conf=0.7), nut], semantic=True)
    try:
        client.segment(b"no image", "circle")
    except InvalidInput as error:
        print(json.dumps([found.to_dict(), client.info().checkpoint, str(error)]))
"""


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    done = subprocess.run(["git", "-C", ROOT, "archive", FIRST, "src"], capture_output=True)
    if done.returncode:
        pytest.skip(f"this checkout has no commit {FIRST}")
    folder = tmp_path_factory.mktemp("first")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder, filter="data")
    # Triton's Python would find the installed package first.
    first = f"sys.path.insert(0, {str(folder / 'src')!r})\n"
    with (folder / "src/sam3_triton/server/repository.py").open("a") as repository:
        repository.write(f"_PATH += {first!r}\n")
    return str(folder / "src")


@pytest.mark.parametrize("way", ["grpc", "http"])
def test_its_client_works_with_this_server(first_release, server, way):
    command = [sys.executable, "-c", ASK, first_release, getattr(server, way), SCENE]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": first_release})
    found, checkpoint, refusal = json.loads(printed)
    with Client(server.grpc) as client:
        nut = client.exemplar(SCENE, Box(286, 168, 107, 107))
        wanted = client.segment(SCENE, [Prompt("circle", conf=0.7), nut], semantic=True)
    assert len(wanted) and found == wanted.to_dict()
    assert checkpoint == "demo" and refusal.startswith("the image is damaged")


def test_its_server_tells_this_client_of_the_upgrade(first_release):
    with serve("--checkpoint=demo", "--device=cpu", env={"PYTHONPATH": first_release}) as server:
        for url in (server.grpc, server.http):
            with Client(url) as client:
                assert client.info().tasks == ("detect",)
                with pytest.raises(InvalidInput, match="upgrade the server"):
                    client.segment(SCENE, "circle")
