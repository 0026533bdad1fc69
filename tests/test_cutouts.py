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


def test_transparency_is_kept(found, tmp_path):
    pixels = np.dstack([np.asarray(images.load(SCENE)), np.full((480, 640), 128, np.uint8)])
    wanted = np.array(found.cutout(SCENE, 0))
    wanted[..., 3] = wanted[..., 3] // 255 * 128
    for name in ("a.png", "a.tif"):
        Image.fromarray(pixels).save(tmp_path / name)
    for image in (pixels, Image.fromarray(pixels), tmp_path / "a.png", tmp_path / "a.tif"):
        assert np.array_equal(found.cutout(image, 0), wanted)
    assert images.load(tmp_path / "a.png").mode == "RGB"


def test_later_runs_lose_nothing_and_repeat_nothing(found, tmp_path):
    folder, namesake = tmp_path / "out", tmp_path / SCENE.name
    images.load(SCENE).point(lambda value: value // 16 * 16).save(namesake)
    first = [found[row].save_cutouts(SCENE, folder)[0] for row in range(len(found))]
    first[0].write_bytes(b"retouched")
    assert found[0].save_cutouts(SCENE, folder) == first[:1]
    found[0].save_cutouts(namesake, folder)
    assert len(names(folder)) == len(found) + 1 and first[0].read_bytes() == b"retouched"


def test_a_label_is_never_a_path(pipeline, tmp_path):
    found = pipeline.segment(SCENE, ["../ring", "Ring"], conf=0.0, max_detections=4)
    paths = found.save_masks(SCENES / "scene1.png", tmp_path / "out")
    assert len(set(paths)) == 4 and {path.parent.name for path in paths} == {"out"}


def test_both_commands_write_them(tmp_path):
    folders = ("--cutouts", tmp_path / "cut", "--masks", tmp_path / "masks")
    assert sam3("segment", SCENE, "--prompt=ring", *folders, *DEMO).code == 0
    assert sam3("select", SCENE, "--object=338,66", *folders, *DEMO).code == 0
    stems = ["scene1-001-object", "scene1-001-ring", "scene1-002-ring", "scene1-003-ring"]
    cutouts = names(tmp_path / "cut")
    assert [name.rpartition("-")[0] for name in cutouts] == stems
    assert names(tmp_path / "masks") == [name.replace(".png", "-mask.png") for name in cutouts]
    refused = sam3("segment", SCENE, "--prompt=ring", "--no-masks", *folders, *DEMO)
    assert refused.code == 2 and "need masks" in refused.err
