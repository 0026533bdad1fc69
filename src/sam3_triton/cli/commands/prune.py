"""`sam3 prune`"""

import shutil
from typing import Annotated

from typer import Option

from sam3_triton.host import cache


def prune(
    days: Annotated[
        float, Option(min=0, help="Keep what was used this recently. 0 keeps only what is running.")
    ] = 30,
    dry_run: Annotated[bool, Option("--dry-run", help="Only list what would go.")] = False,
) -> None:
    """Remove the cache's exports and plans that are no longer used."""
    verb, freed = "Would remove" if dry_run else "Removed", 0
    for folder in cache.unused_builds(days):
        freed += (size := cache.size(folder))
        if not dry_run:
            shutil.rmtree(folder)
        print(f"{size / 1e6:9.1f} MB  {folder}")
    left = sum(cache.usage().values()) - freed * dry_run
    print(f"{verb} {freed / 1e6:.1f} MB, leaving {left / 1e6:.1f} MB in {cache.cache_dir()}.")
