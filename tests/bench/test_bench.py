"""What the benchmark asks and reports. Nothing here depends on how fast anything is."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from support.commands import sam3
from support.scenes import SCENE, SCENES
from support.servers import metric

from sam3_triton import demo
from sam3_triton.bench import suite, timing
from sam3_triton.bench.baselines import Baseline
from sam3_triton.bench.workload import UNCACHED

FEW = ("--requests", 2, "--seconds", 0.1, "--clients", 2)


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
        return metric(server, "sam3_cache_lookups", result="hit")

    before = hits()
    flags = ("--checkpoint", "demo", "--baselines", "bf16", "--quick", "--json", *FEW)
    done = sam3("bench", "--url", server.grpc, "--image", SCENES, *flags)
    result = json.loads(done.out)
    ratio = result["baselines"]["bf16"]["median_ms"] / result["median_ms"]
    assert result["speedup_vs_bf16"] == round(ratio, 2)
    assert (result["images"], result["one_client"]["masks"]) == ("6 images in scenes", 10)
    assert result["images_per_second"] is None
    assert hits() == before


def test_the_table_of_a_running_server(server, monkeypatch):
    monkeypatch.setattr("sam3_triton.bench.scenarios.MANY_PROMPTS", 2)
    monkeypatch.setattr(timing, "WARM_UPS", 1)
    text = sam3("bench", "--url", server.grpc, "--image", SCENE, *FEW).out
    for row in ("torch runtime", "Throughput", "further prompt", "already seen", "4K JPEG"):
        assert row in text
    assert "against transformers" not in text


def test_headlines_follow_from_the_measurements():
    medians = {"many_prompts": 50, "seen_image": 7, "jpeg_1080p": 21, "jpeg_4k": 27}
    measured = {name: {"median_ms": value} for name, value in medians.items()} | {
        "one_client": {"median_ms": 20, "p99_ms": 22, "stages_ms": {"model": 15}},
        "baselines": {"bf16": {"median_ms": 120, "stages_ms": {"model": 75}}},
    }
    assert {name: value for name, value in suite._headlines(measured).items() if value} == {
        "speedup_vs_bf16": 6,
        "model_speedup_vs_bf16": 5,
        "median_ms": 20,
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


def test_the_slowest_requests_keep_their_own_stages(monkeypatch):
    clock, stolen = SimpleNamespace(now=0), iter([100, 130])
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now / 1000))
    monkeypatch.setattr(timing.machine, "stolen_ms", lambda: next(stolen))

    def call(number):
        ms = {0: 900, timing.WARM_UPS + 3: 50, timing.WARM_UPS + 7: 80}.get(number, 10)
        clock.now += ms
        return {"vision": ms - 1}

    result = timing.latency(call, 20)
    assert result["slowest"][:2] == [
        {"number": 7, "ms": 80, "stages_ms": {"vision": 79}},
        {"number": 3, "ms": 50, "stages_ms": {"vision": 49}},
    ]
    assert result["stolen_cpu_ms"] == 30
