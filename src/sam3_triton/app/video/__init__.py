"""The video tab. Needs the `video` extra."""
