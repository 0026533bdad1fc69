"""Photographs as a camera makes them. Run with -s to see the figures."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import ExifTags, Image
from support.labels import SHAPES, read
from support.scenes import SCENES

# Not ru_maxrss, which a child inherits from pytest.
MEASURED = """
import atexit, re
from sam3_triton.cli.main import main
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
main()
"""


@pytest.fixture(scope="module")
def photographs(tmp_path_factory):
    """Twelve JPEGs of 24 MP and about 5 MB. Half of them are stored on their side."""
    folder = tmp_path_factory.mktemp("photographs")
    grain = np.random.default_rng(0).integers(0, 9, (4000, 6000, 3), np.uint8)
    for number in range(1, 7):
        with Image.open(SCENES / f"scene{number}.png") as scene:
            large = scene.convert("RGB").resize((6000, 4000), Image.Resampling.BILINEAR)
        photograph = Image.fromarray(np.minimum(large, 247) + grain)
        for orientation in (1, 6):
            exif = Image.Exif()
            exif[ExifTags.Base.Orientation] = orientation
            photograph.save(folder / f"{number}-{orientation}.jpg", quality=96, exif=exif)
    return folder


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--overlays",
        "--overlays --format yolo-seg",
    ],
)
@pytest.mark.slow
def test_large_photographs_take_under_400_mb(server, photographs, out, flags):
    command = ["label", photographs, "--prompt", ",".join(SHAPES), "--url", server.grpc]
    printed = subprocess.check_output(
        [sys.executable, "-c", MEASURED, *command, "--output", out, *flags.split()]
    )
    peak = int(printed.split()[-1]) * 1024 / 1e6
    print(f"{flags or 'defaults'}: {peak:.0f} MB")
    assert read(out / "summary.json")["images"] == 12
    assert (out / "review.html").read_text().count("<img") == 12
    assert peak < 400
