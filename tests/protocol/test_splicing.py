import numpy as np
import pytest

from sam3_triton.protocol.splicing import HEADROOM, splice

A, B, C = (slice(HEADROOM + 90_000 * n, HEADROOM + 90_000 * (n + 1)) for n in range(3))


def noise():
    return np.random.default_rng(0).integers(0, 256, C.stop, np.uint8)


@pytest.mark.parametrize(
    ("head", "places", "in_place"),
    [
        (b"head", [A, B], True),
        (bytes(HEADROOM), [A, B, C], True),
        (bytes(HEADROOM + 1), [A, B], False),
        (b"head", [B, C], False),
        (b"head", [A, C], False),
        (b"head", [B, A], False),
        (b"head", [A, slice(0, 0), B], False),
        (b"head", [], False),
    ],
    ids=lambda value: len(value) if isinstance(value, bytes) else None,
)
def test_the_bytes_are_the_same_either_way(head, places, in_place):
    whole = noise()
    view = whole.data
    spliced = splice(head, [view[place] for place in places])
    assert spliced.tobytes() == head + b"".join(noise()[place].tobytes() for place in places)
    assert np.shares_memory(spliced, whole) == in_place
    assert np.array_equal(whole[HEADROOM:], noise()[HEADROOM:])


def test_parts_of_other_buffers_are_copied():
    first, second = noise(), noise()[::-1].copy()
    for other in (second.data, memoryview(second.tobytes())):
        wanted = b"head" + first[A].tobytes() + second[B].tobytes()
        assert splice(b"head", [first.data[A], other[B]]).tobytes() == wanted
