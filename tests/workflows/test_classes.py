import json
import unicodedata

import pytest
import yaml
from support.scenes import ROOT

from sam3_triton import Box, InvalidInput, Prompt
from sam3_triton.workflows.classes import Classes

LINES = '# menu\ncafé\n\n  "crème brûlée, cold"  \n"a: b"\n'
YAML = "café: [tasse, mug]\n\ncrème:\n  - brûlée: 0.4\n  - flan\nno:\n007: 0.7\nbus: {coach: .6}\n"
SAVED = {
    "clean": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "Windows-1252": lambda text: text.encode("cp1252"),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text).encode(),
    "blank lines": lambda text: ("\n \n" + text.replace("\n", "\n\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


def load(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    return [(e.name, e.prompt.text, e.prompt.conf) for e in Classes.load(tmp_path / name).entries]


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_files_saved_in_other_ways_give_the_same_classes(tmp_path, save):
    phrases = ["café", "crème brûlée, cold", "a: b"]
    assert load(tmp_path, "c.txt", save(LINES)) == [(phrase, phrase, None) for phrase in phrases]
    assert load(tmp_path, "c.YML", save(YAML)) == [
        ("café", "tasse", None),
        ("café", "mug", None),
        ("crème", "brûlée", 0.4),
        ("crème", "flan", None),
        ("no", "no", None),
        ("007", "007", 0.7),
        ("bus", "coach", 0.6),
    ]


def test_a_list_and_json(tmp_path):
    assert load(tmp_path, "c.yaml", b"- cat\n- dog: hound\n") == [
        ("cat", "cat", None),
        ("dog", "hound", None),
    ]
    assert load(tmp_path, "c.json", json.dumps({"🐈": {"cat": 0.3}}).encode()) == [
        ("🐈", "cat", 0.3)
    ]


@pytest.mark.parametrize("save", [SAVED["clean"], SAVED["UTF-16"]], ids=["UTF-8", "UTF-16"])
@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.txt", "cat\n\nCat\n", r"line 3: .* already belongs to the class 'cat' .*line 1"),
        ("c.txt", "cat\ndog:\n  - hound\n", "line 2: this looks like YAML"),
        ("c.txt", "cat\nd\x01g\n", "line 2: .* is not text"),
        ("c.txt", "\n# nothing\n", "names no classes"),
        ("c.yaml", "cat:\ndog:\n  - hound: 50\n", "line 3: the threshold of 'hound' is '50'"),
        ("c.yaml", "cat:\ndog: {hound: high}\n", "line 2: the threshold of 'hound' is 'high'"),
        ("c.yaml", "cat:\ndog: 0,5\n", "line 2: write a threshold like 0.4"),
        ("c.yaml", "cat:\ndog:\ncat: [tom]\n", "line 3: the class 'cat' is listed twice"),
        ("c.yaml", "cat: pet\ndog: pet\n", "line 2: the phrase 'pet' already belongs"),
        ("c.yaml", "cat:\ndog: [hound\nbus:\n", "lines 2 to 3: bad YAML"),
        ("c.yaml", "cat:\ndog:\n\t- hound\n", "line 3: bad YAML"),
        ("c.yaml", "cat:\ndog:\n  conf: 0.4\n", "line 3: 'conf' is not a setting"),
        ("c.yaml", "cat:\ndog:\n  hound\n  puppy\n", "line 3: a phrase runs over several lines"),
        ("c.yaml", "cat:\ndog: [[hound]]\n", "line 2: expected a name or a phrase"),
        ("c.yaml", "cat:\ndog:\n  - ''\n", "line 3: expected a name or a phrase"),
        ("c.yaml", "round: circle, ring\n", "line 1: put 'circle, ring' in quotes"),
        ("c.yaml", "- cat\n- round:circle\n", "line 2: put 'round:circle' in quotes"),
        ("c.yaml", "- cat\n- dog 0.7\n", "line 2: put 'dog 0.7' in quotes"),
        ("c.yaml", "cat:\ndog: true\n", "line 2: true is not a phrase"),
        ("c.yaml", "cat:\ndog: .nan\n", "line 2: the threshold of 'dog' is '.nan'"),
        ("c.yaml", "cat: [tom, null]\n", "line 1: expected a name or a phrase, not null"),
        ("c.yaml", "cat: 70\ndog: 50\n", "line 2: ids start at 0 or 1, not at 50"),
        ("c.yaml", "cat: 0\ndog: 0\n", "line 2: the id 0 is used twice"),
        ("c.yaml", "train: a\nval: b\nnc: 2\n", "no list of `names`"),
        ("c.yaml", "conf: 0.4\nclasses: [cat]\n", "line 1: 'conf' stands beside 'classes'"),
        ("c.yaml", "- {name: cat, conf: 0.4}\n", "line 1: 'conf' is not a setting"),
        ("c.yaml", "- {id: 0, name: cat}\n- {id: 1}\n", "line 2: this label has no `name`"),
        ("c.yaml", f"- &a [{'cat,' * 999}]\n" + "- *a\n" * 999, "with its aliases"),
        ("c.json", '{\n"cat": 0.4,\n"dog": 40\n}', "line 3: the threshold of 'dog' is '40'"),
        ("c.json", '[\n"cat"\n"dog"]', "line 3: bad JSON"),
        ("c.json", '["cat",\n"d\\u001bg"]', "line 2: .* control character"),
        ("c.txt", "bus\ncat, dog\n", "line 2: 'cat, dog' has several parts"),
        ("c.txt", "bus\nround: circle\n", "line 2: this looks like YAML"),
        ("c.txt", "bus\nround\tcircle\n", "line 2: .* has several parts"),
        ("c.txt", "bus\ncat 0.7\n", "line 2: 'cat 0.7' ends in a number"),
        ("c.txt", "bus\ncat\t0,7\n", "line 2: write a threshold like 0.4"),
        ("c.txt", "0: bus\ncat\n", "line 2: 'cat' has no id"),
        ("c.txt", "1 bus\n2 cat\n", "line 1: if 1 is an id"),
        ("c.txt", "bus 0\ncat 1\n", "line 1: if 0 is an id"),
        ("c.csv", "0,bus\n#REF!,cat\n", "line 2: #REF! is a spreadsheet's error"),
        ("c.txt", "bus\ncat\t#N/A\n", "line 2: #N/A is a spreadsheet's error"),
        ("c.json", '{"cat": 0.4,\n"dog": NaN}', "line 2: NaN is not a phrase"),
        ("c.json", '{"cat": 0.4,\n"dog": "n/a"}', "line 2: n/a is not a phrase"),
        ("data.yaml", "names:\n  0:\n  1: cat\n", "line 2: the id 0 has no name"),
        ("c.json", '{"0": "cat",\n"1": null}', "line 2: the id 1 has no name"),
        ("c.csv", "name\nbus\n", "line 1: 'name' looks like a heading"),
        ("c.xml", "<View>\n</View>\n", "line 1: XML is not read"),
        ("c.txt", "bus\n" + "e,1" * 999, "line 2: a line may have at most 1,000"),
        ("c.yaml", "cat\ndog\n", "line 1: expected a list or a mapping"),
        ("c.yaml", "[" * 5000, "nested too deeply"),
        ("c.txt", "x" * 1_000_001, "over the limit"),
    ],
    ids=lambda value: value[:24],
)
def test_a_mistake_names_its_line(tmp_path, name, text, message, save):
    with pytest.raises(InvalidInput, match=message):
        load(tmp_path, name, save(text))


@pytest.mark.parametrize("save", [SAVED["clean"], SAVED["UTF-16"]], ids=["UTF-8", "UTF-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.yaml", yaml.safe_dump({"circle": None, "ring": None})),
        ("c.yaml", "circle: ~\nring: []\n"),
        ("c.json", json.dumps({"circle": None, "ring": None}, indent="\t")),
        ("c.json", '{"ring": 1, "circle": 0}'),
        ("c.yaml", "circle: 1\nring: 2\n"),
        ("c.json", '{"10": "ring", "1": "circle"}'),
        ("c.yaml", "1: circle\n2: ring\n"),
        ("c.yaml", yaml.safe_dump({"0": "circle", "1": "ring"})),
        ("c.json", '[{"name": "ring", "id": 7, "color": "#ff0000"}, {"name": "circle", "id": 3}]'),
        ("c.json", '[{"name": "circle", "attributes": []}, {"name": "ring", "type": "any"}]'),
        ("c.json", '{"0": {"name": "circle"}, "1": {"name": "ring"}}'),
        ("c.json", '{"circle": "#ff0000", "ring": [0, 255, 0]}'),
        ("config.json", '{"model_type": "detr", "id2label": {"0": "circle", "1": "ring"}}'),
        ("meta.json", '{"classes": [{"title": "circle"}, {"title": "ring"}], "tags": []}'),
        (
            "coco.json",
            '{"images": [], "categories": [{"id":1, "name": "circle"}, {"id":2, "name": "ring"}]}',
        ),
        ("c.yaml", "classes:\n  - circle\n  - ring\n"),
        ("data.yaml", "train: ../train/images\nnc: 2\nnames: ['circle', 'ring']\n"),
        ("data.yaml", "path: x\ntest:\nnames:\n  1: ring\n  0: circle\ndownload: |\n  a, b\n"),
        ("labels.txt", "__ignore__\n_background_\ncircle\nring\n"),
        (
            "labelmap.txt",
            "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncircle:250,50,83::\nring:::\n",
        ),
        ("c.txt", "1: ring\n0: circle\n"),
        ("c.txt", "0 circle\n1 ring\n"),
        ("c.txt", "1. circle\n2. ring\n"),
        ("c.csv", '"1","ring"\n"0","circle"\n'),
        ("c.csv", "1.0;ring\n0.0;circle\n"),
        ("c.json", '{"ring": 1.0, "circle": 0.0}'),
        ("c.json", '[{"name": "ring", "id": 2.0}, {"name": "circle", "id": 1.0}]'),
        ("c.json", '{"id2label": {"0": "N/A", "1": "circle", "2": "N/A", "3": "ring"}}'),
        ("c.yaml", "nc:\u00a02\nnames:\n\u00a0\u00a0- circle\n\u00a0\u00a0- ring\n"),
        ("c.csv", "0,circle\n1,ring\n"),
        ("c.txt", "ring\t1\ncircle\t0\n"),
        ("c.txt", "circle  # note, and: more\nring\t#too\n"),
        ("c.csv", '"circle",,\n,,\nring\u00a0,,\n'),
    ],
    ids=lambda value: value[:24],
)
def test_other_tools_lists_give_their_names_in_order(tmp_path, name, text, save):
    assert load(tmp_path, name, save(text)) == [("circle", "circle", None), ("ring", "ring", None)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.yaml", "circle: 7E-1\nring:\n"),
        ("c.yaml", "circle: '0.7'\nring: null\n"),
        ("c.csv", '"circle","0.7"\n"ring",""\n'),
        ("c.yaml", "- circle:0.7\n- ring\n"),
        ("c.yaml", "circle: [circle:.7]\nring: {ring: null}\n"),
        ("c.json", '{\n\t"circle": 70e-2,\n\t"ring": null\n}'),
        *(("c.txt", f"circle{gap}0.7\nring\n") for gap in ("\t", ": ", ":", ",", ";", " = ")),
    ],
)
def test_thresholds_as_people_write_them(tmp_path, name, text):
    assert load(tmp_path, name, text.encode()) == [
        ("circle", "circle", 0.7),
        ("ring", "ring", None),
    ]


@pytest.mark.parametrize(
    "phrases",
    [
        ["2 wheeler", "4 wheeler"],
        ["gate 1", "gate 2"],
        ["0", "1", "2"],
        ["jersey #7", "1,000 yen note", "16:9 screen", "driver's door", "background", "null"],
        ["90°", "m²"],
        ["猫", "żółw"],
    ],
)
def test_odd_phrases_stay_phrases(tmp_path, phrases):
    wanted = [(phrase, phrase, None) for phrase in phrases]
    assert load(tmp_path, "c.txt", "\n".join(phrases).encode()) == wanted
    assert load(tmp_path, "c.json", json.dumps(phrases).encode()) == wanted
    assert load(tmp_path, "c.yaml", yaml.safe_dump(phrases).encode()) == wanted


def test_a_quoted_hash_is_no_comment(tmp_path):
    assert load(tmp_path, "c.txt", b"0: \"a # b\"  # note\n1: boy's cap  # it's red\n") == [
        ("a # b", "a # b", None),
        ("boy's cap", "boy's cap", None),
    ]


def test_thresholds_of_zero_are_no_ids(tmp_path):
    assert [conf for *_, conf in load(tmp_path, "c.yaml", b"a: 0.0\nb: 0.0\n")] == [0, 0]
    assert [conf for *_, conf in load(tmp_path, "c.yaml", b"a: 0.0\nb: 0.5\n")] == [0, 0.5]
    assert load(tmp_path, "c.yaml", b"a: 0.0\n") == [("a", "a", 0)]


def test_a_number_can_name_a_class(tmp_path):
    assert load(tmp_path, "c.yaml", b"0: [zero]\n1: [one]\n") == [
        ("0", "zero", None),
        ("1", "one", None),
    ]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("人\n汽车\n", "gbk"), ("люди, птицы", "cp1251"), ("cat\ndog\n", "utf-16-le")],
)
def test_other_encodings_are_refused(tmp_path, text, encoding):
    with pytest.raises(InvalidInput, match="as UTF-8"):
        load(tmp_path, "c.txt", text.encode(encoding))


@pytest.mark.parametrize("name", ["a\x01b", "a\nb", "a\x85b", "a\uffffb", "a\udc80b"])
def test_a_name_that_xml_cannot_hold_is_refused(name):
    with pytest.raises(InvalidInput, match="control character"):
        Classes.of({name: "circle"})


def test_the_manuals_example(tmp_path):
    page = (ROOT / "docs/labelling.md").read_text()
    example = page.split("```yaml\n")[1].split("```")[0]
    assert load(tmp_path, "c.yaml", example.encode()) == [
        ("person", "person", None),
        ("bus", "bus", 0.7),
        ("vehicle", "car", None),
        ("vehicle", "van", None),
        ("helmet", "hard hat", 0.4),
        ("helmet", "bicycle helmet", None),
    ]


def test_from_python():
    classes = Classes.of({"car": ["sedan", Prompt("van", conf=0)], "a, b": "bus"})
    assert classes.names == ["car", "a, b"]
    assert [prompt.conf for prompt in classes.prompts(0.3)] == [0.3, 0, 0.3]
    assert Classes.of("a, b").names == ["a, b"]
    with pytest.raises(InvalidInput, match="save them as an exemplar"):
        Classes.of(Prompt("car", [Box(1, 2, 30, 40)]))
    with pytest.raises(InvalidInput, match="0 prompts"):
        Classes.of({})
