"""Frames as the 8-bit RGB of ordinary screens, which is what the model knows."""

import threading
from functools import lru_cache
from typing import Any

import av
from av.video.reformatter import ColorPrimaries, Colorspace, ColorTrc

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
# From a signal of 0 to 1, in ld(0), to cd/m2 (ITU-R BT.2100). HLG's gamma is applied by channel.
_LIGHT = {
    ColorTrc.SMPTE2084: (
        "st(0,pow(ld(0),1/78.84375));"
        "10000*pow(max(ld(0)-0.8359375,0)/(18.8515625-18.6875*ld(0)),1/0.1593017578125)"
    ),
    ColorTrc.ARIB_STD_B67: (
        "1000*pow(if(lte(ld(0),0.5),ld(0)*ld(0)/3,"
        "(exp((ld(0)-0.55991073)/0.17883277)+0.28466892)/12),1.2)"
    ),
}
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


def check(frame: av.VideoFrame, name: str) -> None:
    if frame.colorspace in _UNREAD and len(frame.format.components) > 2 and not frame.format.is_rgb:
        raise InvalidInput(
            f"cannot read {name}: its colour matrix is {_UNREAD[frame.colorspace]}; "
            "convert it to BT.709"
        )


def tags(frame: av.VideoFrame) -> tuple[int, int]:
    """The primaries and the transfer curve of what `to_rgb` returns."""
    if frame.color_trc in _LIGHT:
        return ColorPrimaries.BT709, ColorTrc.BT709
    return frame.color_primaries, frame.color_trc


def to_rgb(frame: av.VideoFrame, size: tuple[int, int]) -> Pixels:
    matrix = Colorspace.DEFAULT if frame.colorspace == _RESERVED else None
    rgb: Any = frame.reformat(
        *size, "gbrp16le" if frame.color_trc in _LIGHT else "rgb24", src_colorspace=matrix
    )
    if frame.color_trc in _LIGHT:
        with _filtering:
            graph = _tone_mapper(size, ColorTrc(frame.color_trc), frame.color_primaries)
            graph.vpush(rgb)
            rgb = graph.vpull()
    return rgb.to_ndarray(format="rgb24")


@lru_cache(maxsize=4)
def _tone_mapper(size: tuple[int, int], curve: ColorTrc, primaries: int) -> av.filter.Graph:
    """The scaler can do this too, but takes seconds to start and either clips or darkens."""
    light = f"st(0,val/maxval);st(0,({_LIGHT[curve]})/{_WHITE});maxval*{_ROLL_OFF}"
    gamut = _GAMUTS.get(primaries, _GAMUTS[ColorPrimaries.BT2020])
    mix = dict(zip((to + of for to in "rgb" for of in "rgb"), gamut.split(), strict=True))
    signal = "maxval*pow(val/maxval,1/2.4)"
    graph = av.filter.Graph()
    graph.link_nodes(
        graph.add(
            "buffer",
            f"video_size={size[0]}x{size[1]}:pix_fmt=gbrp16le:time_base=1:colorspace=gbr:range=pc",
        ),
        graph.add("lutrgb", r=light, g=light, b=light),
        graph.add("colorchannelmixer", **mix),
        graph.add("lutrgb", r=signal, g=signal, b=signal),
        graph.add("buffersink"),
    ).configure()
    return graph
