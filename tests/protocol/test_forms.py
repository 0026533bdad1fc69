import json
from dataclasses import fields

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from sam3_triton import Box, Detections, Exemplar, InvalidInput, Prompt
from sam3_triton.limits import Limits
from sam3_triton.protocol import compact, kserve, plain
from sam3_triton.request import DetectRequest

EXEMPLAR = Exemplar("écrou", np.arange(8, dtype=np.float32).reshape(2, 4), "demo", "abc", 224)

numbers = st.floats(width=32, allow_nan=False)
confs = st.floats(0, 1, width=32)
boxes = st.lists(st.builds(Box, numbers, numbers, numbers, numbers, st.booleans()), max_size=3)
prompts = st.one_of(
    st.builds(Prompt, st.text().filter(str.strip), boxes, st.none() | confs),
    st.builds(Prompt, boxes=boxes.map(lambda rest: [Box(1, 2, 3, 4), *rest])),
    st.builds(Prompt, st.text(), exemplar=st.just(EXEMPLAR)),
)
requests = st.builds(
    DetectRequest,
    st.binary() | arrays(np.uint8, st.tuples(st.integers(1, 4), st.integers(1, 4), st.just(3))),
    st.lists(prompts, min_size=1, max_size=4).map(tuple),
    conf=confs,
    max_detections=st.none() | st.integers(1, 2**31 - 1),
    **dict.fromkeys(
        ["group_similar", "masks", "semantic", "one_label", "use_cache"], st.booleans()
    ),
)


def sent(tensors):
    return {
        name: kserve.from_bytes(bytes(kserve.to_buffer(array)), kserve.datatype(array), array.shape)
        for name, array in tensors.items()
    }


def by_hand(**values):
    """As another client sends them: only some inputs."""
    types = {spec.name: spec.dtype for spec in plain.inputs()}
    return {
        name: np.array([value], types[name]) for name, value in ({"image": [0]} | values).items()
    }


def in_plain_tensors(request):
    """As the manual tells a stock client to."""
    image, prompts = request.image, request.prompts
    boxes = [(index, box) for index, prompt in enumerate(prompts) for box in prompt.boxes]
    return by_hand(
        image=list(image) if isinstance(image, bytes) else image.ravel(),
        image_shape=getattr(image, "shape", ())[:2],
        prompts=[prompt.text.encode() for prompt in prompts],
        prompt_boxes=np.reshape([(box.x, box.y, box.w, box.h) for _, box in boxes], (-1, 4)),
        prompt_box_labels=[box.positive for _, box in boxes],
        prompt_box_indexes=[index for index, _ in boxes],
        prompt_exemplars=[(x.exemplar.to_json() if x.exemplar else "").encode() for x in prompts],
        conf=request.thresholds,
        max_detections=[request.max_detections or 0],
        group_similar=[request.group_similar],
        return_masks=[request.masks],
        return_semantic=[request.semantic],
        one_label=[request.one_label],
        use_cache=[request.use_cache],
    )


@given(requests, st.sampled_from([(in_plain_tensors, plain), (compact.encode_request, compact)]))
def test_a_request_arrives_as_it_was_sent(request, way):
    encode, form = way
    arrived = form.decode_request(sent(encode(request)))
    assert type(arrived.image) is type(request.image)
    np.testing.assert_equal(arrived.image, request.image)
    assert arrived.thresholds == request.thresholds
    for got, wanted in zip(arrived.prompts, request.prompts, strict=True):
        assert (got.text, got.boxes, got.label) == (wanted.text, wanted.boxes, wanted.label)
    for name in {field.name for field in fields(DetectRequest)} - {"image", "prompts", "conf"}:
        assert getattr(arrived, name) == getattr(request, name)


@given(st.data(), st.integers(0, 4), st.lists(st.text(), min_size=1, max_size=3), st.booleans())
def test_an_answer_arrives_as_it_was_sent(data, count, labels, masks):
    def draw(dtype, shape, elements):
        return data.draw(arrays(dtype, shape, elements=elements))

    found = Detections(
        width=3,
        height=2,
        boxes=draw(np.float32, (count, 4), numbers),
        scores=draw(np.float32, count, confs),
        prompt_indexes=draw(np.int32, count, st.integers(0, len(labels) - 1)),
        prompt_labels=labels,
        best_scores=draw(np.float32, len(labels), confs),
        rles=["123"] * count if masks else None,
        semantic_rles=None if masks else ["6"] * len(labels),
        warnings=data.draw(st.lists(st.text(), max_size=2)),
        timings={"total": 1.5},
    )
    np.testing.assert_equal(
        {name: tensor[0] for name, tensor in sent(plain.encode_answer(found)).items()},
        {
            "image_size": [2, 3],
            "image_id": np.array([b""], object),
            "boxes": found.boxes,
            "scores": found.scores,
            "prompt_indexes": found.prompt_indexes,
            "prompt_labels": np.array([label.encode() for label in labels], object),
            "best_scores": found.best_scores,
            "masks": [b"123"] * count * masks,
            "semantic_masks": [b"6"] * len(labels) * (not masks),
            "warnings": np.array([warning.encode() for warning in found.warnings], object),
            "timings": [b'{"total": 1.5}'],
            "exemplars": [],
        },
    )
    arrived = compact.decode_answer(sent(compact.encode_answer(found)))
    np.testing.assert_equal(vars(arrived), vars(found))


@given(
    st.fixed_dictionaries(
        {},
        optional={
            "image_shape": st.lists(st.integers(-1, 2), max_size=3),
            "prompts": st.lists(st.binary(max_size=3) | st.just(b"a"), max_size=3),
            "prompt_boxes": arrays(np.float32, st.tuples(st.integers(0, 3), st.just(4))),
            "prompt_box_labels": st.lists(st.integers(-1, 2), max_size=3),
            "prompt_box_indexes": st.lists(st.integers(-2, 3), max_size=3),
            "prompt_exemplars": st.lists(st.sampled_from([b"", b"{}", b"\xff"]), max_size=3),
            "conf": st.lists(st.floats(width=32) | confs, max_size=3),
            "max_detections": st.lists(st.integers(-1, 2), min_size=1, max_size=1),
        },
    )
)
def test_any_tensors_give_a_request_or_a_clear_error(values):
    try:
        request = plain.decode_request(by_hand(**values))
    except InvalidInput as error:
        assert any(word in str(error) for word in ("prompt", "exemplar", *values))
    else:
        assert request.prompts and all(0 <= conf <= 1 for conf in request.thresholds)


def test_boxes_are_positive_and_for_every_prompt_unless_stated():
    request = plain.decode_request(by_hand(prompts=[b"a", b"b"], prompt_boxes=[[1, 2, 3, 4]]))
    assert request.prompts == (Prompt("a", [Box(1, 2, 3, 4)]), Prompt("b", [Box(1, 2, 3, 4)]))
    assert request.thresholds == [0.5, 0.5] and request.masks


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"prompts": [b"a"] * 3}, "the request has 3 prompts; the limit is 2"),
        ({"prompt_boxes": np.ones((5, 4))}, "has 5 boxes; the limit is 4"),
        ({"prompts": [b"a", b"b"], "prompt_boxes": np.ones((5, 4))}, "prompt 1 has 5 boxes"),
        ({"prompts": [b"a"], "conf": [0.1, 0.2]}, "conf has 2 values"),
        ({"prompts": [b"a"], "image_shape": [2, 2]}, "height x width x 3 bytes"),
    ],
)
def test_counts_that_cannot_be_are_refused(values, message):
    with pytest.raises(InvalidInput, match=message):
        plain.decode_request(by_hand(**values), Limits(max_prompts=2, max_boxes=4))


def test_two_images_in_one_request_are_refused():
    with pytest.raises(InvalidInput, match="image has a leading axis of 2"):
        plain.decode_request({"image": np.zeros((2, 5), np.uint8)})


def test_an_exemplar_survives_its_file_and_an_editor(tmp_path):
    EXEMPLAR.save(path := tmp_path / "nut.json")
    np.testing.assert_equal(vars(Exemplar.load(path)), vars(EXEMPLAR))
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), "utf-16", newline="\r\n")
    np.testing.assert_equal(vars(Exemplar.load(path)), vars(EXEMPLAR))


@given(
    st.sampled_from(list(json.loads(EXEMPLAR.to_json()))),
    st.none() | st.integers() | st.floats() | st.text() | st.lists(st.integers()),
)
def test_a_changed_exemplar_is_usable_or_a_clear_error(key, value):
    try:
        read = Exemplar.from_json(json.dumps(json.loads(EXEMPLAR.to_json()) | {key: value}))
    except InvalidInput as error:
        assert str(error).startswith("cannot read the exemplar: ")
    else:
        assert isinstance(read.label, str) and np.isfinite(read.features).all()
