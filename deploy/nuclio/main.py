"""CVAT's detector and interactor, for Nuclio. Both only call the server at SAM3_URL."""

import base64
import json
import os
import re
from functools import wraps
from pathlib import Path

import httpx
import numpy as np
import yaml
from pycocotools import mask as coco


class Refused(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


def init_context(context):
    key = os.environ.get("SAM3_API_KEY", "").strip()
    context.user_data.server = httpx.Client(
        base_url=os.environ["SAM3_URL"],
        headers={"Authorization": f"Bearer {key}"} if key else {},
        timeout=110,
        trust_env=False,
    )


def handler(answer):
    @wraps(answer)
    def handle(context, event):
        try:
            request = json.loads(event.body) if isinstance(event.body, bytes) else event.body
            status, body = 200, answer(context.user_data.server, request)
        except Refused as error:
            status, body = error.status, {"error": str(error)}
        except (LookupError, TypeError, ValueError) as error:
            status, body = 400, {"error": f"the request is not CVAT's: {error!r:.200}"}
        if status != 200:
            context.logger.error(body["error"])
        return context.Response(
            body=json.dumps(body), headers={}, content_type="application/json", status_code=status
        )

    return handle


@handler
def detector(server, request):
    labels = own_labels()
    fields = {
        "prompt": [re.sub(r"([\\,])", r"\\\1", phrase) for phrase in labels],
        "conf": request.get("threshold") or 0.5,
        "polygons": "true",
    }
    shapes = []
    for found in ask(server, "/v1/segment", request["image"], fields):
        label = labels[found["label"]]
        shape = {"label": label["name"], "confidence": str(found["score"]), "type": label["type"]}
        if label["type"] == "rectangle":
            shapes.append(shape | {"points": found["box"]})
        elif found["polygons"]:
            shapes.append(shape | {"points": one_polygon(found["polygons"])})
            if label["type"] == "mask":  # CVAT takes its points if it is to convert masks
                pixels, corners = cropped(found["mask"])
                shapes[-1]["mask"] = pixels.tolist() + corners
    return shapes


@handler
def interactor(server, request):
    shapes = []
    hints = objects(request)
    found = ask(server, "/v1/select", request["image"], {"object": hints}) if hints else []
    if os.environ.get("SAM3_WHOLE_MASK") == "true":  # an older CVAT knows only this
        masks = [coco.decode(each["mask"]) for each in found] or [np.zeros((1, 1), np.uint8)]
        return {"mask": np.max(masks, axis=0).tolist()}
    for mask in (each["mask"] for each in found if coco.area(each["mask"])):
        pixels, corners = cropped(mask)
        changes = np.flatnonzero(np.diff(pixels, prepend=0))
        runs = np.diff(changes, prepend=0, append=pixels.size)
        shapes.append({"type": "mask", "points": runs.tolist() + corners})
    return {"shapes": shapes}


def own_labels():
    """By phrase. CVAT does not send them, so they are read from what it reads."""
    function = yaml.safe_load(Path(__file__).with_name("detector.yaml").read_bytes())
    listed = json.loads(function["metadata"]["annotations"]["spec"])
    labels = {label.get("phrase", label["name"]).strip(): label for label in listed}
    if not labels or len(labels) < len(listed):
        raise Refused(500, "detector.yaml must list 1 or more labels, each with its own phrase")
    for label in listed:
        if label.get("type") not in ("mask", "polygon", "rectangle"):
            raise Refused(
                500, f"the label {label['name']!r} needs the type mask, polygon or rectangle"
            )
    return labels


def objects(request):
    """As the server writes them. Each box is one, with the clicks that are nearest to it."""
    boxes = np.sort(np.reshape(request.get("obj_bbox") or [], (-1, 2, 2)), axis=1)
    hints = [[f"{x},{y},{right - x},{bottom - y}"] for (x, y), (right, bottom) in boxes] or [[]]
    if not len(boxes) and not request.get("pos_points"):
        return []
    for sign in ("pos", "neg"):
        for x, y in request.get(f"{sign}_points") or []:
            gaps = np.hypot(*(boxes.mean(axis=1) - (x, y)).T)
            hints[gaps.argmin() if len(boxes) else 0].append(f"{sign}:{x},{y}")
    return [" ".join(each) for each in hints]


def ask(server, route, image, fields):
    try:
        reply = server.post(route, files={"image": base64.b64decode(image)}, data=fields)
    except httpx.HTTPError as error:
        raise Refused(503, f"no answer from SAM3_URL, {server.base_url}: {error}") from None
    if not reply.is_success:
        raise Refused(max(reply.status_code, 400), f"the server answered: {reply.text[:500]}")
    return reply.json()["detections"]


def cropped(mask):
    """The pixels within its bounds, row by row; and the first and last of them."""
    x, y, width, height = map(int, coco.toBbox(mask))
    pixels = coco.decode(mask)[y : y + height, x : x + width]
    return pixels.ravel(), [x, y, x + width - 1, y + height - 1]


def one_polygon(pieces):
    """A line of no width leads to each further piece, and back."""
    first, *others = pieces
    return (
        first
        + [n for piece in others for n in (*first[:2], *piece, *piece[:2])]
        + first[:2] * bool(others)
    )
