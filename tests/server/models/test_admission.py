"""When a request may run on Triton's own thread."""

import threading
import time

from sam3_triton.server.models.admission import Admission, Workers


def test_any_sign_of_company_ends_running_alone_for_a_while():
    workers, done = Workers(2, lambda: None), threading.Event()
    admission, now = Admission(workers, 0, lambda: 0), time.monotonic() + 10
    assert admission.is_alone(now, [9])
    assert not admission.is_alone(now, [9, 9])
    assert not admission.is_alone(now + 0.05, [9])
    assert admission.is_alone(now + 1, [9])

    workers.start(done.wait)
    assert not admission.is_alone(now + 2, [9])
    done.set()
    workers.close()
    assert admission.is_alone(now + 3, [9])


def test_a_request_that_waited_behind_a_lone_one_is_not_alone():
    admission, before = Admission(Workers(1, lambda: None), 0, lambda: 0), time.monotonic()
    admission.ran_alone()
    assert not admission.is_alone(before, [9])
    assert admission.may_have_queued(before)


def test_a_large_request_takes_longer_to_be_handed_over():
    admission = Admission(Workers(1, lambda: None), 0, lambda: 0)
    admission.ran_alone()
    later = time.monotonic() + 1
    assert admission.is_alone(later, [400_000])
    assert not admission.is_alone(later, [2_000_000_000])
