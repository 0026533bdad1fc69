"""Wherever a run is cut off, the next one ends as an unbroken run does."""

import errno
import itertools
import shutil
from pathlib import Path

import pytest
from support.labels import contents, editing, yolo_file

from sam3_triton.workflows.label.database import Database

LATER = {"format": "yolo", "conf": 0.3, "classes": ["circle", "ring"], "val": 0.5, "concurrency": 1}


def fail_from(step, monkeypatch):
    """From that change on the disk takes none, so nothing can be tidied up, as after a kill."""
    steps = itertools.count()

    def failing(function, changes=lambda *_: True):
        def call(*arguments, **options):
            if changes(*arguments) and next(steps) >= step:
                raise OSError(errno.ENOSPC, "No space left on device")
            return function(*arguments, **options)

        return call

    for name in ("replace", "rename", "unlink"):
        monkeypatch.setattr(Path, name, failing(getattr(Path, name)))
    writes = failing(Database.ask, lambda _, query, *values: not query.startswith("SELECT"))
    monkeypatch.setattr(Database, "ask", writes)


def results(out):
    return {name: data for name, data in contents(out).items() if not name.startswith("edited-")}


@pytest.mark.parametrize("stride", [13, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("restart", [False, True])
def test_no_correction_is_lost_and_none_is_invented(label, out, tmp_path, restart, stride):
    label(format="yolo")
    label()
    with editing(yolo_file(out, "c")) as lines:
        del lines[0]
    with editing(out / "annotations.json") as coco:
        del coco["annotations"][0]
    next(out.glob("images/*/d.png")).unlink()
    unbroken = shutil.copytree(out, tmp_path / "unbroken")
    summary = label(output=unbroken, restart=restart, **LATER)
    assert (summary.corrected, summary.excluded) == (2, 1)
    for step in itertools.count(0, stride):
        copy = shutil.copytree(out, tmp_path / str(step))
        with pytest.MonkeyPatch.context() as monkeypatch:
            fail_from(step, monkeypatch)
            try:
                label(output=copy, restart=restart, **LATER)
                break
            except OSError:
                pass
        label(output=copy, restart=restart, **LATER)
        assert results(copy) == results(unbroken), step
    assert step > 50
