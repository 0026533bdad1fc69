"""Only a whole result replaces a file, and a partial one is kept beside it."""

import json
import resource
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import pytest
from PIL import Image
from support.clips import Meddling, moving, read_clip, rtsp_camera, write_clip
from support.commands import sam3

from sam3_triton import Sam3Error, ServerUnavailable
from sam3_triton.workflows.video import Sampling, annotate
from sam3_triton.workflows.video.redaction import Redactor
from sam3_triton.workflows.video.writer import VideoWriter

OLD = b"yesterday's"
IN_TURN = Sampling(concurrency=1)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clip") / "in.mp4", moving(4))


@pytest.fixture
def old(tmp_path):
    files = {"output": tmp_path / "out.mp4", "lines": tmp_path / "out.jsonl"}
    for path in files.values():
        path.write_bytes(OLD)
    return files


def untouched(old):
    return all(path.read_bytes() == OLD for path in old.values())


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def frames_in(stem):
    (count,) = {len(read_clip(f"{stem}.mp4")[0]), len(rows(stem.with_name(f"{stem.name}.jsonl")))}
    return count


def at_call(number, model, act):
    def change(call, found):
        if call == number:
            act()
        return found

    return Meddling(model, change)


def fail():
    raise ServerUnavailable("gone")


@contextmanager
def room_for(size):
    """No file may grow past `size` bytes, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_whole_run_replaces_both_files_at_its_end(pipeline, clip, old, tmp_path):
    states = []
    summary = annotate(
        pipeline, clip, "square", **old, progress=lambda _: states.append(untouched(old))
    )
    assert states == [True] * 4 and summary.whole and summary.files == list(old.values())
    assert frames_in(tmp_path / "out") == 4 and names(tmp_path) == ["out.jsonl", "out.mp4"]


def test_each_failed_run_is_kept_beside_the_old_files(pipeline, clip, old, tmp_path):
    for call in (3, 2, 1):
        with pytest.raises(ServerUnavailable):
            annotate(at_call(call, pipeline, fail), clip, "square", IN_TURN, **old)
    assert untouched(old) and len(names(tmp_path)) == 6
    assert [frames_in(tmp_path / name) for name in ("out.partial", "out.partial-2")] == [2, 1]


@pytest.mark.parametrize("taken", [False, True])
def test_a_stopped_run_takes_its_names_only_if_all_are_free(pipeline, clip, old, tmp_path, taken):
    old["output"].unlink()
    if not taken:
        old["lines"].unlink()
    stop = threading.Event()
    summary = annotate(at_call(2, pipeline, stop.set), clip, "square", **old, stop=stop)
    stem = tmp_path / ("out.partial" if taken else "out")
    assert not summary.whole and [path.with_suffix("") for path in summary.files] == [stem] * 2
    assert frames_in(stem) == 3  # one more was in flight
    assert len(names(tmp_path)) == 2 + taken


def test_a_truncated_source_replaces_nothing(server, old, tmp_path):
    noise = [Image.effect_noise((64, 64), 60).convert("RGB") for _ in range(50)]
    cut = write_clip(tmp_path / "in.mkv", noise)
    cut.write_bytes(cut.read_bytes()[: cut.stat().st_size // 2])
    flags = ("--stride", 99, "--output", old["output"], "--url", server.grpc)
    result = sam3("video", cut, "--prompt", "square", *flags)
    assert result.code == 1 and untouched(old) and "Wrote" not in result.err
    assert f"frames so far are in {tmp_path / 'out.partial.mp4'}" in result.err
    assert f"Not replaced: {old['output']}" in result.err


def test_two_runs_at_once_do_not_mix(pipeline, clip, old, tmp_path):
    def other_run():
        annotate(pipeline, clip, "circle", **old)
        assert frames_in(tmp_path / "out") == 4

    annotate(at_call(3, pipeline, other_run), clip, "square", IN_TURN, **old)
    labels = [[found["label"] for found in row["detections"]] for row in rows(old["lines"])]
    assert labels == [["square"]] * 4 and names(tmp_path) == ["out.jsonl", "out.mp4"]


@pytest.mark.parametrize("share", [0, 0.5, 0.9, 0.999])
def test_a_full_disk_leaves_no_video_that_does_not_play(server, clip, old, tmp_path, share):
    command = ("video", clip, "--prompt", "square", "--stride", 9, "--url", server.grpc, "--output")
    assert sam3(*command, tmp_path / "whole.mp4").code == 0
    with room_for(int((tmp_path / "whole.mp4").stat().st_size * share)):
        result = sam3(*command, old["output"])
    assert result.code == 1 and f"cannot write {old['output']}: File too large" in result.err
    assert "Wrote" not in result.err and "so far" not in result.err
    assert untouched(old) and names(tmp_path) == ["out.jsonl", "out.mp4", "whole.mp4"]


def test_a_full_disk_leaves_only_whole_lines(pipeline, clip, old, tmp_path):
    annotate(pipeline, clip, "square", lines=tmp_path / "whole.jsonl")
    size = (tmp_path / "whole.jsonl").stat().st_size
    with room_for(size - 20), pytest.raises(Sam3Error, match="File too large"):
        annotate(pipeline, clip, "square", lines=old["lines"])
    assert untouched(old) and len(rows(tmp_path / "out.partial.jsonl")) == 3


@pytest.mark.parametrize(("sent", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_signal_leaves_the_old_video(server, old, tmp_path, sent, code):
    long = write_clip(tmp_path / "in.mp4", moving(1) * 300)
    command = [sys.executable, "-m", "sam3_triton", "video", long, "--prompt", "square"]
    command += ["--json", "--output", old["output"], "--url", server.grpc]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        lines = [process.stdout.readline()]
        process.send_signal(sent)
        lines += process.stdout.readlines()
    assert process.returncode == code and untouched(old)
    if sent == signal.SIGINT:
        assert len(read_clip(tmp_path / "out.partial.mp4")[0]) == len(lines)


@pytest.mark.parametrize("moment", ["write", "close"])
def test_a_second_ctrl_c_leaves_a_line_for_each_frame(server, old, tmp_path, monkeypatch, moment):
    def pressed_twice(writer, *arguments):
        if moment == "close" or arguments[0].index == 2:
            for _ in range(2):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                time.sleep(0.2)
        usual(writer, *arguments)

    usual, clip = getattr(VideoWriter, moment), write_clip(tmp_path / "in.mp4", moving(12))
    monkeypatch.setattr(VideoWriter, moment, pressed_twice)
    flags = ("--output", old["output"], "--jsonl", old["lines"], "--url", server.grpc)
    result = sam3("video", clip, "--prompt", "square", "--tracker", "boxes", *flags)
    assert result.code == 130 and f"{12 if moment == 'close' else 3} frames (" in result.err
    if moment == "close":
        assert frames_in(tmp_path / "out") == 12
    else:
        assert frames_in(tmp_path / "out.partial") == 3 and untouched(old)


@pytest.mark.parametrize("index", [0, 5])
def test_a_second_ctrl_c_counts_each_redacted_frame(server, tmp_path, monkeypatch, index):
    def pressed_twice(writer, frame, coded):
        for _ in range(2 * (frame.index == index)):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.2)
        usual(writer, frame, coded)

    usual, clip = VideoWriter.write, write_clip(tmp_path / "in.mp4", moving(8))
    monkeypatch.setattr(VideoWriter, "write", pressed_twice)
    flags = ("--blur", "--tracker", "boxes", "--output", tmp_path / "out.mp4", "--url", server.grpc)
    result = sam3("video", clip, "--prompt", "square", *flags)
    assert len(read_clip(tmp_path / "out.mp4")[0]) == index + 1
    assert f"blurred in {index + 1} of {index + 1} analysed frames" in result.err


def test_a_redaction_that_keeps_no_frame_says_so(server, clip, old, monkeypatch):
    def pressed(*arguments):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.2)
        return usual(*arguments)

    usual = Redactor.file
    monkeypatch.setattr(Redactor, "file", pressed)
    flags = ("--blur", "--tracker", "boxes", "--output", old["output"], "--url", server.grpc)
    result = sam3("video", clip, "--prompt", "square", *flags)
    assert result.code == 130 and untouched(old) and "No file was written" in result.err


@pytest.mark.parametrize(("seconds", "stem"), [(None, "out.partial"), (0.2, "out")])
def test_a_recording_is_whole_only_at_its_stated_length(pipeline, old, tmp_path, seconds, stem):
    with rtsp_camera(frames=30) as address:
        sampling = Sampling(seconds=seconds, reconnect=0)
        annotate(pipeline, f"rtsp://{address}/camera", "square", sampling, **old)
    assert frames_in(tmp_path / stem) > 0 and untouched(old) == (seconds is None)


def test_a_new_recording_can_be_read_while_it_is_made(pipeline, tmp_path):
    files = {"output": tmp_path / "out.mp4", "lines": tmp_path / "out.jsonl"}
    stop, seen = threading.Event(), []

    def look(summary):
        if summary.frames >= 3 and summary.seconds > 2.5 and not stop.is_set():
            seen.extend([len(read_clip(files["output"])[0]), len(rows(files["lines"]))])
            stop.set()

    with rtsp_camera(frames=3000) as address:
        annotate(pipeline, f"rtsp://{address}/camera", "square", **files, stop=stop, progress=look)
    assert 0 < seen[0] <= seen[1] and names(tmp_path) == ["out.jsonl", "out.mp4"]


def test_lines_are_added_to_a_file_that_the_shell_opened(pipeline, clip, tmp_path):
    (log := tmp_path / "all.jsonl").write_text("{}\n")
    with log.open("a") as file:
        annotate(pipeline, clip, "square", Sampling(stride=9), lines=f"/dev/fd/{file.fileno()}")
    assert len(rows(log)) == 2 and names(tmp_path) == ["all.jsonl"]
