"""A drawn clip that the demo model understands, and things to try on it."""

import io
from dataclasses import asdict
from functools import cache
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace

from sam3_triton.app.examples import paint
from sam3_triton.app.video.order import Order
from sam3_triton.workflows.video.colour import to_bt709

_SIZE, _FRAMES, _RATE = (640, 480), 48, 16
_BACKGROUND = (226, 229, 238)
# Each shape's name, first and last centre, and half width.
_SHAPES = (
    ("red circle", (90, 90), (550, 150), 58),
    ("blue circle", (550, 215), (90, 265), 56),
    ("green triangle", (110, 400), (330, 395), 58),
    ("yellow square", (550, 385), (490, 400), 50),
)
_ORDERS = {
    "Follow by name": Order("circle, triangle"),
    "Follow by a click": Order(objects=("90,90",)),
    "Blur the circles": Order("circle", effect="blur"),
}


def orders(can_click: bool) -> list[dict[str, Any]]:
    fitting = {title: order for title, order in _ORDERS.items() if can_click or not order.objects}
    return [{"title": title} | asdict(order) for title, order in fitting.items()]


@cache
def clip() -> bytes:
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        video: Any = container.add_stream("libx264", _RATE, {"crf": "18", "preset": "veryfast"})
        video.width, video.height = _SIZE
        video.colorspace, video.color_range = Colorspace.ITU709, ColorRange.MPEG
        for gone in np.linspace(0, 1, _FRAMES).tolist():
            shapes = [
                (name, x + gone * (last_x - x), y + gone * (last_y - y), half)
                for name, (x, y), (last_x, last_y), half in _SHAPES
            ]
            container.mux(video.encode(to_bt709(np.asarray(paint(_SIZE, _BACKGROUND, shapes)))))
        container.mux(video.encode(None))
    return file.getvalue()
