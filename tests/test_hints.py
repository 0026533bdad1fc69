import math

import numpy as np
import pytest

from sam3_triton import Box, InvalidInput, InvalidPrompt, Point
from sam3_triton.hints import as_objects, parse_objects, within

ON, OFF, BOX = Point(88, 93), Point(40, 50, positive=False), Box(10, 20, 80, 60)


def test_bare_hints_are_one_object_and_lists_are_one_each():
    assert as_objects(ON) == ((ON,),)
    assert as_objects(iter([OFF, ON, BOX])) == ((BOX, OFF, ON),)
    assert as_objects([[ON], (OFF, BOX)]) == ((ON,), (BOX, OFF))
    assert as_objects(Point(np.int64(1), np.float32(0))) == ((Point(1, 0),),)


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ([], "has no hint"),
        ([OFF, OFF], "has only negative clicks"),
        ([BOX, ON, BOX], "has 2 boxes"),
        ([ON, Box(1, 2, 30, 40, False)], "has the negative box"),
        ([Point(math.nan, 3)], "nan,3, which is not finite"),
        ([ON, Point(3, math.inf, False)], "not finite"),
        ([Point(0.5, 0.25)], "pixels, not fractions"),
        ([Point(1, 0.5)], "pixels, not fractions"),
        ([ON] * 65, "has 65 clicks; the limit is 64"),
        ((88, 93), r"has 88; a hint is a Point\(x, y\)"),
        ([Point(640, 10)], r"640,10, outside the image \(640 x 480\)"),
        ([ON, Point(5, -1, False)], "neg:5,-1, outside the image"),
        ([Box(700, 0, 9, 9)], "lies wholly outside"),
        ([Box(0.1, 0.1, 0.5, 0.5)], "pixels, not fractions"),
    ],
)
def test_a_fault_names_its_object_and_its_cause(second, cause):
    with pytest.raises(InvalidPrompt, match=f"^object 2.*{cause}") as caught:
        within(as_objects([[ON], second]), 640, 480)
    assert caught.value.number == 2


@pytest.mark.parametrize(
    ("given", "cause"),
    [([], "0 objects"), ([ON, [ON]], "partly in lists"), ("88,93", "a hint is a Point")],
)
def test_what_is_no_list_of_objects_is_refused(given, cause):
    with pytest.raises(InvalidInput, match=cause):
        as_objects(given)


def test_the_command_line_syntax():
    texts = ["88, 93  NEG:40,50", "pos:88,93;10,20,80,60"]
    assert parse_objects(texts) == ((ON, OFF), (BOX, ON))
    for wrong in ("88", "88 93", "1,2,3", "88,93,40,50,7,7", "no:88,93", "a,b"):
        with pytest.raises(InvalidPrompt, match=r"object 2 has .* write x,y"):
            parse_objects(["88,93", wrong])
