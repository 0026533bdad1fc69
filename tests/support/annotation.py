"""What the tests of annotation tools share: small web servers, and the scenes' true masks."""

import io
import json
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from PIL import ExifTags, Image
from pycocotools import mask as coco

from sam3_triton.annotation.label_studio.backend import MlBackend
from sam3_triton.annotation.label_studio.files import Files
from sam3_triton.annotation.label_studio.web import Server
from sam3_triton.host import ports
from sam3_triton.masks import brush, rle
from support.scenes import ROOT, SCENES

READY_CONFIG = (ROOT / "deploy" / "label-studio" / "label_config.xml").read_text()
LABELS = ["circle", "ring"]
LEGACY, PERSONAL = "legacy-secret", "personal.web.secret"
# The least IoU of a region with the model's own answer, and of that with what was drawn.
BRUSH, RECTANGLE, POLYGON, DRAWN = 1.0, 0.98, 0.9, 0.75
_TRUTH = json.loads((SCENES / "truth.json").read_text())


def config(*tags, image='value="$image"', labels=LABELS):
    """Each tag is its kind and attributes. Those that list labels get these."""
    listed = "".join(f"<Label {x}/>" if "=" in x else f'<Label value="{x}"/>' for x in labels)
    controls = [
        f'<{tag} name="{kind.lower()}" toName="image">{listed * kind.endswith("Labels")}</{kind}>'
        for tag in tags
        for kind in tag.split()[:1]
    ]
    return f'<View><Image name="image" {image}/>{"".join(controls)}</View>'


def truth(scene, labels=LABELS):
    """The label and mask of each such shape that was drawn."""
    names = {category["id"]: category["name"] for category in _TRUTH["categories"]}
    return [
        (
            names[x["category_id"]],
            rle.decode(x["segmentation"]["counts"], *x["segmentation"]["size"]),
        )
        for x in _TRUTH["annotations"]
        if x["image_id"] == scene and names[x["category_id"]] in labels
    ]


def masks_of(found):
    return [(label, found.mask(row)) for row, label in enumerate(found.labels)]


def boxes_of(found):
    corners = found.boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]]
    size = found.height, found.width
    return [(label, filled(x, *size)) for label, x in zip(found.labels, corners, strict=True)]


def lying_down(scene, kind="JPEG"):
    """As a camera that is held upright saves it: on its side, with EXIF that says so."""
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = 6
    picture = Image.open(SCENES / f"scene{scene}.png").convert("RGB")
    picture.transpose(Image.Transpose.ROTATE_90).save(file, kind, quality=95, exif=exif)
    return file.getvalue()


def filled(points, height, width):
    flat = np.ravel(points).astype(float).tolist()
    return coco.decode(coco.frPyObjects([flat], height, width))[..., 0].astype(bool)


def painted(results):
    """The label and mask of each of Label Studio's regions."""
    found = []
    for result in (x for x in results if x["type"].endswith("labels")):
        value, size = result["value"], (result["original_height"], result["original_width"])
        if "rle" in value:
            mask = brush.decode(value["rle"], *size)
        else:
            x, y, w, h = (value.get(key, 0) for key in ("x", "y", "width", "height"))
            points = value.get("points") or [[x, y], [x + w, y], [x + w, y + h], [x, y + h]]
            mask = filled(np.array(points) * size[::-1] / 100, *size)
        found.append((*value[result["type"]], mask))
    return found


def assert_same_objects(found, wanted, min_iou=1.0):
    assert wanted and sorted(label for label, _ in found) == sorted(label for label, _ in wanted)
    for label, mask in wanted:
        ious = [(mask & x).sum() / (mask | x).sum() for name, x in found if name == label]
        assert max(ious) >= min_iou, (label, ious)


@contextmanager
def _serving(server):
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    try:
        yield f"http://127.0.0.1:{server.socket.getsockname()[1]}"
    finally:
        server.shutdown()
        thread.join()
        server.server_close()


@contextmanager
def running_backend(segmenter, url, key, hosts=(), password="", **options):
    with closing(Files(url, key, hosts)) as files:
        backend = MlBackend(segmenter, files, **options)
        with _serving(Server(backend, ports.listen(ports.LOOPBACK, 0, ""), password)) as address:
            yield address


@contextmanager
def web_server(answer):
    """On loopback. `answer(request)` gives a status, a body and perhaps headers."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server.requests.append(self)
            status, body, headers = (*answer(self), {})[:3]
            if not isinstance(body, bytes):
                body, headers = json.dumps(body).encode(), {"Content-Type": "application/json"}
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                if value is not None:
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = respond

        def log_message(self, *arguments):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.requests = []
    with _serving(server) as server.url:
        server.host = server.url.removeprefix("http://")
        yield server
