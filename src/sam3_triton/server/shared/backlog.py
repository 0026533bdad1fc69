"""The length of Triton's queue, which only its metrics tell."""

import re
from contextlib import closing
from http.client import HTTPConnection, HTTPException

from sam3_triton.contract import PIPELINE

_WAITING = re.compile(
    rb'^nv_inference_pending_request_count\{[^}]*model="%s"[^}]*\} (\d+)' % PIPELINE.encode(),
    re.MULTILINE,
)


def waiting_requests(triton_metrics_port: int) -> int:
    """0 if Triton does not say."""
    try:
        with closing(HTTPConnection("127.0.0.1", triton_metrics_port, timeout=1)) as connection:
            connection.request("GET", "/metrics")
            return sum(map(int, _WAITING.findall(connection.getresponse().read())))
    except (OSError, HTTPException):
        return 0
