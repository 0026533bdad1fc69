"""NumPy 2 is refused only for a Triton that misreads its arrays."""

import shutil
from importlib.util import find_spec

import pytest

from sam3_triton.errors import SetupError
from sam3_triton.server.shared.installation import Installation


@pytest.fixture
def wheel(tmp_path, monkeypatch):
    """Triton 2.51, which has the fault. From here on, NumPy 2 is first on the path."""
    found = Installation.find()
    (tmp_path / "numpy").mkdir()
    (tmp_path / "numpy" / "__init__.py").write_text("__version__ = '2.3.1'")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:")
    return found


def test_the_refusal_names_the_folder_that_brought_numpy_2(wheel, tmp_path):
    with pytest.raises(SetupError) as refusal:
        Installation.find()
    assert f"NumPy 2.3.1, from {tmp_path}," in str(refusal.value)
    assert str(refusal.value).endswith("Take that folder out of PYTHONPATH")


def test_a_stub_with_the_mended_pybind11_may_have_numpy_2(wheel, tmp_path, monkeypatch):
    """No later Triton is on PyPI. For its stub stands another build of that pybind11."""
    root = tmp_path / "tritonserver"
    for folder in ("bin", "backends/python"):
        (root / folder).mkdir(parents=True)
    shutil.copy(wheel.executable, root / "bin")
    shutil.copy(
        find_spec("contourpy._contourpy").origin, root / "backends/python" / wheel.stub.name
    )
    (root / "TRITON_VERSION").write_text("2.71.0\n")
    monkeypatch.setenv("SAM3_TRITONSERVER", str(root / "bin" / "tritonserver"))
    found = Installation.find()
    assert (found.version, found.python.numpy) == ("2.71.0", "2.3.1")
