"""Inside the server: a request for "hold" leaves a file, and waits until the test removes it."""

import os
import threading
import time
from pathlib import Path

from sam3_triton.pipeline import Pipeline

_answer_batch = Pipeline.answer_batch


def answer_batch(self, requests):
    if any(request.prompts[0].text == "hold" for request in requests):
        file = Path(os.environ["HELD_REQUESTS"], str(threading.get_ident()))
        file.touch()
        while file.exists():
            time.sleep(0.01)
    return _answer_batch(self, requests)


Pipeline.answer_batch = answer_batch
