"""Objects in a video, frame by frame, with ids. Needs the `video` extra."""

from sam3_triton.workflows.video.plan import Sampling
from sam3_triton.workflows.video.run import TrackedFrame, annotate, track
from sam3_triton.workflows.video.summary import Doubt, VideoSummary

__all__ = ["Doubt", "Sampling", "TrackedFrame", "VideoSummary", "annotate", "track"]
