"""scripts/pack_conda_env.sh. Packing takes minutes and gigabytes, so its product is opt-in."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from support.scenes import CASES, ROOT, ask, assert_matches

from sam3_triton import Client
from sam3_triton.host.ports import free_ports
from sam3_triton.server import repository
from sam3_triton.server.shared.installation import Installation
from sam3_triton.server.shared.options import ServeOptions

SCRIPT = ROOT / "scripts" / "pack_conda_env.sh"
PACKED = os.environ.get("SAM3_PACKED_ENV")
PARAMETER = """
parameters {
  key: "EXECUTION_ENV_PATH"
  value { string_value: "$$TRITON_MODEL_DIRECTORY/sam3-env.tar.gz" }
}
"""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--python", "3.13"], "allows 3.11 or 3.12"),
        (["--python"], "allows 3.11 or 3.12"),
        (["env.zip"], "must end in .tar.gz"),
        (["absent/env.tar.gz"], "does not exist"),
        (["--force"], "there is no option --force"),
    ],
)
def test_bad_arguments_are_refused_before_any_download(programs, arguments, message):
    programs.add("micromamba")
    assert programs.run(SCRIPT, *arguments) == []
    assert programs.done.returncode == 2 and message in programs.done.stderr


@pytest.mark.skipif(not PACKED, reason="SAM3_PACKED_ENV names no environment packed for 3.12")
@pytest.mark.timeout(1800)
def test_the_packed_environment_runs_the_pipeline_in_a_bare_triton(pipeline, tmp_path):
    triton, models = Installation.find(), tmp_path / "models"
    shutil.copytree(repository.generate(pipeline.deployment, ServeOptions()), models)
    model = models / "pipeline"
    # As in NVIDIA's image: the stock model, and a backend whose stub is for Python 3.12.
    (model / "1" / "model.py").write_text(repository.stock_texts()["pipeline/1/model.py"])
    (model / repository.STUB).unlink()
    wheel, backend = triton.executable.parents[1], tmp_path / "backends" / "python"
    backend.mkdir(parents=True)
    for file in (*wheel.glob("backends/python/*.*"), *wheel.glob("python_backend_stubs/3.12/*")):
        (backend / file.name).symlink_to(file)
    (model / "sam3-env.tar.gz").symlink_to(Path(PACKED).absolute())
    with (model / "config.pbtxt").open("a") as config:
        config.write(PARAMETER)

    (port,) = free_ports(1)
    command = [triton.executable, f"--model-repository={models}"]
    command += [f"--backend-directory={backend.parent}", "--disable-auto-complete-config"]
    command += ["--allow-http=false", "--allow-metrics=false"]
    command += ["--grpc-address=127.0.0.1", f"--grpc-port={port}"]
    server = subprocess.Popen(command, env={"PATH": os.defpath, "HOME": str(tmp_path)})
    try:
        with Client(f"127.0.0.1:{port}") as client:
            while not client.is_ready():
                assert server.poll() is None
                time.sleep(1)
            for case in CASES:
                assert_matches(ask(client, case), case)
    finally:
        server.terminate()
        server.wait(120)
