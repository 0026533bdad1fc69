import numpy as np
from PIL import Image

from sam3_triton import Detections
from sam3_triton.draw.redact import Cover
from sam3_triton.masks import rle


def blackened(mask, **options):
    box, one = np.array([[20, 20, 100, 100]], np.float32), np.ones(1, np.float32)
    found = Detections(160, 120, box, one, np.zeros(1, int), ["face"], one, [rle.encode(mask)])
    picture, cover = Image.new("RGB", (160, 120), "white"), Cover()
    cover.add(found, **options)
    cover.hide(picture, solid=True)
    return ~np.asarray(picture).any(2)


def test_holes_and_gaps_in_a_mask_are_covered():
    mask = np.zeros((120, 160), bool)
    mask[20:100, 20:100] = True
    mask[30:90, 30:90] = mask[:, 45:75] = False
    hidden = blackened(mask)
    assert hidden[17:103, 17:103].all() and not hidden[:, 110:].any()


def test_the_box_is_covered_where_masks_are_empty_or_unwanted():
    mask = np.zeros((120, 160), bool)
    assert blackened(mask)[20:100, 20:100].all()
    mask[50:60, 50:60] = True
    assert not blackened(mask)[20, 20] and blackened(mask, masks=False)[20:100, 20:100].all()
