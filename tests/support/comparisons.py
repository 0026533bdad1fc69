"""Fixtures for tests that go through the parity gate."""

import logging

import pytest

from sam3_triton.cli.main import main
from sam3_triton.provision import ladder
from sam3_triton.verify import compare, process, samples, verdicts


@pytest.fixture(scope="session")
def _answers():
    return {}


@pytest.fixture
def quick(monkeypatch, tmp_path, _answers):
    """Comparisons run in this process, on one scene, and share the reference's answers.

    Gives the list of the jobs that have run.
    """
    ask, place, jobs = compare.from_reference, verdicts.place, []

    def ask_once(questions, weights, device):
        names = [(sample.name, sample.prompts) for sample in questions.samples]
        key = repr((names, questions.spec.image_size, questions[3:], weights, device))
        if key not in _answers:
            _answers[key] = ask(questions, weights, device)
        return _answers[key]

    def here(function, *arguments):
        jobs.append(arguments)
        return function(*arguments)

    monkeypatch.setattr(compare, "from_reference", ask_once)
    monkeypatch.setattr(compare, "usual_samples", lambda: samples.drawn_scenes()[1:])
    monkeypatch.setattr(process, "_apart", here)
    monkeypatch.setattr(verdicts, "place", lambda model: tmp_path / place(model).name)
    return jobs


@pytest.fixture
def said(monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("sam3_triton"), "propagate", True)
    return caplog


@pytest.fixture
def verify(quick, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as end:
            main(["verify", *map(str, arguments)])
        return end.value.code, *capsys.readouterr()

    return run


@pytest.fixture(autouse=True)
def _no_failure_is_kept_from_another_test(monkeypatch, tmp_path):
    monkeypatch.setattr(ladder, "_folder", lambda: tmp_path / "failures")
