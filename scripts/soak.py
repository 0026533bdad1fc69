"""Load a server with mixed requests, check every answer, and watch the server's memory.

It starts its own `sam3 serve`. Options that it does not know, such as --split, go to that.
"""

import argparse
import io
import json
import random
import re
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import psutil
from PIL import Image
from pycocotools import mask as coco

from sam3_triton import Box, Client, InvalidInput, Prompt, Sam3Error
from sam3_triton.bench.meters import gpu_memory_used
from sam3_triton.deployment import ModelOptions
from sam3_triton.host import keys
from sam3_triton.masks import rle
from sam3_triton.prompts import parse_prompts
from sam3_triton.server.launch import RunningServer, temporary_server

Answer = dict[str, Any]  # as `sam3 segment --json` prints it

SCENES = Path(__file__).parents[1] / "tests" / "scenes"
WAYS = ("grpc", "http", "form")
PHRASES = ("circle", "ring", "triangle", "square", "yellow circle", "green ring", "person")
OPTIONS: list[dict[str, Any]] = [{}, {}, {"masks": False}, {"semantic": True}, {"conf": 0.3}]
TOLERANCES = {"fp32": (0.98, 0.02), "half": (0.97, 0.04)}  # mask IoU and score
FAULTS_SHOWN = 20
FEWEST_FOR_MEMORY = 2000  # requests; a shorter run is all warm-up
GROWTH_MB, GROWTH_SHARE = 32, 0.03  # memory is flat if it grows by less than the larger of these


@dataclass(frozen=True)
class Question:
    image: bytes
    prompt: str = ""
    boxes: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    answer: Answer | None = None  # of a good question
    refusal: str = ""  # what the error must say, for a bad one


class Asker:
    """With no retries, which would hide failures."""

    def __init__(self, server: RunningServer) -> None:
        addresses = {"grpc": server.grpc, "http": server.http}
        self.clients = {way: Client(url, timeout=300, retries=0) for way, url in addresses.items()}
        headers = {"Authorization": f"Bearer {key}"} if (key := keys.api_key()) else {}
        self._http = httpx.Client(
            base_url=server.http, headers=headers, timeout=300, trust_env=False
        )

    def ask(self, way: str, question: Question, novel_phrase: str = "") -> Answer:
        if way == "form":
            fields = {"prompt": question.prompt, "boxes": question.boxes, **question.options}
            reply = self._http.post("/v1/segment", data=fields, files={"image": question.image})
            if reply.is_client_error:
                raise InvalidInput(reply.json()["error"])
            return dict(reply.raise_for_status().json())
        prompts = list(parse_prompts(question.prompt, question.boxes))
        if novel_phrase and not question.options.get("semantic"):
            prompts.append(Prompt(novel_phrase, conf=1))  # fills the text cache, and finds nothing
        return self.clients[way].segment(question.image, prompts, **question.options).to_dict()

    def close(self) -> None:
        self._http.close()
        for client in self.clients.values():
            client.close()


def encoded(picture: Image.Image, kind: str) -> bytes:
    file = io.BytesIO()
    picture.save(file, kind, quality=90, compress_level=1)
    return file.getvalue()


def reference_questions() -> Iterator[Question]:
    """For the demo model: these answers come from transformers, not from the server."""
    for case in json.loads((SCENES / "reference.json").read_text()):
        path = SCENES / case["image"]
        with Image.open(path) as picture:
            answer = {"width": picture.width, "height": picture.height}
        objects = [found | {"label": case["text"] or "object"} for found in case["detections"]]
        boxes = " ".join(str(Box(*box)) for box in case["boxes"])
        options = {"group_similar": True}
        yield Question(
            path.read_bytes(), case["text"], boxes, options, answer | {"detections": objects}
        )


def varied_question(chance: random.Random, finds_nothing: bool) -> Question:
    """Each has a size of its own, so an answer that went to the wrong caller cannot pass."""
    picture = Image.open(chance.choice(sorted(SCENES.glob("*.png")))).convert("RGB")
    picture = picture.transpose(chance.choice(list(Image.Transpose)))
    scale = chance.uniform(300, 1400) / max(picture.size)
    width, height = (round(side * scale) + chance.randrange(20) for side in picture.size)
    image = encoded(picture.resize((width, height)), chance.choice(["JPEG", "JPEG", "PNG"]))
    phrases = chance.sample(PHRASES, chance.choice([1, 1, 1, 2, 3]))
    boxes = f"neg:{width // 4},{height // 4},60,60" if chance.random() < 0.15 else ""
    options = chance.choice(OPTIONS)
    if finds_nothing:
        options = options | {"conf": 0, "max_detections": 5}
    return Question(image, ",".join(phrases), boxes, options)


def bad_questions() -> list[Question]:
    """Faults that only the server can find."""
    scene = (SCENES / "scene1.png").read_bytes()
    jpeg = encoded(Image.open(io.BytesIO(scene)).convert("RGB"), "JPEG")
    huge = encoded(Image.new("1", (12_000, 12_000)), "PNG")
    return [
        Question(b"", "circle", refusal="is empty"),
        Question(jpeg[: len(jpeg) // 2], "circle", refusal="is truncated"),
        Question(random.Random(0).randbytes(100_000), "circle", refusal="none of these formats"),
        Question(huge, "circle", refusal="144,000,000 pixels"),
        Question(scene, "a " * 41, refusal="41 tokens; the limit is 30"),
        Question(scene, ",".join(map(str, range(1000))), refusal="1000 prompts; the limit is"),
        Question(scene, boxes="900,900,50,50", refusal="outside the image"),
        Question(scene, boxes="9,9,50,50;" * 40, refusal="40 boxes; the limit is"),
    ]


def with_new_bytes(image: bytes, number: int) -> bytes:
    """The same picture, as a file that no cache has seen."""
    mark = number.to_bytes(4)
    if image.startswith(b"\xff\xd8"):
        return image[:2] + b"\xff\xfe\x00\x06" + mark + image[2:]  # a JPEG comment
    return image + mark


def difference(got: Answer, question: Question, min_iou: float, tolerance: float) -> str:
    """Empty if the answer is right. Only an object that scores at the cut-off may come or go."""
    wanted = question.answer
    assert wanted is not None

    def same_mask(first: Answer, second: Answer) -> bool:
        if "mask" not in first or "mask" not in second:
            return ("mask" in first) == ("mask" in second)
        one, other = first["mask"], second["mask"]
        return one == other or coco.iou([one], [other], [False])[0, 0] >= min_iou

    def same(first: Answer, second: Answer) -> bool:
        return (
            first["label"] == second["label"]
            and abs(first["score"] - second["score"]) <= tolerance
            and np.allclose(first["box"], second["box"], atol=0.01 * max(size))
            and same_mask(first, second)
        )

    if (size := (got["width"], got["height"])) != (wanted["width"], wanted["height"]):
        return f"the answer is for a picture of {size}"
    cut_off = question.options.get("conf", 0.5)
    if len(wanted["detections"]) == question.options.get("max_detections"):
        cut_off = wanted["detections"][-1]["score"]
        if len(got["detections"]) != len(wanted["detections"]):
            return "the number of objects is wrong"
    spare = list(got["detections"])
    for entry in wanted["detections"]:
        if match := next((other for other in spare if same(other, entry)), None):
            spare.remove(match)
        elif entry["score"] > cut_off + tolerance:
            return f"the {entry['label']} at {entry['box']} is missing or differs"
    if any(entry["score"] > cut_off + tolerance for entry in spare):
        return "there is an extra object"
    ours, theirs = got.get("semantic", []), wanted.get("semantic", [])
    if len(ours) != len(theirs):
        return "the number of semantic masks is wrong"
    for first, second in zip(ours, theirs, strict=True):
        # By pixels of the picture: where nothing matches, the few that are set are noise.
        masks = (rle.decode(e["mask"]["counts"], *size[::-1]) for e in (first, second))
        if first["label"] != second["label"] or np.not_equal(*masks).mean() > (1 - min_iou) / 4:
            return "a semantic mask differs"
    return ""


def memory_mb(pid: int) -> dict[str, float]:
    """Of the server's processes together. GPU memory is that of the whole machine."""
    host, shared = 0, {}
    parent = psutil.Process(pid)
    for process in (parent, *parent.children(recursive=True)):
        with suppress(psutil.Error, OSError):
            usage = process.memory_info()
            host += usage.rss - usage.shared
            maps = Path(f"/proc/{process.pid}/maps").read_text()
            for name in set(re.findall(r" (/dev/shm/\S+)$", maps, re.MULTILINE)):
                shared[name] = Path(name).stat().st_size
    sample = {"host": host / 1e6, "shared": sum(shared.values()) / 1e6}
    if used := gpu_memory_used():
        sample["gpu"] = sum(used) * 1000
    return sample


@contextmanager
def watching(pid: int, done: Sequence[object]) -> Iterator[list[tuple[int, dict[str, float]]]]:
    """Samples of memory, each with the number of requests answered by then."""
    samples = [(0, memory_mb(pid))]
    stop = threading.Event()

    def watch() -> None:
        while not stop.wait(0.5):
            samples.append((len(done), memory_mb(pid)))

    (thread := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield samples
    finally:
        stop.set()
        thread.join()
    samples.append((len(done), memory_mb(pid)))


def memory_report(samples: list[tuple[int, dict[str, float]]], total: int) -> dict[str, Any]:
    """Compares the second fifth of the run with the last. The first is warm-up."""
    report = {}
    for kind in samples[0][1]:
        values = [(count / total, sample[kind]) for count, sample in samples if kind in sample]
        warm = [value for share, value in values if 0.2 <= share <= 0.4] or [values[0][1]]
        before = float(np.median(warm))
        after = float(np.median([value for share, value in values if share >= 0.8]))
        flat = after - before <= max(GROWTH_MB, GROWTH_SHARE * before)
        report[kind] = {
            "after_warm_up_mb": round(before, 1),
            "at_end_mb": round(after, 1),
            "peak_mb": round(max(value for _, value in values), 1),
            "flat": flat if total >= FEWEST_FOR_MEMORY else None,
        }
    return report


def soak(server: RunningServer, requests: int, clients: int, seed: int = 0) -> dict[str, Any]:
    asker, chance = Asker(server), random.Random(seed)
    info = asker.clients["grpc"].info()
    tolerances = TOLERANCES["fp32" if info.precision == "fp32" else "half"]
    good = []
    for _ in range(min(max(requests // 10, 4), 150)):
        question = varied_question(chance, finds_nothing=info.checkpoint != "demo")
        alone = replace(question, options=question.options | {"use_cache": False})
        good.append(replace(question, answer=asker.ask("grpc", alone)))
    if info.checkpoint == "demo" and info.size == 252:
        good += reference_questions()
    bad = bad_questions()
    done: list[tuple[str, float]] = []  # outcomes and seconds
    faults: list[str] = []

    def send(number: int) -> None:
        own = random.Random(f"{seed} {number}")
        question, way = own.choice(bad if number % 10 == 9 else good), own.choice(WAYS)
        if not question.refusal and own.random() < 0.7:
            question = replace(question, image=with_new_bytes(question.image, number))
        novel = f"thing {number}" if not question.refusal and own.random() < 0.2 else ""
        started = time.perf_counter()
        try:
            got = asker.ask(way, question, novel)
            seconds = time.perf_counter() - started
            fault = "accepted" if question.refusal else difference(got, question, *tolerances)
        except Exception as error:
            seconds = time.perf_counter() - started
            clear = isinstance(error, InvalidInput) and question.refusal in str(error)
            fault = "" if question.refusal and clear else repr(error)
        if fault:
            faults.append(f"request {number}, by {way}, for {question.prompt[:40]!r}: {fault}")
            if len(faults) <= FAULTS_SHOWN:
                print(faults[-1], file=sys.stderr)
        done.append(("wrong" if fault else "refused" if question.refusal else "right", seconds))
        if len(done) % 1000 == 0:
            print(f"{len(done):,} answered, {len(faults)} wrong", file=sys.stderr)

    started = time.perf_counter()
    with watching(server.process.pid, done) as samples, ThreadPoolExecutor(clients) as pool:
        with suppress(KeyboardInterrupt):  # report on what was done
            list(pool.map(send, range(requests)))
        pool.shutdown(cancel_futures=True)
    seconds = time.perf_counter() - started
    asker.close()
    counts = Counter(outcome for outcome, _ in done)
    waits = [wait * 1000 for outcome, wait in done if outcome == "right"] or [0]
    memory = memory_report(samples, len(done))
    flat = all(kind["flat"] is not False for kind in memory.values())
    return {
        "version": 1,
        "passed": len(done) == requests and not faults and flat,
        "model": vars(info),
        "requests": len(done),
        "clients": clients,
        **{outcome: counts[outcome] for outcome in ("right", "refused", "wrong")},
        "seconds": round(seconds, 1),
        "latency_ms": {f"p{n}": round(float(np.percentile(waits, n)), 1) for n in (50, 99, 100)},
        "memory": memory,
        "faults": faults[:FAULTS_SHOWN],
    }


def describe(report: dict[str, Any]) -> str:
    lines = [
        "{checkpoint}, {runtime}, {precision}, on {device}".format(**report["model"]),
        "{requests:,} requests from {clients} clients in {seconds} s: {right:,} right, "
        "{refused:,} clearly refused, {wrong:,} wrong".format(**report),
        "Latency: median {p50} ms, p99 {p99} ms, slowest {p100} ms".format(**report["latency_ms"]),
    ]
    verdicts = {True: "flat", False: "GROWING", None: "too few requests to judge"}
    for kind, memory in report["memory"].items():
        figures = "{after_warm_up_mb} MB after warm-up, {at_end_mb} at the end, {peak_mb} at most"
        lines.append(f"Memory, {kind}: {figures.format(**memory)}: {verdicts[memory['flat']]}")
    return "\n".join([*lines, *report["faults"], "Passed" if report["passed"] else "FAILED"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--requests", type=int, default=10_000, help="a tenth of them are bad")
    parser.add_argument("--clients", type=int, default=32, help="requests in flight at once")
    parser.add_argument("--checkpoint", default="demo", help="as for `sam3 serve`")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    given, flags = parser.parse_known_args()
    if min(given.requests, given.clients) < 1:
        parser.error("--requests and --clients must be at least 1")
    try:
        with temporary_server(ModelOptions(given.checkpoint), *flags) as server:
            report = soak(server, given.requests, given.clients, given.seed)
    except Sam3Error as error:
        sys.exit(f"Error: {error}")
    print(json.dumps(report, indent=2) if given.json else describe(report))
    return 0 if report["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
