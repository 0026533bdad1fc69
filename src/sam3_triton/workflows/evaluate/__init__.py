"""Box and mask AP against a COCO or YOLO data set, through pycocotools."""

from sam3_triton.workflows.evaluate.run import evaluate_file, evaluate_model
from sam3_triton.workflows.evaluate.scores import Evaluation, Scores

__all__ = ["Evaluation", "Scores", "evaluate_file", "evaluate_model"]
