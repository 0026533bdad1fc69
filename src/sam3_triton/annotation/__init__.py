"""SAM 3 inside the annotation tools that people host."""
