"""What the benchmark asks and reports. Nothing here depends on how fast anything is."""

import io
import json
import shutil
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from support.commands import sam3
from support.scenes import SCENE, SCENES
from support.servers import metric

from sam3_triton import Client, Point, demo
from sam3_triton.bench import formats, labelling, meters, scenarios, suite, tracking
from sam3_triton.bench.baselines import Baseline
from sam3_triton.bench.workload import UNCACHED, Workload
from sam3_triton.deployment import ModelOptions

FEW = ("--requests", 2, "--seconds", 0.1, "--clients", 2)


@pytest.mark.slow
def test_the_baseline_does_the_same_job_as_we_do(pipeline):
    baseline = Baseline("fp32", demo.CHECKPOINT, 252, "cpu")
    (scores, _, masks), _ = baseline.segment(SCENE.read_bytes(), "circle")
    ours = pipeline.segment(SCENE, "circle", **UNCACHED)
    assert masks.shape == (len(ours), 480, 640) == (10, 480, 640)
    np.testing.assert_allclose(scores, ours.scores, atol=0.02)
    for mask in masks[:3].numpy():
        assert min((mask != ours.mask(row)).mean() for row in range(3)) < 1e-3


def test_a_running_server_beside_a_baseline_with_no_cache_hits(server):
    def hits():
        return [
            metric(server, "sam3_cache_lookups", result="hit", cache=x) for x in ("image", "text")
        ]

    with Client(server.grpc) as client:
        client.select(SCENE, Point(5, 5))  # so that a further click needs no other cache
        client.select(SCENE, Point(5, 5))  # the first has been counted by the time of this answer
    before = hits()
    flags = ("--checkpoint", "demo", "--baselines", "bf16", "--quick", "--json", *FEW)
    done = sam3("bench", "--url", server.grpc, "--image", SCENES, *flags)
    result = json.loads(done.out)
    ratio = result["baselines"]["bf16"]["median_ms"] / result["median_ms"]
    assert result["speedup_vs_bf16"] == round(ratio, 2)
    assert (result["images"], result["one_client"]["masks"]) == ("6 images in scenes", 10)
    assert result["images_per_second"] is None
    assert hits() == before
    first, further = result["first_click"], result["further_click"]
    ratio = result["baselines"]["bf16"]["first_click"]["median_ms"] / first["median_ms"]
    assert result["click_speedup_vs_bf16"] == round(ratio, 2) and "vision" in first["stages_ms"]
    assert result["further_click_ms"] == further["median_ms"] and "neck" not in further["stages_ms"]
    assert result["one_client"]["requests"] == result["baselines"]["bf16"]["requests"] == 6
    assert result["baselines"]["bf16"]["same_weights"]
    assert "not the server's" not in done.err


def test_a_baseline_with_other_weights_is_named(server, tmp_path):
    other = shutil.copytree(demo.CHECKPOINT, tmp_path / "other")
    with (other / "config.json").open("a") as config:
        config.write("\n")
    flags = ("--checkpoint", other, "--baselines", "fp32", "--quick", *FEW)
    done = sam3("bench", "--url", server.grpc, "--image", SCENE, *flags)
    assert "weights (other) are not the server's (demo)" in done.err
    assert "Its weights, other, are not the server's." in done.out
    assert "\n\nMedian latency against transformers in FP32" in done.out


@pytest.mark.parametrize("count", [1, 3, 7])
@pytest.mark.parametrize("name", ["one_client", "one_mask", "many_prompts"])
def test_every_file_counts_equally_in_a_median(name, count):
    sent = []

    def segment(file, prompts, **options):
        sent.append(file)
        return SimpleNamespace(timings={}, rles=[])

    workload = Workload("three", [b"a", b"b", b"c"], "cup")
    result = getattr(scenarios, name)(SimpleNamespace(segment=segment), workload, count)
    timed = sent[meters.WARM_UPS :][: result["requests"]]
    assert timed.count(b"a") == timed.count(b"b") == timed.count(b"c") >= count / 3


def test_a_folder_is_read_as_labelling_reads_it(tmp_path):
    shutil.copy(SCENE, tmp_path / "a.png")
    (tmp_path / "._a.png").write_bytes(b"a resource fork")
    (tmp_path / "folder.jpg").mkdir()
    assert Workload.of(tmp_path, "cup").files == [SCENE.read_bytes()]


def test_an_image_that_was_not_cached_gives_no_figure(pipeline, caplog):
    def uncached(file, phrase, **options):
        return pipeline.segment(file, phrase, **UNCACHED)

    seen = scenarios.seen_image(SimpleNamespace(segment=uncached), Workload.of(SCENE, "cup"), 1)
    assert suite._headlines({"seen_image": seen})["seen_image_ms"] is None
    assert "did not cache the image" in caplog.text


@pytest.mark.slow
def test_a_fast_mode_is_named_by_the_size_that_ran():
    flags = ("--size", 140, "--device", "cpu", "--baselines", "none", "--quick", "--fast-modes")
    text = sam3("bench", "--checkpoint", "demo", "--image", SCENE, *flags, *FEW).out
    assert "ours --size 98 " in text
    assert "Throughput with --size 98 " in text


@pytest.fixture
def short_streams(monkeypatch):
    monkeypatch.setattr(tracking, "OBJECTS", (1, 2))
    monkeypatch.setattr(tracking, "FILLING", 2)
    monkeypatch.setattr(meters, "WARM_UPS", 1)


def test_streams_keep_their_objects_and_the_lowest_ratio_counts(pipeline, short_streams):
    ours = tracking.measure(pipeline, Workload.of(SCENE, "ring"), 1)
    assert {name: x["objects"] for name, x in ours.items()} == {"1": 1, "2": 2, "phrase": 4}
    stages = {name: x["lone_step"]["stages_ms"] for name, x in ours.items()}
    assert "decoder" in stages["phrase"] and "decoder" not in stages["1"]
    theirs = {x: {"median_ms": ours[x]["sustained_ms"] * n} for x, n in (("1", 5), ("2", 3))}
    result = {"tracking": ours, "baselines": {"bf16": {"tracking": theirs}}}
    assert suite._headlines(result)["tracking_speedup_vs_bf16"] == 3


@pytest.fixture
def small_formats(monkeypatch):
    for name, value in {"FRAME": (96, 54), "PHOTOGRAPH": (120, 90), "PROMPTS": 2}.items():
        monkeypatch.setattr(formats, name, value)


def test_both_sides_get_the_same_file_of_each_kind(small_formats, short_streams):
    ours, theirs, workload = [], [], Workload.of(SCENE, "ring")
    client = SimpleNamespace(
        segment=lambda image, *_, **__: ours.append(image) or SimpleNamespace(timings={})
    )
    sent = dict(zip(formats.measure(client, workload, 1), ours[::2], strict=True))
    timed = formats.measure_baseline(lambda file: theirs.append(file) or {}, workload, 1)
    assert theirs[::2] == [sent[name] for name in timed]
    assert sent.pop("raw").shape == (54, 96, 3)
    files = {name: Image.open(io.BytesIO(file)) for name, file in sent.items()}
    assert [files[x].format for x in ("png", "webp", "appended_12mp")] == ["PNG", "WEBP", "MPO"]
    assert files["progressive_jpeg"].info["progressive"] and files["grey_12mp"].mode == "L"


def test_the_figures_of_other_formats():
    medians = {"png": 50, "jpeg": 20, "raw": 23, "plain_12mp": 25, "grey_12mp": 24, "seen_image": 5}
    measured = {
        "formats": {name: {"median_ms": ms, "stages_ms": {}} for name, ms in medians.items()},
        "one_mask": {"median_ms": 20, "stages_ms": {"decode": 1, "vision": 12, "decoder": 2}},
        "baselines": {"bf16": {"formats": {"png": {"median_ms": 180}}}},
    }
    assert {name: value for name, value in suite._headlines(measured).items() if value} == {
        "png_speedup_vs_bf16": 3.6,
        "grey_12mp_over_plain": 0.96,
        "extra_for_raw_ms": 3,
        "seen_image_one_mask_ms": 5,
        "outside_model_ms": 6,
    }


def test_each_picture_is_new_and_in_both_folders(small_formats, tmp_path):
    workload = Workload.of(SCENE, "ring")
    jpegs, pngs = labelling.write_folders(tmp_path, workload, 3)
    original = np.asarray(Image.open(io.BytesIO(workload.at_size(*formats.FRAME))))
    for number in range(3):
        Image.open(pngs / f"{number}.png").verify()
        picture = Image.open(pngs / f"{number}.png")
        assert (np.asarray(picture)[:-1] == original[:-1]).all()
        picture.save(file := io.BytesIO(), "JPEG", quality=90)
        assert file.getvalue() == (jpegs / f"{number}.jpg").read_bytes()
    assert len({Image.open(path).tobytes() for path in tmp_path.glob("*/*")}) == 6


def small_plan(**changes):
    model = ModelOptions("demo", device="cpu")
    plan = suite.Plan(Workload.of(SCENE, "ring"), model, None, (), (), 2, 1, 0.1, False, False)
    return replace(plan, **changes)


def test_the_workflows_do_all_their_work(server, short_streams, small_formats):
    result = suite._measure_workflows(small_plan(), server.grpc)
    label, video, figures = result["label"], result["video"], suite._headlines(result)
    for kind in ("jpeg", "png"):
        assert (label[kind]["images"], label[kind]["masks_per_image"]) == (2, 10)
        assert figures[f"label_{kind}s_per_second"] == label[kind]["images_per_second"]
    ratio = label["jpeg"]["seconds"] / label["png"]["seconds"]
    assert figures["label_png_over_jpeg"] == pytest.approx(ratio, rel=0.05, abs=0.01)
    assert label["new_threshold"]["requests"] == 0
    for kind in ("jsonl", "mp4"):
        assert (video[kind]["frames"], video[kind]["fewest_objects"]) == (4, 4)
        assert figures[f"video_to_{kind}_fps"] == video[kind]["frames_per_second"]


def test_a_workflow_that_cannot_run_is_left_out(server, small_formats, monkeypatch, caplog):
    monkeypatch.setattr(suite, "find_spec", lambda name: name != "av")
    monkeypatch.setattr(tempfile, "tempdir", str(SCENE))
    with caplog.at_level("INFO", "sam3_triton"):
        assert suite._measure_workflows(small_plan(), server.grpc) == {}
    assert "needs the 'video' extra" in caplog.text
    assert "no figure for `sam3 label`" in caplog.text


@pytest.mark.parametrize(
    ("capabilities", "kernels", "device", "due"),
    [
        (["9.0"], "", "cuda", True),
        (["9.0"], "ampere", "cuda", False),
        (["9.0"], "", "cpu", False),
        (["8.9"], "", "cuda", False),
        ([], "", "cuda", False),
    ],
)
def test_hoppers_kernels_go_off_only_where_they_ran(
    monkeypatch, capabilities, kernels, device, due
):
    monkeypatch.setattr(meters, "_query", lambda _: capabilities)
    monkeypatch.setenv("SAM3_KERNELS", kernels)
    assert suite._uses_hopper_kernels({"runtime": "torch", "device": device}) == due


def test_the_table_of_a_running_server(server, monkeypatch, short_streams, small_formats):
    monkeypatch.setattr("sam3_triton.bench.scenarios.MANY_PROMPTS", 2)
    flags = ("--prompt", " ".join("a" * 30), "--baselines", "bf16", *FEW)  # the longest phrase
    done = sam3("bench", "--url", server.grpc, "--image", SCENE, *flags)
    for row in ("torch runtime", "Throughput", "further prompt", "already seen", "4K JPEG"):
        assert row in done.out
    for row in ("Outside the model", "seen image", "boxes only", "gain map", "film", "raw 1080p"):
        assert row in done.out
    for row in ("sam3 label", "as PNGs", "to JSON Lines", "marked MP4"):
        assert row in done.out
    assert "2 objects" in done.out and "transformers" not in done.out
    assert "--baselines needs --checkpoint" in done.err


def test_headlines_follow_from_the_measurements():
    medians = {"many_prompts": 50, "jpeg_1080p": 21, "jpeg_4k": 27, "without_hopper": 24}
    measured = {name: {"median_ms": value} for name, value in medians.items()} | {
        "seen_image": {"median_ms": 7, "cached": True},
        "one_client": {"median_ms": 20, "p99_ms": 22, "stages_ms": {"model": 15}},
        "baselines": {"bf16": {"median_ms": 120, "stages_ms": {"model": 75}}},
    }
    assert {name: value for name, value in suite._headlines(measured).items() if value} == {
        "speedup_vs_bf16": 6,
        "model_speedup_vs_bf16": 5,
        "median_ms": 20,
        "median_without_hopper_ms": 24,
        "speedup_without_hopper_vs_bf16": 5,
        "p99_over_median": 1.1,
        "further_prompt_ms": 2,
        "seen_image_ms": 7,
        "extra_for_4k_ms": 6,
    }


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--url", "localhost:1", "--size", 672), "keeps the settings"),
        (("--baselines", "fp8"), "none of bf16, fp32, compiled"),
        (("--image", __file__), "test_bench.py: the image is damaged"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(flags, cause):
    done = sam3("bench", *flags)
    assert done.code == 2
    assert cause in done.err


def test_the_baselines_checkpoint_is_opened_before_the_server_is_timed(server, monkeypatch):
    monkeypatch.setattr(suite, "_measure", lambda *_: pytest.fail("timed first"))
    done = sam3("bench", "--url", server.grpc, "--checkpoint", "./nope")
    assert (done.code, "no file or folder ./nope" in done.err) == (1, True)


def test_the_slowest_requests_keep_their_own_stages(monkeypatch):
    clock, stolen = SimpleNamespace(now=0), iter([100, 130])
    monkeypatch.setattr(meters, "time", SimpleNamespace(perf_counter=lambda: clock.now / 1000))
    monkeypatch.setattr(meters, "stolen_ms", lambda: next(stolen))

    def call(number):
        ms = {0: 900, meters.WARM_UPS + 3: 50, meters.WARM_UPS + 7: 80}.get(number, 10)
        clock.now += ms
        return {"vision": ms - 1}

    result = meters.latency(call, 20)
    assert result["slowest"][:2] == [
        {"number": 7, "ms": 80, "stages_ms": {"vision": 79}},
        {"number": 3, "ms": 50, "stages_ms": {"vision": 49}},
    ]
    assert result["stolen_cpu_ms"] == 30
