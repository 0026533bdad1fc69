"""Cleaning up after a process that is given no chance to, as under SIGKILL."""

import subprocess
from pathlib import Path

# It waits for its input to close, which also happens when its owner dies.
_SCRIPT = """
PATH=$PATH:/bin:/usr/bin
trap '' HUP INT TERM
read -r _
[ -z "$1" ] || kill -s KILL -- "-$1"
[ -z "$2" ] || rm -f -- "$2"
[ -z "$3" ] || rm -f -- "$3"*
[ -z "$4" ] || rm -rf -- "$4"
"""


class Janitor:
    """Kills a process group, then removes a file, the files with a prefix, and a folder."""

    def __init__(
        self,
        *,
        group: int | None = None,
        file: Path | None = None,
        prefix: Path | None = None,
        folder: Path | None = None,
    ) -> None:
        targets = [str(target or "") for target in (group, file, prefix, folder)]
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT, "sam3-janitor", *targets],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def close(self) -> None:
        """Do it now."""
        if self._process.returncode is None:
            self._process.communicate()
