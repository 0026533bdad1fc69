"""A folder of images as a training set."""

from sam3_triton.workflows.label.report import Summary
from sam3_triton.workflows.label.run import label_folder

__all__ = ["Summary", "label_folder"]
