"""What all visitors share: the connection to the server, and the pictures and clips."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from sam3_triton import demo
from sam3_triton.app import examples
from sam3_triton.app.clips import Clips
from sam3_triton.app.pictures import Pictures
from sam3_triton.client import Client
from sam3_triton.contract import SELECT, TRACK
from sam3_triton.errors import (
    DeadlineExceeded,
    Sam3Error,
    ServerUnavailable,
    SetupError,
    require_extra,
)
from sam3_triton.limits import Limits

NO_CLICKS = (
    "Clicks do nothing: this server's model was loaded or exported without the click weights. "
    "Phrases and boxes work."
)
NO_TRACKER = (
    "Clicks do nothing here: this server's model was loaded or exported without the tracker's "
    "weights. Phrases work."
)
_STATUS_TIMEOUT = 3.0
_NOTICES = {
    "demo": demo.NOTICE,
    "random": "These weights are random: good for timing, useless for answers.",
}


@dataclass(frozen=True)
class Service:
    client: Client
    http_url: str | None = None  # only for the curl call that is shown
    limits: Limits = field(default_factory=Limits)
    pictures: Pictures = field(default_factory=Pictures)
    clips: Clips = field(default_factory=Clips)

    @cached_property
    def no_video(self) -> str:
        """Why the video tab cannot work, if so."""
        try:
            require_extra("video", "The video tab", "av", "scipy")
        except SetupError as error:
            return str(error)
        return ""

    @property
    def url(self) -> str:
        return _without_password(self.client.url)

    @property
    def curl_url(self) -> str:
        if self.http_url or self.url.startswith(("http://", "https://")):
            url = _without_password(self.http_url or self.url).rstrip("/")
            return url if "://" in url else f"http://{url}"
        scheme, _, target = self.url.rpartition("://")
        parts = urlsplit(f"//{target}")
        # Beside another gRPC port, whatever listens on 8000 may well be another model.
        host, port = parts.hostname or "", "8000" if parts.port in (None, 8001) else "HTTP_PORT"
        host = f"[{host}]" if ":" in host else host
        return f"{'https' if scheme == 'grpcs' else 'http'}://{host}:{port}"

    def status(self) -> dict[str, Any]:
        """For the page's header and examples."""
        status = {"ready": False, "notice": "", "max_bytes": self.limits.max_bytes}
        status |= {"no_video": self.no_video, "max_video_bytes": self.clips.max_bytes}
        try:
            info = self.client.info(_STATUS_TIMEOUT)
        except (ServerUnavailable, DeadlineExceeded):
            return status | {"summary": f"The server at {self.url} is down or still starting"}
        except Sam3Error as error:
            return status | {"summary": sentence(error), "refusing": True}
        if not self.client.is_ready(_STATUS_TIMEOUT):
            return status | {"summary": f"The server at {self.url} is starting"}
        runtime = f"{info.runtime}{' (split)' * info.split}"
        facts = (info.checkpoint, runtime, f"{info.precision} on {info.device}", f"{info.size} px")
        return status | {
            "ready": True,
            "summary": " · ".join(facts),
            "notice": _NOTICES.get(info.checkpoint, ""),
            "no_clicks": "" if SELECT in info.tasks else NO_CLICKS,
            "no_tracker": "" if TRACK in info.tasks else NO_TRACKER,
            "examples": [asdict(example) for example in examples.for_checkpoint(info.checkpoint)],
        }


def sentence(error: Sam3Error) -> str:
    return str(error)[:1].upper() + str(error)[1:]


def _without_password(url: str) -> str:
    netloc = urlsplit(url).netloc
    return url.replace(netloc, netloc.rpartition("@")[2], 1)
