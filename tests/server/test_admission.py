"""When a request may run on Triton's own thread."""

import threading
import time

from sam3_triton.server.models.admission import Admission
from sam3_triton.server.models.workers import Workers


def test_any_sign_of_company_ends_running_alone_for_a_while():
    workers, done = Workers(2, lambda: None), threading.Event()
    admission, now = Admission(workers, 0, lambda: 0), time.monotonic() + 10
    assert admission.is_alone(now, 1)
    assert not admission.is_alone(now, 2)
    assert not admission.is_alone(now + 0.05, 1)
    assert admission.is_alone(now + 1, 1)

    workers.start(done.wait)
    assert not admission.is_alone(now + 2, 1)
    done.set()
    workers.close()
    assert admission.is_alone(now + 3, 1)


def test_a_request_that_waited_behind_a_lone_one_is_not_alone():
    admission, before = Admission(Workers(1, lambda: None), 0, lambda: 0), time.monotonic()
    admission.ran_alone()
    assert not admission.is_alone(before, 1)
    assert admission.may_have_queued(before)
