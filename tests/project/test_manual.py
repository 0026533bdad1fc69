"""The manual says what the code does, and its examples run."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import typer
from support.clips import picture_at, write_clip
from support.scenes import ROOT, SCENE, SCENES

from sam3_triton import errors
from sam3_triton.cli.main import build_app
from sam3_triton.protocol import plain
from sam3_triton.request import DetectRequest, options_of
from sam3_triton.server.http.schema import SegmentForm

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
COMMANDS = typer.main.get_command(build_app()).commands


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def in_tables(*pages):
    """The names that stand in a table's row."""
    lines = [line for page in pages for line in (DOCS / page).read_text().splitlines()]
    return set(re.findall(r"`([^`]+)`", "".join(line for line in lines if line.startswith("|"))))


def examples(page, language):
    pattern = rf"^```{language}\n(.*?)^```"
    return re.findall(pattern, (DOCS / page).read_text(), re.MULTILINE | re.DOTALL)


def run(command, code, server, folder):
    shutil.copy(SCENE, folder / "photo.png")
    code = code.replace("localhost:8001", server.grpc)
    code = code.replace("localhost:8000", server.http.removeprefix("http://"))
    env = os.environ | {"no_proxy": "127.0.0.1"}
    done = subprocess.run([*command, code], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_headline_is_that_of_the_committed_run():
    result = json.loads((DOCS / "benchmark.json").read_text())
    for page in (PAGES[0], DOCS / "performance.md"):
        text = " ".join(page.read_text().split())
        assert f"{result['median_ms']:.1f} ms" in text
        assert f"{result['images_per_second']:.0f} images" in text


def test_every_command_is_listed():
    listed = {name for name in in_tables("cli.md") if name.startswith("sam3 ")}
    assert listed == {f"sam3 {name}" for name in COMMANDS}


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_described(command):
    described = set(re.findall(r"--[a-z-]+", "".join(page.read_text() for page in PAGES)))
    flags = [{*x.opts, *x.secondary_opts} for x in COMMANDS[command].params if "--" in x.opts[0]]
    assert [names for names in flags if not names & described] == []


def test_every_option_and_error_code_is_listed():
    options = {name: x for name, x in options_of(DetectRequest).items() if x.help}
    codes = {kind.code for kind in vars(errors).values() if hasattr(kind, "code")}
    wanted = {*options, *(x.tensor for x in options.values()), *codes}
    assert wanted <= in_tables("requests.md")


def test_every_field_and_tensor_is_listed():
    tensors = {spec.name for spec in (*plain.inputs(), *plain.outputs())}
    assert {*tensors, *SegmentForm.model_fields} <= in_tables("requests.md", "http.md")
    tracker = {spec.name for spec in (*plain.inputs("tracker"), *plain.outputs("tracker"))}
    assert tracker - tensors <= set(re.findall(r"`(\w+)`", (DOCS / "tracking.md").read_text()))


def test_the_tracking_example_runs(server):
    names = {}
    exec(examples("tracking.md", "python")[0].replace("localhost:8001", server.grpc), names)
    assert names["clicked"] not in names["last"].live_ids and "ring" in names["last"].labels


def test_the_python_examples_run(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(SCENES, "photos")
    shutil.copy(SCENES / "truth.json", ".")
    write_clip("clip.mp4", [picture_at(0)])
    names = {}
    exec("\n".join(examples("python.md", "python")).replace("localhost:8001", server.grpc), names)
    assert all(map(len, [names["found"], names["suns"], names["frame"].found, *names["answers"]]))
    assert names["summary"].objects["round"] and names["result"].overall.mask_ap > 0.9


def test_the_tritonclient_example_runs(server, tmp_path):
    (code,) = examples("http.md", "python")
    printed = run([sys.executable, "-c"], code, server, tmp_path)
    rows = [line.split() for line in printed.splitlines()]
    assert sorted(index for index, _ in rows) == ["0"] * 3 + ["1"] * 3
    assert all(3000 < int(area) < 12_000 for _, area in rows)


def test_the_curl_examples_run(server, tmp_path):
    forms, tensors = examples("http.md", "sh")
    printed = run(["bash", "-ec"], forms.replace("curl ", "curl -w '\\n' "), server, tmp_path)
    answers = [json.loads(line) for line in printed.splitlines() if line]
    assert len(answers) == 3 and all(answer["detections"] for answer in answers)
    assert (tmp_path / "drawn.png").read_bytes().startswith(b"\x89PNG")

    outputs = json.loads(run(["bash", "-ec"], tensors, server, tmp_path))["outputs"]
    assert {x["name"]: x["shape"] for x in outputs} == {"boxes": [1, 3, 4], "scores": [1, 3]}
