"""Users' text, as the command line prints it."""

import os
import shutil
import subprocess
import sys

import pytest
from support.commands import DEMO, sam3

from sam3_triton.cli.terminal import escape
from sam3_triton.demo import SAMPLE

ODD, SHOWN = "a\x1b[2J\nb\x9b\r", r"a\x1b[2J\nb\x9b\r"


def test_only_what_steers_a_terminal_is_escaped():
    plain = "C:\\photos\\圆 café 👩\u200d🔬 صورة.png"
    assert escape(plain) == plain
    assert escape(f"{ODD}\u202e\u2028\udcff\t") == SHOWN + r"\u202e\u2028\udcff\t"


@pytest.mark.parametrize(
    "arguments",
    [(ODD,), (SAMPLE, ODD), (SAMPLE, "--checkpoint", f"./{ODD}"), (SAMPLE, "--exemplar", ODD)],
)
def test_errors_are_escaped(arguments):
    result = sam3("segment", *arguments, "--prompt", "circle")
    assert result.code
    assert any(r"a\x1b[2J" in line and r"b\x9b" in line for line in result.err.split("\n"))
    assert result.err.replace("\n", "").isprintable()


def test_log_lines_are_escaped(tmp_path):
    source = shutil.copy(SAMPLE, tmp_path)
    output = tmp_path / f"{ODD}.png"
    result = sam3("segment", source, "--prompt", "circle", "--output", output, *DEMO)
    assert result.err.endswith(f"Wrote {tmp_path}/{SHOWN}.png\n")
    assert output.exists()


def test_any_name_is_printed_where_output_is_not_utf_8():
    done = subprocess.run(
        [sys.executable, "-m", "sam3_triton", "segment", SAMPLE, "--prompt", "圆形", *DEMO],
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
        capture_output=True,
        check=True,
    )
    assert "圆形" in done.stdout.decode()
