"""What the models that take requests have in common: reading them, and reaching the stages."""

from collections.abc import Callable, Mapping
from typing import Any

from sam3_triton.errors import ServerUnavailable
from sam3_triton.protocol import compact, plain
from sam3_triton.runners import Runner, bls
from sam3_triton.runners.base import settle
from sam3_triton.runners.published import adapt
from sam3_triton.server.models import instance
from sam3_triton.server.models.metrics import Metrics
from sam3_triton.server.models.replies import Arrival, Replies
from sam3_triton.server.shared.settings import Supervision


class Reception:
    def __init__(self, arguments: Mapping[str, str]) -> None:
        """`arguments` are those of the model's `initialize`."""
        self.settings, self.device = instance.set_up(arguments)
        self.supervision, self.metrics = Supervision.from_environment(), Metrics()
        self.replies = Replies(self.metrics, self.supervision)

    def runner(self, in_process: Callable[[], Runner]) -> Runner:
        deployment, stages = self.settings.deployment, self.settings.stages
        if not stages:
            return in_process()
        runner = bls.BlsRunner(
            stages, deployment.spec, self.device, self.metrics.received, self.replies.calling
        )
        # A Python stage adapts published files itself.
        return adapt(runner, deployment) if deployment.runtime == "tensorrt" else runner

    def check_open(self) -> None:
        if self.replies.closed:
            raise ServerUnavailable("the server is shutting down")

    def read(self, request: Any, arrival: Arrival, task: str) -> None:
        """`task` is that of plain tensors which name none."""
        tensors = {tensor.name(): self._array(tensor) for tensor in request.inputs()}
        arrival.size = sum(x.nbytes for x in tensors.values() if not getattr(x, "is_cuda", False))
        if compact.INPUT.name in tensors:
            arrival.form = compact
            arrival.request = compact.decode_request(tensors, self.settings.limits)
        else:
            arrival.request = plain.decode_request(tensors, self.settings.limits, task)

    def _array(self, tensor: Any) -> Any:
        if tensor.is_cpu():
            return tensor.as_numpy()
        shared = bls.borrow([tensor])[tensor.name()]  # from CUDA shared memory, until we return
        if tensor.name() != "image":
            return shared.cpu().numpy()
        own = shared.to(self.device, copy=True)
        settle(self.device)
        return own
