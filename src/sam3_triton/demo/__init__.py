"""A 3.5 MB SAM 3 trained on drawn shapes (see scripts/), and a picture for it."""

from pathlib import Path

CHECKPOINT = Path(__file__).parent / "checkpoint"
SAMPLE = Path(__file__).parent / "sample.png"
NOTICE = (
    "The demo model only knows coloured shapes: circle, square, triangle and ring, in red, green, "
    "blue and yellow. It finds nothing useful in photographs."
)
