import json
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.scenes import SCENE

from sam3_triton import Box, InvalidInput, Prompt
from sam3_triton.detections import Answer
from sam3_triton.protocol import compact, plain
from sam3_triton.request import DetectRequest

PIXELS = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=8,
)


def fields(value):
    return {name: np.asarray(part).tolist() for name, part in vars(value).items()}


@pytest.mark.parametrize("image", [b"file", PIXELS], ids=["file", "pixels"])
def test_a_request_arrives_as_it_does_in_plain_tensors(image):
    prompts = ["é, 猫", Prompt("b", [Box(1, 2, 3, 4, positive=False)], conf=np.float32(0.25))]
    options = {"max_detections": np.int64(3), "semantic": np.True_, "use_cache": False}
    request = DetectRequest.of(image, prompts, **options)
    sent = plain.decode_request(plain.encode_request(request))
    assert fields(compact.decode_request(compact.encode_request(request))) == fields(sent)


@pytest.mark.parametrize("phrase", ["circle", "person"])
@pytest.mark.parametrize("options", [{}, {"masks": False, "semantic": True}, {"semantic": True}])
def test_an_answer_arrives_unchanged(pipeline, phrase, options):
    found = pipeline.segment(SCENE, [phrase, phrase.upper()], **options)
    masks = None if found.rles is None else [memoryview(text.encode()) for text in found.rles]
    for answer in (Answer(found), Answer(replace(found, rles=None), masks)):
        assert fields(compact.decode_detections(compact.encode_answer(answer))) == fields(found)


@given(st.data(), VALUES)
def test_any_field_may_hold_anything_and_is_then_read_or_refused(data, value):
    tensors = compact.encode_request(DetectRequest.of(PIXELS, Prompt("a", [Box(1, 2, 3, 4)])))
    raw = json.loads(tensors[compact.INPUT.name].tobytes())
    place = data.draw(st.sampled_from([raw, raw["prompts"][0]]))
    place[data.draw(st.sampled_from(sorted(place)))] = value
    tensors[compact.INPUT.name] = np.frombuffer(json.dumps(raw).encode(), np.uint8)[None]
    with suppress(InvalidInput):
        assert compact.decode_request(tensors).prompts


def test_too_many_prompts_get_the_limit():
    with pytest.raises(InvalidInput, match="1000 prompts; the limit is 256"):
        compact.decode_request(compact.encode_request(DetectRequest.of(b"file", ["a"] * 1000)))
