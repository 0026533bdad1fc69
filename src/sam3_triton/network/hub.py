"""Fetching from the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sam3_triton.errors import CheckpointError
from sam3_triton.network.sources import (
    ADAPTER_CONFIG,
    SUFFIXES,
    check_model_type,
    read_json,
    weights_among,
)

METAS = ("facebook/sam3", "facebook/sam3.1")
_SMALL = ["config.json", "tokenizer.json", ADAPTER_CONFIG]
_WEIGHTS = ["model*.safetensors", "model.safetensors.index.json", "adapter_model.*"]


class Unreachable(CheckpointError):
    """The message is the cause alone."""


def is_repository(name: str) -> bool:
    is_path = name.startswith(("/", ".", "~")) or name.lower().endswith(SUFFIXES)
    return name.count("/") == 1 and not is_path and not Path(name).exists()


def is_cached(repository: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    return isinstance(try_to_load_from_cache(repository, "config.json"), str)


def download(repository: str) -> Path:
    """Its folder, with transformers' files, an adapter, or else its one file of weights."""
    try:
        with _reaching():
            return _snapshot(repository)
    except Unreachable as cause:
        raise CheckpointError(
            f"there is no folder {repository}, and it cannot be downloaded ({cause})\n"
            "If the name is right and the network is up, the weights are gated:\n"
            f"  1. Ask for access at https://huggingface.co/{repository}\n"
            "  2. Create a token at https://huggingface.co/settings/tokens and set HF_TOKEN\n"
            "To try the server without them, use --checkpoint demo."
        ) from None


def download_file(repository: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    with _reaching():
        return Path(hf_hub_download(repository, name))


def _snapshot(repository: str) -> Path:
    from huggingface_hub import list_repo_files, snapshot_download

    if repository not in METAS:  # another model is refused before its gigabytes come
        config = Path(snapshot_download(repository, allow_patterns=_SMALL)) / "config.json"
        check_model_type(read_json(config) if config.exists() else {}, repository)
    folder = Path(snapshot_download(repository, allow_patterns=_SMALL + _WEIGHTS))
    if weights_among([path.name for path in folder.glob("*")]):
        return folder
    found = weights_among([name for name in list_repo_files(repository) if "/" not in name])
    if len(found) != 1:
        raise CheckpointError(
            f"{repository} has {', '.join(found) or 'no weights at its top level'}. "
            "Download the file that you want, and name its path"
        )
    return download_file(repository, found[0]).parent


@contextmanager
def _reaching() -> Iterator[None]:
    import httpx

    try:
        yield
    except (OSError, ValueError, httpx.HTTPError) as error:
        lines = (line for line in str(error).splitlines() if line)
        raise Unreachable(next(lines, type(error).__name__)) from None
