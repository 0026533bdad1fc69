"""Whether a checkpoint can be had. Speaks to the Hub itself, since its client is optional."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

import httpx

from sam3_triton.doctor.findings import Finding, Status
from sam3_triton.doctor.machine import has_docker_volume
from sam3_triton.network.sources import SUFFIXES, stacked_names

NAME = "Weights"
_TRUE = ("1", "true", "yes", "on")


def weights(checkpoint: str) -> Finding:
    """For this machine, which has its own Hub cache and saved token."""
    return _worst(map(_weights, stacked_names(checkpoint)))


def _worst(findings: Iterable[Finding]) -> Finding:
    return min(findings, key=lambda finding: ("failed", "warning", "ok").index(finding.status))


def _weights(checkpoint: str) -> Finding:
    if checkpoint in ("demo", "random") or Path(checkpoint).expanduser().exists():
        return Finding(NAME, "ok", f"{checkpoint} needs no download")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    home = Path(os.environ.get("HF_HOME") or cache / "huggingface").expanduser()
    models = Path(os.environ.get("HF_HUB_CACHE") or home / "hub").expanduser()
    snapshots = models / f"models--{checkpoint.replace('/', '--')}" / "snapshots"
    if any(path.name.endswith(SUFFIXES) for path in snapshots.glob("*/*")):
        return Finding(NAME, "ok", f"{checkpoint} is in {models}")
    saved = Path(os.environ.get("HF_TOKEN_PATH") or home / "token")
    token = os.environ.get("HF_TOKEN") or (saved.read_text() if os.access(saved, os.R_OK) else "")
    return access(checkpoint, token)


def weights_in_docker() -> Finding:
    """For the container, which gets only what compose.yaml hands it."""
    checkpoint, folder = os.environ.get("CHECKPOINT"), os.environ.get("CHECKPOINT_DIR")
    if folder and not Path(folder).expanduser().exists():
        fix = "Set it to a checkpoint's file or folder, an export or a build, or unset it."
        return Finding(NAME, "failed", f"CHECKPOINT_DIR is {folder}, which does not exist", fix)
    if folder and not checkpoint:
        return Finding(NAME, "ok", f"{folder} is mounted at /checkpoint")
    return _worst(map(_weights_in_docker, stacked_names(checkpoint or "facebook/sam3")))


def _weights_in_docker(checkpoint: str) -> Finding:
    if checkpoint in ("demo", "random") or checkpoint.startswith(("/cache", "/checkpoint")):
        return Finding(NAME, "ok", f"{checkpoint} needs no download")
    if Path(checkpoint).expanduser().exists():
        fix = "Give it as CHECKPOINT_DIR instead, which mounts it at /checkpoint."
        return Finding(NAME, "failed", f"the container cannot see {checkpoint}", fix)
    # The weights may be in the volume, which cannot be read from here.
    refused: Status = "warning" if has_docker_volume() else "failed"
    return access(checkpoint, os.environ.get("HF_TOKEN", ""), refused)


def access(repository: str, token: str, refused: Status = "failed") -> Finding:
    if repository.endswith(SUFFIXES):
        return Finding(NAME, "failed", f"there is no file {repository}", "Check its path.")
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", repository, re.ASCII):
        fix = "Name a file, a folder, a Hub repository such as facebook/sam3, 'demo' or 'random'."
        return Finding(NAME, "failed", f"{repository} is no folder and no Hub repository", fix)
    if not re.fullmatch(r"[!-~]*", token := token.strip()):
        return Finding(NAME, "failed", "HF_TOKEN holds spaces or odd characters", "Copy it again.")
    if os.environ.get("HF_HUB_OFFLINE", "").lower() in _TRUE:
        detail = f"{repository} cannot be downloaded while HF_HUB_OFFLINE is set"
        return Finding(NAME, "warning", detail, "Unset it, or use a checkpoint folder.")

    endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    hub = re.sub(r"(?<=//).*@|^[^/]*@", "", endpoint)  # as shown: a mirror's may hold a password
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    network = "Check the network and HTTPS_PROXY, or use a checkpoint folder."
    try:
        url = f"{endpoint}/{repository}/resolve/main/config.json"
        status = httpx.head(url, headers=headers, timeout=10).status_code
    except httpx.HTTPError as error:
        return Finding(NAME, "warning", f"cannot reach {hub}: {error}", network)
    except (httpx.InvalidURL, ValueError, ImportError):  # these may quote a password
        detail = f"cannot reach {hub}: HF_ENDPOINT or the proxy is not an HTTP address"
        return Finding(NAME, "warning", detail, network)
    if status < 400:
        return Finding(NAME, "ok", f"the Hub gives access to {repository}")

    ask = f"Ask for access at {hub}/{repository}"
    create = f"create a read token at {hub}/settings/tokens and set HF_TOKEN"
    refusals = {
        401: ("the Hub refuses HF_TOKEN", f"It is wrong or has expired: {create}.")
        if token
        else (f"{repository} needs a token, and there is none", f"{ask}, then {create}."),
        403: (
            f"this token has no access to {repository}",
            f"{ask}, and let the token read gated repositories.",
        ),
        404: (f"the Hub has no {repository} with a config.json", "Check the name."),
    }
    if status in refusals:
        detail, fix = refusals[status]
        return Finding(NAME, refused, detail, f"{fix} The checkpoint 'demo' needs no token.")
    return Finding(NAME, "warning", f"{hub} answers with HTTP {status}", network)
