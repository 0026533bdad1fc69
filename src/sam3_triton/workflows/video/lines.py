"""An analysed frame as text: a line of JSON, or MOTChallenge's rows."""

import json

from sam3_triton.detections import Detections

VERSION = 1  # of a line of JSON


def as_json(index: int, time: float, found: Detections) -> str:
    head = {"version": VERSION, "frame": index, "time": round(time, 6)}
    return json.dumps(head | found.to_dict())


def as_mot(index: int, found: Detections, ids: list[int]) -> str:
    """The format counts frames and pixels from 1."""
    rows = sorted(zip(ids, found.boxes.tolist(), found.scores.tolist(), strict=True))
    return "".join(
        f"{index + 1},{id},{left + 1:.2f},{top + 1:.2f},{right - left:.2f},{bottom - top:.2f},"
        f"{score:.5f},-1,-1,-1\n"
        for id, (left, top, right, bottom), score in rows
    )
