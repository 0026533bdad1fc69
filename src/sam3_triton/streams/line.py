"""Frames in flight: numbered, sent again after a fault, and replayed if the stream is lost."""

import logging
import secrets
import time
from collections import deque
from dataclasses import replace

from sam3_triton.attempts import Attempts
from sam3_triton.detections import Detections
from sam3_triton.errors import (
    InvalidInput,
    OutOfOrder,
    Overloaded,
    Sam3Error,
    ServerUnavailable,
    UnknownStream,
)
from sam3_triton.request import TrackRequest
from sam3_triton.streams.channel import Channel
from sam3_triton.streams.ledger import Ledger

log = logging.getLogger(__name__)


class Line:
    def __init__(
        self, channel: Channel, options: TrackRequest, timeout: float, retries: int
    ) -> None:
        self._channel, self._options, self._timeout, self._retries = (
            channel,
            options,
            timeout,
            retries,
        )
        self.ledger, self._name = Ledger(), _new_name()
        self._waiting: deque[TrackRequest] = deque()  # the caller's frames, not yet answered
        self._replays: deque[TrackRequest] = deque()  # these go first
        self._sent = self._answered = 0  # of those waiting; of the stream that has this name
        self._has_begun = self._has_worked = self._in_doubt = False

    def __len__(self) -> int:
        return len(self._waiting)

    def put(self, request: TrackRequest) -> None:
        if self._in_doubt:
            self._start_afresh()
        self._waiting.append(request)
        try:
            self._send()
        except BaseException as error:
            self._give_up(error)
            raise

    def take(self) -> Detections:
        """The oldest frame's answer. If that frame fails, none of those waiting is tracked."""
        # A stream that has worked waits for a server to come back, as one call would not.
        attempts = Attempts(
            self._timeout, None if self._has_worked and self._retries else self._retries
        )
        try:
            found = self._persist(attempts)
        except BaseException as error:
            self._give_up(error)
            raise
        self.ledger.note(self._waiting.popleft(), found)
        self._has_worked = True
        return found

    def close(self) -> None:
        if self._sent:
            self._hang_up()
        if self._has_begun:
            self._channel.end(self._name)
        self._hang_up()
        self._has_begun = False

    def _persist(self, attempts: Attempts) -> Detections:
        lost = 0
        while True:
            try:
                self._send()
                found = self._receive(attempts.time_left)
                if not self._replays:
                    return found
                self._replays.popleft()
            except ServerUnavailable as error:  # the server may still have the stream
                self._hang_up()
                time.sleep(attempts.pause_after(error))
                if isinstance(error, Overloaded):  # a balancer may send a new name elsewhere
                    self._start_afresh()
            except (UnknownStream, OutOfOrder) as error:
                if (lost := lost + 1) > 1:
                    time.sleep(attempts.pause_after(ServerUnavailable(str(error))))
                log.warning("The server has lost the stream: going on from its last masks.")
                self._start_afresh()

    def _send(self) -> None:
        depth = self._channel.depth if self._answered else 1  # the first frame may be refused
        for request in [*self._replays, *self._waiting][self._sent : depth]:
            request = replace(request, frame_number=self._answered + self._sent + 1)
            if request.frame_number == 1:
                prompts = self.ledger.with_prompts(request.prompts)
                request = replace(request, prompts=prompts, next_id=self.ledger.next_id)
            self._has_begun, self._sent = True, self._sent + 1
            self._channel.send(self._name, request)

    def _receive(self, timeout: float) -> Detections:
        self._sent -= 1
        found = self._channel.receive(timeout)
        self._answered += 1
        return found

    def _give_up(self, cause: BaseException) -> None:
        """A refused frame changes nothing. After any other fault, it may have been tracked."""
        self._waiting.clear()
        self._in_doubt = True
        if isinstance(cause, InvalidInput) and not self._replays:
            try:
                if self._sent:
                    self._receive(self._timeout)
                else:
                    self._in_doubt = False
            except Sam3Error as error:  # the frame behind it has come too soon
                self._in_doubt = not isinstance(error, InvalidInput)
        if self._in_doubt:
            self._hang_up()

    def _hang_up(self) -> None:
        self._channel.hang_up()
        self._sent = 0

    def _start_afresh(self) -> None:
        self._hang_up()
        self.close()
        self._name, self._answered, self._in_doubt = _new_name(), 0, False
        self._replays = deque(self.ledger.replay(self._options))


def _new_name() -> int:
    return secrets.randbits(52) + 1  # unguessable, and exact in any JSON
