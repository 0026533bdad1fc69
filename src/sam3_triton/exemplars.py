"""An object boxed in one image, kept to find its like in others. Experimental."""

import base64
import json
import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sam3_triton.contract import MAX_BOXES
from sam3_triton.errors import InvalidInput
from sam3_triton.outputs import write_text

FORMAT = "sam3-exemplar"
VERSION = 1
MAX_BYTES = 1_000_000


@dataclass(frozen=True, eq=False)
class Exemplar:
    """Made by `Client.exemplar`. Pass it wherever a prompt goes.

    >>> client.exemplar(demo.SAMPLE, Box(20, 20, 90, 90), "nut").save("nut.json")
    >>> Exemplar.load("nut.json").label
    'nut'
    """

    label: str
    features: NDArray[np.float32] = field(repr=False)  # [boxes + 1, width]: geometry tokens
    checkpoint: str
    fingerprint: str  # of the weights: under any others, the features mean nothing
    size: int

    def to_json(self) -> str:
        return json.dumps(
            {
                "format": FORMAT,
                "version": VERSION,
                "label": self.label,
                "checkpoint": self.checkpoint,
                "fingerprint": self.fingerprint,
                "size": self.size,
                "tokens": len(self.features),
                "features": base64.b64encode(self.features.astype("<f4").tobytes()).decode(),
            }
        )

    @classmethod
    def from_json(cls, text: str | bytes, source: str = "the exemplar") -> "Exemplar":
        try:
            if len(text) > MAX_BYTES:
                raise ValueError(f"it is larger than {MAX_BYTES:,} bytes")
            raw = json.loads(text)
            if raw["format"] != FORMAT:
                raise ValueError(f"its format is not {FORMAT}")
            if raw["version"] != VERSION:
                raise ValueError(f"it has version {raw['version']!r:.20}; this one reads {VERSION}")
            if not 2 <= raw["tokens"] <= MAX_BOXES + 1:
                raise ValueError(f"it must hold 1 to {MAX_BOXES} boxes")
            values = np.frombuffer(base64.b64decode(raw["features"], validate=True), "<f4")
            if not values.size or not (np.abs(values) < 1e4).all():
                raise ValueError("its features are damaged")
            names = (raw[key].encode().decode() for key in ("label", "checkpoint", "fingerprint"))
            label, checkpoint, fingerprint = names
            features = values.reshape(raw["tokens"], -1).copy()
            return cls(label, features, checkpoint, fingerprint, int(raw["size"]))
        except KeyError as error:
            raise InvalidInput(f"cannot read {source}: it has no {error}") from None
        except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise InvalidInput(f"cannot read {source}: {error}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        write_text(Path(path), self.to_json() + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Exemplar":
        try:
            with Path(path).open("rb") as file:
                return cls.from_json(file.read(MAX_BYTES + 1), os.fspath(path))
        except OSError as error:
            raise InvalidInput(f"cannot read {os.fspath(path)}: {error.strerror}") from None
