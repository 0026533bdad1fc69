"""`sam3 label` as people run it, against a real server."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from support.labels import SHAPES, TRUTH, coco_ap, contents, editing, mask_iou, read, yolo_file
from support.scenes import SCENES
from support.servers import metric, wait_for

from sam3_triton import Box
from sam3_triton.masks import polygons, rle
from sam3_triton.workflows.shapes import filled

PROMPT = ["--prompt", ",".join(SHAPES)]


def test_the_scenes_reach_their_ap_and_evaluate_agrees(sam3, server, out):
    status, table, _ = sam3("label", SCENES, *PROMPT, "--output", out, "--url", server.grpc)
    assert status == 0 and table.splitlines()[4].split() == ["ring", "14", "4"]
    annotations = read(out / "annotations.json")["annotations"]
    assert coco_ap(annotations, "segm")[0] >= 0.93
    overall = json.loads(sam3("evaluate", TRUTH, out, "--json")[1])["overall"]
    assert overall["mask_ap"] == pytest.approx(coco_ap(annotations, "segm")[0], abs=1e-9)
    status, table, _ = sam3("evaluate", TRUTH, "--url", server.grpc, "--conf", 0.5)
    wanted = ["all", "36", f"{overall['box_ap']:.3f}", f"{overall['mask_ap']:.3f}"]
    assert status == 0 and table.splitlines()[5].split()[:4] == wanted


@pytest.mark.filterwarnings("ignore:OpenCV")
def test_round_the_loop(sam3, server, faded, out):
    def requests(prompt, *flags):
        before = metric(server, "sam3_requests")
        command = ["label", faded, "--prompt", prompt, "--output", out, "--url", server.grpc]
        status, _, messages = sam3(*command, *flags)
        assert status == 0
        return metric(server, "sam3_requests") - before, messages

    assert requests("ring", "--format", "yolo", "--val", 0.25, "--test", 0.25)[0] == 4
    assert requests("ring", "--format", "yolo", "--conf", 0.2)[0] == 0
    with editing(yolo_file(out, "a")) as lines:
        assert len(lines) == 3
        del lines[2]
    with editing(yolo_file(out, "c")) as lines:
        lines[0] = "0 0.85 0.85 0.2 0.2"
    count, messages = requests("ring", "--format", "yolo", "--conf", 0.2)
    assert count == 1, "the drawn box's mask"
    assert "corrected by hand: 2" in messages and "Suggested threshold for ring" in messages
    for format, count in (("coco", 4), ("yolo-seg", 0), ("png", 0)):
        assert requests("circle,ring", "--format", format, "--conf", 0.2)[0] == count

    coco, supervision = COCO(str(out / "annotations.json")), pytest.importorskip("supervision")
    counts = [[a["category_id"] for a in coco.imgToAnns[n]] for n in coco.imgs]
    assert [(own.count(1), own.count(2)) for own in counts] == [(0, 2), (0, 3), (3, 3), (2, 3)]
    for split in ("train", "val", "test"):
        part = COCO(str(out / f"{split}.json"))
        paths = (str(out / x) for x in (f"images/{split}", f"labels/{split}", "data.yaml"))
        yolo = supervision.DetectionDataset.from_yolo(*paths)
        assert len(yolo) == len(part.imgs) > 0 and yolo.classes == ["circle", "ring"]
        for image in part.imgs.values():
            name, own = image["file_name"], part.imgToAnns[image["id"]]
            theirs = yolo.annotations[str(out / "images" / split / name)]
            painted = np.asarray(Image.open(out / "instances" / name))
            assert own == coco.imgToAnns[image["id"]]
            assert [a["category_id"] - 1 for a in own] == theirs.class_id.tolist()
            covered = np.zeros(painted.shape, bool)  # by better objects
            for row, mask in enumerate(part.annToMask(a) > 0 for a in own):
                # YOLO has no place for a weak mask's far specks.
                outline = polygons.single_from_rle(rle.encode(mask), *mask.shape)
                joined = rle.decode(filled(outline, mask.shape[::-1]), *mask.shape)
                assert mask_iou(joined, theirs.mask[row]) > 0.95
                assert ((painted == row + 1) == (mask & ~covered)).all()
                covered |= mask


def test_a_killed_run_resumes_to_the_same_files(sam3, server, tmp_path, out):
    folder = tmp_path / "in"
    folder.mkdir()
    with Image.open(SCENES / "scene5.png") as scene:
        for number in range(16):
            scene.rotate(20 * number).save(folder / f"{number}.jpg")
    command = ["label", folder, "--prompt", "ring", "--url", server.grpc, "--overlays"]
    slowly = [sys.executable, "-m", "sam3_triton", *command, "--concurrency=2", "--output", out]
    with subprocess.Popen(slowly) as process:
        try:
            wait_for(lambda: len(list(out.glob("overlays/*"))) >= 5)
        finally:
            process.kill()
    assert not (out / "annotations.json").exists()
    status, _, messages = sam3(*command, "--output", out)
    assert status == 0 and "from an earlier run" in messages
    assert sam3(*command, "--output", tmp_path / "unbroken")[0] == 0
    assert contents(out) == contents(tmp_path / "unbroken")


def test_unreadable_files_are_reported_and_skipped(sam3, server, folder, out):
    (folder / "scene1.png").write_bytes((SCENES / "scene1.png").read_bytes()[:2000])
    (folder / "scene2.png").write_bytes(b"")
    command = ["label", folder, *PROMPT, "--output", out, "--json"]
    status, printed, messages = sam3(*command, "--url", server.http)
    assert status == 3
    assert (
        "scene1.png: the image is truncated" in messages and "scene2.png: the image is" in messages
    )
    assert json.loads(printed) == read(out / "summary.json")
    assert [i["file_name"] for i in read(out / "annotations.json")["images"]] == ["scene5.png"]


def test_a_phrase_that_is_too_long_names_its_line(sam3, server, folder, out, tmp_path):
    classes = tmp_path / "classes.txt"
    command = ["label", folder, "--classes", classes, "--output", out, "--url", server.grpc]
    classes.write_text("ring\n\n" + "red " * 40, "utf-16")
    status, _, messages = sam3(*command)
    assert status == 2 and "classes.txt, line 3: prompt 2 has 40 tokens" in messages
    classes.write_text("ring\n", "utf-16")
    assert sam3(*command)[0] == 0
    classes.write_text("ring\n\n" + "red " * 40, "utf-16")
    assert "classes.txt, line 3: prompt 2 has" in sam3(*command)[2], "though it is asked alone"


def test_an_exemplar_in_process(sam3, pipeline, tmp_path, out):
    (tmp_path / "in").mkdir()
    shutil.copy(SCENES / "scene1.png", tmp_path / "in")
    saved = tmp_path / "disc.json"
    pipeline.exemplar(SCENES / "scene1.png", Box(281, 9, 116, 116), "disc").save(saved)
    command = ["label", tmp_path / "in", "--exemplar", saved, "--output", out, "--json"]
    status, printed, _ = sam3(*command, "--checkpoint", "demo", "--device", "cpu")
    assert status == 0 and json.loads(printed)["classes"]["disc"]["objects"] >= 2
    pipeline.exemplar(SCENES / "scene1.png", Box(29, 34, 118, 118), "disc").save(saved)
    status, _, messages = sam3(*command, "--checkpoint", "demo", "--device", "cpu")
    assert status == 0 and "from an earlier run" not in messages, "it is another question"


def test_tiles(sam3, server, tmp_path, out):
    (tmp_path / "in").mkdir()
    wide = Image.new("RGB", (1920, 480))
    for column in range(3):
        wide.paste(Image.open(SCENES / "scene1.png"), (640 * column, 0))
    wide.save(tmp_path / "in" / "wide.png")
    command = ["label", tmp_path / "in", "--prompt", "circle", "--output", out, "--json"]
    status, printed, _ = sam3(*command, "--tile", 640, "--url", server.grpc)
    assert status == 0 and json.loads(printed)["classes"]["circle"]["objects"] == 9


def test_mistakes(sam3, server, tmp_path, out):
    for arguments, message in [
        ([SCENES], "say what to label"),
        ([tmp_path / "absent", *PROMPT], "does not exist"),
        ([tmp_path, *PROMPT], "has no images"),
        ([SCENES, "--classes", tmp_path / "absent.txt"], "cannot read"),
    ]:
        status, _, messages = sam3("label", *arguments, "--output", out, "--url", server.grpc)
        assert status == 2 and message in messages
    assert not out.exists()
