"""With this folder on its path, every Python knows the toy task."""

import sys

import toy_contract  # noqa: F401

if "serve" in sys.orig_argv:  # Triton's stub would not run this file
    from sam3_triton.server import repository

    repository._PATH += "import toy_contract\n"
