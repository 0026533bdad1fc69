import shutil

import pytest
from PIL import Image, ImageEnhance
from support.labels import Task
from support.scenes import SCENES

from sam3_triton import images
from sam3_triton.workflows.label import label_folder


@pytest.fixture(scope="session")
def _faded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faded")
    for name, number, contrast in (("a", 1, 0.2), ("b", 2, 0.2), ("c", 1, 0.4), ("d", 5, 1)):
        with Image.open(SCENES / f"scene{number}.png") as scene:
            small = scene.convert("RGB")
        small.thumbnail((320, 320))
        ImageEnhance.Contrast(small).enhance(contrast).save(folder / f"{name}.png")
    return folder


@pytest.fixture
def faded(_faded, tmp_path):
    """The model is unsure of the rings in a (0.91, 0.90, 0.24, 0.19) and in b (0.85, 0.66, 0.37,
    0.17, 0.09). It is sure of c's 3 rings and 3 circles, and of d's 3 rings, 2 circles and square.
    """
    return shutil.copytree(_faded, tmp_path / "faded")


@pytest.fixture
def label(model, faded, out):
    """Labels the faded pictures, by default as COCO. Boxes are outlined at full contrast."""

    def select_clearly(image, objects, select=model.select):
        return select(ImageEnhance.Contrast(images.load(image)).enhance(5), objects)

    model.select = select_clearly

    def run(classes=("ring", "circle"), output=out, **options):
        return label_folder(model, faded, classes, output, **{"review": 0} | options)

    return run


@pytest.fixture
def task(label, out):
    label()
    return Task(out)
