import shutil

import numpy as np
import pytest
from PIL import Image
from support.commands import DEMO, sam3
from support.scenes import SCENE, SCENES

from sam3_triton import InvalidInput, images


@pytest.fixture(scope="module")
def found(pipeline):
    return pipeline.segment(SCENE, ["circle", "ring"])


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_cutout_has_its_object_and_nothing_of_the_background(found):
    mask, pixels = found.mask(1), np.asarray(images.load(SCENE))
    rows, columns = mask.nonzero()
    window = np.s_[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
    wanted = np.dstack([pixels, np.full(mask.shape, 255)]) * mask[..., None]
    assert np.array_equal(found.cutout(SCENE, 1), wanted[window])


def test_a_turned_photograph_is_cut_upright(found, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    images.load(SCENE).rotate(90, expand=True).save(turned := tmp_path / "a.png", exif=exif)
    assert found.cutout(turned, 0) == found.cutout(SCENE, 0)
    with pytest.raises(InvalidInput, match="found in one of 640 x 480"):
        found.cutout(Image.new("RGB", (480, 640)), 0)


def test_the_files_hold_each_object(found, tmp_path):
    cutouts, masks = found.save_cutouts(SCENE, tmp_path), found.save_masks(SCENE, tmp_path)
    assert len(names(tmp_path)) == 2 * len(found) == 12
    for row, (cutout, mask) in enumerate(zip(cutouts, masks, strict=True)):
        assert found.labels[row] in cutout.name
        assert np.array_equal(Image.open(cutout), found.cutout(SCENE, row))
        assert np.array_equal(Image.open(mask), found.mask(row) * 255)


def test_a_second_run_replaces_only_its_own_files(pipeline, found, tmp_path):
    found.save_cutouts(SCENE, tmp_path)
    shutil.copyfile(SCENE, tmp_path / "scene1-circle-009.png")
    pipeline.segment(SCENE, "circle", max_detections=1).save_cutouts(SCENE, tmp_path)
    rings = [f"scene1-ring-00{number}.png" for number in (1, 2, 3)]
    assert names(tmp_path) == ["scene1-circle-001.png", "scene1-circle-009.png", *rings]


def test_an_edited_file_or_another_pictures_is_never_replaced(pipeline, found, tmp_path):
    folder, namesake = tmp_path / "out", tmp_path / SCENE.name
    first = found.save_cutouts(SCENE, folder)[0]
    images.load(SCENE).point(lambda value: value // 16 * 16).save(namesake)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(InvalidInput, match="not of this picture"):
        pipeline.segment(namesake, "circle").save_cutouts(namesake, folder)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before

    Image.open(first).rotate(90).save(first)
    with pytest.raises(InvalidInput, match="has been edited"):
        found.save_cutouts(SCENE, folder)


def test_a_label_is_never_a_path(pipeline, tmp_path):
    found = pipeline.segment(SCENE, ["../ring", "Ring"], conf=0.0, max_detections=4)
    paths = found.save_masks(SCENES / "scene1.png", tmp_path / "out")
    assert len(set(paths)) == 4 and {path.parent.name for path in paths} == {"out"}


def test_both_commands_write_them(tmp_path):
    folders = ("--cutouts", tmp_path / "cut", "--masks", tmp_path / "masks")
    assert sam3("segment", SCENE, "--prompt=ring", *folders, *DEMO).code == 0
    assert sam3("select", SCENE, "--object=338,66", *folders, *DEMO).code == 0
    stems = ["scene1-object-001", "scene1-ring-001", "scene1-ring-002", "scene1-ring-003"]
    assert names(tmp_path / "cut") == [f"{stem}.png" for stem in stems]
    assert names(tmp_path / "masks") == [f"{stem}-mask.png" for stem in stems]
    refused = sam3("segment", SCENE, "--prompt=ring", "--no-masks", *folders, *DEMO)
    assert refused.code == 2 and "need masks" in refused.err
