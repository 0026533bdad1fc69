import json
import signal
import socket
import subprocess
import sys
import time

import pytest
from support.clips import read_clip, rtsp_camera
from support.commands import DEMO, sam3

from sam3_triton import Sam3Error
from sam3_triton.workflows.video import annotate, stream, track


def test_a_slow_model_drops_frames_and_keeps_the_streams_timing(pipeline, tmp_path):
    class Slow:
        def segment(self, *arguments, **options):
            time.sleep(0.15)
            return pipeline.segment(*arguments, **options)

    files = {"output": tmp_path / "out.mp4", "lines": tmp_path / "out.jsonl"}
    with rtsp_camera(frames=100, rate=50) as address:
        summary = annotate(Slow(), f"rtsp://{address}/camera", "square", **files)
    rows = [json.loads(line) for line in files["lines"].read_text().splitlines()]
    assert summary.live and summary.analysed == len(rows) < 30
    assert summary.analysed + summary.dropped == 100 and rows[-1]["frame"] == 99
    assert [row["time"] for row in rows] == pytest.approx([row["frame"] / 50 for row in rows])
    assert {entry["label"] for row in rows for entry in row["detections"]} == {"square"}
    times = [frame.time for frame in read_clip(files["output"])[0]]
    assert times == pytest.approx([row["time"] - rows[0]["time"] for row in rows], abs=1e-3)


def test_ctrl_c_ends_a_recording_cleanly(server, tmp_path):
    output = tmp_path / "out.mp4"
    with rtsp_camera(frames=6000) as address:
        command = [sys.executable, "-m", "sam3_triton", "video", f"rtsp://{address}/camera"]
        command += ["--prompt", "square", "--json", "--output", output, "--url", server.grpc]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            lines = [process.stdout.readline() for _ in range(3)]
            process.send_signal(signal.SIGINT)
            lines += process.stdout.readlines()
    assert process.returncode == 0
    assert len(read_clip(output)[0]) == len([json.loads(line) for line in lines])


def test_a_refused_connection_is_named_without_the_password():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        source = f"rtsp://admin:hunter2@{address}/camera?token=hunter2"
        result = sam3("video", source, "--prompt", "square", "--json", *DEMO)
    assert result.code == 1 and f"rtsp://{address}/camera: Connection refused" in result.err
    assert "hunter2" not in result.err


def test_a_silent_camera_times_out(pipeline, monkeypatch):
    monkeypatch.setattr(stream, "TIMEOUT", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        source = f"rtsp://127.0.0.1:{silent.getsockname()[1]}/camera"
        with pytest.raises(Sam3Error, match=r"nothing came for 0.3 s"):
            list(track(pipeline, source, "square"))
