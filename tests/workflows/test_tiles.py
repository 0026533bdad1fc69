import itertools
import runpy
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.masks import mask_iou
from support.scenes import ROOT, SCENE

from sam3_triton import Box, Client, Detections, InvalidInput, InvalidPrompt, Prompt, images
from sam3_triton.limits import Limits
from sam3_triton.masks import rle
from sam3_triton.workflows import tiles
from sam3_triton.workflows.tiles import segment_tiled, tile_rects


def test_a_mosaic_gives_its_objects_exactly_once(server):
    script = runpy.run_path(str(ROOT / "scripts" / "measure_tiles.py"))
    picture, objects = script["mosaic"]()
    with Client(server.grpc) as client:
        found = segment_tiled(client, picture, script["SHAPES"], 512)
    tally = script["tally"](found, objects, 512)
    assert tally.once >= 0.9 * tally.objects and tally.extra <= 0.05 * tally.objects
    assert tally.on_seams > 50 and tally.once_on_seams >= 0.9 * tally.on_seams
    assert (np.diff(found.scores) <= 0).all()


class ByRedValue:
    """Flawless, so that any fault is the merging's: each red value is one object.

    It finds nothing in a view whose size is in `blind`.
    """

    def __init__(self, blind=()):
        self.blind = blind

    def segment(self, image, prompts, **options):
        red = np.asarray(image)[..., 0]
        values = [] if image.size in self.blind else np.unique(red[red > 0])
        masks = [red == value for value in values]
        places = [np.argwhere(mask)[:, ::-1] for mask in masks]
        boxes = np.array([(*p.min(0), *(p.max(0) + 1)) for p in places], np.float32).reshape(-1, 4)
        ones, rles = np.ones(len(masks), np.float32), [rle.encode(mask) for mask in masks]
        return Detections(
            *image.size, boxes, ones, np.zeros(len(ones), int), ["a"], np.ones(1), rles
        )


def walls(seed):
    """Touching rectangles of all sizes, many longer than a tile."""
    random = np.random.default_rng(seed)
    pixels = np.zeros((250, 330, 3), np.uint8)
    rows = np.unique([0, *random.integers(1, 25, 4) * 10, 250])
    for row, (top, bottom) in enumerate(itertools.pairwise(rows)):
        columns = np.unique([0, *random.integers(1, 33, 4) * 10, 330])
        for column, (left, right) in enumerate(itertools.pairwise(columns)):
            pixels[top:bottom, left:right, 0] = 1 + row * 10 + column
    return pixels


@settings(max_examples=20)
@given(st.integers(0, 999), st.integers(64, 240), st.booleans())
def test_pieces_join_into_exactly_the_objects(seed, tile, whole_is_blind):
    pixels = walls(seed)
    found = segment_tiled(ByRedValue([(330, 250)] * whole_is_blind), pixels, "a", tile)
    wanted = ByRedValue().segment(images.load(pixels), "a")
    assert sorted(zip(found.rles, found.boxes.tolist(), strict=True)) == sorted(
        zip(wanted.rles, wanted.boxes.tolist(), strict=True)
    )


def test_what_only_the_shrunken_whole_image_shows_is_kept_at_full_size(monkeypatch):
    monkeypatch.setattr(tiles, "_WHOLE_SIDE", 200)
    pixels = walls(0)
    found = segment_tiled(ByRedValue(blind=[(100, 100)]), pixels, "a", 100)
    assert sorted(found.rles) == sorted(ByRedValue().segment(images.load(pixels), "a").rles)


@given(st.integers(1, 3000), st.integers(64, 700))
def test_tiles_cover_the_image_and_overlap_by_a_quarter(width, tile):
    rects = np.array(tile_rects(width, 10, tile))
    assert (rects[0, 0], rects[-1, 2]) == (0, width)
    assert (rects[:, 2] - rects[:, 0] == min(tile, width)).all()
    assert (rects[:-1, 2] - rects[1:, 0] >= tile / 4).all()


def test_options_apply_to_the_merged_objects(pipeline):
    def tiled(prompts, **options):
        return segment_tiled(pipeline, SCENE, prompts, 480, **options)

    both = tiled(["circle", "red circle", "person"], semantic=True)
    assert sorted(both.labels) == ["circle"] * 3 + ["red circle"] and both.best_scores[2] < 0.5
    plain = pipeline.segment(SCENE, "circle", semantic=True)
    assert mask_iou(both.semantic_rles[0], plain.semantic_rles[0]) > 0.9
    assert len(tiled(["circle", "red circle"], one_label=True, masks=False)) == 3
    two = tiled("circle", max_detections=2, masks=False)
    assert len(two) == 2 and two.rles is None
    assert tiled("person").to_dict() == {"width": 640, "height": 480, "detections": []}
    assert tiled(Prompt("circle", conf=0)).warnings[0].startswith("in 2 of 2 tiles: 'circle'")


def test_boxes_mean_what_they_do_without_tiles(pipeline):
    box = Box(281, 9, 116, 116)
    alone = segment_tiled(pipeline, SCENE, [box, "ring"], 400)
    assert alone[alone.prompt_indexes == 0].rles == pipeline.segment(SCENE, box).rles
    alike = segment_tiled(pipeline, SCENE, box, 400, group_similar=True)
    assert alike.labels == ["object"] * 2 and "experimental" in alike.warnings[0]
    with pytest.raises(InvalidInput, match="only negative boxes"):
        segment_tiled(pipeline, SCENE, Prompt("circle", replace(box, positive=False)), 400)


def test_an_image_within_one_tile_is_answered_as_usual(pipeline):
    assert segment_tiled(pipeline, SCENE, "ring", 640).rles == pipeline.segment(SCENE, "ring").rles


def test_limits_are_named(pipeline):
    with pytest.raises(InvalidInput, match="the limit is 10,000"):
        tile_rects(10_000, 10_000, 64)
    with pytest.raises(InvalidInput, match=r"scene1.png: the image has 307,200 pixels"):
        segment_tiled(pipeline, SCENE, "ring", 400, limits=Limits(max_pixels=1000))


def test_a_tile_does_not_pass_off_a_part_as_the_whole():
    pixels = np.zeros((100, 400, 3), np.uint8)
    pixels[20:80, 10:70, 0] = pixels[20:80, 130:145, 0] = 1  # with something in front of it
    found = segment_tiled(ByRedValue(), pixels, "a", 100)
    assert found.rles == [rle.encode(pixels[..., 0] == 1)]


@pytest.mark.parametrize("blind_tiles", [False, True])
def test_strays_in_the_whole_images_mask_neither_win_nor_stay(blind_tiles):
    pixels = np.zeros((100, 400, 3), np.uint8)
    pixels[20:80, 10:70, 0] = 1
    true = pixels[..., 0] == 1
    rough = np.roll(true, 2, 0)
    strayed = rough.copy()
    strayed[30:60, 300:330] = True

    class RoughFromAfar(ByRedValue):
        def segment(self, image, prompts, **options):
            found = super().segment(image, prompts, **options)
            return replace(found, rles=[rle.encode(strayed)]) if image.width == 400 else found

    found = segment_tiled(RoughFromAfar([(100, 100)] * blind_tiles), pixels, "a", 100)
    assert found.rles == [rle.encode(rough if blind_tiles else true)]


@pytest.mark.parametrize("tile", [None, 400])
@pytest.mark.parametrize(
    ("second", "message"), [("a b " * 30, "prompt 2 has 60"), (Box(5000, 5000, 9, 9), "outside")]
)
def test_an_error_has_the_number_of_the_callers_prompt(pipeline, tile, second, message):
    two_boxes = Prompt(boxes=[Box(286, 168, 107, 107), Box(29, 34, 119, 119)])
    with pytest.raises(InvalidPrompt, match=message) as caught:
        pipeline.segment(SCENE, [two_boxes, second], tile=tile)
    assert caught.value.number == 2
