"""Ctrl-C before a command has begun."""

import subprocess
import sys
import tomllib

import pytest
from support.scenes import ROOT

SCRIPT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]["sam3"]
STARTS = {
    "script": f"import pkgutil; pkgutil.resolve_name({SCRIPT!r})()",
    "module": "import runpy; runpy.run_module('sam3_triton', run_name='__main__')",
}


def interrupted(start, module, handler="default_int_handler"):
    program = f"""
import signal, sys
signal.signal(signal.SIGINT, signal.{handler})
def press(event, arguments):
    if event == "import" and arguments[0] == {module!r}:
        signal.raise_signal(signal.SIGINT)
sys.addaudithook(press)
{STARTS[start]}
"""
    done = subprocess.run([sys.executable, "-c", program, "--help"], capture_output=True, text=True)
    return done.returncode, done.stderr


# NumPy's C code imports `datetime`, and makes an ImportError of whatever goes wrong there.
@pytest.mark.parametrize("module", ["typer", "numpy", "datetime", "sam3_triton.cli.destinations"])
@pytest.mark.parametrize("start", STARTS)
def test_ctrl_c_during_the_imports_ends_quietly(start, module):
    assert interrupted(start, module) == (130, "")


def test_a_background_job_still_ignores_it():
    assert interrupted("script", "numpy", "SIG_IGN") == (0, "")


def test_the_package_alone_still_reaches_its_modules():
    program = "import sam3_triton as s; print(s.images.load.__name__, hasattr(s, 'nothing'))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "load False\n"
