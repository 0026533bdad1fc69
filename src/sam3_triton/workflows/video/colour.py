"""Frames as the 8-bit RGB of ordinary screens, which is what the model knows."""

import threading
from functools import lru_cache
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter

from sam3_triton.errors import InvalidInput
from sam3_triton.images import Pixels

# Matrices go by their numbers in ITU-T H.273.
_RESERVED = 3  # set by mistake, where nothing is known
_UNREAD = {
    8: "YCgCo",
    10: "BT.2020 constant luminance",
    11: "SMPTE 2085",
    12: "chroma-derived",
    13: "chroma-derived constant luminance",
    14: "ICtCp",
    15: "IPT-C2",
    16: "YCgCo-Re",
    17: "YCgCo-Ro",
}
_HDR = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
# From a signal of 0 to 1, in ld(0): PQ to cd/m2, and HLG to a scene's light (ITU-R BT.2100).
_PQ = (
    "st(0,pow(ld(0),1/78.84375));"
    "10000*pow(max(ld(0)-0.8359375,0)/(18.8515625-18.6875*ld(0)),1/0.1593017578125)"
)
_HLG = "if(lte(ld(0),0.5),ld(0)*ld(0)/3,(exp((ld(0)-0.55991073)/0.17883277)+0.28466892)/12)"
_WHITE = 203  # cd/m2 of white paper in HDR (ITU-R BT.2408)
# Light is kept up to half of white. Above that it bends towards 1, and so is never clipped.
_ROLL_OFF = "if(lte(ld(0),0.5),ld(0),1-0.25/ld(0))"
# From linear RGB in these primaries to BT.709's, by rows.
_GAMUTS: dict[int, str] = {
    ColorPrimaries.BT709: "1 0 0  0 1 0  0 0 1",
    ColorPrimaries.BT2020: "1.6605 -.5876 -.0728  -.1246 1.1329 -.0083  -.0182 -.1006 1.1187",
    ColorPrimaries.SMPTE432: "1.2249 -.2249 0  -.0421 1.0421 0  -.0196 -.0786 1.0983",
}
_filtering = threading.Lock()  # runs in several threads share the filters


class _Scalers(threading.local):
    """A frame's own would be set up anew for each, and keep its threads while the frame waits."""

    def __init__(self) -> None:
        self.to_rgb, self.to_yuv = VideoReformatter(), VideoReformatter()


_scalers = _Scalers()


def check(frame: av.VideoFrame, name: str) -> None:
    if frame.colorspace in _UNREAD and len(frame.format.components) > 2 and not frame.format.is_rgb:
        raise InvalidInput(
            f"cannot read {name}: its colour matrix is {_UNREAD[frame.colorspace]}; "
            "convert it to BT.709"
        )


def tags(frame: av.VideoFrame) -> tuple[int, int]:
    """The primaries and the transfer curve of what `to_rgb` returns."""
    if frame.color_trc in _HDR:
        return ColorPrimaries.BT709, ColorTrc.BT709
    return frame.color_primaries, frame.color_trc


def to_rgb(frame: av.VideoFrame, size: tuple[int, int]) -> Pixels:
    matrix = Colorspace.DEFAULT if frame.colorspace == _RESERVED else None
    rgb: Any = _scalers.to_rgb.reformat(
        frame, *size, "gbrap16le" if frame.color_trc in _HDR else "rgb24", src_colorspace=matrix
    )
    if frame.color_trc in _HDR:
        with _filtering:
            graph = _tone_mapper(size, ColorTrc(frame.color_trc), frame.color_primaries)
            graph.vpush(rgb)
            rgb = graph.vpull()
    return rgb.to_ndarray(format="rgb24")


def to_bt709(pixels: Pixels) -> av.VideoFrame:
    # `from_ndarray` would make two copies, and hold the GIL for both.
    rgb = av.VideoFrame(pixels.shape[1], pixels.shape[0], "rgb24")
    plane: Any = rgb.planes[0]
    np.ndarray(pixels.shape, np.uint8, plane, strides=(plane.line_size, 3, 1))[:] = pixels
    return _scalers.to_yuv.reformat(
        rgb,
        format="yuv420p",
        dst_colorspace=Colorspace.ITU709,
        dst_color_range=ColorRange.MPEG,
    )


@lru_cache(maxsize=4)
def _tone_mapper(size: tuple[int, int], curve: ColorTrc, primaries: int) -> av.filter.Graph:
    """The scaler can do this too, but takes seconds to start and either clips or darkens."""
    gamut = _GAMUTS.get(primaries, _GAMUTS[ColorPrimaries.BT2020])
    mix = dict(zip((to + of for to in "rgb" for of in "rgb"), gamut.split(), strict=True))
    graph = av.filter.Graph()

    def each_channel(formula: str) -> Any:
        table = f"st(0,val/maxval);maxval*({formula})"
        return graph.add("lutrgb", r=table, g=table, b=table)

    light, to_screen = _PQ, []
    if curve == ColorTrc.ARIB_STD_B67:
        # HLG's gamma of 1.2 acts on luminance, which is held in the alpha channel meanwhile.
        light = "1000*ld(0)"
        to_screen = [
            each_channel(_HLG),
            graph.add("colorchannelmixer", "ar=.2627:ag=.678:ab=.0593:aa=0"),
            graph.add("lutrgb", a="maxval*pow(val/maxval,0.2)"),
            graph.add("setparams", range="pc"),  # or the next filter lifts black
            graph.add("premultiply", inplace="1"),
        ]
    graph.link_nodes(
        graph.add(
            "buffer",
            f"video_size={size[0]}x{size[1]}:pix_fmt=gbrap16le:time_base=1:colorspace=gbr:range=pc",
        ),
        *to_screen,
        each_channel(f"st(0,({light})/{_WHITE});{_ROLL_OFF}"),
        graph.add("colorchannelmixer", **mix),
        each_channel("pow(ld(0),1/2.4)"),
        graph.add("buffersink"),
    ).configure()
    return graph
