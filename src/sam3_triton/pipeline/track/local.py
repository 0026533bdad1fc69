"""A stream's frames on their way to a pipeline in this process."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from sam3_triton.detections import Detections, unpacked
from sam3_triton.errors import Sam3Error
from sam3_triton.pipeline.track.streams import Place, Streams
from sam3_triton.request import TrackRequest
from sam3_triton.streams.channel import IN_FLIGHT, Channel


class LocalChannel(Channel):
    def __init__(self, streams: Streams, run: Callable[[TrackRequest, Place], Detections]) -> None:
        self._streams, self._run = streams, run
        self._threads = ThreadPoolExecutor(IN_FLIGHT, "sam3-frame")
        self._owed: deque[Future[Detections]] = deque()

    def send(self, name: int, request: TrackRequest) -> None:
        try:
            place = self._streams.admit(name, request, starts=request.frame_number == 1)
            self._owed.append(self._threads.submit(self._run, request, place))
        except Sam3Error as error:
            self._owed.append(Future())
            self._owed[-1].set_exception(error)

    def receive(self, timeout: float) -> Detections:
        return unpacked(self._owed.popleft().result())

    def hang_up(self) -> None:
        self._owed.clear()

    def end(self, name: int) -> None:
        self._streams.close(name)
