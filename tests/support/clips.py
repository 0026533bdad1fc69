"""Generated videos of moving shapes, as files and as an RTSP stream on loopback."""

import re
import socket
import struct
import threading
import time
from contextlib import closing, contextmanager, suppress
from fractions import Fraction
from itertools import pairwise

import av
import numpy as np
from PIL import Image, ImageDraw

from sam3_triton.workflows.video.opening import open_source
from sam3_triton.workflows.video.source import Frame

SIZE = (320, 240)
SIDE = 60
PROMPT = "circle,square"


def shapes_at(step):
    """Each shape's label, colour and box. Two circles pass each other, above a square."""
    corners = [(10 + 10 * step, 15), (250 - 10 * step, 90), (40 + 6 * step, 170)]
    looks = [("circle", (220, 40, 40)), ("circle", (220, 40, 40)), ("square", (40, 80, 220))]
    return [
        (*look, (x, y, x + SIDE, y + SIDE)) for look, (x, y) in zip(looks, corners, strict=True)
    ]


def picture_at(step, size=SIZE):
    picture = Image.new("RGB", size, (200, 200, 200))
    pen = ImageDraw.Draw(picture)
    for label, colour, box in shapes_at(step):
        (pen.ellipse if label == "circle" else pen.rectangle)(box, colour)
    return picture


def write_clip(path, pictures, stamps=None, turn=None, sound=None, codec="libx264", **muxing):
    """`stamps` are in milliseconds, 40 apart by default. `turn` is (degrees, mirrored)."""
    stamps = stamps or range(0, 40 * len(pictures), 40)
    tick = Fraction(1, 1000)
    with av.open(f"file:{path}", "w", container_options=muxing) as container:
        video = container.add_stream(codec, 25, {"crf": "12", "preset": "veryfast"})
        video.width, video.height = pictures[0].size
        video.pix_fmt = "yuv444p" if video.width % 2 else "yuv420p"
        video.codec_context.time_base = tick
        if turn:
            video.set_display_rotation(*turn)
        audio = container.add_stream(sound, 48_000, layout="mono") if sound else None
        for picture, stamp in zip(pictures, stamps, strict=True):
            frame = av.VideoFrame.from_image(picture)
            frame.pts, frame.time_base = stamp, tick
            container.mux(video.encode(frame))
        container.mux(video.encode(None))
        if audio:
            tone = np.sin(np.arange(48 * (stamps[-1] + 40)) / 20, dtype=np.float32)[None] / 2
            frame = av.AudioFrame.from_ndarray(tone, "fltp", "mono")
            frame.sample_rate, frame.pts = 48_000, 0
            container.mux(audio.encode(frame) + audio.encode(None))
    return path


def moving(count):
    return [picture_at(step) for step in range(count)]


def write_clapper(path, sound, rate=48_000, layout="mono", start=0, codec="libx264"):
    """Two seconds, with a flash and a beep after the first. Its clock begins at `start`."""
    with av.open(f"file:{path}", "w") as container:
        video = container.add_stream(codec, 25, width=64, height=48)
        audio = container.add_stream(sound, rate, layout=layout) if sound else None
        for step in range(50):
            clap = 25 <= step < 30
            frame = av.VideoFrame.from_image(Image.new("RGB", (64, 48), (255 * clap,) * 3))
            frame.pts = 25 * start + step
            container.mux(video.encode(frame))
            if audio:
                beep = clap * np.sin(np.arange(rate // 25) * 3000 / rate) / 2
                channels = np.tile(beep.astype(np.float32), (audio.layout.nb_channels, 1))
                frame = av.AudioFrame.from_ndarray(channels, "fltp", layout)
                frame.sample_rate, frame.pts = rate, rate * start + step * len(beep)
                frame.time_base = Fraction(1, rate)
                container.mux(audio.encode(frame))
        for stream in container.streams:
            container.mux(stream.encode(None))
    return path


def read_claps(path):
    """When each flash and each beep begins, and the seconds of sound."""
    seen = [(f.time, f.to_ndarray(format="gray").mean() > 128) for f in read_clip(path)[0]]
    with av.open(f"file:{path}") as container:
        sounds = list(container.decode(audio=0))
    heard = [(sound.time, np.abs(sound.to_ndarray()).max() > 0.2) for sound in sounds]
    flashes, beeps = (
        [time for (_, before), (time, on) in pairwise(states) if on and not before]
        for states in (seen, heard)
    )
    return flashes, beeps, sum(sound.samples / sound.rate for sound in sounds)


class Meddling:
    """The real model, with `change(call number, answer)` applied to each answer."""

    def __init__(self, model, change):
        self.model, self.change, self.calls = model, change, 0

    def segment(self, *arguments, **options):
        self.calls += 1
        return self.change(self.calls, self.model.segment(*arguments, **options))

    def info(self):
        return self.model.info()

    def track(self, *arguments, **options):
        stream = self.model.track(*arguments, **options)
        take = stream.take

        def changed():
            self.calls += 1
            return self.change(self.calls, take())

        stream.take = changed
        return stream


def read_clip(path):
    """Its frames, as they are stored, and its picture's duration in seconds."""
    with av.open(f"file:{path}") as container:
        stream = container.streams.video[0]
        seconds = float(stream.duration * stream.time_base) if stream.duration else None
        return list(container.decode(stream)), seconds


def read_source(path):
    """How many frames `sam3 video` gets from it, and its faults."""
    with closing(open_source(path, None)) as video:
        items = video.read(1, None, threading.Event())
        return sum(isinstance(item, Frame) for item in items), video.faults


@contextmanager
def rtsp_camera(frames, rate=50, connections=1):
    """Yields the HOST:PORT of a camera that sends each connection so many frames, in real time."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(60)
        stop = threading.Event()

        def serve():
            for _ in range(connections):
                _serve(listener, frames, rate, stop)
            hang_up()

        def hang_up():
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)

        thread = threading.Thread(target=serve)
        thread.start()
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}"
        finally:
            stop.set()
            hang_up()
            thread.join()


def _serve(listener, frames, rate, stop):
    description = "v=0\r\ns=test\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\n"
    replies = {
        "DESCRIBE": f"Content-Length: {len(description)}\r\n\r\n{description}",
        "SETUP": "Session: 1\r\nTransport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n\r\n",
    }
    with suppress(OSError), listener.accept()[0] as peer:
        method = None
        while method != "PLAY" and (request := peer.recv(4096).decode()):
            method, number = request.split()[0], re.search(r"CSeq: (\d+)", request)[1]
            rest = replies.get(method, "\r\n")
            peer.sendall(f"RTSP/1.0 200 OK\r\nCSeq: {number}\r\n{rest}".encode())
        _stream(peer, frames, rate, stop)
        peer.shutdown(socket.SHUT_WR)
        while peer.recv(4096):
            pass


def _stream(peer, frames, rate, stop):
    encoder = av.CodecContext.create("libx264", "w")
    encoder.width, encoder.height, encoder.pix_fmt = *SIZE, "yuv420p"
    encoder.time_base, encoder.framerate = Fraction(1, rate), Fraction(rate)
    encoder.options = {"tune": "zerolatency", "preset": "ultrafast"}
    sequence, started = 0, time.monotonic()
    for index in range(frames):
        if stop.wait(max(started + index / rate - time.monotonic(), 0)):
            return
        frame = av.VideoFrame.from_image(picture_at(index / 10 % 24))
        frame.pts = index
        units = re.split(b"\0?\0\0\1", b"".join(map(bytes, encoder.encode(frame))))[1:]
        for place, unit in enumerate(units, 1):
            sequence += 1
            kind = 96 | 128 * (place == len(units))
            header = struct.pack(">BBHII", 128, kind, sequence, 1000 + index * 90_000 // rate, 1)
            peer.sendall(struct.pack(">cBH", b"$", 0, len(header + unit)) + header + unit)
