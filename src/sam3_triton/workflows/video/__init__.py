"""Objects in a video, frame by frame, with ids. Needs the `video` extra."""

from sam3_triton.workflows.video.run import Sampling, TrackedFrame, VideoSummary, annotate, track

__all__ = ["Sampling", "TrackedFrame", "VideoSummary", "annotate", "track"]
