"""Four drawn clips, what was drawn in them, and the tracks that transformers finds in FP32."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise, product

import numpy as np
from pycocotools import mask as coco

from sam3_triton import Point, Step
from support.scenes import ROOT

CLIPS = ROOT / "tests" / "clips"
TRUTH = json.loads((CLIPS / "truth.json").read_text())["clips"]
REFERENCE = json.loads((CLIPS / "tracks.json").read_text())["clips"]
SIZE, RATE = (360, 480), 12


@cache
def frames_of(name):
    import av

    with av.open(CLIPS / f"{name}.mp4") as file:
        return [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]


def steps_of(name, clicked=False):
    points = [[Point(*point)] for point in REFERENCE[name]["points"]] * clicked
    return [
        Step(frame, add=None if index else points, time=index / RATE)
        for index, frame in enumerate(frames_of(name))
    ]


def follow(segmenter, name, clicked=False, **options):
    with segmenter.track(() if clicked else REFERENCE[name]["phrases"], **options) as stream:
        return list(stream.steps(steps_of(name, clicked)))


def masks_by_id(answers):
    """Without the tracks that proved false, as transformers gives them for a file."""
    false = set()
    for before, after in pairwise(answers):
        false |= set(before.trial_ids.tolist()) - set(after.live_ids.tolist())
    pairs = (zip(found.ids.tolist(), found.rles, strict=True) for found in answers)
    return [{number: mask for number, mask in frame if number not in false} for frame in pairs]


def listed(frames):
    return [{entry["id"]: entry["mask"] for entry in frame} for frame in frames]


def ious(first, second):
    sides = [[{"size": SIZE, "counts": mask} for mask in side] for side in (first, second)]
    table = coco.iou(*sides, [0] * len(sides[1]))
    return np.reshape(table, (len(sides[0]), len(sides[1])))


def idf1(name, frames):
    """Against the truth, at a mask IoU of 0.5."""
    import motmetrics

    tally = motmetrics.MOTAccumulator(auto_id=True)
    for truth, found in zip(listed(TRUTH[name]), frames, strict=True):
        overlaps = ious(truth.values(), found.values())
        tally.update(list(truth), list(found), np.where(overlaps >= 0.5, 1 - overlaps, np.nan))
    return float(motmetrics.metrics.create().compute(tally, metrics=["idf1"])["idf1"].iloc[0])


def mean_iou(ours, theirs):
    """Ids are paired in their order. A mask that only one side has counts as 0."""
    numbers = [sorted({number for frame in side for number in frame}) for side in (ours, theirs)]
    return np.mean(
        [
            ious([a[x]], [b[y]])[0, 0] if x in a and y in b else 0.0
            for a, b in zip(ours, theirs, strict=True)
            for x, y in zip(*numbers, strict=True)
            if x in a or y in b
        ]
    )


def check_clip(segmenter, name):
    by_click = mean_iou(
        masks_by_id(follow(segmenter, name, True)), listed(REFERENCE[name]["by_click"])
    )
    ours, theirs = (
        idf1(name, x)
        for x in (masks_by_id(follow(segmenter, name)), listed(REFERENCE[name]["by_text"]))
    )
    print(f"{name}: mean IoU by click {by_click:.4f}; IDF1 {ours:.3f}, against {theirs:.3f}")
    assert by_click >= 0.97
    assert ours >= theirs - 0.01


def few_steps():
    """Of `drift`, with a click on its circle."""
    first, *others = frames_of("drift")[:8:2]
    return [Step(first, add=Point(*REFERENCE["drift"]["points"][0])), *map(Step, others)]


def summary(found):
    return dict(zip(found.ids.tolist(), found.rles, strict=True))


def check_eight_streams(segmenter, frames):
    def run(name, clicked):
        with segmenter.track(
            () if clicked else REFERENCE[name]["phrases"], max_objects=8
        ) as stream:
            return list(map(summary, stream.steps(steps_of(name, clicked)[:frames])))

    jobs = list(product(TRUTH, (False, True)))
    with ThreadPoolExecutor(len(jobs)) as pool:
        together = list(pool.map(run, *zip(*jobs, strict=True)))
    assert len(together) == 8 and all(answers[-1] for answers in together)
    assert together == [run(*job) for job in jobs]


def assert_same_objects(before, after, name, frames):
    """Each id is on the same drawn object in both answers."""

    def owners(found, frame):
        truth = listed(TRUTH[name])[frame]
        table = ious(found.rles, truth.values())
        assert len(found) and table.max(1).min() > 0.8
        return dict(zip(found.ids.tolist(), table.argmax(1).tolist(), strict=True))

    assert owners(before, frames[0]) == owners(after, frames[1])
