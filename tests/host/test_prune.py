"""`sam3 prune`."""

import os
import shutil
import subprocess
import sys
import time

import pytest
from support.commands import sam3
from support.exports import export_folder

USE = """
from sam3_triton.provision.materials import materialise
from sam3_triton.deployment import ModelOptions
materialise(ModelOptions("demo", "onnx", precision="fp32", device="cpu"))
print(flush=True)
input()
"""


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """A cache with two real exports."""
    sources = [export_folder("fp32"), export_folder("fp16")]
    monkeypatch.setenv("SAM3_CACHE", str(tmp_path))
    return [age(shutil.copytree(x, tmp_path / "exports" / x.name)) for x in sources]


def age(folder):
    os.utime(folder, (then := time.time() - 31 * 86400, then))
    return folder


def test_only_old_builds_of_ours_go(builds, tmp_path):
    old, recent = builds
    os.utime(recent)
    (theirs := tmp_path / "exports" / "holiday").mkdir()
    age(theirs)
    megabytes = sum(file.stat().st_size for file in old.iterdir()) / 1e6
    assert f"Would remove {megabytes:.1f} MB" in sam3("prune", "--dry-run").out and old.exists()
    assert str(old) in sam3("prune").out
    assert set(old.parent.iterdir()) == {recent, theirs}
    sam3("prune", "--days", 0)
    assert list(old.parent.iterdir()) == [theirs]


def test_a_build_stays_while_it_is_served_and_counts_as_used_until_the_end(builds):
    used, idle = builds
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", USE], **pipes) as server:
        server.stdout.readline()
        age(used)
        sam3("prune", "--days", 0)
        assert used.exists() and not idle.exists()
        server.communicate(b"\n")
    sam3("prune")
    assert used.exists()
