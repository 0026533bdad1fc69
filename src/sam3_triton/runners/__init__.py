"""Ways to run the stages, behind one interface."""

from collections.abc import Sequence

from sam3_triton.deployment import Deployment
from sam3_triton.runners.base import Runner
from sam3_triton.runners.published import adapt


def open_runner(deployment: Deployment, stages: Sequence[str] = ()) -> Runner:
    """Load these stages, by default all, in this process and on the current CUDA device."""
    stages = stages or deployment.stages
    if deployment.runtime == "onnx":
        from sam3_triton.runners.onnx import OnnxRunner

        return adapt(OnnxRunner(deployment, stages), deployment)
    if deployment.runtime == "tensorrt":
        from sam3_triton.runners.tensorrt import TensorRTRunner

        return adapt(TensorRTRunner(deployment, stages), deployment)
    if deployment.device == "cuda":
        from sam3_triton.runners.tuned import TunedRunner

        return TunedRunner(deployment, stages)
    from sam3_triton.runners.pytorch import TorchRunner

    return TorchRunner(deployment, stages)


__all__ = ["Runner", "open_runner"]
