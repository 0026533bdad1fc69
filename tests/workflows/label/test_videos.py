"""Videos in the folder become frames."""

import shutil

import numpy as np
import pytest
from support.clips import moving, write_clip
from support.labels import coco_ids, contents, read, yolo_file, yolo_splits

from sam3_triton import images


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """Twelve frames, at 25 a second."""
    path = tmp_path_factory.mktemp("clip") / "clip.mp4"
    write_clip(path, moving(12))
    return path


@pytest.fixture
def inbox(inbox, clip):
    for path in inbox.glob("[3-9].png"):
        path.unlink()
    shutil.copy(clip, inbox)
    return inbox


def frames(out):
    return {int(stem[-6:]): split for stem, split in yolo_splits(out).items() if "frame" in stem}


def test_frames_are_sampled_once_and_stay_together(run, model, clip, inbox, out):
    assert run(every=0.16, val=0.3).objects["circle"]
    assert list(frames(out)) == [0, 4, 8] and len(set(frames(out).values())) == 1
    before, model.calls = contents(out), 0
    shutil.rmtree(out / ".sam3-label/frames")
    run()
    assert contents(out) == before and not model.calls
    run(keep_together="none", val=0.7)
    assert "val" in frames(out).values()
    run(format="coco")
    saved = images.load(inbox / list(coco_ids(out))[-1])
    errors = [np.abs(np.asarray(saved, int) - np.asarray(x)).mean() for x in moving(12)]
    assert np.argmin(errors) == 8


def test_supervision_reads_the_frames_of_a_folder_of_videos(run, inbox, out):
    for path in inbox.glob("*.png"):
        path.unlink()
    run(format="coco", every=0.16)
    dataset = pytest.importorskip("supervision").DetectionDataset
    loaded = dataset.from_coco(str(out / "images"), str(out / "annotations.json"))
    assert [pixels.ndim for _, pixels, _ in loaded] == [3] * 3 and not (out / "frames").exists()


def test_another_period_keeps_the_corrected_frames(run, out):
    run(every=0.16)
    yolo_file(out, "clip-frame000004").write_text("")
    summary = run(every=0.32)
    assert (list(frames(out)), summary.corrected, summary.resumed) == ([0, 4, 8], 1, 6)
    assert run(every=5).kept_without_source == 0 and list(frames(out)) == [0, 4]


def test_a_damaged_video_is_skipped_and_videos_can_be_left_out(run, inbox):
    (inbox / "cut.MOV").write_bytes((inbox / "clip.mp4").read_bytes()[:300])
    summary = run(every=0)
    assert (summary.images, list(summary.ignored)) == (3, ["clip.mp4", "cut.MOV"])
    summary = run(every=1)
    assert (summary.images, list(summary.skipped)) == (4, ["cut.MOV"])


def test_a_cut_video_is_reported_by_every_run_until_it_is_whole(run, model, inbox, out):
    write_clip(video := inbox / "long.mkv", moving(40))
    whole = video.read_bytes()
    video.write_bytes(whole[: len(whole) * 7 // 10])
    first = run(every=0.16)
    assert first.skipped["long.mkv"].startswith("it is cut short") and first.images > 6
    before, model.calls = contents(out), 0
    assert run().skipped == first.skipped and contents(out) == before and not model.calls
    video.write_bytes(whole)
    last = run()
    assert (last.skipped, last.images) == ({}, 16)


@pytest.mark.parametrize("first", [{}, {"copy_images": True}], ids=["frames", "images"])
def test_another_format_leaves_the_copies_that_tasks_point_at(run, inbox, out, first):
    def missing():
        root = out if first else inbox.parent
        paths = (task["data"]["image"].partition("=")[2] for task in read(out / "tasks.json"))
        return [path for path in paths if not (root / path).exists()]

    run(format="label-studio-boxes", **first)
    for options in (first, {"copy_images": not first}):
        run(format="coco", **options)
        assert not missing()
    (out / "tasks.json").unlink()
    run(format="coco", copy_images=not first)
    assert not (out / ("images" if first else "frames")).exists()
