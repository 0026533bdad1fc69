"""Masks as run lengths, spans and polygons."""
