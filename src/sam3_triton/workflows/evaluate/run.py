"""Pairing predictions, from a model or a file, with the images and classes of the truth."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from sam3_triton.detections import Detections
from sam3_triton.errors import InvalidImage, InvalidInput
from sam3_triton.request import Segmenter
from sam3_triton.workflows.classes import Classes, ClassesLike
from sam3_triton.workflows.evaluate import pairing
from sam3_triton.workflows.evaluate.coco_file import read_coco
from sam3_triton.workflows.evaluate.dataset import Annotation, Dataset, Key, ScoredImage, some
from sam3_triton.workflows.evaluate.scores import PER_IMAGE, Evaluation, score
from sam3_triton.workflows.evaluate.truth import Crowds, measure, open_truth, true_objects
from sam3_triton.workflows.label.labeller import CONCURRENCY, Criteria, Labeller, check_whole
from sam3_triton.workflows.label.sources import read_file

CONF = 0.05  # AP and the search for a threshold both need the doubtful objects too


def evaluate_file(
    truth: str | os.PathLike[str],
    predictions: str | os.PathLike[str],
    *,
    per_image: int | None = None,
    crowds: Crowds = "auto",
    split: str | None = None,
) -> Evaluation:
    """Score a COCO file with scores. Images are paired by file name, and classes by name.

    >>> _ = label_folder(client, "photos", ["circle"], "labels")
    >>> evaluate_file("truth.json", "labels/annotations.json").classes["circle"].box_ap > 0.9
    True
    """
    check_whole("per_image", PER_IMAGE if per_image is None else per_image, 1)
    wanted = open_truth(Path(truth), split)
    skipped = measure(wanted.images.values())
    guessed = read_coco(Path(predictions), wanted)
    made_from = pairing.origins(Path(truth), wanted), pairing.origins(Path(predictions), guessed)
    pairs = pairing.pair_images(wanted, guessed, *made_from)
    objects, predicted = true_objects(wanted, truth, crowds), list(guessed.objects)
    known = _spellings(wanted.labels.values())
    found = [
        replace(o, image=pairs[o.image], label=known(o.label), crowd=False)
        for o in predicted
        if o.image in pairs
    ]
    asked = {known(label) for label in guessed.labels.values()}
    if not asked & set(wanted.labels.values()):
        raise InvalidInput(
            f"the files share no class: the truth has {some(wanted.labels.values())}, "
            f"and the predictions have {some(guessed.labels.values())}"
        )
    paired = set(pairs.values())
    leftovers = {
        "Images with no predictions, whose objects count as missed": [
            image.name for key, image in wanted.images.items() if key not in paired
        ],
        "Images that the truth lacks, left out": [
            image.name for key, image in guessed.images.items() if key not in pairs
        ],
        "Classes that were not predicted, which score 0": sorted(
            {o.label for o in objects} - asked
        ),
        "Classes that the truth lacks, left out": sorted(asked - set(wanted.labels.values())),
    }
    wanted.warnings.extend(f"{what}: {some(names)}" for what, names in leftovers.items() if names)
    floor = min((o.score for o in predicted), default=0.0)
    return _evaluation(wanted, objects, found, wanted.labels.values(), skipped, per_image, floor)


def evaluate_model(
    segmenter: Segmenter,
    truth: str | os.PathLike[str],
    images: str | os.PathLike[str] | None = None,
    classes: ClassesLike | None = None,
    *,
    conf: float = CONF,
    one_label: bool = False,
    min_area: int = 0,
    tile: int | None = None,
    per_image: int | None = None,
    crowds: Crowds = "auto",
    split: str | None = None,
    concurrency: int = CONCURRENCY,
    progress: Callable[[int, int], None] | None = None,
) -> Evaluation:
    """Label the truth's images, which are in `images` or else beside it, and score the result.

    Without `classes`, the name of each class that has objects is its phrase.

    >>> evaluate_model(client, "truth.json", "photos").overall.box_ap > 0.9
    True
    """
    check_whole("per_image", PER_IMAGE if per_image is None else per_image, 1)
    wanted = open_truth(Path(truth), split)
    skipped = _find_files(wanted, Path(truth), images) | measure(wanted.images.values())
    usable = {key: image for key, image in wanted.images.items() if image.name not in skipped}
    objects = true_objects(wanted, truth, crowds)
    present = {o.label for o in objects}
    own_names = [label for label in dict.fromkeys(wanted.labels.values()) if label in present]
    chosen = Classes.of(own_names if classes is None else classes)
    known = _spellings(wanted.labels.values())
    labels = [known(name) for name in chosen.names]
    if unknown := [label for label in labels if label not in wanted.labels.values()]:
        raise InvalidInput(
            f"the truth has no class {some(unknown)}; it has {some(wanted.labels.values())}. "
            "A classes file can give a class other phrases"
        )
    criteria = Criteria(chosen, conf, one_label, min_area, None, tile)
    # Areas, and joining what several phrases find, need masks.
    masks = (
        bool(min_area or one_label)
        or len(chosen.names) < len(chosen.entries)
        or segmenter.info().masks
    )
    labeller = Labeller(segmenter, replace(criteria, masks=masks), concurrency)

    def attempt(image: ScoredImage) -> Detections | str:
        assert image.file is not None
        try:
            answer = labeller.label(read_file(image.file))
        except InvalidImage as error:
            return str(error)
        return pairing.misfit(image.size, (answer.width, answer.height)) or answer

    found: list[Annotation] = []
    seen: Counter[str] = Counter()
    with labeller.map(attempt, usable.values()) as answers:
        for done, (key, answer) in enumerate(zip(usable, answers, strict=True), 1):
            if isinstance(answer, str):
                skipped[usable[key].name] = answer
            else:
                found += _objects(key, answer, labels)
                seen.update(set(answer.warnings))
            if progress:
                progress(done, len(usable))
    wanted.warnings.extend(f"In {n:,} of the images: {text}" for text, n in sorted(seen.items()))
    floor = max(prompt.conf or 0.0 for prompt in chosen.prompts(conf))
    return _evaluation(wanted, objects, found, labels, skipped, per_image, floor)


def _find_files(truth: Dataset, path: Path, given: str | os.PathLike[str] | None) -> dict[str, str]:
    """Give each image its file. Returns why any has none."""
    if any(image.file for image in truth.images.values()):
        if given is not None:
            raise InvalidInput("a YOLO data set has its own images, so --images does not apply")
        return {}
    folder = Path(given) if given is not None else path if path.is_dir() else path.parent
    names = dict.fromkeys(image.name for image in truth.images.values())
    files = pairing.find(folder, names)
    if names and not files.pairs and not files.rivals:
        raise InvalidInput(
            f"none of the truth's images, such as {next(iter(names))}, is in {folder}; "
            "name their folder with --images"
        )
    truth.warnings.extend(files.warnings())
    for image in truth.images.values():
        image.file = folder / files.pairs[image.name] if image.name in files.pairs else None
    return {
        name: f"its name is not unique, so it may or may not be {some(files.rivals[name])}"
        if name in files.rivals
        else f"it is not in {folder}"
        for name in names
        if name not in files.pairs
    }


def _evaluation(
    truth: Dataset,
    wanted: Sequence[Annotation],
    found: Sequence[Annotation],
    labels: Iterable[str],
    skipped: dict[str, str],
    per_image: int | None,
    floor: float,
) -> Evaluation:
    images = {key: image for key, image in truth.images.items() if image.name not in skipped}
    if not images:
        name, reason = next(iter(skipped.items()))
        raise InvalidInput(f"no image could be used; {name}: {reason}")
    chosen, warnings = dict.fromkeys(labels), truth.warnings
    wanted, found = (
        [o for o in objects if o.label in chosen and o.image in images]
        for objects in (wanted, found)
    )
    most = max(Counter((o.image, o.label) for o in wanted if not o.crowd).values(), default=0)
    if per_image is None:  # COCO's limit would count some objects as missed whatever was found
        per_image = PER_IMAGE if most <= PER_IMAGE else max(most, len(found))
    if most > per_image:
        warnings.append(
            f"An image has {most:,} objects of one class, but only the best {per_image} "
            "predictions count; raise --per-image"
        )
    if ignored := sum(o.crowd for o in wanted):
        warnings.append(
            f"Crowd regions (iscrowd) are ignored: {ignored:,}. "
            "If they are single objects, add --crowds objects"
        )
    for side, objects in (("true", wanted), ("predicted", found)):
        if bare := sum(o.counts is None for o in objects):
            how_many = f"{bare:,} of " * (bare < len(objects))
            warnings.append(f"No mask AP, since {how_many}the {side} objects have no mask")
    overall, by_class = score(images, wanted, found, list(chosen), per_image, floor)
    return Evaluation(len(images), overall, by_class, warnings, skipped, ignored)


def _objects(image: Key, found: Detections, labels: Sequence[str]) -> list[Annotation]:
    masks: Sequence[str | None] = found.rles or [None] * len(found)
    rows = zip(found.prompt_indexes, found.boxes.tolist(), masks, found.scores, strict=True)
    return [
        Annotation(image, labels[index], [x, y, right - x, bottom - y], counts, float(value))
        for index, (x, y, right, bottom), counts, value in rows
    ]


def _spellings(labels: Iterable[str]) -> Callable[[str], str]:
    """A name as the truth spells it, where only the case differs."""
    exact = dict.fromkeys(labels)
    loose = {label.casefold(): label for label in exact}
    return lambda name: name if name in exact else loose.get(name.casefold(), name)
