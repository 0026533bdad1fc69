import json
import os
import subprocess
import sys

import pytest
from support.scenes import ROOT

VARIABLES = ("CHECKPOINT", "RUNTIME", "RESOLUTION", "PRECISION", "MAX_BATCH", "SERVE_FLAGS")


@pytest.fixture(autouse=True)
def _no_settings(monkeypatch):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)


class Programs:
    """Stand-ins, first on the PATH, that record how they were called."""

    def __init__(self, folder):
        self.folder, self.record = folder, folder / "calls"

    def add(self, *names, fails="False"):
        """`fails` is an expression in `arguments`."""
        for name in names:
            (self.folder / name).write_text(
                f"#!{sys.executable} -S\nimport json, sys\narguments = [{name!r}, *sys.argv[1:]]\n"
                f"print(json.dumps(arguments), file=open({str(self.record)!r}, 'a'), flush=True)\n"
                f"print('out')\nsys.exit({fails})\n"
            )
            (self.folder / name).chmod(0o755)

    def run(self, *command, **variables):
        """The calls that this command makes. `self.done` has its status and output."""
        self.record.write_text("")
        environment = os.environ | {"PATH": f"{self.folder}:{os.defpath}"} | variables
        self.done = subprocess.run(
            command, cwd=ROOT, env=environment, capture_output=True, text=True
        )
        return [json.loads(line) for line in self.record.read_text().splitlines()]


@pytest.fixture
def programs(tmp_path):
    return Programs(tmp_path)
