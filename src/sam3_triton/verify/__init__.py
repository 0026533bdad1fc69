"""Comparing a runtime or a server with the reference."""
