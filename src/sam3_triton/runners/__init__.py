"""Ways to run the stages, behind one interface."""

from collections.abc import Sequence
from functools import partial

from sam3_triton.contract import TRACKING
from sam3_triton.deployment import Deployment
from sam3_triton.runners.base import Runner
from sam3_triton.runners.on_demand import OnDemand
from sam3_triton.runners.published import adapt


def open_runner(deployment: Deployment, stages: Sequence[str] = ()) -> Runner:
    """Load these stages in this process, on the current CUDA device.

    By default it has all of them, and loads the tracker's when they are first called.
    """
    if not stages:
        usual = [stage for stage in deployment.stages if stage not in TRACKING]
        load = partial(open_runner, deployment, TRACKING)
        return OnDemand(open_runner(deployment, usual), TRACKING, load)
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
