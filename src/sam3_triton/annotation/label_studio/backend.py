"""Answers to Label Studio's calls: pre-labels for tasks, and a region for clicks or a box."""

import hashlib
import io
import logging
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import PurePath
from typing import Any

from PIL import Image

from sam3_triton import images
from sam3_triton.annotation import objects
from sam3_triton.annotation.label_studio import regions
from sam3_triton.annotation.label_studio.config import Label, Output, ProjectConfig
from sam3_triton.annotation.label_studio.files import Files, shown
from sam3_triton.annotation.label_studio.regions import Marks, Result
from sam3_triton.detections import Detections
from sam3_triton.errors import InvalidImage, InvalidInput, Sam3Error
from sam3_triton.images.samples import orientation, upright_rgb
from sam3_triton.limits import Limits
from sam3_triton.prompts import Prompt, check_conf
from sam3_triton.request import Segmenter
from sam3_triton.workflows.classes import Classes, ClassPrompt

log = logging.getLogger(__name__)

# Label Studio drops a whole batch that takes over 100 s. Given one answer for several tasks, it
# asks for each on its own instead.
ONE_BY_ONE: Result = {"results": [[]]}
BATCH_SECONDS = 60.0
BATCH_TASKS = 200
_THREADS = 4
_PICTURES_KEPT = 8  # for further clicks
_KEPT_SECONDS = 60


class MlBackend:
    """Safe across threads."""

    def __init__(
        self,
        segmenter: Segmenter,
        files: Files,
        classes: Classes | None = None,
        conf: float = 0.5,
        one_label: bool = False,
    ) -> None:
        check_conf(conf)
        self._segmenter, self._files = segmenter, files
        self._known = classes.entries if classes else ()
        self._options = {"conf": conf, "one_label": one_label}
        self._recent = lru_cache(_PICTURES_KEPT)(lambda address, task, _: self._read(address, task))

    def setup(self, request: dict[str, Any]) -> Result:
        """Raises for what would fail every task, so that Label Studio shows it."""
        version = self._version(ProjectConfig.parse(request.get("schema")))
        self._files.note_public_address(request.get("hostname"))
        if not self._files.hosts:
            self._files.check_token()
        return {"model_version": version}

    def predict(self, request: dict[str, Any]) -> Result:
        tasks, params = request.get("tasks"), request.get("params")
        if not isinstance(tasks, list) or not all(isinstance(task, dict) for task in tasks):
            raise InvalidInput("the request has no list of tasks")
        config = ProjectConfig.parse(request.get("label_config"))
        context = params.get("context") if isinstance(params, dict) else None
        drawn = context.get("result") if isinstance(context, dict) else None
        answer = partial(self._answer, config, self._version(config), drawn)
        if len(tasks) <= 1:
            return {"results": list(map(answer, tasks))}
        if len(tasks) > BATCH_TASKS:
            return ONE_BY_ONE
        pool = ThreadPoolExecutor(_THREADS, "task")
        answers = [pool.submit(answer, task) for task in tasks]
        late = wait(answers, BATCH_SECONDS).not_done
        pool.shutdown(wait=False, cancel_futures=True)
        return ONE_BY_ONE if late else {"results": [each.result() for each in answers]}

    def _answer(
        self, config: ProjectConfig, version: str, drawn: Any, task: dict[str, Any]
    ) -> Result:
        """A failure has no `result`. Label Studio then logs it, and will ask again next time."""
        name = f"task {task.get('id')!s:.40}"
        try:
            if drawn is None:
                found = list(self._prelabel(config, task))
            else:
                found = list(self._select(config, task, Marks.read(drawn))) if drawn else []
        except Sam3Error as error:
            log.error(message := f"{name}: {error}")
            return {"error": message}
        except Exception:
            log.exception(message := f"{name}: internal error")
            return {"error": f"{message}; see the back end's log"}
        # Sorting tasks by their score puts the least confident first.
        score = min((result["score"] for result in found), default=0.0)
        return {"result": found, "score": score, "model_version": version}

    def _prelabel(self, config: ProjectConfig, task: dict[str, Any]) -> Iterator[Result]:
        data, asked = task.get("data"), False
        for image in config.images:
            first: dict[str, tuple[Output, Label]] = {}
            for output, label in config.choices(image, data):
                first.setdefault(label.text, (output, label))
            entries = [entry for _, label in first.values() for entry in self._entries(label)]
            as_boxes = all(
                x.shape == "rectangle" for x, label in first.values() if not label.skipped
            )
            for item, address in config.addresses(image, data).items() if entries else ():
                asked, picture = True, self._read(address, task.get("id"))
                with _naming(address):
                    found = objects.find(
                        self._segmenter, picture, entries, as_boxes, **self._options
                    )
                _report_warnings(found, task)
                for row, text in enumerate(found.labels):
                    yield from regions.results(found, row, *first[text], item)
        if not asked:
            raise InvalidInput("it has no usable labels: its data lists none, or all are skipped")

    def _select(
        self, config: ProjectConfig, task: dict[str, Any], marks: Marks
    ) -> Iterator[Result]:
        data = task.get("data")
        image = marks.image if marks.image in config.images else config.outputs[0].image
        output, label = _chosen(list(config.choices(image, data)), marks)
        addresses = config.addresses(image, data)
        item = (marks.item or 0) if image in config.lists else None
        if item not in addresses:
            raise InvalidInput(f"its data has no image with the index {item}")
        period = time.monotonic() // _KEPT_SECONDS
        picture = self._recent(addresses[item], str(task.get("id")), period)
        with _naming(addresses[item]):
            found = self._segmenter.select(picture, marks.objects)
            if (found.width, found.height) != marks.size:
                self._recent.cache_clear()
                raise InvalidImage(
                    f"it is {found.width} x {found.height}, but the browser shows "
                    f"{marks.size[0]} x {marks.size[1]}; reload the page"
                )
        _report_warnings(found, task)
        for row in found.areas.nonzero()[0]:
            yield from regions.results(found, row, output, label, item)

    def _entries(self, label: Label) -> list[ClassPrompt]:
        if label.skipped:
            return []
        known = [entry.prompt for entry in self._known if entry.name == label.text]
        prompts = [Prompt(phrase) for phrase in label.phrases] or known or [Prompt(label.text)]
        if label.conf is not None:
            prompts = [replace(prompt, conf=label.conf) for prompt in prompts]
        return [ClassPrompt(label.text, prompt) for prompt in prompts]

    def _version(self, config: ProjectConfig) -> str:
        """Label Studio skips tasks that have a prediction of this version, so it covers it all."""
        model = self._segmenter.info()
        known = [(entry.name, entry.prompt.text, entry.prompt.conf) for entry in self._known]
        parts = model.fingerprint, model.size, config.images, config.outputs, known, self._options
        digest = hashlib.sha256(ascii(parts).encode()).hexdigest()
        return f"{PurePath(model.checkpoint).name}-{digest[:8]}"

    def _read(self, address: str, task: object) -> images.ImageLike:
        data = self._files.read(address, task)
        if data[8:12] != b"WEBP":
            return data
        with _naming(address):
            return _as_browsers_show(data)


def _as_browsers_show(webp: bytes) -> images.ImageLike:
    """Chromium does not turn a WebP as its EXIF says, and regions must fit what it shows."""
    images.inspect(webp, Limits())
    with Image.open(io.BytesIO(webp)) as picture:
        if orientation(picture) == 1:
            return webp
        try:
            unturned = upright_rgb(picture, 1)
        except OSError as error:
            raise InvalidImage(f"the image is truncated or damaged: {error}") from None
    return Image.frombytes(unturned.mode, unturned.size, unturned.tobytes())  # with no EXIF


def _chosen(choices: list[tuple[Output, Label]], marks: Marks) -> tuple[Output, Label]:
    """The first tag that has the marks' label, and if possible not the one that drew them."""
    fitting = [pair for pair in choices if marks.label in (pair[1].stored, pair[1].text)]
    if not fitting and len({label.text for _, label in choices}) == 1:
        fitting = choices
    if fitting:
        return min(fitting, key=lambda pair: pair[0].name in marks.tools)
    if marks.label is None:
        raise InvalidInput("the click or box has no label: choose one first")
    raise InvalidInput(f"no brush, polygon or rectangle has the label {marks.label[:80]!r}")


def _report_warnings(found: Detections, task: dict[str, Any]) -> None:
    for warning in found.warnings:
        log.warning(f"task {task.get('id')!s:.40}: {warning}")


@contextmanager
def _naming(address: str) -> Iterator[None]:
    try:
        yield
    except InvalidImage as error:
        raise InvalidImage(f"{shown(address)}: {error}") from None
