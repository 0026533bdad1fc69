import copy
import runpy
from types import SimpleNamespace

import pytest
from support.scenes import ROOT

soak = SimpleNamespace(**runpy.run_path(str(ROOT / "scripts" / "soak.py")))


def test_a_short_soak_passes(server):
    report = soak.soak(server, requests=50, clients=8)
    assert (report["right"], report["refused"], report["faults"]) == (45, 5, [])
    assert report["memory"]["host"]["at_end_mb"] > 100 and report["memory"]["shared"]["at_end_mb"]
    assert soak.describe(report).endswith("too few requests to judge\nPassed")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda answer, objects: answer.update(width=641),
        lambda answer, objects: objects.pop(),
        lambda answer, objects: objects.append(objects[0]),
        lambda answer, objects: objects[0].update(label="ring"),
        lambda answer, objects: objects[0].update(score=0.9),
        lambda answer, objects: objects[0].update(box=objects[1]["box"]),
        lambda answer, objects: objects[0].update(mask=objects[1]["mask"]),
        lambda answer, objects: objects[0].pop("mask"),
        lambda answer, objects: answer.update(semantic=objects[:1]),
    ],
)
def test_a_wrong_answer_is_noticed(spoil):
    question = next(soak.reference_questions())
    answer = copy.deepcopy(question.answer)
    assert not soak.difference(answer, question, 0.98, 0.02)
    spoil(answer, answer["detections"])
    assert soak.difference(answer, question, 0.98, 0.02)


def test_a_leak_is_noticed_and_a_warm_up_is_not():
    samples = [
        (count, {"warming": 800 + min(count, 1000) / 2, "leaking": 800 + count / 100})
        for count in range(0, 10_001, 100)
    ]
    report = soak.memory_report(samples, 10_000)
    assert (report["warming"]["flat"], report["leaking"]["flat"]) == (True, False)
