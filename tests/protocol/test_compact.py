import json
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.scenes import SCENE

from sam3_triton import Box, InvalidInput, Prompt, Unsupported
from sam3_triton.masks import rle
from sam3_triton.protocol import compact
from sam3_triton.request import VERSION, DetectRequest

PIXELS = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=8,
)


def fields(value):
    return {name: np.asarray(part).tolist() for name, part in vars(value).items()}


@pytest.mark.parametrize("image", [b"file", PIXELS], ids=["file", "pixels"])
def test_numpy_values_arrive_as_plain_ones(image):
    prompts = ["é, 猫", Prompt("b", [Box(1, 2, 3, 4, positive=False)], conf=np.float32(0.25))]
    options = {"max_detections": np.int64(3), "semantic": np.True_, "use_cache": False}
    request = DetectRequest.of(image, prompts, **options)
    assert fields(compact.decode_request(compact.encode_request(request))) == fields(request)


@pytest.mark.parametrize("phrase", ["circle", "person"])
@pytest.mark.parametrize("options", [{}, {"masks": False, "semantic": True}, {"semantic": True}])
def test_an_answer_arrives_unchanged(pipeline, phrase, options):
    found = pipeline.segment(SCENE, [phrase, phrase.upper()], **options)
    packed = None if found.rles is None else rle.Packed([text.encode() for text in found.rles])
    for answer in (found, replace(found, rles=packed)):
        assert fields(compact.decode_answer(compact.encode_answer(answer))) == fields(found)


@given(st.data(), VALUES)
def test_any_field_may_hold_anything_and_is_then_read_or_refused(data, value):
    tensors = compact.encode_request(
        DetectRequest.of(PIXELS, Prompt("a", [Box(1, 2, 3, 4)]), conf=0, max_detections=1, masks=0)
    )
    raw = json.loads(tensors[compact.INPUT.name].tobytes())
    place = data.draw(st.sampled_from([raw, raw["prompts"][0]]))
    place[data.draw(st.sampled_from(sorted(place)))] = value
    tensors[compact.INPUT.name] = np.frombuffer(json.dumps(raw).encode(), np.uint8)[None]
    with suppress(InvalidInput):
        assert compact.decode_request(tensors).prompts


def test_too_many_prompts_get_the_limit():
    with pytest.raises(InvalidInput, match="1000 prompts; the limit is 256"):
        compact.decode_request(compact.encode_request(DetectRequest.of(b"file", ["a"] * 1000)))


def written(**message):
    text = json.dumps({"version": 70, "prompts": [{"text": "a"}]} | message).encode()
    return {"image": PIXELS.reshape(1, -1), compact.INPUT.name: np.frombuffer(text, np.uint8)[None]}


def test_absent_fields_get_their_defaults_whatever_the_version():
    assert fields(compact.decode_request(written())) == fields(
        DetectRequest.of(PIXELS.tobytes(), "a")
    )


@pytest.mark.parametrize(
    ("message", "name"),
    [
        ({"points": [[1, 2]]}, "field 'points'"),
        ({"prompts": [{"text": "a", "points": []}]}, "field 'points'"),
        ({"task": "dance"}, "task 'dance'"),
    ],
)
def test_what_the_server_does_not_know_is_refused_by_name(message, name):
    wanted = f"{name}.*version {VERSION} .* the client 70. Upgrade the server"
    with pytest.raises(Unsupported, match=wanted):
        compact.decode_request(written(**message))
