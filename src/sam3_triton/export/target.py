"""The TensorRT and the GPU that plans are built with, and for."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sam3_triton.artifacts.manifest import Recipe
from sam3_triton.artifacts.toolkit import Toolkit, find_toolkit
from sam3_triton.contract import MAX_IMAGES
from sam3_triton.errors import InvalidInput, SetupError
from sam3_triton.host import files
from sam3_triton.host.cache import cache_dir
from sam3_triton.host.gpus import first_gpu

WORKSPACE_VARIABLE = "SAM3_WORKSPACE_MB"


@dataclass(frozen=True)
class Target:
    toolkit: Toolkit
    gpu: str
    max_batch: int = MAX_IMAGES
    plugins: tuple[str, ...] = ()
    workspace_mb: int | None = None  # by default, TensorRT may use all of the GPU's memory

    @classmethod
    def here(cls, max_batch: int = MAX_IMAGES, plugins: Sequence[str] = ()) -> "Target":
        paths = [Path(plugin).expanduser().absolute() for plugin in plugins]
        if missing := [path for path in paths if not path.is_file()]:
            raise InvalidInput(f"the plugin {missing[0]} is not a file")
        workspace = os.environ.get(WORKSPACE_VARIABLE) or None
        if workspace is not None and not (workspace.isdecimal() and int(workspace)):
            raise InvalidInput(f"{WORKSPACE_VARIABLE} is {workspace!r}; it must be a number of MB")
        toolkit, gpu = find_toolkit(), first_gpu()
        if gpu is None and not toolkit.rtx:
            raise SetupError(f"{toolkit} needs a GPU, and none is visible; `sam3 doctor` says why")
        return cls(
            toolkit,
            "any RTX GPU" if toolkit.rtx else str(gpu),
            max_batch,
            tuple(map(str, paths)),
            int(workspace) if workspace else None,
        )

    def recipe(self, recipe: Recipe) -> Recipe:
        plugins = {Path(plugin).name: files.digest(Path(plugin)) for plugin in self.plugins}
        version = "RTX " * self.toolkit.rtx + self.toolkit.version
        return replace(recipe, tensorrt=version, gpu=self.gpu, plugins=plugins)

    @property
    def timing_cache(self) -> Path:
        """Kernel timings, which make each later build on this machine quicker."""
        return cache_dir("timings", f"{files.short_hash(str(self.toolkit), self.gpu)}.cache")
