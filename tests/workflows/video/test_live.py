import json
import signal
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from support.clips import Meddling, moving, read_clip, rtsp_camera, write_clip
from support.commands import DEMO, sam3

from sam3_triton import Sam3Error
from sam3_triton.workflows.video import Sampling, annotate, stream, track

ONCE = Sampling(reconnect=0)


def test_a_slow_model_drops_frames_and_keeps_the_streams_timing(pipeline, tmp_path):
    slow = Meddling(pipeline, lambda call, found: time.sleep(0.15) or found)
    files = {"output": tmp_path / "out.mp4", "lines": tmp_path / "out.jsonl"}
    with rtsp_camera(frames=100, rate=50) as address:
        summary = annotate(slow, f"rtsp://{address}/camera", "square", ONCE, **files)
    rows = [json.loads(line) for line in files["lines"].read_text().splitlines()]
    assert summary.live and summary.analysed == len(rows) < 30
    assert summary.analysed + summary.dropped == 100 and rows[-1]["frame"] == 99
    assert [row["time"] for row in rows] == pytest.approx([row["frame"] / 50 for row in rows])
    assert {entry["label"] for row in rows for entry in row["detections"]} == {"square"}
    times = [frame.time for frame in read_clip(files["output"])[0]]
    assert times == pytest.approx([row["time"] - rows[0]["time"] for row in rows], abs=1e-3)


@pytest.mark.parametrize("tracker", ["sam3", "boxes"])
def test_a_camera_that_drops_out_is_opened_again_and_its_ids_go_on(pipeline, tmp_path, tracker):
    files = {"output": tmp_path / "out.mp4", "lines": tmp_path / "out.jsonl"}
    with rtsp_camera(frames=30, connections=2) as address:
        source, sampling = f"rtsp://admin:hunter2@{address}/camera", Sampling(5, reconnect=0.8)
        summary = annotate(pipeline, source, "square", sampling, tracker=tracker, **files)
    rows = [json.loads(line) for line in files["lines"].read_text().splitlines()]
    frames, times = ([row[key] for row in rows] for key in ("frame", "time"))
    assert frames[0] < 30 and frames[-1] == 55 and times == sorted(set(times))
    assert {entry["id"] for row in rows for entry in row["detections"]} == {1}
    assert rows[0]["detections"] and rows[-1]["detections"] and summary.reconnections == 1
    assert summary.warnings == [f"rtsp://{address}/camera did not come back in 0.8 s"]
    assert len(read_clip(files["output"])[0]) == len(rows)


def test_a_recording_that_is_sent_like_a_stream_is_read_once(pipeline, tmp_path):
    clip = write_clip(tmp_path / "in.ts", moving(10))

    class Unsized(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            self.send_response(200)
            self.send_header("Transfer-Encoding", "chunked")
            self.send_header("Connection", "close")
            self.end_headers()
            data = clip.read_bytes()
            self.wfile.write(b"%x\r\n%b\r\n0\r\n\r\n" % (len(data), data))

    with HTTPServer(("127.0.0.1", 0), Unsized) as web:
        threading.Thread(target=web.serve_forever, args=(0.05,)).start()
        try:
            source = f"http://127.0.0.1:{web.server_port}/in.ts"
            summary = annotate(pipeline, source, "square", Sampling(seconds=5))
        finally:
            web.shutdown()
    assert summary.live and (summary.frames + summary.dropped, summary.reconnections) == (10, 0)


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
