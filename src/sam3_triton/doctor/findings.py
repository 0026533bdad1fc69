"""One line of the doctor's report, and the ways of asking that the checks share."""

import json
import subprocess
import sys
from dataclasses import dataclass
from typing import Any, Literal

Status = Literal["ok", "warning", "failed"]


@dataclass(frozen=True)
class Finding:
    name: str
    status: Status  # "failed" rules out whatever needs it; "warning" rules out nothing
    detail: str
    fix: str = ""


def ask(*command: str, timeout: float = 20) -> tuple[bool, str]:
    """Whether a program succeeds, with its output, or else the last line of its complaint."""
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
        )
    except OSError as error:
        return False, f"cannot run {command[0]}: {error.strerror}"
    except subprocess.TimeoutExpired:
        return False, f"{command[0]} gave no answer in {timeout:g} s"
    if done.returncode == 0:
        return True, done.stdout.strip()
    complaint = done.stderr.strip().rpartition("\n")[2]
    return False, complaint or f"it ended with status {done.returncode}"


def ask_python(code: str) -> Any:
    """The `answer` that this code sets, in a process of its own: a broken library may crash.

    Raises RuntimeError with the cause.
    """
    script = f"{code}\nimport json; print('\\n' + json.dumps(answer))"
    worked, text = ask(sys.executable, "-P", "-c", script, timeout=180)
    if not worked:
        raise RuntimeError(text)
    return json.loads(text.rpartition("\n")[2])
