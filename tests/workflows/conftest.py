import json
import shutil

import pytest
from PIL import Image
from support.labels import SHAPES
from support.scenes import SCENES

from sam3_triton.cli.main import main
from sam3_triton.workflows.label import label_folder


class Remembering:
    """The real pipeline, asked each question once for all these tests."""

    def __init__(self, pipeline, answers):
        self.info, self._pipeline, self._answers = pipeline.info, pipeline, answers
        self.calls = 0
        self.phrases, self.boxes = set(), 0  # that it was asked for

    def segment(self, image, prompts, **options):
        self.calls += 1
        self.phrases |= {getattr(prompt, "text", prompt) for prompt in prompts}
        pixels = image if isinstance(image, bytes) else image.tobytes()
        key = (pixels, tuple(prompts), tuple(options.items()))
        if key not in self._answers:
            self._answers[key] = self._pipeline.segment(image, prompts, **options)
        return self._answers[key]

    def select(self, image, objects):
        self.boxes += len(objects)
        return self._pipeline.select(image, objects)


@pytest.fixture(scope="session")
def _answers():
    return {}


@pytest.fixture
def model(pipeline, _answers):
    return Remembering(pipeline, _answers)


@pytest.fixture
def folder(tmp_path):
    """Three of the smaller scenes."""
    path = tmp_path / "photos"
    path.mkdir()
    for number in (1, 2, 5):
        shutil.copy(SCENES / f"scene{number}.png", path)
    return path


@pytest.fixture(scope="session")
def picture():
    """A small scene, which differs for each number."""
    with Image.open(SCENES / "scene1.png") as scene:
        small = scene.convert("RGB").reduce(4)
    return lambda number: small.rotate(number, fillcolor=small.getpixel((0, 0)))


@pytest.fixture
def inbox(tmp_path, picture):
    path = tmp_path / "inbox"
    path.mkdir()
    for number in range(10):
        picture(number).save(path / f"{number}.png")
    return path


@pytest.fixture
def run(model, inbox, out):
    """Labels the inbox, by default for YOLO."""
    defaults = {"format": "yolo", "review": 0}
    return lambda **options: label_folder(model, inbox, SHAPES[0], out, **defaults | options)


@pytest.fixture
def save(tmp_path):
    def write(name, value, encoding="utf-8"):
        (tmp_path / name).write_text(json.dumps(value), encoding)
        return tmp_path / name

    return write


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def sam3(capsys):
    """Runs a command in this process: its exit status, standard output and standard error."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        return ended.value.code or 0, *capsys.readouterr()

    return run
