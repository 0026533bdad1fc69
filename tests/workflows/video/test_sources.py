"""Videos as people have them: HDR, folders of frames, animations."""

import av
import numpy as np
import pytest
from PIL import Image
from support.clips import moving, picture_at, read_clip, shapes_at
from support.commands import DEMO, sam3

from sam3_triton import InvalidInput, Sam3Error
from sam3_triton.workflows.video import Sampling, annotate, track

BT709, BT2020, PQ, HLG = 1, 9, 16, 18  # ITU-T H.273


def write_tagged(path, planes, matrix, primaries=2, curve=2):
    """One frame, from 10-bit planes of Y, Cb and Cr."""
    with av.open(path, "w") as container:
        video = container.add_stream("libx264", 25, {"qp": "0"}, pix_fmt="yuv444p10le")
        video.height, video.width = planes.shape[1:]
        video.colorspace, video.color_primaries, video.color_trc = matrix, primaries, curve
        frame = av.VideoFrame(video.width, video.height, "yuv444p10le")
        for plane, samples in zip(frame.planes, planes, strict=True):
            plane.update(np.rint(samples).astype("<u2").tobytes())
        container.mux(video.encode(frame) + video.encode(None))
    return path


def write_hdr(path, nits, curve):
    """`nits` is [height, width, 3] in BT.709's primaries. The steps are those of BT.2100."""
    wide = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
    light, weights = nits @ np.transpose(wide), np.array([0.2627, 0.6780, 0.0593])
    if curve == PQ:
        power = (light / 10_000) ** (2610 / 16384)
        signal = ((3424 + 2413 * 32 * power) / (4096 + 2392 * 32 * power)) ** (2523 / 32)
    else:
        scene = light / 1000 * (light @ weights / 1000)[..., None] ** (-0.2 / 1.2)
        high = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), high)
    luma = signal @ weights
    blue, red = (signal[..., 2] - luma) / 1.8814, (signal[..., 0] - luma) / 1.4746
    planes = np.stack([64 + 876 * luma, 512 + 896 * blue, 512 + 896 * red])
    return write_tagged(path, planes, BT2020, BT2020, curve)


@pytest.mark.parametrize("curve", [PQ, HLG])
def test_hdr_looks_as_its_ordinary_twin_does(pipeline, tmp_path, curve):
    picture = picture_at(0)
    clip = write_hdr(tmp_path / "in.mp4", 203 * (np.asarray(picture) / 255) ** 2.4, curve)
    (seen,) = track(pipeline, clip, ["red circle", "blue square"])
    assert sorted(seen.found.labels) == ["blue square", "red circle", "red circle"]

    annotate(pipeline, clip, "person", output=tmp_path / "out.mp4")
    (frame,), _ = read_clip(tmp_path / "out.mp4")
    assert (frame.colorspace, frame.color_primaries, frame.color_trc) == (BT709,) * 3
    for place in [(34, 39), (64, 194), (200, 200)]:
        for shown in (seen.picture, frame.to_image()):
            np.testing.assert_allclose(shown.getpixel(place), picture.getpixel(place), atol=20)


def test_highlights_are_told_apart(pipeline, tmp_path):
    levels = [1, 20, 100, 203, 400, 1000, 4000]
    nits = np.ones((32, 1, 3)) * np.repeat(levels, 32)[:, None]
    (seen,) = track(pipeline, write_hdr(tmp_path / "in.mp4", nits, PQ), "square")
    greys = np.asarray(seen.picture, int)[16, 16::32]
    assert (np.diff(greys[:, 1]) > 2).all() and np.ptp(greys, axis=1).max() <= 2


@pytest.mark.parametrize(("matrix", "name"), [(8, "YCgCo"), (10, "BT.2020 constant luminance")])
def test_a_rare_colour_matrix_is_named(tmp_path, matrix, name):
    clip = write_tagged(tmp_path / "in.mp4", np.full((3, 32, 32), 512), matrix)
    result = sam3("video", clip, "--prompt", "circle", "--json", *DEMO)
    assert result.code == 2 and f"in.mp4: its colour matrix is {name}" in result.err


@pytest.mark.parametrize("matrix", range(18))
def test_every_colour_matrix_is_read_or_named(pipeline, tmp_path, matrix):
    clip = write_tagged(tmp_path / "in.mp4", np.full((3, 32, 32), 512), matrix)
    try:
        (seen,) = track(pipeline, clip, "circle")
    except InvalidInput as error:
        assert matrix >= 8 and matrix != BT2020 and "its colour matrix is" in str(error)
    else:
        np.testing.assert_allclose(seen.picture.getpixel((16, 16)), 129, atol=3)


def write_frames(folder, name, count):
    folder.mkdir(exist_ok=True)
    for step, picture in enumerate(moving(count)):
        picture.save(folder / name.format(step))
    return folder


def assert_shows_steps(path, times):
    frames, _ = read_clip(path)
    assert [frame.time for frame in frames] == pytest.approx(times)
    for step, frame in enumerate(frames):
        square = np.flatnonzero(np.asarray(frame.to_image())[200, :, 0] < 120)
        assert square[0] == pytest.approx(shapes_at(step)[2][2][0], abs=2)


@pytest.mark.parametrize(
    ("name", "source", "fps"),
    [("{}.jpg", "", None), ("take 2 ({}).PNG", "", 10), ("f{}.jpg", "f%d.jpg", None)],
)
def test_a_folder_of_frames_plays_in_numerical_order(server, tmp_path, name, source, fps):
    folder = write_frames(tmp_path / "frames", name, 12)
    for litter in ("._0.jpg", "Thumbs.db", "notes.txt"):
        (folder / litter).write_text("no picture")
    flags = ("--stride", 99, "--output", tmp_path / "out.mp4", *(("--fps", fps) if fps else ()))
    result = sam3("video", folder / source, "--prompt", "person", *flags, "--url", server.grpc)
    assert result.code == 0, result.err
    assert_shows_steps(tmp_path / "out.mp4", np.arange(12) / (fps or 25))


@pytest.mark.parametrize("stranger", ["cover.jpg", "1.png", "01.jpg", "mask1.jpg"])
def test_a_folder_of_two_series_is_refused(pipeline, tmp_path, stranger):
    picture_at(0).save(write_frames(tmp_path, "{}.jpg", 3) / stranger)
    with pytest.raises(InvalidInput, match=f"{stranger} .*not frames of one numbered series"):
        next(track(pipeline, tmp_path, "square"))


@pytest.mark.parametrize("size", [None, (64, 48)])
def test_a_bad_frame_is_named_and_those_before_it_are_kept(pipeline, tmp_path, size):
    write_frames(tmp_path, "{}.png", 4)
    (tmp_path / "2.png").write_text("no picture")
    if size:
        Image.new("RGB", size).save(tmp_path / "2.png")
    with pytest.raises(Sam3Error, match=r"2\.png"):
        annotate(pipeline, tmp_path, "person", Sampling(99), output=tmp_path / "out.mp4")
    assert_shows_steps(tmp_path / "out.mp4", [0, 0.04])


def test_a_frame_is_not_written_over(pipeline, tmp_path):
    write_frames(tmp_path, "{}.png", 2)
    with pytest.raises(InvalidInput, match="it is the input"):
        annotate(pipeline, tmp_path, "square", lines=tmp_path / "1.png")


@pytest.mark.parametrize("suffix", ["webp", "gif", "png", "avif"])
def test_an_animation_keeps_its_frames_and_their_times(pipeline, tmp_path, suffix):
    first, *rest = moving(4)
    clip = tmp_path / f"in.{suffix}"
    first.save(clip, save_all=True, append_images=rest, duration=[100, 40, 500, 100])
    annotate(pipeline, clip, "person", Sampling(99), output=tmp_path / "out.mp4")
    assert_shows_steps(tmp_path / "out.mp4", [0, 0.1, 0.14, 0.64])


def test_a_truncated_animation_is_called_so(pipeline, tmp_path):
    clip = tmp_path / "in.webp"
    picture_at(0).save(clip, save_all=True, append_images=[picture_at(1)])
    clip.write_bytes(clip.read_bytes()[:-200])
    with pytest.raises(InvalidInput, match=r"in\.webp: it is truncated"):
        list(track(pipeline, clip, "square"))
