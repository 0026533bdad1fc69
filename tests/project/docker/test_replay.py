"""The Dockerfile's own lines, run in a throwaway root. It takes minutes and 10 GB: `just replay`.

For the base image stand this machine's /usr, /etc and /var, which an overlay keeps unchanged,
Python 3.12, the wheel's Triton in the image's layout, and a NumPy 2 where the image has one.
"""

import json
import os
import shlex
import shutil
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import pytest
from support.dockerfile import DALI, State, read_dockerfile
from support.scenes import CASES, FP16, ROOT, ask, assert_matches

from sam3_triton import Client
from sam3_triton.host.ports import free_ports
from sam3_triton.server.shared.installation import Installation

PYTHON = os.environ.get("SAM3_REPLAY_PYTHON")
# Arguments: Python's prefix, and the wheel's tritonserver folder. The mounts end with the script.
BASE_IMAGE = """
mkdir root && cd root
mkdir -m 1777 tmp
mkdir -p dev proc sys opt root run "./$1"
for folder in usr etc var; do
  mkdir -p $folder ../upper/$folder ../work/$folder
  mount -t overlay -o lowerdir=/$folder,upperdir=../upper/$folder,workdir=../work/$folder - $folder
done
cp -P /bin /sbin /lib /lib64 .
cp --remove-destination /etc/resolv.conf /etc/hosts etc/
for folder in dev proc sys; do mount --rbind /$folder $folder; done
mount -t tmpfs -o size=2g - dev/shm
[[ $1 == /usr* ]] || mount --bind -o ro "$1" "./$1"
ln -sf "$1/bin/python3.12" usr/local/bin/python3
rm -f usr/bin/docker usr/local/bin/docker

cp -r "$2" opt/tritonserver
cp -r "$2/../../nvidia_pytriton.libs" .
mv opt/tritonserver/python_backend_stubs/3.12/* opt/tritonserver/backends/python/
chmod -R a+rX opt/tritonserver nvidia_pytriton.libs
echo mounted
read -r || true
"""
# A build reaches the package index in this machine's way.
NETWORK = {
    name: value
    for name, value in os.environ.items()
    if name.lower().endswith("_proxy") or name in ("PIP_INDEX_URL", "PIP_CERT")
}


class Image:
    def __init__(self, root, holder):
        self.root, self._enter = root, ["nsenter", "--mount", f"--target={holder.pid}"]

    def command(self, state, *arguments, **variables):
        pairs = [f"{name}={value}" for name, value in (state.variables | variables).items()]
        switch = ["chroot", f"--userspec={state.user}", self.root]
        return [*self._enter, *switch, "env", "-i", f"--chdir={state.folder}", *pairs, *arguments]

    def run(self, state, line):
        subprocess.run(self.command(state, "/bin/bash", "-c", line, **NETWORK), check=True)

    def copy(self, line):
        *sources, target = shlex.split(line)
        for source in (ROOT / name for name in sources):
            into = f"{self.root}{target}{source.name * (source.is_file() and target[-1] == '/')}"
            subprocess.run([*self._enter, "mkdir", "-p", Path(into).parent], check=True)
            subprocess.run([*self._enter, "cp", "-rT", source, into], check=True)


@pytest.fixture
def image(tmp_path):
    assert os.geteuid() == 0, "mounting and changing the user need root"
    prefix = subprocess.check_output(
        [PYTHON, "-c", "import sys; print(sys.base_prefix)"], text=True
    )
    arguments = [prefix.strip(), Installation.find().backends.parent]
    command = ["unshare", "--mount", "bash", "-ec", BASE_IMAGE, "base", *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, umask=0o022, **pipes) as holder:
        assert holder.stdout.readline() == b"mounted\n"
        yield Image(tmp_path / "root", holder)
    shutil.rmtree(tmp_path)


@pytest.mark.skipif(not PYTHON, reason="`just replay` runs it")
@pytest.mark.timeout(3600)
def test_the_image_builds_and_gives_the_demos_answers(image):
    dockerfile = read_dockerfile()
    image.run(State(), f"python3 -m pip install --target {DALI} 'numpy>=2' packaging six")
    image.run(State(), "python3 -c 'import numpy; assert numpy.__version__ >= \"2\"'")
    for instruction, line, state in dockerfile.steps:
        print(instruction, line, flush=True)
        if instruction == "COPY":
            image.copy(line)
        else:
            image.run(state, line)

    state, commands = dockerfile.state, dockerfile.commands
    image.run(state, "[[ $(id -u) != 0 && ! -w /opt/sam3 ]]")
    grpc, http, metrics = free_ports(3)
    flags = f"--host=127.0.0.1 --grpc-port={grpc} --http-port={http} --metrics-port={metrics}"
    # FP16, so that it goes through the gate as on a GPU.
    given = {"CHECKPOINT": "demo", "PRECISION": "fp16", "SERVE_FLAGS": flags}
    for runtime in ("", "onnx"):
        started = replace(state, variables=state.variables | given | {"RUNTIME": runtime})
        server = subprocess.Popen(image.command(started, *commands["ENTRYPOINT"], *commands["CMD"]))
        try:
            while subprocess.call(image.command(started, *commands["HEALTHCHECK"], str(http))):
                assert server.poll() is None
                time.sleep(1)
            with Client(f"127.0.0.1:{grpc}") as client:
                info = client.info()
                assert (info.runtime, info.precision) == (runtime or "torch", "fp16")
                for case in CASES:
                    assert_matches(ask(client, case), case, **FP16)
        finally:
            server.terminate()
            status = server.wait(60)
        assert status == 0

    doctor = [*commands["ENTRYPOINT"], "doctor", "--json", "--checkpoint=demo"]
    report = json.loads(subprocess.check_output(image.command(state, *doctor)))
    assert report["packages"]["numpy"].startswith("1.")
    assert {each["name"]: each["status"] for each in report["findings"]}["C compiler"] == "ok"
