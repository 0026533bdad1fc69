"""The back end over HTTP, with the calls that Label Studio makes."""

import io
from contextlib import ExitStack

import httpx
import numpy as np
import psutil
import pytest
from PIL import Image
from support.annotation import (
    BRUSH,
    DRAWN,
    LABELS,
    LEGACY,
    PERSONAL,
    POLYGON,
    READY_CONFIG,
    RECTANGLE,
    assert_same_objects,
    boxes_of,
    config,
    lying_down,
    masks_of,
    painted,
    running_backend,
    truth,
)
from support.commands import sam3
from support.label_studio import backend_command
from support.scenes import SCENE

from sam3_triton import Box, Client, Point, Prompt
from sam3_triton.annotation.label_studio import backend, web
from sam3_triton.host.ports import free_ports
from sam3_triton.workflows.classes import Classes

UPLOAD = "/data/upload/1/a.png"


class Caller(httpx.Client):
    def set_up(self, interface=READY_CONFIG, **options):
        return self.post("/setup", json={"project": "1.0", "schema": interface}, **options)

    def predict(self, *tasks, interface=READY_CONFIG, drawn=None):
        datas = [x if isinstance(x, dict) else {"image": x} for x in tasks or [UPLOAD]]
        request = {
            "tasks": [{"id": number, "data": data} for number, data in enumerate(datas, 1)],
            "label_config": interface,
            "params": {"context": None if drawn is None else {"result": drawn}},
        }
        return self.post("/predict", json=request).raise_for_status().json()["results"]

    def regions(self, *tasks, **options):
        (answer,) = self.predict(*tasks, **options)
        assert "error" not in answer
        return answer["result"]


@pytest.fixture
def start(pipeline, studio):
    with ExitStack() as stack:

        def start(key=LEGACY, segmenter=pipeline, **options):
            url = stack.enter_context(running_backend(segmenter, studio.url, key, **options))
            return stack.enter_context(Caller(base_url=url, timeout=120, trust_env=False))

        yield start


@pytest.fixture(scope="module")
def found(pipeline):
    return pipeline.segment(SCENE, LABELS)


def mark(kind, label, size=(640, 480), **value):
    """As the editor sends it, from pixels."""
    sides = {"x": size[0], "y": size[1], "width": size[0], "height": size[1]}
    return {
        "type": kind,
        "from_name": kind,
        "to_name": "image",
        "original_width": size[0],
        "original_height": size[1],
        "is_positive": value.pop("positive", True),
        "value": {key: x * 100 / sides.get(key, 100) for key, x in value.items()} | {kind: [label]},
    }


def click(x, y, label="circle", **more):
    return mark("keypointlabels", label, x=x, y=y, **more)


def box(x, y, width, height, label="circle", **more):
    return mark("rectanglelabels", label, x=x, y=y, width=width, height=height, **more)


@pytest.mark.parametrize(
    ("tags", "kinds", "shapes", "least"),
    [
        (["BrushLabels"], ["brushlabels"], masks_of, BRUSH),
        (["PolygonLabels", "BrushLabels"], ["polygonlabels"], masks_of, POLYGON),
        (["RectangleLabels"], ["rectanglelabels"], boxes_of, RECTANGLE),
        (['RectangleLabels smart="true"', "BrushLabels"], ["brushlabels"], masks_of, BRUSH),
        (
            ['BrushLabels model_skip="true"', "Polygon", "Labels"],
            ["polygon", "labels"],
            masks_of,
            POLYGON,
        ),
    ],
)
def test_tasks_are_prelabelled_as_the_configuration_asks(start, found, tags, kinds, shapes, least):
    caller, interface = start(), config(*tags)
    (answer,) = caller.predict(interface=interface)
    assert_same_objects(painted(answer["result"]), shapes(found), least)
    assert [(x["type"], x["from_name"]) for x in answer["result"]] == [(x, x) for x in kinds] * 6
    assert len({result["id"] for result in answer["result"]}) == 6
    assert answer["score"] == pytest.approx(found.scores.min(), abs=1e-5)
    assert answer["model_version"] == caller.set_up(interface).json()["model_version"]


def test_labels_have_phrases_thresholds_and_aliases(start, found):
    labels = [
        'value="round" alias="R" predicted_values="circle, yellow circle"',
        "washer",
        'value="red circle" model_skip="true"',
        'value="blue ring" model_score_threshold="1"',
    ]
    caller = start(classes=Classes.of({"washer": "ring", "round": "square", "other": "circle"}))
    regions = painted(caller.regions(interface=config("BrushLabels", labels=labels)))
    names = {"circle": "R", "ring": "washer"}
    assert_same_objects(regions, [(names[label], x) for label, x in masks_of(found)], POLYGON)


def test_the_version_changes_with_whatever_changes_the_answers(start):
    plain, other = start(), config("BrushLabels", labels=["circle"])
    callers = [plain, start(conf=0.4), start(classes=Classes.of({"ring": Prompt("red ring")}))]
    replies = [x.set_up() for x in callers] + [plain.set_up(other), start().set_up()]
    versions = [reply.json()["model_version"] for reply in replies]
    assert len(set(versions)) == 4 and versions[0] == versions[-1]


def test_a_task_may_list_its_own_labels_and_several_pictures(start, studio, found):
    studio.files["/data/b.jpg"] = lying_down(2)
    interface = config('BrushLabels value="$kinds"', image='valueList="$scan.pages"', labels=[])
    data = {"scan": {"pages": ["/data/b.jpg", UPLOAD]}, "kinds": [{"value": "circle"}]}
    caller = start()
    regions = caller.regions(data, interface=interface)
    first, second = ([x for x in regions if x["item_index"] == index] for index in (0, 1))
    assert_same_objects(painted(first), truth(2, ["circle"]), DRAWN)
    assert_same_objects(painted(second), masks_of(found["circle"]), POLYGON)
    drawn = [click(9, 9, size=(480, 640)) | {"item_index": 0}, click(88, 93) | {"item_index": 1}]
    (region,) = caller.regions(data, interface=interface, drawn=drawn)
    assert region["item_index"] == 1 and painted([region])[0][1][93, 88]


@pytest.mark.parametrize(("kind", "turns"), [("JPEG", 0), ("WEBP", 1)])
def test_regions_fit_the_picture_as_browsers_turn_it(start, studio, kind, turns):
    studio.files[UPLOAD] = lying_down(2, kind)
    wanted = [(label, np.rot90(mask, turns)) for label, mask in truth(2, ["circle"])]
    regions = start().regions(interface=config("BrushLabels", labels=["circle"]))
    assert_same_objects(painted(regions), wanted, DRAWN)


@pytest.mark.parametrize(
    ("drawn", "objects"),
    [
        ([click(88, 93), click(40, 50, positive=False)], [Point(88, 93), Point(40, 50, False)]),
        ([click(640, 480)], [Point(639, 479)]),
        ([box(148, 34, 118, 120, rotation=90)], [Box(28, 34, 120, 118)]),
        (
            [box(29, 34, 118, 118), box(281, 9, 116, 116), click(339, 67)],
            [[Box(29, 34, 118, 118)], [Box(281, 9, 116, 116), Point(339, 67)]],
        ),
    ],
)
def test_clicks_and_boxes_get_what_select_gives(start, pipeline, drawn, objects):
    wanted = pipeline.select(SCENE, objects)
    wanted = [("circle", mask) for _, mask in masks_of(wanted) if mask.any()]
    assert_same_objects(painted(start().regions(drawn=drawn)), wanted)


def test_further_clicks_fetch_nothing_and_replace_no_region(start, studio, monkeypatch):
    monkeypatch.setattr(backend, "_KEPT_SECONDS", 10**12)
    caller, interface = start(), config("RectangleLabels", "BrushLabels")
    first, second = (
        caller.regions(interface=interface, drawn=[box(29, 34, 118, 118)])[0] for _ in range(2)
    )
    assert first["type"] == "brushlabels" and first["id"] != second["id"]
    assert caller.regions(drawn=[]) == []  # the last click was deleted
    assert len(studio.requests) == 1


@pytest.mark.parametrize(
    ("drawn", "cause"),
    [
        ([click(88, 93, "moon")], "no brush, polygon or rectangle has the label 'moon'"),
        ([mark("keypoint", None, x=88, y=93)], "has no label"),
        ([click(88, 93, positive=False)], "only negative clicks"),
        ([click(88, 93, size=(480, 640))], "640 x 480, but the browser shows 480 x 640"),
        ([mark("brushlabels", "circle")], "only the smart keypoint and the smart rectangle"),
        ([mark("keypointlabels", "circle")], "cannot be read"),
        ("text", "cannot be read"),
    ],
)
def test_marks_that_cannot_be_answered_are_named(start, drawn, cause):
    (answer,) = start().predict(drawn=drawn)
    assert list(answer) == ["error"] and cause in answer["error"]


def test_bad_tasks_are_named_and_the_others_go_on(start, studio, elsewhere, found, caplog):
    studio.files |= {"/data/text.png": b"<html>", "/data/cut.webp": lying_down(5, "WEBP")[:-900]}
    bad = {
        "/data/gone.png": "cannot fetch /data/gone.png",
        "/data/text.png": "/data/text.png: the image is damaged",
        "/data/cut.webp": "/data/cut.webp: the image is",
        elsewhere.url: "--allow-host",
        None: "no image's address under $image",
    }
    *failed, last = start().predict(*bad, UPLOAD)
    for number, (answer, cause) in enumerate(zip(failed, bad.values(), strict=True), 1):
        assert list(answer) == ["error"] and answer["error"].startswith(f"task {number}: ")
        assert cause in answer["error"] and answer["error"] in caplog.text
    assert_same_objects(painted(last["result"]), masks_of(found))


def test_a_wrong_token_stops_only_the_tasks_that_need_it(start, elsewhere):
    assert "LABEL_STUDIO_API_KEY" in start("wrong").set_up().reason_phrase
    caller = start("wrong", hosts=[elsewhere.host])
    assert caller.set_up().is_success
    refused, answered = caller.predict(UPLOAD, elsewhere.url)
    assert "LABEL_STUDIO_API_KEY" in refused["error"] and len(answered["result"]) == 6


def test_an_empty_picture_is_no_error_but_a_label_too_long_is(start, studio):
    Image.new("RGB", (64, 48), "grey").save(blank := io.BytesIO(), "PNG")
    studio.files[UPLOAD], caller = blank.getvalue(), start()
    assert caller.regions() == []
    (answer,) = caller.predict(interface=config("BrushLabels", labels=["ring", "red " * 40]))
    assert "the label 'red red" in answer["error"] and "tokens" in answer["error"]


@pytest.mark.parametrize(
    ("interface", "cause"),
    [
        (config("KeyPointLabels", "Labels"), "no usable labels"),
        (config("BrushLabels", "Rectangle", labels=[" "]), "no usable labels"),
        (config("BrushLabels").replace("<Image", "<Text"), "an Image tag"),
        (config('BrushLabels model_score_threshold="50%"'), "model_score_threshold='50%'"),
        (config("BrushLabels", labels=['value="&lt;b&gt;é" model_score_threshold="2"']), "'?b??'"),
        ("<View>", "is not XML"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><View/>', "DOCTYPE"),
        (None, "no labelling configuration"),
    ],
)
def test_a_bad_configuration_is_named_where_label_studio_shows_it(start, interface, cause):
    reply = start().set_up(interface)
    assert reply.status_code == 400 and cause in reply.reason_phrase


def test_a_server_that_is_away_is_named(start):
    with Client(url := f"127.0.0.1:{free_ports(1)[0]}", retries=0) as client:
        reply = start(segmenter=client).set_up()
    assert reply.status_code == 503 and url in reply.reason_phrase


@pytest.mark.parametrize(
    ("module", "limit", "value"),
    [(backend, "BATCH_TASKS", 1), (backend, "BATCH_SECONDS", 0), (web, "MAX_BODY", 100)],
)
def test_a_batch_too_large_is_asked_for_one_by_one(start, monkeypatch, module, limit, value):
    monkeypatch.setattr(module, limit, value)
    assert start().predict(UPLOAD, UPLOAD) == [[]]


def test_who_may_call(start, studio):
    caller = start(password="sésame")
    assert caller.get("/health").is_success and caller.post("/webhook", json={}).is_success
    assert [caller.set_up(auth=x).status_code for x in (None, ("a", "b"))] == [401, 401]
    assert caller.post("/predict", json={}).status_code == 401
    assert start().set_up(headers={"Origin": "http://page.example"}).status_code == 403
    assert not studio.requests
    for encoding in ("utf-8", "latin-1"):
        assert caller.set_up(auth=("anyone", "sésame".encode(encoding))).is_success
    for body in (b"[]", b"{", b"[" * 100_000, b'{"tasks": [1]}'):
        assert caller.post("/predict", content=body, auth=("", "sésame")).status_code == 400


def test_the_command_listens_on_loopback_and_stops_cleanly(server, studio, elsewhere):
    flags = f"--url={server.grpc}", f"--allow-host={elsewhere.host}"
    with backend_command(studio.url, PERSONAL, *flags) as (url, process):
        listening = [x for x in psutil.Process(process.pid).net_connections() if not x.raddr]
        assert [x.laddr.ip for x in listening] == ["127.0.0.1"]
        with Caller(base_url=url, timeout=120, trust_env=False) as caller:
            for answer in caller.predict(UPLOAD, elsewhere.url):
                assert_same_objects(painted(answer["result"]), truth(1), DRAWN)
    assert process.returncode == 0


def test_the_command_refuses_bad_settings(monkeypatch):
    monkeypatch.setenv("LABEL_STUDIO_URL", "localhost:8080")
    for flags, cause in [([], "LABEL_STUDIO_URL is"), (["--conf=2"], "conf is 2")]:
        done = sam3("label-studio", *flags)
        assert done.code == 2 and cause in done.err
