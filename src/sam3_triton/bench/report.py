"""A benchmark's result as text."""

from collections.abc import Iterator
from typing import Any

from sam3_triton.bench import tracking

_FIGURES = {
    "speedup_vs_bf16": ("Median latency against transformers in BF16", "x"),
    "model_speedup_vs_bf16": ("The same for the model alone", "x"),
    "median_ms": ("Median latency, one client", " ms"),
    "median_without_hopper_ms": ("The same without Hopper's kernels", " ms"),
    "speedup_without_hopper_vs_bf16": ("That against transformers in BF16", "x"),
    "p99_over_median": ("p99 over median", ""),
    "images_per_second": ("Throughput", " images/s"),
    "further_prompt_ms": ("Each further prompt, 1 to 16", " ms"),
    "seen_image_ms": ("New prompt on an image already seen", " ms"),
    "click_speedup_vs_bf16": ("A first click against transformers in BF16", "x"),
    "further_click_ms": ("A further click", " ms"),
    "tracking_speedup_vs_bf16": ("Tracking 1, 4 or 16 objects, at the least", "x"),
    "tracking_fps_with_a_phrase": ("Tracking a phrase and 4 objects", " frames/s"),
    "extra_for_4k_ms": ("Extra for a 4K JPEG, over 1080p", " ms"),
    "outside_model_ms": ("Outside the model, with one mask", " ms"),
    "seen_image_one_mask_ms": ("New prompt on a seen image, with one mask", " ms"),
    "boxes_for_80_prompts_ms": ("80 prompts, boxes only", " ms"),
    "png_speedup_vs_bf16": ("1080p PNG against transformers in BF16", "x"),
    "progressive_jpeg_speedup_vs_bf16": ("The same for a progressive JPEG", "x"),
    "webp_speedup_vs_bf16": ("The same for a WebP", "x"),
    "appended_12mp_over_plain": ("12 MP JPEG with a gain map, over a plain one", "x"),
    "motion_12mp_over_plain": ("The same with 3 MB of film appended", "x"),
    "grey_12mp_over_plain": ("The same in grey", "x"),
    "extra_for_raw_ms": ("Extra for a raw 1080p frame, over a JPEG", " ms"),
    "label_jpegs_per_second": ("sam3 label on 1080p JPEGs", " images/s"),
    "label_pngs_per_second": ("The same pictures as PNGs", " images/s"),
    "label_png_over_jpeg": ("The PNGs' rate over the JPEGs'", ""),
    "video_to_jsonl_fps": ("sam3 video on 1080p H.264, to JSON Lines", " frames/s"),
    "video_to_mp4_fps": ("The same to a marked MP4", " frames/s"),
    "gpu_memory_gb": ("GPU memory with --max-batch 1", " GB"),
    "gpu_memory_default_gb": ("GPU memory as started", " GB"),
    "warm_start_seconds": ("Start to ready with warm caches", " s"),
}
_OURS_INCLUDES = """\
Ours is timed at the client: sending the file, decoding, resizing, every stage with no cache,
and the best masks at full size, received as run lengths."""
_THEIRS_INCLUDES = """\
transformers is timed in process, with no network: decoding, its image processor, the model, and
the same number of masks at full size, copied to the host."""


def lines(result: dict[str, Any]) -> Iterator[str]:
    server, machine, ours = result["server"], result["machine"], result["one_client"]
    split = ", split" * server["split"]
    yield (
        f"{server['checkpoint']} at {server['size']} px: {server['runtime']} runtime{split}, "
        f"{server['precision']}, on {server['device']}"
    )
    yield f"This machine: {machine['gpu'] or 'no GPU'}, {machine['cpu_cores']} CPU cores"
    masks = f"{ours['masks']} masks in {ours['mask_bytes']:,} bytes"
    yield f"Workload: {result['images']}, one phrase; the first reply has {masks}\n"
    if server["precision"] == "fp32" and (alike := result["baselines"].get("fp32")):
        # First, since BF16 is far slower than this on many CPUs, and would flatter us.
        ratio = alike["median_ms"] / ours["median_ms"]
        yield f"{'Median latency against transformers in FP32':<46}{round(ratio, 2):g}x"
    for key, (name, unit) in _FIGURES.items():
        if result.get(key) is not None:
            yield f"{name:<46}{round(result[key], 2):g}{unit}"
    modes = result.get("fast_modes", {})
    for name, mode in modes.items():
        yield f"Throughput with {name:<30}{mode['many_clients']['images_per_second']:g} images/s"

    rows = {"ours": ours} | (
        {"ours with 1 mask": result["one_mask"]} if "one_mask" in result else {}
    )
    rows |= {f"ours {name}": mode["one_client"] for name, mode in modes.items()}
    rows |= {
        f"transformers {kind} ({timed['device']})": timed
        for kind, timed in result["baselines"].items()
    }
    yield f"\n{'':<30}{'median ms':>10}{'over ours':>11}   stages, ms"
    for name, timed in rows.items():
        stages = ", ".join(
            f"{stage} {ms:.1f}" for stage, ms in timed["stages_ms"].items() if stage != "round_trip"
        )
        ratio = timed["median_ms"] / ours["median_ms"]
        yield f"{name:<30}{timed['median_ms']:>10.1f}{ratio:>10.2f}x   {stages}"
    yield from _tracking(result)
    yield f"\n{_OURS_INCLUDES}"
    if baseline := next(iter(result["baselines"].values()), None):
        yield _THEIRS_INCLUDES
        if not baseline.get("same_weights", True):
            yield f"Its weights, {baseline['checkpoint']}, are not the server's."


def _tracking(result: dict[str, Any]) -> Iterator[str]:
    if "tracking" not in result:
        return
    theirs = result["baselines"].get("bf16", {}).get("tracking", {})
    beside = f"{'transformers':>14}" if theirs else ""
    yield f"\n{'Tracking, ms a frame':<30}{'sustained':>10}{'lone step':>11}{beside}"
    for count in map(str, tracking.OBJECTS):
        ours = result["tracking"][count]
        baseline = f"{theirs[count]['median_ms']:>14.1f}" if theirs else ""
        times = f"{ours['sustained_ms']:>10.1f}{ours['lone_step']['median_ms']:>11.1f}"
        name = "1 object" if count == "1" else f"{count} objects"
        yield f"{name:<30}{times}{baseline}"
