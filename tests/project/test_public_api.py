"""The names that users' programs import, and the examples in their docstrings."""

import ast
import doctest
import json
import shutil
from collections import defaultdict
from importlib import import_module

import pytest
from support.clips import picture_at, write_clip
from support.scenes import ROOT, SCENES

import sam3_triton
from sam3_triton import Client, demo, images
from sam3_triton.workflows.label import label_folder

SOURCES = sorted((ROOT / "src").rglob("*.py"))
RELEASED = json.loads((ROOT / "tests/fixtures/0.1.0/names.json").read_text())
# The rest are the parts that the scripts in the repository's root are made of.
FOR_USERS = ["sam3_triton", *(x for x in RELEASED if x.split(".")[1:2] == ["workflows"])]
FOR_USERS += [f"sam3_triton.{name}" for name in ("draw", "images", "limits", "local")]


def module_of(path):
    return ".".join(path.relative_to(ROOT / "src").with_suffix("").parts).removesuffix(".__init__")


@pytest.mark.parametrize("module", [x for x in RELEASED if ".server.models." not in x])
def test_every_released_name_imports(module):
    """The models import only inside Triton, where every test of a server loads them."""
    assert [name for name in RELEASED[module] if not hasattr(import_module(module), name)] == []


@pytest.mark.parametrize("module", FOR_USERS)
def test_what_users_call_has_an_example(module):
    things = [getattr(import_module(module), name) for name in RELEASED[module]]
    things = [x for x in things if not (isinstance(x, type) and issubclass(x, Exception))]
    assert [thing.__name__ for thing in things if ">>>" not in thing.__doc__] == []


@pytest.mark.parametrize("module", [module_of(x) for x in SOURCES if ">>> " in x.read_text()])
def test_the_examples_hold(module, request, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(SCENES, "photos")
    shutil.copy(SCENES / "truth.json", ".")
    write_clip("clip.mp4", [picture_at(0)])
    with Client(server.grpc) as client:
        names = {name: getattr(sam3_triton, name) for name in sam3_triton.__all__}
        names |= {"client": client, "url": server.grpc, "demo": demo, "images": images}
        names |= {"found": client.segment(demo.SAMPLE, "ring"), "label_folder": label_folder}
        if module.endswith("runners.grpc"):
            names["split_url"] = request.getfixturevalue("split_server").grpc
        failed, tried = doctest.testmod(import_module(module), extraglobs=names, verbose=False)
    assert tried and not failed


def test_no_two_classes_share_a_name():
    places = defaultdict(list)
    for path in SOURCES:
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                places[node.name].append(module_of(path))
    assert [name for name, found in places.items() if found[1:]] == ["TritonPythonModel"]
