"""What a stream needs of its way to the model."""

from abc import ABC, abstractmethod

from sam3_triton.detections import Detections
from sam3_triton.request import TrackRequest

IN_FLIGHT = 2


class Channel(ABC):
    """Answers come in the order of the frames, and frame 1 starts the stream of that name."""

    depth = IN_FLIGHT  # how many frames may be sent before an answer is received

    @abstractmethod
    def send(self, name: int, request: TrackRequest) -> None:
        """A failure is kept for `receive`."""

    @abstractmethod
    def receive(self, timeout: float) -> Detections: ...

    @abstractmethod
    def hang_up(self) -> None:
        """Forget the answers that are owed. The next frame opens a new connection."""

    @abstractmethod
    def end(self, name: int) -> None:
        """Let the model free the stream, if it can be reached at once. No answer may be owed."""
