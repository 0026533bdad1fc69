import shutil
import sysconfig

import pytest
from support.scenes import ROOT

JUST = shutil.which("just", path=sysconfig.get_path("scripts")) or shutil.which("just")
TEXT = ["red circle", "$(touch x)`touch y`; *", 'it\'s "{{a}}"', "--json", ""]
COMMANDS = ("demo", "app", "segment", "export", "build", "verify", "doctor", "bench")
RECIPES = {name: ["sam3", name] for name in COMMANDS} | {
    "serve-local": ["sam3", "serve"],
    "label-studio": ["sam3", "label-studio"],
    "soak": ["python", "scripts/soak.py"],
    "test": ["pytest", "--numprocesses", "auto", "--dist", "loadgroup", "--no-loadscope-reorder"],
    "in-docker": ["docker", "compose", "run", "--rm", "server"],
}
pytestmark = pytest.mark.skipif(JUST is None, reason="just is not installed")


@pytest.mark.parametrize("recipe", RECIPES)
def test_arguments_stay_text(programs, recipe):
    programs.add("sam3", "python", "pytest", "docker")
    assert programs.run(JUST, recipe, *TEXT) == [[*RECIPES[recipe], *TEXT]]
    assert programs.done.stdout == "out\n"


def test_serve_starts_docker_only_after_a_sound_preflight(programs):
    preflight = ["sam3", "doctor", "--docker"]
    programs.add("sam3", "docker")
    start = ["docker", "compose", "up", "server", "app", "--detach"]
    assert programs.run(JUST, "serve", "app", "--detach") == [preflight, start]
    programs.add("sam3", fails="True")
    assert programs.run(JUST, "serve") == [preflight]
    assert programs.done.returncode == 1


def test_without_the_project_installed_uv_provides_it(programs):
    programs.add("uv")
    assert programs.run(JUST, "doctor") == [["uv", "run", "--no-default-groups", "sam3", "doctor"]]


def test_lint_runs_every_tool_on_every_script(programs):
    tools = ["ruff", "ruff", "mypy", "lint-imports", "shellcheck"]
    programs.add("sam3", *tools)
    calls = programs.run(JUST, "lint")
    assert [call[0] for call in calls] == tools
    assert {ROOT / name for name in calls[-1][1:]} == set(ROOT.glob("[a-z]*/*.sh"))
