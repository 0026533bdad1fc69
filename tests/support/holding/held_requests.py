"""Inside the server: a request for "hold" leaves a file, and waits until the test removes it.

A file called after a stage makes its next call sleep for the seconds that it gives. The runtime
that FAILING_RUNTIME names does not load.
"""

import os
import threading
import time
from pathlib import Path

from sam3_triton.pipeline import Pipeline
from sam3_triton.runners.onnx import OnnxRunner
from sam3_triton.runners.pytorch import TorchRunner

_run_batch, _run = Pipeline.run_batch, TorchRunner.run


def run_batch(self, requests):
    if any(x.task == "detect" and x.prompts[0].text == "hold" for x in requests):
        file = Path(os.environ["HELD_REQUESTS"], str(threading.get_ident()))
        file.touch()
        while file.exists():
            time.sleep(0.01)
    return _run_batch(self, requests)


def run(self, stage, *arguments):
    if (file := Path(os.environ["HELD_REQUESTS"], stage)).exists():
        seconds = float(file.read_text())
        file.unlink()
        time.sleep(seconds)
    return _run(self, stage, *arguments)


def fail(*_):
    raise RuntimeError("this stage will not load")


Pipeline.run_batch, TorchRunner.run = run_batch, run
if os.environ.get("FAILING_RUNTIME") == "onnx":
    OnnxRunner.__init__ = fail
