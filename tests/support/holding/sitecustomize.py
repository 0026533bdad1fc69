"""Runs when `sam3 serve` starts with this folder on its path. Triton's stub would not run it."""

import sys

if "serve" in sys.orig_argv:
    from sam3_triton.server import repository

    repository._MODEL += "import held_requests\n"
