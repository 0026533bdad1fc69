import json
import subprocess
import sys

import numpy as np
import psutil
import pytest
from PIL import Image
from support.commands import DEMO, sam3
from support.scenes import ROOT, SCENE

from sam3_triton import demo, draw, images


@pytest.fixture
def ask(server):
    def ask(*flags, image=SCENE):
        result = sam3("segment", image, *flags, "--json", "--url", server.grpc)
        assert result.code == 0, result.err
        return json.loads(result.out)

    return ask


def labels(answer):
    return sorted(entry["label"] for entry in answer["detections"])


def test_json_is_all_that_is_printed_in_process(pipeline, tmp_path):
    flags = ("--prompt", "circle", "--prompt", " ring,", "--json", "--output", tmp_path / "a.png")
    result = sam3("segment", SCENE, *flags, *DEMO)
    assert json.loads(result.out) == pipeline.segment(SCENE, ["circle", "ring"]).to_dict()


def test_the_table_shows_objects_misses_and_timings(server):
    result = sam3("segment", SCENE, "--prompt", "circle,[/b]:cat:\x1b[2J", "--url", server.http)
    lines = result.out.splitlines()
    assert lines[0].split() == ["label", "score", "x1", "y1", "x2", "y2", "mask", "pixels"]
    assert sum(line.startswith("circle ") for line in lines) == 3
    assert r"[/b]:cat:\x1b[2J" in result.out and "\x1b" not in result.out
    assert lines[-1].startswith("Time in ms:") and "round trip" in lines[-1]


def test_each_option_reaches_the_model(ask):
    assert labels(ask("--prompt", "person")) == []
    assert labels(ask("--boxes", "pos:281,9,116,116")) == ["object"]
    assert labels(ask("--boxes", "pos:281,9,116,116", "--group-similar")) == ["object"] * 2
    assert labels(ask("--prompt", "circle", "--boxes", "neg:281,9,116,116")) == ["circle"]
    assert len(labels(ask("--prompt", "circle,red circle"))) == 4
    assert len(labels(ask("--prompt", "circle,red circle", "--one-label"))) == 3
    assert len(labels(ask("--prompt", "circle,ring", "--max-detections", 2))) == 2
    assert "--tile" in ask("--prompt", "circle", "--conf", 0)["warnings"][0]
    plain = ask("--prompt", "circle", "--no-masks", "--semantic")
    assert "mask" not in plain["detections"][0] and plain["semantic"][0]["label"] == "circle"
    tiled = ask("--prompt", "circle", "--tile", 400)
    assert labels(tiled) == ["circle"] * 3 and tiled != ask("--prompt", "circle")


@pytest.mark.parametrize(("flags", "paint"), [((), draw.draw), (("--blur",), draw.blur)])
def test_the_picture_is_upright_and_carries_no_metadata(ask, pipeline, tmp_path, flags, paint):
    exif = Image.Exif()
    exif[0x0112] = 6
    turned, output = tmp_path / "turned.png", tmp_path / "new" / "out.PNG"
    Image.open(SCENE).transpose(Image.Transpose.ROTATE_90).save(turned, exif=exif)
    ask("--prompt", "circle", "--output", output, *flags, image=turned)
    wanted = paint(images.load(SCENE), pipeline.segment(SCENE, "circle"))
    with Image.open(output) as written:
        assert (np.asarray(written) != np.asarray(wanted)).mean() < 0.001
        assert not written.getexif()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.png", "--prompt", "a"], "cannot read absent.png"),
        (["text.png", "--prompt", "a"], "text.png: the image is damaged"),
        (["in.png"], "0 prompts given"),
        (["in.png", "--boxes", "1,2,3"], "cannot read the box"),
        (["in.png", "--exemplar", "text.png"], "cannot read text.png"),
        (["in.png", "--prompt", "a", "--conf", "50"], "between 0 and 1"),
        (["in.png", "--prompt", "a", "--tile", "4"], "at least 64"),
        (["in.png", "--prompt", "a", "--max-pixels", "1000"], "the limit is 1,000"),
        (["in.png", "--prompt", "a", "--blur"], "--blur needs --output"),
        (["in.png", "--prompt", "a", "--output", "./in.png"], "it is the input"),
        (["in.png", "--prompt", "a", "--output", "out.pdf"], "must end in .png"),
        (["in.png", "--prompt", "a", "--output", "text.png/a.png"], "is not a folder"),
    ],
)
def test_bad_input_is_refused_before_a_model_loads(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.png").write_bytes(SCENE.read_bytes())
    (tmp_path / "text.png").write_text("not a picture")
    result = sam3("segment", *arguments, "--checkpoint", tmp_path)
    assert (result.code, result.out) == (2, "") and message in result.err
    assert (tmp_path / "in.png").read_bytes() == SCENE.read_bytes()


def test_the_root_script_reads_a_pipe_and_needs_no_torch(server, tmp_path):
    command = [sys.executable, "-X", "importtime", ROOT / "call_triton_pipeline.py", "/dev/stdin"]
    command += ["--prompt", "ring", "--json", "--output", tmp_path / "a.jpg", "--url", server.grpc]
    done = subprocess.run(command, input=SCENE.read_bytes(), capture_output=True, check=True)
    assert labels(json.loads(done.stdout)) == ["ring"] * 3
    assert Image.open(tmp_path / "a.jpg").size == (640, 480)
    imported = {line.rpartition(b"|")[2].strip() for line in done.stderr.splitlines()}
    assert b"numpy" in imported and imported.isdisjoint({b"torch", b"av", b"scipy"})


def test_the_demo_writes_its_picture_and_stops_its_server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = set(psutil.Process().children())
    result = sam3("demo")
    assert result.code == 0 and (result.out + result.err).count(demo.NOTICE) == 1, result.err
    assert any(line.startswith("circle ") for line in result.out.splitlines())
    marked, sample = np.asarray(Image.open("demo.png")), np.asarray(images.load(demo.SAMPLE))
    assert 0.05 < (marked != sample).any(2).mean() < 0.6
    assert set(psutil.Process().children()) <= before
