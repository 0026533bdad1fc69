"""SAM 3's tracker in a video: which objects reach the files, and under which ids."""

import gc
import json
from dataclasses import replace

import motmetrics
import numpy as np
import pytest
from PIL import Image, ImageDraw
from support.clips import SIZE, Meddling, moving, shapes_at, write_clip
from support.commands import sam3
from support.tracks import CLIPS, TRUTH, ious

from sam3_triton import Point, Unsupported
from sam3_triton.detections import box_iou
from sam3_triton.pipeline import Pipeline
from sam3_triton.workflows.video import Sampling, annotate, track
from sam3_triton.workflows.video.source import Frame


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clip") / "short.mp4", moving(5))


def rows_of(text):
    return [json.loads(line) for line in text.splitlines()]


def test_circles_that_meet_keep_their_ids_in_both_formats(server, tmp_path):
    flags = ("--stride", 3, "--json", "--mot", tmp_path / "mot.txt", "--url", server.grpc)
    result = sam3("video", CLIPS / "meet.mp4", "--prompt", "circle", *flags)
    assert "Objects followed by SAM 3's tracker: circle 2." in result.err
    rows, pairs = rows_of(result.out), set()
    for row in rows:
        found, truth = row["detections"], TRUTH["meet"][row["frame"]]
        overlaps = ious([x["mask"] for x in truth], [x["mask"]["counts"] for x in found])
        assert overlaps.max(1).min() > 0.5
        pairs |= {(x["id"], found[n]["id"]) for x, n in zip(truth, overlaps.argmax(1), strict=True)}
    assert len(rows) == 24 and len(pairs) == 2

    table = motmetrics.io.loadtxt(tmp_path / "mot.txt")  # which takes 1 from the pixels
    assert len(table) == sum(len(row["detections"]) for row in rows)
    for row in rows:
        for entry in row["detections"]:
            left, top, right, bottom = entry["box"]
            read = table.loc[row["frame"] + 1, entry["id"]].iloc[:5].tolist()
            assert read == pytest.approx([left, top, right - left, bottom - top, entry["score"]])


def test_a_flicker_reaches_neither_the_lines_nor_the_counts(pipeline, tmp_path):
    pictures = [Image.new("RGB", SIZE, (200, 200, 200)) for _ in range(13)]
    ImageDraw.Draw(pictures[1]).ellipse((20, 20, 90, 90), (220, 40, 40))
    for picture in pictures[11:]:
        ImageDraw.Draw(picture).ellipse((220, 150, 290, 220), (40, 80, 220))
    seen = []
    watched = Meddling(pipeline, lambda call, found: seen.append(found.ids.tolist()) or found)
    clip, lines = write_clip(tmp_path / "in.mp4", pictures), tmp_path / "out.jsonl"
    summary = annotate(watched, clip, "circle", lines=lines)
    assert seen[1] == [1] and seen[-1] == [2]
    ids = [[entry["id"] for entry in row["detections"]] for row in rows_of(lines.read_text())]
    assert ids == [[]] * 11 + [[1]] * 2
    assert (summary.objects, summary.with_objects) == ({"circle": 1}, 2)


def test_objects_start_at_their_frame_and_are_numbered_as_given(server, short):
    square, circle = "64,170,40,60 90,200", "70,45"
    for order, objects in [([2, 0], [square, circle]), ([0, 2], [circle, square])]:
        flags = [f"--object={hints}" for hints in objects]
        result = sam3(
            "video", short, *flags, "--at=3", "--stride=2", "--json", "--url", server.grpc
        )
        rows = rows_of(result.out)
        assert [row["frame"] for row in rows] == [0, 2, 3, 4], result.err
        assert [len(row["detections"]) for row in rows] == [0, 0, 2, 2]
        found = sorted(rows[-1]["detections"], key=lambda entry: entry["id"])
        assert [(x["id"], x["label"]) for x in found] == [(1, "object"), (2, "object")]
        wanted = np.array([shapes_at(4)[row][2] for row in order])
        assert box_iou(wanted, np.array([x["box"] for x in found])).diagonal().min() > 0.6


def test_a_click_joins_a_phrase(pipeline, short):
    frames = list(track(pipeline, short, "square", Sampling(2), objects=Point(60, 45), at=2))
    named = [dict(zip(frame.found.ids, frame.found.labels, strict=True)) for frame in frames]
    assert named == [{1: "square"}, *[{1: "square", 2: "object"}] * 2]


def test_limits_and_the_threshold_hold(pipeline, short):
    def last(**options):
        return list(track(pipeline, short, ["circle", "square"], Sampling(4), **options))[-1]

    assert len(last(max_detections=2).ids) == 2
    limited = last(max_objects=1)
    assert limited.ids == [1] and "raise max_objects" in limited.found.warnings[0]
    assert last(conf=1.0).ids == []


def test_a_model_that_cannot_track_uses_boxes_or_says_so(pipeline, short):
    precisions = pipeline.deployment.only("detect").precisions
    detector = Pipeline(pipeline.runner, replace(pipeline.deployment, precisions=precisions))
    summary = annotate(detector, short, "square", Sampling(4))
    assert (summary.tracker, summary.objects) == ("boxes", {"square": 1})
    for asked in ({"tracker": "sam3"}, {"objects": Point(60, 45)}):
        with pytest.raises(Unsupported, match="which this model lacks"):
            annotate(detector, short, "square", **asked)


@pytest.mark.slow
def test_a_long_video_is_not_held_in_memory(pipeline, tmp_path):
    clip, held = write_clip(tmp_path / "in.mp4", moving(24) * 10), []

    def count(summary):
        if summary.frames % 20 == 0:
            held.append(sum(type(thing) is Frame for thing in gc.get_objects()))

    annotate(pipeline, clip, "square", output=tmp_path / "out.mp4", blur=True, progress=count)
    assert len(held) == 12 and 0 < max(held) < 120
