"""With Label Studio itself, whose command is in SAM3_LABEL_STUDIO: see `just test-label-studio`."""

import json
import os
import shlex
import shutil

import pytest
from PIL import Image
from support.annotation import (
    BRUSH,
    DRAWN,
    LABELS,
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
    web_server,
)
from support.browser import chromium, needs_chromium
from support.commands import sam3
from support.label_studio import (
    LEGACY_TOKEN,
    Annotator,
    Studio,
    backend_command,
    running_label_studio,
)
from support.scenes import SCENE, SCENES

from sam3_triton import Client
from sam3_triton.annotation.label_studio import backend
from sam3_triton.masks import rle

COMMAND = shlex.split(os.environ.get("SAM3_LABEL_STUDIO", ""))
pytestmark = [
    pytest.mark.skipif(not COMMAND, reason="needs Label Studio: run `just test-label-studio`"),
    needs_chromium,
    pytest.mark.timeout(1800),
]
SIZES = {1: (640, 480), 2: (480, 640)}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("label-studio") / "photos"
    folder.mkdir()
    shutil.copy(SCENE, folder / "scène 1.png")
    (folder / "rotated.jpg").write_bytes(lying_down(2))
    return folder


@pytest.fixture(scope="module")
def studio(photos):
    with running_label_studio(COMMAND, photos.parent) as url, Studio(url) as api:
        yield api


@pytest.fixture(scope="module")
def personal_token(studio):
    return studio.call("POST", "token/")["token"]


@pytest.fixture(scope="module")
def address(studio, server, personal_token):
    with backend_command(studio.url, personal_token, f"--url={server.grpc}") as (address, _):
        yield address


@pytest.fixture(scope="module")
def annotator(studio):
    with chromium() as browser:
        yield Annotator(browser, studio.url)


@pytest.fixture(scope="module")
def client(server):
    with Client(server.grpc) as connected:
        yield connected


def connected_project(studio, address, interface=READY_CONFIG):
    project = studio.project(interface)
    reply = studio.connect(project, address)
    assert reply.is_success, reply.text
    return project


def predicted(task):
    (prediction,) = task["predictions"]
    return painted(prediction["result"])


@pytest.fixture(scope="module")
def export(studio, address, annotator, photos, client):
    """An annotator's work on two pre-labelled uploads, in Label Studio's JSON."""
    project = connected_project(studio, address)
    studio.upload(project, photos / "scène 1.png", photos / "rotated.jpg")
    upright, rotated = studio.prelabel(project)
    for task, name, scene in [(upright, "scène 1.png", 1), (rotated, "rotated.jpg", 2)]:
        assert_same_objects(predicted(task), masks_of(client.segment(photos / name, LABELS)))
        assert_same_objects(predicted(task), truth(scene), DRAWN)

    annotator.open(upright, SIZES[1], regions=6)
    for label in ["ring"] * 3 + ["circle"] * 3:
        annotator.delete(label)
    annotator.box("ring", 482, 176, 128, 128)
    annotator.accept()
    annotator.click("circle", 88, 93)
    annotator.accept()
    annotator.submit()

    annotator.open(rotated, SIZES[2], regions=6)
    annotator.delete("circle")
    annotator.click("ring", 406, 334)  # a circle, so only a correction can call it this
    annotator.click("ring", 240, 334, positive=False)
    annotator.accept()
    annotator.submit()

    (path := photos.parent / "export.json").write_bytes(studio.export(project))
    return path


def annotated(export):
    tasks = sorted(json.loads(export.read_text()), key=lambda task: task["id"])
    return [painted(task["annotations"][0]["result"]) for task in tasks]


def test_clicks_and_boxes_become_masks_on_a_rotated_photograph_too(export):
    upright, rotated = annotated(export)
    assert_same_objects(upright, [x for x in truth(1) if x[1][93, 88] or x[1][240, 494]], DRAWN)
    assert_same_objects(rotated, [("ring", mask) for _, mask in truth(2)], DRAWN)


def test_the_export_comes_back_as_corrections(export, photos, server, tmp_path):
    label = ("label", photos, "--prompt=circle,ring", "--output", tmp_path, "--url", server.grpc)
    for more in ([], ["--corrections", export]):
        done = sam3(*label, *more)
        assert done.code == 0, done.err
    coco = json.loads((tmp_path / "annotations.json").read_text())
    names = {category["id"]: category["name"] for category in coco["categories"]}
    for file, wanted in zip(["scène 1.png", "rotated.jpg"], annotated(export), strict=True):
        (image,) = (image for image in coco["images"] if image["file_name"] == file)
        size = image["height"], image["width"]
        found = [
            (names[x["category_id"]], rle.decode(x["segmentation"]["counts"], *size))
            for x in coco["annotations"]
            if x["image_id"] == image["id"]
        ]
        assert_same_objects(found, wanted)


@pytest.mark.parametrize(
    ("tags", "shapes", "least"),
    [
        ("PolygonLabels", masks_of, POLYGON),
        ("RectangleLabels", boxes_of, RECTANGLE),
        ("Labels Brush", masks_of, BRUSH),
    ],
)
def test_the_editor_takes_each_kind_of_region(
    studio, address, annotator, photos, client, tags, shapes, least
):
    project = connected_project(studio, address, config(*tags.split()))
    studio.upload(project, photos / "rotated.jpg")
    (task,) = studio.prelabel(project)
    annotator.open(task, SIZES[2], regions=6)
    annotator.submit()
    (task,) = json.loads(studio.export(project))
    wanted = shapes(client.segment(photos / "rotated.jpg", LABELS))
    assert_same_objects(painted(task["annotations"][0]["result"]), wanted, least)


def test_exported_tasks_open_whatever_their_files_were(studio, annotator, photos, server):
    pytest.importorskip("pillow_heif").register_heif_opener()
    (folder := photos.parent / "odd").mkdir()
    Image.open(SCENES / "scene2.png").save(folder / "a.tif")
    Image.open(SCENES / "scene2.png").save(folder / "b.heic", quality=95)
    (folder / "c.webp").write_bytes(lying_down(2, "WEBP"))
    out = photos.parent / "out"
    flags = ("--prompt=circle", "--format=label-studio", f"--output={out}", f"--url={server.grpc}")
    assert sam3("label", folder, *flags).code == 0
    project = studio.project((out / "label_config.xml").read_text())
    for served in (folder, out):
        studio.call("POST", "storages/localfiles/", json={"project": project, "path": str(served)})
    studio.upload(project, out / "tasks.json")
    tasks = studio.tasks(project)
    assert len(tasks) == 3
    for task in tasks:
        annotator.open(task, SIZES[2], regions=1)
        assert_same_objects(predicted(task), truth(2, ["circle"]), DRAWN)


def bucket(request):
    """As much of S3 as Label Studio needs."""
    if request.path.partition("?")[0].endswith(".png"):
        return 200, SCENE.read_bytes()
    return 200, b"<ListBucketResult><KeyCount>1</KeyCount></ListBucketResult>"


@pytest.mark.parametrize("personal", [False, True], ids=["legacy", "personal"])
def test_every_storage_is_read_and_bad_tasks_stop_no_others(
    studio, client, photos, personal_token, personal, caplog, monkeypatch
):
    if personal:
        monkeypatch.setattr(backend, "BATCH_TASKS", 2)  # so that they are asked for one by one
    key = personal_token if personal else LEGACY_TOKEN
    with (
        web_server(bucket) as s3,
        web_server(bucket) as unnamed,
        running_backend(client, studio.url, key, [s3.host]) as address,
    ):
        project = connected_project(studio, address)
        studio.call("POST", "storages/localfiles/", json={"project": project, "path": str(photos)})
        access = {"aws_access_key_id": "id", "aws_secret_access_key": "secret"}
        for name, host in [("signed", s3), ("proxied", unnamed), ("unnamed", unnamed)]:
            fields = {"project": project, "bucket": name, "s3_endpoint": host.url}
            fields["presign"] = name != "proxied"
            studio.call("POST", "storages/s3/", json=fields | access | {"region_name": "us-east-1"})
        bad = ["/data/local-files/?d=photos/gone.png", f"{unnamed.url}/c.png", "s3://unnamed/c.png"]
        good = [
            "/data/local-files/?d=photos/scène 1.png",
            "s3://signed/a.png",
            "s3://proxied/b.png",
        ]
        studio.add(project, *bad, *good)
        tasks = studio.prelabel(project)
    for task in tasks[3:]:
        assert_same_objects(predicted(task), masks_of(client.segment(SCENE, LABELS)))
    assert [len(task["predictions"]) for task in tasks] == [0, 0, 0, 1, 1, 1]
    assert f"task {tasks[0]['id']}: cannot fetch {bad[0]}" in caplog.text
    for cause in ("is not LABEL_STUDIO_URL", "holds the project's storage"):
        assert f"{cause}; to fetch from it, add --allow-host {unnamed.host}" in caplog.text
    assert "the file is missing" in (photos.parent / "studio.log").read_text()
    (signed,) = (x for x in s3.requests if "a.png" in x.path)
    assert "Signature" in signed.path and "Authorization" not in signed.headers
    assert not any("c.png" in x.path for x in unnamed.requests)


@pytest.mark.parametrize(
    ("key", "tag", "cause"),
    [
        ("0" * 32, "BrushLabels", "refused the token in LABEL_STUDIO_API_KEY"),
        ("a.b.c", "BrushLabels", "refused the token in LABEL_STUDIO_API_KEY"),
        (LEGACY_TOKEN, "KeyPointLabels", "has no usable labels"),
    ],
)
def test_connecting_shows_what_is_wrong(studio, client, key, tag, cause):
    with running_backend(client, studio.url, key) as address:
        reply = studio.connect(studio.project(config(tag)), address)
    assert reply.status_code == 400 and cause in reply.text
