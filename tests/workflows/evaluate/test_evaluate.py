import numpy as np
import pytest
from support.labels import TRUTH, coco_ap, perfect, read
from support.masks import mask_iou
from support.scenes import SCENES

from sam3_triton import InvalidInput
from sam3_triton.masks import polygons, rle
from sam3_triton.workflows.evaluate import evaluate_file, evaluate_model


@pytest.fixture(scope="module")
def flawed():
    """The truth, with objects moved, missed, doubled and misnamed."""
    random, results = np.random.default_rng(0), []
    for true in read(TRUTH)["annotations"]:
        for _ in range(random.integers(0, 3)):
            shift, size = int(random.integers(0, 9)), true["segmentation"]["size"]
            mask = np.roll(rle.decode(true["segmentation"]["counts"], *size), shift, 1)
            results.append(
                {
                    "image_id": true["image_id"],
                    "category_id": true["category_id"] if random.random() < 0.8 else 1,
                    "bbox": [true["bbox"][0] + shift, *true["bbox"][1:]],
                    "segmentation": {"size": size, "counts": rle.encode(mask)},
                    "score": round(random.uniform(0.1, 1), 1),
                }
            )
    return results


def test_it_agrees_with_pycocotools(save, flawed):
    result = evaluate_file(TRUTH, save("p.json", flawed))
    assert 0.05 < result.overall.mask_ap < 0.7
    for category, scores in enumerate([result.overall, *result.classes.values()]):
        assert [scores.box_ap, scores.box_ap50] == pytest.approx(coco_ap(flawed, "bbox", category))
        assert [scores.mask_ap, scores.mask_ap50] == pytest.approx(
            coco_ap(flawed, "segm", category)
        )


def test_no_threshold_has_a_better_f1(save, flawed):
    def f1(conf):
        true, kept = read(TRUTH)["annotations"], [r for r in flawed if r["score"] > conf]
        hits = sum(
            any(
                (r["image_id"], r["category_id"]) == (t["image_id"], t["category_id"])
                and mask_iou(r["segmentation"]["counts"], t["segmentation"]["counts"]) >= 0.5
                for r in kept
            )
            for t in true
        )
        return 2 * hits / (len(kept) + len(true))

    best = evaluate_file(TRUTH, save("p.json", flawed)).overall
    assert best.f1 == pytest.approx(f1(best.conf))
    assert best.f1 == pytest.approx(max(f1(step / 10 + 0.05) for step in range(10)))


def test_ids_order_and_spelling_do_not_matter(save):
    truth, guess = read(TRUTH), perfect()
    for number, annotation in enumerate(truth["annotations"]):
        annotation["id"] = number  # pycocotools would miss the one with id 0
        counts, size = annotation["segmentation"]["counts"], annotation["segmentation"]["size"]
        annotation["segmentation"]["counts"] = rle.decompress(counts).tolist()
        if annotation["category_id"] == 2:  # squares, which polygons keep well
            shapes = polygons.from_rle(counts, *size)
            annotation["segmentation"] = [shape.ravel().tolist() for shape in shapes]
        del annotation["area"], annotation["iscrowd"], annotation["bbox"]
    for image in guess["images"]:
        image.update(id=f"i{9 - image['id']}", file_name=f"val\\{image['file_name']}")
    for category in guess["categories"]:
        category.update(id=4 - category["id"], name=category["name"].title())
    for annotation in guess["annotations"]:
        annotation["image_id"] = f"i{9 - annotation['image_id']}"
        annotation["category_id"] = 4 - annotation["category_id"]
    result = evaluate_file(save("t.json", truth, "utf-16"), save("p.json", guess, "utf-8-sig"))
    assert (result.overall.mask_ap, result.overall.f1) == pytest.approx((1, 1))
    assert result.overall.conf < 0.9 and not result.warnings


def test_what_is_missing_is_said(save):
    guess = perfect()
    del guess["images"][0], guess["categories"][3]
    kept = (a for a in guess["annotations"] if a["image_id"] != 1 and a["category_id"] != 4)
    guess["annotations"] = [a | {"segmentation": []} for a in kept]
    result = evaluate_file(TRUTH, save("p.json", guess), per_image=1)
    assert result.classes["ring"].box_ap == 0 and result.overall.mask_ap is None
    for part in ("missed: 'scene1.png'", "score 0: 'ring'", "No mask AP", "raise --per-image"):
        assert part in "\n".join(result.warnings)


def test_no_predictions_and_crowds(save):
    truth = read(TRUTH)
    for annotation in truth["annotations"]:
        annotation["iscrowd"] = int(annotation["category_id"] == 4)
    result = evaluate_file(save("t.json", truth), save("p.json", []))
    assert (result.overall.objects, result.overall.mask_ap, result.overall.f1) == (22, 0, 0)
    assert result.classes["ring"].box_ap is None
    result = evaluate_file(save("t.json", truth), save("p.json", perfect()))
    assert result.overall.precision == 1


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda file: file.pop("images"), "no list 'images'"),
        (lambda file: file["annotations"][1].pop("score"), "annotation 2 has no 'score'"),
        (lambda file: file["annotations"][0].update(image_id=77), "image_id 77 is not listed"),
        (lambda file: file["annotations"][0].update(bbox=[1, 2]), "annotation 1: its bbox"),
        (lambda file: file["annotations"][0]["segmentation"].update(counts="55"), "does not fit"),
        (
            lambda file: file["annotations"][0].update(segmentation=[[0, 0, 1e9, 0, 5, 5]]),
            "outside",
        ),
        (lambda file: [i.update(file_name=f"{i['id']}.jpg") for i in file["images"]], "no image"),
        (lambda file: [c.update(name=f"c{c['id']}") for c in file["categories"]], "no class"),
        (
            lambda file: (
                file.update(annotations=[]) or file["images"][0].update(width=480, height=640)
            ),
            "EXIF",
        ),
    ],
)
def test_bad_files_are_named(save, spoil, message):
    guess = perfect()
    spoil(guess)
    with pytest.raises(InvalidInput, match=message):
        evaluate_file(TRUTH, save("p.json", guess))


def test_a_model_with_other_phrases_and_missing_images(model, folder):
    result = evaluate_model(model, TRUTH, folder, {"Circle": ["circle", "yellow circle"]})
    assert list(result.classes) == ["circle"] and result.overall.f1 == 1
    assert (result.images, list(result.skipped)) == (3, [f"scene{n}.png" for n in (3, 4, 6)])
    with pytest.raises(InvalidInput, match="the truth has no class 'disc'"):
        evaluate_model(model, TRUTH, SCENES, "disc")
    with pytest.raises(InvalidInput, match="none of the truth's images"):
        evaluate_model(model, TRUTH, folder / "none")


def test_a_file_takes_no_model_options(sam3):
    status, _, messages = sam3("evaluate", TRUTH, TRUTH, "--conf", 0.7)
    assert status == 2 and "no model runs" in messages
