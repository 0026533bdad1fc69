"""The pages on the command line and the Python API say what the code does."""

import pkgutil
import re

import pytest
from support.clips import picture_at, write_clip
from support.commands import sam3
from support.scenes import ROOT

from sam3_triton.cli import commands

DOCS = ROOT / "docs"


@pytest.mark.parametrize("page", ["python.md", "tiles.md", "exemplars.md", "video.md"])
def test_python_examples_run(server, tmp_path, monkeypatch, page):
    monkeypatch.chdir(tmp_path)
    write_clip("clip.mp4", [picture_at(0)])
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    names = {}
    exec("\n".join(blocks).replace("localhost:8001", server.grpc), names)
    assert len(names["frame"].found if page == "video.md" else names["found"]) > 0


def test_every_command_is_listed():
    listed = re.findall(r"^\| `sam3 (\w+)`", (DOCS / "cli.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(m.name for m in pkgutil.iter_modules(commands.__path__))


@pytest.mark.parametrize(("command", "pages"), [("segment", ["cli"]), ("video", ["cli", "video"])])
def test_every_option_is_described(command, pages):
    text = "".join((DOCS / f"{page}.md").read_text() for page in pages)
    options = set(re.findall(r"--[a-z-]+", sam3(command, "--help").out))
    assert "--prompt" in options and options <= set(re.findall(r"--[a-z-]+", text))
