"""Fail the image's build unless a server can start in it, with the pinned packages and no others.

Usage: check_image.py REQUIREMENTS
"""

import sys
from importlib.metadata import distributions
from pathlib import Path

from packaging.requirements import Requirement


def strays(requirements: str) -> list[str]:
    """The pins that are missing, or that a package from elsewhere hides."""
    faults = []
    for entry in requirements.replace("\\\n", "").splitlines():
        pin = Requirement(entry.partition("--hash")[0])
        if pin.marker and not pin.marker.evaluate():
            continue
        if (first := next(iter(distributions(name=pin.name)), None)) is None:
            faults.append(f"{pin.name} is not installed")
            continue
        folder = Path(str(first.locate_file("")))
        if first.version not in pin.specifier or not folder.is_relative_to(sys.prefix):
            faults.append(f"{pin.name}{pin.specifier} is pinned, but {folder} has {first.version}")
    return faults


def main() -> None:
    if faults := strays(Path(sys.argv[1]).read_text()):
        sys.exit("\n".join(faults))

    from transformers import Sam3Model  # noqa: F401  Loads torch too.

    from sam3_triton.server.shared.installation import Installation

    print(f"The pins hold, and {Installation.find().executable} can use this Python.")


if __name__ == "__main__":
    main()
