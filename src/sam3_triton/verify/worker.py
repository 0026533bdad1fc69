"""The process that `process.run` starts."""

import json
import logging
import os
import signal
import threading
from pathlib import Path
from typing import Any

from sam3_triton import images
from sam3_triton.artifacts.manifest import WHOLE
from sam3_triton.deployment import Deployment
from sam3_triton.errors import Sam3Error
from sam3_triton.verify.process import Job
from sam3_triton.verify.samples import own_samples


def main(folder: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the parent speaks for both
    threading.Thread(target=_end_with_parent, daemon=True).start()
    log = logging.getLogger("sam3_triton")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    images.lift_pillow_limit()
    result: dict[str, Any]
    try:
        result = work(Job(**json.loads(Path(folder, "job.json").read_text())))
    except Sam3Error as error:
        result = {"error": type(error).__name__, "message": str(error)}
    Path(folder, "result.json").write_text(json.dumps(result))


def work(job: Job) -> dict[str, Any]:
    samples = own_samples(job.images, job.phrases) if job.images else []

    from sam3_triton.verify import compare, whole

    if job.deployment is None:
        assert job.url is not None
        return compare.verify_server(job.url, samples, job.reference, job.device).to_dict()
    deployment = Deployment.from_dict(job.deployment)
    if job.answers is not None:
        compare.store_answers(Path(job.answers), deployment, job.phrases)
        return {}
    if WHOLE in deployment.files:
        return whole.verify_whole(deployment).to_dict()
    return compare.verify_deployment(deployment, samples, job.reference).to_dict()


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)
