"""The one way in which files are replaced."""

import os

import pytest

from sam3_triton import outputs


@pytest.fixture
def old(tmp_path):
    (path := tmp_path / "out.txt").write_text("old")
    return path


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_failed_write_leaves_the_old_file_and_nothing_else(old, tmp_path, error):
    with pytest.raises(error), outputs.replacing(old) as partial:
        partial.write_text("half")
        raise error
    assert old.read_text() == "old" and list(tmp_path.iterdir()) == [old]


def test_two_writers_do_not_mix(old):
    with outputs.replacing(old) as one:
        one.write_text("one")
        outputs.write_text(old, "the other")
        assert old.read_text() == "the other"
    assert old.read_text() == "one"


def test_a_link_stays_and_its_file_is_replaced(old, tmp_path):
    (link := tmp_path / "link.txt").symlink_to(old)
    outputs.write_text(link, "new")
    assert link.is_symlink() and old.read_text() == "new"


def test_a_private_file_stays_private(old):
    old.chmod(0o600)
    outputs.write_text(old, "new")
    assert old.stat().st_mode & 0o777 == 0o600


def test_the_longest_name_can_be_written(tmp_path):
    outputs.write_text(path := tmp_path / "new" / ("n" * 251 + ".txt"), "é")
    assert path.read_bytes() == "é".encode()


def test_a_pipe_is_written_to(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        outputs.write_text(pipe, "new")
        assert reader.read() == b"new" and pipe.is_fifo()
