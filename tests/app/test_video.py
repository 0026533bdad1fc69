"""The video tab's routes, in front of a real Triton server with the demo model."""

import io
import json
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import httpx
import numpy as np
import pytest
from PIL import Image
from support.browser import running_app, wait_until
from support.commands import sam3
from support.scenes import SCENE

from sam3_triton.app.clips import Clips, remove_orphans
from sam3_triton.errors import Overloaded, ServerUnavailable

pytest.importorskip("gradio")
pytest.importorskip("av")

import av
from support.clips import Meddling, moving, read_clip, write_clip

from sam3_triton.app.video import example
from sam3_triton.app.video.order import Order

PICTURES = moving(6)
MOST_BYTES = 200_000


@pytest.fixture(scope="module")
def service(backend):
    return replace(backend, clips=Clips(MOST_BYTES))


@pytest.fixture(scope="module")
def app(service):
    with running_app(service) as url, httpx.Client(base_url=url, trust_env=False) as http:
        http.timeout = 60
        yield http


@pytest.fixture(autouse=True)
def scratch(service, tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    service.clips.clear()


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clip") / "a.mp4", PICTURES, sound="aac").read_bytes()


def upload(app, data, name="a.mp4"):
    return app.put("/sam3/clips", params={"name": name}, content=data)


def added(app, data, name="a.mp4"):
    route = f"/sam3/clips/{upload(app, data, name).raise_for_status().json()['token']}"
    wait_until(lambda: app.get(route).json()["counted"])
    return route


def ended(app, route):
    wait_until(lambda: app.get(route).json()["run"]["phase"] == "ended", 300)
    return app.get(route).json()


def run(app, route, **order):
    app.put(f"{route}/run", json=order).raise_for_status()
    return ended(app, route)


def download(app, route, result, kind, **options):
    return app.get(f"{route}/results/{result['id']}/{kind}", **options)


def words(command):
    """As a shell reads them."""
    script = f"sam3() {{ printf '%s\\0' \"$@\"; }}; {command}"
    return subprocess.check_output(["sh", "-c", script], text=True).split("\0")[:-1]


def written(name, codec, container=None):
    def write(folder):
        with av.open(str(folder / name), "w", container) as file:
            video = file.add_stream(codec, 25, width=320, height=240)
            video.gop_size, video.bit_rate = 3, 2_000_000
            for picture in PICTURES:
                file.mux(video.encode(av.VideoFrame.from_image(picture)))
            file.mux(video.encode(None))
        return (folder / name).read_bytes()

    return write


def turned(folder):
    stored = [picture.transpose(Image.Transpose.ROTATE_90) for picture in PICTURES]
    stamps = [0, 10, 200, 230, 500, 900]
    return write_clip(folder / "a.mov", stored, stamps, turn=(-90, False)).read_bytes()


def animated(folder, kind):
    PICTURES[0].save(file := io.BytesIO(), kind, save_all=True, append_images=PICTURES[1:])
    return file.getvalue()


FORMATS = {
    "turned and uneven": turned,
    "AVI": written("a.avi", "mpeg4"),
    "MKV": written("a.mkv", "libx264"),
    "MPEG-TS": written("a.ts", "mpeg2video"),
    "joined MPEG-TS": lambda folder: 2 * written("a.ts", "libx264")(folder),
    "bare H.264": written("a.h264", "libx264"),
    "GIF": lambda folder: animated(folder, "GIF"),
    "WebP": lambda folder: animated(folder, "WEBP"),
}


@pytest.mark.parametrize("kind", FORMATS)
def test_each_frame_is_shown_upright_under_its_number(app, kind, tmp_path):
    route = added(app, FORMATS[kind](tmp_path), "wrong.txt")
    state, count = app.get(route).json(), 12 if "joined" in kind else 6
    assert (state["width"], state["height"], state["frames"]) == (320, 240, count)
    for index in (count - 1, 1, 4, 0):
        shown = np.asarray(Image.open(io.BytesIO(app.get(f"{route}/frames/{index}").content)))
        errors = [np.abs(shown - np.asarray(picture, float)).mean() for picture in PICTURES]
        assert np.argmin(errors) == index % 6 and min(errors) < 4
    assert app.get(f"{route}/frames/{count}").json() == {"error": f"wrong.txt has no frame {count}"}


def test_the_command_gives_the_files_that_are_downloaded(app, clip, tmp_path, monkeypatch):
    name = "-it's $(a) b.mp4"
    route = added(app, clip, name)
    order = {"phrases": "circle, it's\\, $x", "objects": ["82,200 neg:9,9"], "at": 2, "stride": 2}
    result = run(app, route, **order, conf=0.45, sound=False)["result"]
    assert dict(result["counts"]) == {"circle": 2, "object": 1}
    assert "SAM 3's tracker" in result["facts"]
    assert "“it's, $x”" in result["messages"][-1]["text"]

    monkeypatch.chdir(tmp_path)
    Path(name).write_bytes(clip)
    assert sam3(*words(result["command"])).code == 0
    for kind in ("output", "mot"):
        assert (
            download(app, route, result, kind).content
            == Path(result["downloads"][kind]).read_bytes()
        )
    texts = (
        download(app, route, result, "jsonl").text,
        Path(result["downloads"]["jsonl"]).read_text(),
    )
    ours, theirs = ([json.loads(line)["detections"] for line in x.splitlines()] for x in texts)
    assert ours == theirs and len(ours) == 3
    part = download(app, route, result, "output", headers={"Range": "bytes=4-7"})
    assert (part.status_code, part.content) == (206, b"ftyp")  # a player seeks by this


def test_a_redaction_by_the_box_tracker(app, service, clip, tmp_path, monkeypatch):
    info = replace(service.client.info(), tasks=("detect", "select"))
    monkeypatch.setattr(service.client, "info", lambda *_: info)
    assert "without the tracker's weights" in app.get("/sam3/status").json()["no_tracker"]
    route = added(app, clip)
    result = run(app, route, phrases="square", effect="fill", stride=3)["result"]
    assert "The box tracker" in result["facts"]
    assert "hidden in 2 of 2 analysed frames" in result["messages"][-1]["text"]
    (tmp_path / "out.mp4").write_bytes(download(app, route, result, "output").content)
    first = read_clip(tmp_path / "out.mp4")[0][0].to_ndarray(format="rgb24")
    assert first[170:230, 40:100].max() < 30 < first[45, 40, 0]

    state = run(app, route, objects=["40,45"])  # which fails, and so costs no earlier result
    assert "needs the weights of SAM 3's tracker" in state["run"]["failure"]
    assert download(app, route, result, "output").status_code == 200
    newer = run(app, route, phrases="ring", effect="blur", stride=6)["result"]
    assert "Nothing was found, so nothing is hidden." in str(newer["messages"])
    assert download(app, route, result, "output").status_code == 404


def test_a_server_that_fails_leaves_the_frames_so_far(app, service, clip, monkeypatch):
    def fail_later(call, found):
        if call == 3:
            raise ServerUnavailable("gone")
        return found

    with type(service.client)(service.client.url) as client:
        monkeypatch.setattr(service.client, "track", Meddling(client, fail_later).track)
        state = run(app, added(app, clip), objects=["40,45"])
    assert "is down or starting" in state["run"]["failure"]
    assert state["result"]["downloads"]["output"] == "a-marked.partial.mp4"
    assert "part of the clip is missing" in state["result"]["messages"][0]["text"]


def test_visitors_take_turns_and_a_silent_page_loses_its_run(app, service, clip, gate, scratch):
    routes = [added(app, clip) for _ in range(3)]
    for number, (route, click) in enumerate(zip(routes, ["40,45", "70,200", "9,9"], strict=True)):
        app.put(f"{route}/run", json={"objects": [click]})
        wait_until(lambda number=number: len(gate.waiting) == min(number + 1, 2), 300)
    assert app.get(routes[2]).json()["run"]["phase"] == "waiting"
    assert app.put(f"{routes[0]}/run", json={"phrases": "ring"}).status_code == 409
    app.delete(f"{routes[2]}/run")
    assert ended(app, routes[2])["result"] is None

    silent = service.clips.get(routes[0].rpartition("/")[2])
    silent.last_used -= 301
    service.clips.remove_idle()
    gate.set()
    results = [ended(app, route)["result"] for route in routes[:2]]
    rows = [
        np.loadtxt(io.StringIO(download(app, route, result, "mot").text), delimiter=",", ndmin=2)
        for route, result in zip(routes, results, strict=False)
    ]
    assert len(rows[0]) < len(rows[1]) == 6
    np.testing.assert_allclose([own[0, 2:4] for own in rows], [(11, 16), (41, 171)], atol=4)
    assert download(app, routes[0], results[1], "mot").status_code == 404
    silent.last_used -= 3601
    service.clips.remove_idle()
    assert (app.get(routes[0]).status_code, len(list(scratch.iterdir()))) == (404, 2)


@pytest.mark.parametrize(
    ("order", "cause"),
    [
        ({"phrases": " , "}, "at least 1 prompt"),
        ({"objects": ["320,5"]}, "outside the image"),
        ({"objects": ["neg:5,5"]}, "only negative clicks"),
        ({"phrases": "ring", "conf": 2}, "conf"),
    ],
)
def test_a_bad_order_starts_nothing(app, clip, order, cause):
    route = added(app, clip)
    assert cause in app.put(f"{route}/run", json=order).json()["error"]
    assert app.get(route).json()["run"] is None


def test_bad_files_are_named_and_not_kept(app, clip, scratch, tmp_path):
    (other := tmp_path / "other.ts").write_bytes(FORMATS["MPEG-TS"](tmp_path))
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{other}\n#EXT-X-ENDLIST\n"
    for data in (
        b"",
        b"words",
        clip[:3000],
        SCENE.read_bytes(),
        playlist.encode(),
        b"ffconcat version 1.0\nfile clip\n",
    ):
        reply = upload(app, data, "holiday.m3u8")
        assert reply.status_code == 400
        assert reply.json()["error"].startswith("cannot open holiday.m3u8: it is damaged, or not a")
    for body in (bytes(MOST_BYTES + 1), iter([bytes(MOST_BYTES), b"x"])):
        reply = upload(app, body)
        assert reply.status_code == 413 and "200,000" in reply.json()["error"]
    assert not any(scratch.iterdir())


def test_a_clip_is_served_only_under_its_token(app, service, clip):
    route = added(app, clip)
    path = service.clips.get(route.rpartition("/")[2]).path
    assert path.parent.stat().st_mode & 0o077 == 0
    assert app.get(f"/gradio_api/file={path}").status_code == 403
    assert app.get("/sam3/clips/guess/frames/0").status_code == 404
    app.delete(route)
    assert not path.parent.exists()


def test_room_and_what_a_killed_app_left(scratch):
    clips = Clips(10)
    kept = [clips.add("a", 10) for _ in range(4)]
    with pytest.raises(Overloaded):
        clips.add("b", 1)
    kept[0].last_used -= 301
    kept[0] = clips.add("b", 1)
    kept[0].path.touch()
    (orphan := scratch / "sam3-clip-old").mkdir()
    for path in kept[0].folder.iterdir():
        (orphan / path.name).touch()
    remove_orphans()
    assert set(scratch.iterdir()) == {clip.folder for clip in kept}
    clips.clear()
    assert not any(scratch.iterdir())


def test_the_examples_fit_their_clip(service):
    with av.open(io.BytesIO(example.clip())) as file:
        first = next(file.decode()).to_image()
    named, clicked, _ = (
        Order(**{key: value for key, value in order.items() if key != "title"})
        for order in example.orders(True)
    )
    found = service.client.segment(first, named.asked["prompts"])
    assert sorted(found.labels) == ["circle", "circle", "triangle"]
    box = service.client.select(first, clicked.hints).boxes[0]
    np.testing.assert_allclose(box, [32, 32, 148, 148], atol=6)
    assert not any(order["objects"] for order in example.orders(False))
