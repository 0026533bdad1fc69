import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from sam3_triton import Detections, InvalidInput, draw
from sam3_triton.draw import lettering
from sam3_triton.masks import rle
from sam3_triton.masks.spans import Spans

GREY = (90, 90, 90)


def objects(size, *boxes, label="circle"):
    """Each mask fills its box."""
    rles = []
    for left, top, right, bottom in boxes:
        x = np.arange(left, right)
        rles.append(Spans(x, x * 0 + top, x * 0 + bottom).to_rle(size[1], size[0]))
    scores = np.linspace(0.9, 0.6, len(boxes), dtype=np.float32)
    corners = np.array(boxes, np.float32).reshape(-1, 4)
    return Detections(*size, corners, scores, np.zeros(len(boxes), int), [label], scores[:1], rles)


def changed(found, **options):
    picture = Image.new("RGB", (found.width, found.height), GREY)
    marked = draw.draw(picture, found, **options)
    assert picture.getcolors() == [(found.width * found.height, GREY)]
    return (np.asarray(marked) != GREY).any(2)


def test_each_layer_is_drawn_only_when_asked_for():
    found = objects((300, 200), (50, 60, 150, 160))
    assert (changed(found, boxes=False) == found.mask(0)).all()
    outline = changed(found, masks=False)
    assert outline[100, 50] and outline[50, 60] and not outline[100, 100]
    assert (changed(replace(found, rles=None)) == outline).all()
    region = replace(found[:0], semantic_rles=found.rles)
    assert (changed(region, semantic=True) == found.mask(0)).all() and not changed(region).any()


def test_a_mask_painted_in_strips_has_no_seams(monkeypatch):
    rows, columns = np.ogrid[:600, :2000]
    disc = (rows - 300) ** 2 + (columns - 900) ** 2 < 320**2
    found = replace(objects((2000, 600), (580, 0, 1220, 600)), rles=[rle.encode(disc)])
    picture = Image.new("RGB", (2000, 600), GREY)
    whole = draw.draw(picture, found)
    monkeypatch.setattr(draw, "_PAINTED_AT_ONCE", 1)
    assert draw.draw(picture, found, in_place=True) is picture
    assert picture.tobytes() == whole.tobytes()


def test_a_highlighted_object_stands_out():
    found = objects((300, 200), (20, 60, 120, 160), (180, 60, 280, 160))
    marked = np.asarray(draw.draw(Image.new("RGB", (300, 200)), found, highlight=1), int)
    assert marked[110, 230].sum() > 2 * marked[110, 70].sum() > 0


@pytest.mark.parametrize("width", [200, 1000, 4000])
def test_labels_grow_with_the_picture(width):
    top = width // 4
    rows = changed(objects((width, width // 2), (10, top, 60, top + 20)))[:top].any(1).sum()
    assert max(width / 50, 14) <= rows <= max(width / 30, 18)


@pytest.mark.parametrize("label", ["a", "a very long phrase " * 9])
def test_a_score_in_a_corner_stays_inside_the_picture(label):
    found = objects((200, 100), (195, 0, 200, 5), label=label)
    marked = np.asarray(draw.draw(Image.new("RGB", (200, 100)), found))
    score = np.asarray(lettering.render("0.90", 12, (0, 0, 0), draw.colour(0)))
    assert (marked[: len(score), -3 - score.shape[1] : -3] == score).all()


def test_labels_of_one_place_do_not_hide_each_other():
    box = (50, 60, 150, 160)
    one, two = (changed(objects((300, 200), *[box] * n), masks=False).sum() for n in (1, 2))
    assert two > one + 500


@pytest.mark.parametrize("size", [(1, 1), (10_000, 10), (3, 500)])
def test_any_size_works(size):
    found = objects(size, (0, 0, *size))
    assert changed(found).any() and draw.blur(Image.new("L", size), found).size == size


def test_a_picture_of_another_size_is_refused():
    with pytest.raises(InvalidInput, match=r"200 x 300, but .* 300 x 200"):
        draw.draw(Image.new("RGB", (200, 300)), objects((300, 200)))


@pytest.mark.parametrize("paint", [draw.draw, draw.blur])
def test_memory_does_not_grow_with_the_number_of_masks(paint):
    size = (8000, 6000)
    found = objects(size, *[(n * 37, n * 27, n * 37 + 400, n * 27 + 400) for n in range(200)])
    picture = Image.new("RGB", size)
    tracemalloc.start()
    paint(picture, found)
    peak = tracemalloc.get_traced_memory()[1]  # of NumPy's arrays
    tracemalloc.stop()
    assert peak < size[0] * size[1] / 4


@pytest.mark.parametrize("masks", ["whole", "absent", "empty"])
def test_blur_removes_detail_inside_and_nothing_far_outside(masks):
    noise = np.random.default_rng(0).integers(0, 256, (200, 300, 3), np.uint8)
    found = objects((300, 200), (50, 60, 150, 160))
    rles = {"whole": found.rles, "absent": None, "empty": objects((300, 200), (0, 0, 0, 0)).rles}
    blurred = np.asarray(draw.blur(Image.fromarray(noise), replace(found, rles=rles[masks])))
    assert blurred[60:160, 50:150].std() < 6
    assert (blurred[:45] == noise[:45]).all() and (blurred[:, 165:] == noise[:, 165:]).all()
    assert (blurred[56:60, 50:150].std() < 6) == (masks == "whole")


def ink(text):
    return lettering.render(text, 20, (0, 0, 0), (255, 255, 255)).tobytes()


@pytest.mark.parametrize("pair", ["éè", "дж", "λξ", "אב", "من", "猫犬", "🐈🐕"])
def test_scripts_are_drawn_if_an_installed_font_has_them(pair):
    from fontTools.ttLib import TTFont

    files = (f for folder in lettering.font_folders() for f in folder.rglob("*.[ot]t[fc]"))
    maps = (TTFont(file, fontNumber=0, lazy=True).getBestCmap() or {} for file in files)
    if not any(set(map(ord, pair)) <= set(known) for known in maps):
        pytest.skip("no font has them")
    assert ink(f"a {pair[0]}") != ink(f"a {pair[1]}")  # two missing glyphs would look alike


def test_text_is_one_line_whatever_it_holds():
    assert ink("a\nb\x00c") == ink("a b c") and ink("e\u0301") == ink("é")
    assert ink("\U000f0000\u200d") and ink("\u200d") and ink(" ")
    assert changed(objects((300, 200), (50, 60, 150, 160), label="")).any()
