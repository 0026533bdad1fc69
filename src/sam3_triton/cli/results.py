"""One image's detections, for a person at a terminal."""

from sam3_triton.cli.terminal import escape, print_table
from sam3_triton.detections import Detections
from sam3_triton.masks import rle


def print_detections(found: Detections) -> None:
    if len(found):
        _print_objects(found)
    objects = "1 object" if len(found) == 1 else f"{len(found) or 'No'} objects"
    print(f"{objects} in {found.width} x {found.height} pixels.")
    for index, label in enumerate(map(escape, found.prompt_labels)):
        if index not in found.prompt_indexes:
            print(f'Nothing for "{label}": its best score is {found.best_scores[index]:.2f}.')
        if found.semantic_rles is not None:
            print(f'Semantic mask of "{label}": {rle.area(found.semantic_rles[index]):,} pixels.')
    if found.timings:
        steps = (f"{name.replace('_', ' ')} {ms:.1f}" for name, ms in found.timings.items())
        print(f"Time in ms: {', '.join(steps)}")


def _print_objects(found: Detections) -> None:
    columns = {"label": found.labels, "score": [f"{score:.3f}" for score in found.scores]}
    for name, values in zip(("x1", "y1", "x2", "y2"), found.boxes.T, strict=True):
        columns[name] = [f"{value:.0f}" for value in values]
    if found.rles is not None:
        columns["mask pixels"] = [f"{area:,}" for area in found.areas]
    print_table(list(columns), zip(*columns.values(), strict=True))
