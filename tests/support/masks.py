from pycocotools import mask as coco

from sam3_triton.masks import rle


def mask_iou(first, second):
    """Of two masks' `counts`, each taken for one column of pixels."""
    one, other = ({"size": [int(rle.decompress(x).sum()), 1], "counts": x} for x in (first, second))
    assert one["size"] == other["size"]
    return float(coco.iou([one], [other], [False])[0, 0])
