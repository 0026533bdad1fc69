"""Checkpoints as people have them, converted once into a folder that everything else can read.

Importing this loads no torch.
"""

import json
import logging
import shutil
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

from sam3_triton.contract import TASKS
from sam3_triton.errors import CheckpointError
from sam3_triton.host.cache import build_once, cache_dir
from sam3_triton.host.child import run_in_child
from sam3_triton.host.files import digest, short_hash
from sam3_triton.network.config import Config, tensor_name
from sam3_triton.network.conversion.naming import NameLayout, is_leftover
from sam3_triton.network.conversion.places import places
from sam3_triton.network.sources import MAPPED_BYTES, WeightFiles

log = logging.getLogger(__name__)

FORMAT = 1  # raise it with any change to what is written
RECORD = "sam3-conversion.json"


def is_ready(source: WeightFiles) -> bool:
    """Whether the stages can read its folder as it is, and would pass over nothing of note."""
    from safetensors import SafetensorError, safe_open

    if not (source.is_usual and source.config) or source.tracker_alone:
        return False
    config, names = Config.parse(source.config), set[str]()
    try:
        for path in source.files:
            with safe_open(path, "np") as file:
                names.update(map(tensor_name, file.keys()))
    except (OSError, SafetensorError):  # converting names the fault
        return False
    every = places(config)
    known = {place.name for place in every}
    needed = {x.name for x in every if x.part in ("backbone", "detector", "mask head")}
    added = [x for task in TASKS.values() for x in task.weights if not x.startswith("tracker_")]
    strange = (x for x in names - known if not x.startswith(tuple(added)))
    return (
        needed <= names
        and all(is_leftover(name, NameLayout.TRANSFORMERS) for name in strange)
        and source.path.with_name("tokenizer.json").exists()
    )


def is_converted(folder: Path) -> bool:
    return (folder / RECORD).exists()


def converted(sources: Sequence[WeightFiles]) -> Path:
    """The folder in the cache. It is made again if any of the files has changed."""
    key = _key(sources)
    return build_once(cache_dir("checkpoints", key), partial(_convert, sources, key))


def check_alone(sources: Sequence[WeightFiles]) -> None:
    """Against SAM 3's own sizes, where they are to lie over a model that is not here yet."""
    _with_torch("check", sources)


def _key(sources: Sequence[WeightFiles]) -> str:
    from sam3_triton.network.conversion.vocabulary import distinct_tokenizer

    tokenizer = distinct_tokenizer(sources)
    described = [(digest(*x.files), x.config, x.adapter) for x in sources]
    return short_hash(FORMAT, described, tokenizer and digest(tokenizer))


def _convert(sources: Sequence[WeightFiles], key: str, folder: Path) -> None:
    log.info("Converting %s into %s, once.", sources[-1].path, folder.with_name(key))
    try:
        try:
            borrowed = _with_torch("write", sources, folder)
        finally:
            if _key(sources) != key:
                raise CheckpointError(f"{sources[-1].path} changed while it was read: try again")
        record = {"format": FORMAT, "sources": [x.path.name for x in sources], "borrowed": borrowed}
        (folder / RECORD).write_text(json.dumps(record))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)  # it may hold gigabytes
        raise


def _with_torch(function: str, sources: Sequence[WeightFiles], *more: object) -> object:
    """A supervisor, which lives long, is kept free of torch."""
    small = all(path.stat().st_size <= MAPPED_BYTES for x in sources for path in x.files)
    if small and "torch" in sys.modules:
        return _call(function, sources, *more)
    return run_in_child("converting the checkpoint", _call, function, sources, *more)


def _call(function: str, *arguments: object) -> object:
    from safetensors import SafetensorError

    call: Callable[..., object] = resolve_name(f"{__name__}.writer:{function}")
    try:
        return call(*arguments)
    except SafetensorError as error:  # how that library reports a full disk
        raise CheckpointError(f"cannot write the converted checkpoint: {error}") from None
