"""Reading ahead and writing behind change nothing but the time."""

import threading
from contextlib import closing
from itertools import count

import pytest
from PIL import Image
from support.clips import moving, read_clip, write_clip

from sam3_triton.workflows.video import Sampling, annotate, painting
from sam3_triton.workflows.video.ahead import ReadAhead
from sam3_triton.workflows.video.opening import open_source


@pytest.fixture
def frames(tmp_path):
    """Three, of which the last cannot be read."""
    for number in range(2):
        Image.new("RGB", (16, 16)).save(tmp_path / f"{number}.png")
    (tmp_path / "2.png").write_bytes(b"damaged")
    return tmp_path


def test_a_fault_counts_only_once_it_is_reached(frames):
    with closing(ReadAhead(source := open_source(frames, 1), lambda _: True)) as video:
        items = video.read(1, None, threading.Event())
        next(items)
        video._reader.join()
        assert next(items).index == 1
        assert source.faults and not video.faults and not video.finished
        assert not list(items) and video.faults == source.faults


def test_only_a_few_frames_are_read_ahead(tmp_path):
    clip, read = write_clip(tmp_path / "in.mp4", moving(1) * 30), []
    with closing(ReadAhead(open_source(clip, None), read.append)) as video:
        next(video.read(1, None, threading.Event()))
        video._reader.join(0.2)
    assert len(read) <= 4 and not video._reader.is_alive()


def test_no_frame_follows_one_that_could_not_be_painted(pipeline, tmp_path, monkeypatch):
    clip, marked, calls = write_clip(tmp_path / "in.mp4", moving(8)), painting._marked, count(1)
    later = threading.Event()

    def failing(frame, *rest):
        if next(calls) == 4:
            later.set()
        if frame.index == 2:
            later.wait(1)
            raise MemoryError
        return marked(frame, *rest)

    monkeypatch.setattr(painting, "_marked", failing)
    with pytest.raises(MemoryError):
        annotate(pipeline, clip, "square", Sampling(9), output=tmp_path / "out.mp4")
    assert len(read_clip(tmp_path / "out.mp4")[0]) == 2
    ours = ("video-reader", "paint", "encode")
    assert not [x for x in threading.enumerate() if x.name.startswith(ours)]
