"""What the Python models are told: a file beside `model.py`, and who supervises them."""

import json
import os
import secrets
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

from sam3_triton.artifacts.configs import Signature
from sam3_triton.deployment import CLICKED_IMAGES, IMAGE_CACHE_MB, STREAM_TIMEOUT, Deployment
from sam3_triton.errors import SetupError
from sam3_triton.limits import Limits

FILE = "settings.json"
FORMAT = 1
SUPERVISION_VARIABLE = "SAM3_SUPERVISION"
PROBE_ID = "health-probe"  # the id of the supervisor's own requests


@dataclass(frozen=True)
class Settings:
    deployment: Deployment
    stages: dict[str, Signature] = field(default_factory=dict)  # those that are Triton models
    limits: Limits = field(default_factory=Limits)
    image_cache_mb: int = IMAGE_CACHE_MB
    in_flight: int = 2
    clicked_images: int = CLICKED_IMAGES
    stream_timeout: float = STREAM_TIMEOUT

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=2) + "\n"

    @classmethod
    def read(cls, folder: Path) -> "Settings":
        raw = json.loads((folder / FILE).read_text())
        if (found := raw.pop("format", None)) != FORMAT:
            raise SetupError(
                f"{folder / FILE} has format {found}, and this sam3-triton reads format {FORMAT}; "
                "make the repository again with `sam3 build`"
            )
        deployment = Deployment.from_dict(raw.pop("deployment"))
        return cls(
            # A repository that travels has its tokenizer beside this file.
            replace(deployment, tokenizer=str(folder / deployment.tokenizer)),
            {stage: Signature(**signature) for stage, signature in raw.pop("stages").items()},
            Limits(**raw.pop("limits")),
            **raw,
        )


@dataclass(frozen=True)
class Supervision:
    """Differs with each start, so it travels in the environment. A stock tritonserver has none."""

    pulses: str  # folders
    tickets: str
    triton_metrics_port: int
    max_queue: int
    log_requests: bool
    # Under it, every GPU gives an image the same id.
    secret: str = field(default_factory=partial(secrets.token_hex, 32), repr=False)

    def to_environment(self) -> dict[str, str]:
        return {SUPERVISION_VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def from_environment(cls) -> "Supervision | None":
        text = os.environ.get(SUPERVISION_VARIABLE)
        return cls(**json.loads(text)) if text else None
