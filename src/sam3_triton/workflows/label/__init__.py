"""A folder of images as a training set."""

from sam3_triton.workflows.label.run import label_folder
from sam3_triton.workflows.label.summary import Summary

__all__ = ["Summary", "label_folder"]
