import logging

import pytest


@pytest.fixture
def said(monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("sam3_triton"), "propagate", True)
    caplog.set_level(logging.INFO, "sam3_triton")
    return caplog
