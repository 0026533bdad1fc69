"""The C compiler, with which triton-lang builds a small launcher for each GPU kernel."""

import os
import shutil
import subprocess
import sysconfig


def compiler_fault() -> str:
    """Why it cannot build one, or nothing. Imports no torch."""
    names = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    if (program := next(filter(None, map(shutil.which, names)), None)) is None:
        return f"there is no C compiler ({' or '.join(names)})"
    command = [program, "-fsyntax-only", "-xc", f"-I{sysconfig.get_path('include')}", "-"]
    done = subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True)
    if not done.returncode:
        return ""
    said = done.stderr.decode(errors="replace").strip().partition("\n")[0]
    return f"{program} cannot compile Python.h ({said or f'exit status {done.returncode}'})"
