"""The video tab. Only `clips` can be imported without the `video` extra."""
