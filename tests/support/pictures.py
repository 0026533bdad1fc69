"""Image files as people save them, and as they get damaged."""

import io
import struct
import zlib

import numpy as np
from PIL import ExifTags, Image

# What a camera stores so that each EXIF orientation shows the upright array.
STORED = {
    1: lambda pixels: pixels,
    2: lambda pixels: pixels[:, ::-1],
    3: lambda pixels: pixels[::-1, ::-1],
    4: lambda pixels: pixels[::-1],
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: lambda pixels: np.rot90(pixels),
    7: lambda pixels: pixels[::-1, ::-1].swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, -1),
}
FAITHFUL = {
    "JPEG": {"quality": 95, "subsampling": 0},
    "WEBP": {"lossless": True},
    "AVIF": {"quality": 95, "subsampling": "4:4:4", "speed": 10},
}


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def oriented(image, orientation, kind="JPEG", **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = Image.fromarray(np.ascontiguousarray(STORED[orientation](np.asarray(image))))
    return saved(stored, kind, exif=exif, **FAITHFUL.get(kind, {}) | options)


def png(width, height, depth, colour_type, compressed_rows, **more_chunks):
    """Written by hand, for what Pillow cannot save or could not hold."""

    def chunk(name, content):
        checksum = zlib.crc32(name + content)
        return struct.pack(">I", len(content)) + name + content + struct.pack(">I", checksum)

    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    chunks = {"IHDR": header, **more_chunks, "IDAT": compressed_rows, "IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(name.encode(), x) for name, x in chunks.items())


def png_16_bit(image):
    rows = (np.asarray(image).astype(np.uint16) * 257).astype(">u2")
    return png(*image.size, 16, 2, zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)))


def tiff_16_bit(image):
    samples = (np.asarray(image).astype(np.uint16) * 257).astype("<u2").tobytes()
    width, height = image.size
    tags = {256: width, 257: height, 258: 16, 259: 1, 262: 2, 273: 8, 277: 3, 279: len(samples)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    return b"II*\0" + struct.pack("<I", 8 + len(samples)) + samples + directory


def black_png(side):
    """A whole, valid 1-bit PNG: small as a file, however many pixels it has."""
    return png(side, side, 1, 0, zlib.compress(bytes((1 + (side + 7) // 8) * side)))


def with_trailers(image, **options):
    """JPEG files that all show `image`, and have more after it."""
    plain, other = saved(image, "JPEG", **options), image.rotate(180).reduce(2)
    return {
        "MPF": saved(image, "MPO", save_all=True, append_images=[other], **options),
        "second picture": plain + saved(other, "JPEG"),
        "film": plain + b"\0\0\0\x18ftypmp42" + np.random.default_rng(0).bytes(100_000),
        "padding": plain + bytes(999),
    }
