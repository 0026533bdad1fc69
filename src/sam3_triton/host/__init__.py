"""This machine: its cache, GPUs, compiler, ports, keys and child processes."""
