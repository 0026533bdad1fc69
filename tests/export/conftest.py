import logging
from types import SimpleNamespace

import pytest

from sam3_triton.cli.main import main


@pytest.fixture
def sam3(capsys, monkeypatch):
    """Runs a command in this process, and checks its exit status."""
    log = logging.getLogger("sam3_triton")
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(log, "propagate", log.propagate)
    monkeypatch.setenv("SAM3_WORKSPACE_MB", "")

    def run(*arguments, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert ended.value.code == status, err
        return SimpleNamespace(out=out, err=err)

    return run
