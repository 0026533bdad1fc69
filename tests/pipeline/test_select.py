import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.clicks import check_all_clicks
from support.commands import DEMO, sam3
from support.scenes import ROOT, SCENE

from sam3_triton import (
    Box,
    InvalidInput,
    Point,
    ServerError,
    UnknownImage,
    Unsupported,
    demo,
    images,
)
from sam3_triton.local import load
from sam3_triton.pipeline import Pipeline
from sam3_triton.pipeline.mask_rle import outline
from sam3_triton.pipeline.select import Selected, as_detections, read_masks
from sam3_triton.request import DetectRequest, SelectRequest

CIRCLE, SQUARE = Point(338, 66), Box(29, 34, 119, 119)


def fresh(pipeline, **options):
    return Pipeline(pipeline.runner, pipeline.deployment, **options)


def variant(number):
    pixels = np.array(images.load(SCENE))
    pixels[0, 0] = number
    return pixels


def test_the_reference_answers(pipeline):
    check_all_clicks(pipeline)


def test_a_box_is_its_masks_bounds_and_holes_stay(pipeline):
    ring = pipeline.segment(SCENE, "ring")
    left, top, right, bottom = ring.boxes[0]
    found = pipeline.select(SCENE, Box(left, top, right - left, bottom - top))
    rows, columns = found.mask(0).nonzero()
    assert found.boxes.tolist() == [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]
    assert found.labels == ["object"] and not found.mask(0)[int(rows.mean()), int(columns.mean())]


def test_the_most_objects_and_clicks_change_no_answer(pipeline):
    found = pipeline.select(SCENE, [[CIRCLE]] * 255 + [[SQUARE, *[Point(88, 93)] * 64]])
    assert len(found) == 256 and set(found.rles[:255]) == {pipeline.select(SCENE, CIRCLE).rles[0]}
    with pytest.raises(InvalidInput, match="257 objects; the limit is 256"):
        pipeline.select(b"never read", [[CIRCLE]] * 257)


@pytest.mark.parametrize(
    ("hints", "margin", "score"),
    [((CIRCLE,), 1, 0.8), ((SQUARE,), 0, 0.9), ((CIRCLE, CIRCLE), 1, 0.9), ((SQUARE,), -1, 0.8)],
)
def test_one_click_or_an_unstable_mask_takes_the_best_guess(hints, margin, score):
    decoded = {
        "click_masks": torch.ones(1, 4, 2, 2),
        "click_scores": torch.tensor([[0.9, 0.1, 0.8, 0.3]]),
        "stability_margin": torch.tensor([[float(margin)]]),
    }
    (found,) = read_masks(decoded, [hints], (3, 3), False)
    assert (found.score, found.rle, *found.box) == (pytest.approx(score), b"09", 0, 0, 3, 3)
    decoded["click_masks"][0, 0, 0, 0] = torch.nan
    with pytest.raises(ServerError, match="not finite"):
        read_masks(decoded, [hints], (3, 3), False)


def test_an_empty_mask_keeps_its_row():
    masks, boxes = outline(torch.tensor([-1.0, 1.0]).view(2, 1, 1), 3, 3)
    found = as_detections((3, 3), 2, list(map(Selected, [0.1, 0.9], masks, boxes)))
    assert found.boxes.tolist() == [[0, 0, 0, 0], [0, 0, 3, 3]]
    assert found.warnings == ["object 1 has an empty mask; give it more hints"]


def test_a_phrase_and_a_click_share_one_vision_pass(pipeline):
    model = fresh(pipeline)
    answers = [model.segment(SCENE, "ring"), *(model.select(SCENE, x) for x in (CIRCLE, SQUARE))]
    answers += [model.select(variant(1), CIRCLE), model.segment(variant(1), "ring")]
    steps = [x.timings.keys() & {"vision", "neck"} for x in answers]
    assert steps == [{"vision"}, {"neck"}, set(), {"vision", "neck"}, set()]


def test_twenty_people_keep_their_images_beside_a_labelling_run(pipeline):
    model = fresh(pipeline, image_cache_mb=4)  # two of the demo's
    ids = [model.select(variant(number), CIRCLE).image_id for number in range(20)]
    for number in range(20, 60):
        model.segment(variant(number), "ring", masks=False)
    for name in ids:
        found = model.run(SelectRequest(b"", ((SQUARE,),), image_id=name))
        assert found.image_id == name and not found.timings.keys() & {"vision", "neck"}
    with pytest.raises(UnknownImage, match="send the image again"):
        model.run(DetectRequest.of(b"", "ring", image_id=ids[0]))


def test_an_id_follows_from_a_secret_and_is_given_only_for_what_is_kept(pipeline):
    models = [fresh(pipeline, secret=secret) for secret in (b"", b"", b"one", b"one")]
    ids = [model.select(SCENE, CIRCLE).image_id for model in models]
    assert len(set(ids)) == 3 and ids[2] == ids[3] and len(ids[0]) == 32
    assert pipeline.select(SCENE, CIRCLE, use_cache=False).image_id == ""
    assert fresh(pipeline, image_cache_mb=0).select(SCENE, CIRCLE).image_id == ""
    assert fresh(pipeline, image_cache_mb=0.1).segment(SCENE, "ring").image_id == ""
    assert pipeline.segment(SCENE, "ring", tile=400).image_id == ""
    with pytest.raises(InvalidInput, match="not both"):
        replace(SelectRequest.of(SCENE, CIRCLE), image_id=ids[0])


def resaved(tmp_path, rename):
    folder = shutil.copytree(demo.CHECKPOINT, tmp_path / "model")
    tensors = {rename(name): x for name, x in load_file(folder / "model.safetensors").items()}
    tensors.pop(None, None)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return load(folder, device="cpu")


def test_weights_as_other_releases_of_transformers_save_them(pipeline, tmp_path):
    def rename(name):
        if "prompt_encoder.shared_embedding" not in name:
            return name.replace("tracker_model.", "tracker_model." * 2)

    model = resaved(tmp_path, rename)
    assert model.select(SCENE, CIRCLE).to_dict() == pipeline.select(SCENE, CIRCLE).to_dict()
    assert model.info().fingerprint != pipeline.info().fingerprint


def test_models_without_the_weights_detect_and_say_why_they_cannot_select(tmp_path):
    detector = resaved(tmp_path, lambda name: None if name.startswith("tracker") else name)
    released = load(ROOT / "tests/fixtures/0.1.0/export", device="cpu", gate=False)
    for model in (detector, released):
        assert model.info().tasks == ("detect",) and len(model.segment(SCENE, "ring", conf=0.0))
        with pytest.raises(Unsupported, match="cannot select: it lacks click-neck and click-dec"):
            model.select(SCENE, CIRCLE)


def test_the_command(pipeline, tmp_path):
    objects = ("--object", "338,66", "--object", "neg:338,66 29,34,119,119")
    result = sam3("select", SCENE, *objects, "--alternatives", "--json", *DEMO)
    wanted = [[CIRCLE], [SQUARE, replace(CIRCLE, positive=False)]]
    assert json.loads(result.out) == pipeline.select(SCENE, wanted, alternatives=True).to_dict()
    refused = sam3(
        "select", SCENE, *objects, "--object=700,5", "--output", tmp_path / "a.png", *DEMO
    )
    assert refused.code == 2 and "object 3 has the click 700,5, outside" in refused.err
    assert not list(tmp_path.iterdir())
