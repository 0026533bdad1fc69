import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sam3_triton import Box, InvalidInput, Prompt
from sam3_triton.limits import Limits
from sam3_triton.prompts import (
    as_prompts,
    format_phrases,
    parse_boxes,
    parse_phrases,
    parse_prompts,
)
from sam3_triton.request import DetectRequest

phrases = (st.text() | st.text("ab ,\\")).map(str.strip).filter(bool)
hundredths = st.integers(-6_553_500, 6_553_500).map(lambda number: number / 100)
boxes = st.builds(Box, hundredths, hundredths, hundredths, hundredths, st.booleans())


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("circle,square", ["circle", "square"]),
        (" Circle , SQUARE,", ["Circle", "SQUARE"]),
        ("a,,a , b", ["a", "b"]),
        (r"red\, round thing,b", ["red, round thing", "b"]),
        (r"a\\,b\c", ["a\\", r"b\c"]),
        (" , ", []),
    ],
)
def test_phrases_split_at_commas(text, wanted):
    assert parse_phrases(text) == wanted


@given(st.lists(phrases, unique=True))
def test_any_phrases_can_be_written(wanted):
    assert parse_phrases(format_phrases(wanted)) == wanted


@given(st.lists(boxes), st.sampled_from([" ", ";", " ; ", "\r\n", "\t", "\xa0"]))
def test_any_boxes_can_be_written(wanted, between):
    assert parse_boxes(between.join(map(str, wanted))) == wanted


def test_boxes_may_have_spaces_capitals_and_no_prefix():
    wanted = [Box(1, 2, 3, 4), Box(5.5, 6, 7, 8, positive=False)]
    assert parse_boxes(" 1, 2, 3, 4 ; NEG : 5.5,6,7,8;") == wanted
    assert parse_boxes("1, 2, 3, 4  NEG : 5.5 ,6,7,8") == wanted


@pytest.mark.parametrize("text", ["1,2,3", "1,2,3,4,5", "up:1,2,3,4", "pos:a,b,c,d", "pos:"])
def test_a_box_that_cannot_be_read_is_quoted(text):
    with pytest.raises(InvalidInput, match=f"cannot read the box '{text}'; write pos:x,y,w,h"):
        parse_boxes(text)


@given(st.text(), st.text("posneg:,;.-019e naif"))
def test_any_text_gives_prompts_or_a_clear_error(text, box_text):
    try:
        prompts = parse_prompts([text], [box_text])
    except InvalidInput as error:
        assert "box" in str(error)
    else:
        assert all(p.text or any(box.positive for box in p.boxes) for p in prompts)


@given(boxes | st.builds(Box, st.floats(), st.floats(), st.floats(), st.floats()))
def test_a_clipped_box_lies_in_the_image_and_has_area(box):
    try:
        inside = box.clipped(640, 480)
    except InvalidInput as error:
        assert str(box) in str(error) and "640 x 480" in str(error)
    else:
        assert 0 <= inside.x < inside.x + inside.w <= 640 + 1e-9
        assert 0 <= inside.y < inside.y + inside.h <= 480 + 1e-9
        assert inside.positive == box.positive


def test_each_phrase_gets_every_box():
    examples = [Box(1, 2, 3, 4), Box(5, 6, 7, 8, positive=False)]
    wanted = (Prompt("a", examples), Prompt("b", examples))
    assert parse_prompts(["a", "b,a"], ["1,2,3,4", "neg:5,6,7,8"]) == wanted


def test_one_string_is_not_read_letter_by_letter():
    assert parse_prompts("cat", "1,2,3,4") == (Prompt("cat", [Box(1, 2, 3, 4)]),)
    assert as_prompts("cat, dog") == (Prompt("cat, dog"),)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Box("1", 2, 3, 4), "x must be a number"),
        (lambda: Box(1, 2, 10**400, 4), "w is too large"),
        (lambda: Prompt(5), "text must be a string"),
        (lambda: Prompt("\udc80"), "not valid Unicode"),
        (lambda: Prompt("a", [(1, 2, 3, 4)]), "must be Box"),
        (lambda: Prompt("a", np.ones((2, 4))), "must be Box"),
        (lambda: Prompt("a", 5), "must be Box"),
        (lambda: Prompt("a", conf=10**400), "between 0 and 1"),
        (lambda: as_prompts(None), "prompt 1 is empty"),
        (lambda: DetectRequest.of(b"", "a", conf="0.5"), "between 0 and 1"),
        (lambda: DetectRequest.of(b"", "a", max_detections=0), "whole number from 1"),
        (
            lambda: DetectRequest.of(b"", "a", masks="false"),
            "masks is 'false'; it must be True or False",
        ),
        (lambda: Limits(max_pixels=0), "max_pixels is 0"),
        (lambda: Limits(max_boxes=33), "at most 32"),
    ],
)
def test_wrong_values_are_named(make, message):
    with pytest.raises(InvalidInput, match=message):
        make()
