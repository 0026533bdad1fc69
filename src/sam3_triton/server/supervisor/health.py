"""Telling a working pipeline, however busy, from a dead, hung or broken one."""

import io
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
from PIL import Image

from sam3_triton.client.http import HttpTransport
from sam3_triton.client.transport import Address
from sam3_triton.contract import PIPELINE
from sam3_triton.errors import InvalidInput, Overloaded, Sam3Error
from sam3_triton.host.failures import ending
from sam3_triton.host.ports import LOOPBACK
from sam3_triton.protocol import compact
from sam3_triton.request import DetectRequest
from sam3_triton.server.shared.pulse import Pulse, read_pulses
from sam3_triton.server.shared.settings import PROBE_ID
from sam3_triton.server.supervisor.process import TritonProcess

QUIET_SECONDS = 10.0  # without a success, before we ask for one ourselves
ASLEEP_SECONDS = 10.0  # with work to do and none being done
STOPPED_SECONDS = 5.0
FAILED_PROBES = 3
_LAST_WORDS_SECONDS = 10.0  # for Triton to say why a model that died did not load
_RETRY_SECONDS = 2.0
_WARM_UP_SECONDS = 900.0
_BUSY_SHARE = 0.03  # of one core


class Probe:
    """A real inference, on a thread of its own."""

    def __init__(self, transport: HttpTransport, masks: bool = True) -> None:
        self.error: Exception | None = None
        self.seconds: float | None = None  # set when it has finished
        self._transport, self._masks = transport, masks
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        started = time.monotonic()
        picture = io.BytesIO()
        Image.new("RGB", (16, 16), "grey").save(picture, "JPEG")
        request = DetectRequest.of(picture.getvalue(), "object", masks=self._masks, use_cache=False)
        try:
            call = self._transport.ask(compact.encode_request(request), PROBE_ID)
            self._transport.run(call, 1e6)
        except Exception as error:
            self.error = error
        self.seconds = time.monotonic() - started


class Health:
    """Call `check` a few times a second. Times are summed from those calls, so that a
    machine that was suspended does not wake up to find its server hung."""

    def __init__(
        self,
        triton: TritonProcess,
        folder: Path,
        http_port: int,
        api_key: str | None,
        hang_timeout: float,
        masks: bool = True,
    ) -> None:
        self.ready = False
        self.has_worked = False
        self._triton, self._folder, self._hang_timeout = triton, folder, hang_timeout
        address = Address.parse(f"http://{LOOPBACK}:{http_port}")
        self._transport = HttpTransport(address, api_key=api_key)
        self._masks = masks  # whether the model has them to give
        self._stubs: list[psutil.Process] = []
        self._probe: Probe | None = None
        self._probed_at = self._next_probe = 0.0
        self._failed_probes = 0
        self._checked_at = time.monotonic()
        self._stopped_for = self._dead_for = 0.0
        self._stalls: dict[int, _Stall] = {}

    def check(self) -> str | None:
        """What is wrong, if only a restart can mend it."""
        now = time.monotonic()
        elapsed, self._checked_at = min(now - self._checked_at, 1.0), now
        fault = self._find_fault(now, elapsed)
        self.ready = self.has_worked and not fault and not self._failed_probes
        return fault

    def close(self) -> None:
        self._transport.close()

    def _find_fault(self, now: float, elapsed: float) -> str | None:
        if (code := self._triton.exit_code) is not None:
            return f"tritonserver ended with {ending(code)}"
        if not self._stubs:
            if not self._has_loaded():
                return self._find_failed_load(elapsed)
            self._stubs = self._triton.stubs()
        try:
            states = {stub.status() for stub in self._stubs}
            cpu = sum(sum(stub.cpu_times()[:2]) for stub in self._stubs)
        except psutil.Error:
            states, cpu = {psutil.STATUS_ZOMBIE}, 0.0
        if psutil.STATUS_ZOMBIE in states:
            return "a Python model's process died"
        self._stopped_for = self._stopped_for + elapsed if psutil.STATUS_STOPPED in states else 0
        if self._stopped_for > STOPPED_SECONDS:
            return "a Python model's process is stopped"
        pulses = read_pulses(self._folder)
        return self._probe_if_quiet(now, pulses) or self._find_hang(pulses, cpu, elapsed)

    def _find_failed_load(self, elapsed: float) -> str | None:
        """Triton waits for ever for a stub that ends before it has answered."""
        with suppress(psutil.Error):
            dead = any(stub.status() == psutil.STATUS_ZOMBIE for stub in self._triton.stubs())
            self._dead_for = self._dead_for + elapsed if dead else 0.0
        if self._dead_for > _LAST_WORDS_SECONDS:
            return "a Python model's process ended while it was loading; the log may say why"
        return None

    def _has_loaded(self) -> bool:
        try:
            return self._transport.run(self._transport.ready(PIPELINE), 1)
        except Sam3Error:
            return False

    def _probe_if_quiet(self, now: float, pulses: dict[int, Pulse]) -> str | None:
        if (probe := self._probe) is None:
            # Real answers are proof enough, and a probe would only delay them.
            newest = max((pulse.succeeded_at for pulse in pulses.values()), default=0.0)
            idle = not any(pulse.in_flight for pulse in pulses.values())
            quiet = idle and now > max(newest + QUIET_SECONDS, self._next_probe)
            failing = any(pulse.failures for pulse in pulses.values())
            doubtful = failing or self._failed_probes or not self.has_worked
            if quiet or (doubtful and now > self._probed_at + _RETRY_SECONDS):
                self._probe = Probe(self._transport, self._masks)
        elif probe.seconds is not None:
            self._probe, self._probed_at = None, now
            # A slow model, as on a CPU, is asked less often. The first answer includes warm-up.
            self._next_probe = now + 20 * probe.seconds * self.has_worked
            if probe.error is None or isinstance(probe.error, InvalidInput):  # under tiny limits
                self.has_worked, self._failed_probes = True, 0
            elif not isinstance(probe.error, Overloaded):
                self._failed_probes += 1
                if self._failed_probes >= FAILED_PROBES:
                    return f"a test inference keeps failing: {probe.error}"
        if any(pulse.failures >= 100 for pulse in pulses.values()) and len(pulses) > 1:
            return "one GPU's instance fails every request"  # probes may all reach the others
        return None

    def _find_hang(self, pulses: dict[int, Pulse], cpu: float, elapsed: float) -> str | None:
        marks: dict[int, object] = {
            pid: pulse.moved_at for pid, pulse in pulses.items() if pulse.in_flight
        }
        if self._probe and not marks:  # it has reached no instance
            marks[0] = (self._probe, tuple(pulses.values()))
        self._stalls = {
            key: stall if (stall := self._stalls.get(key)) and stall.mark == mark else _Stall(mark)
            for key, mark in marks.items()
        }
        for pid, stall in self._stalls.items():
            # Plans run inside tritonserver, on the GPU, while every stub sleeps.
            stall.advance(elapsed, cpu, waiting=bool(pulses.get(pid, Pulse()).calling))
            if not self.has_worked:  # the first answer may wait for a compiler
                if stall.seconds > max(self._hang_timeout, _WARM_UP_SECONDS):
                    return f"the pipeline has not warmed up in {stall.seconds:.0f} s"
            elif stall.asleep > ASLEEP_SECONDS:
                return f"the pipeline has had work for {stall.asleep:.0f} s and done none"
            elif stall.seconds > self._hang_timeout:
                return f"the pipeline has not answered for {stall.seconds:.0f} s (--hang-timeout)"
        return None


class _Stall:
    """A wait for an answer, for as long as `mark` stays the same."""

    def __init__(self, mark: object) -> None:
        self.mark = mark
        self.seconds = 0.0
        self.asleep = 0.0  # since the models last used the CPU in earnest
        self._cpu = -1e9

    def advance(self, elapsed: float, cpu: float, waiting: bool) -> None:
        self.seconds += elapsed
        self.asleep += elapsed
        if waiting or cpu - self._cpu > _BUSY_SHARE * ASLEEP_SECONDS:
            self._cpu, self.asleep = cpu, 0.0
