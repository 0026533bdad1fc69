"""Keeping tritonserver running, and draining it at the end."""

import logging
import shutil
import signal
import time
from collections.abc import Callable
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Gauge, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector, mark_process_dead

from sam3_triton.errors import OutOfMemory
from sam3_triton.host.failures import failure
from sam3_triton.server.shared import pulse
from sam3_triton.server.shared.options import ServeOptions
from sam3_triton.server.shared.pulse import waiting_requests
from sam3_triton.server.shared.settings import Supervision
from sam3_triton.server.supervisor.command import Command
from sam3_triton.server.supervisor.health import Health
from sam3_triton.server.supervisor.process import TritonProcess
from sam3_triton.server.supervisor.sweep import sweep_regions

log = logging.getLogger(__name__)
_STEADY_SECONDS = 60  # after so long, a fault counts as the first again
_LONGEST_PAUSE = 30
_FLUSH_SECONDS = 2
_FAILED_STARTS = 5  # in a row, after which we tell the orchestrator that we are not live


class Supervisor:
    def __init__(self, options: ServeOptions, folder: Path, admin_key: str) -> None:
        self.ready = False
        self.live = True
        self._options, self._admin_key = options, admin_key
        self._secret = [key for key in (options.api_key, admin_key) if key and len(key) >= 8]
        self._pulses, self._metrics = folder / "pulses", folder / "metrics"
        self.tickets = folder / "tickets"
        self._metrics.mkdir()
        self.tickets.mkdir()
        self._triton: TritonProcess | None = None
        self._metrics_port = 0
        self._registry = registry = CollectorRegistry()
        MultiProcessCollector(registry, str(self._metrics))
        self._restarts = Counter("sam3_restarts", "Restarts of tritonserver", registry=registry)
        ready = Gauge("sam3_ready", "Whether an inference recently worked", registry=registry)
        ready.set_function(lambda: self.ready)

    def metrics(self) -> str:
        return generate_latest(self._registry).decode()

    def run(
        self,
        command: Command,
        hang_timeout: float,
        stopping: Callable[[], bool],
        on_ready: Callable[[], None],
    ) -> None:
        """Until `stopping`. Raises if the first start fails, since the next would too."""
        faults, failed_starts, announced = 0, 0, False
        while not stopping():
            triton = self._start(command)
            health = Health(
                triton,
                self._pulses,
                command.http_port,
                self._options.api_key,
                hang_timeout,
                command.masks,
            )
            ready_at = None
            while not (fault := health.check()) and not stopping():
                if health.ready and ready_at is None:
                    ready_at, failed_starts, self.live = time.monotonic(), 0, True
                    log.info("Ready again.") if announced else on_ready()
                    announced = True
                self.ready = health.ready
                if self.ready:
                    sweep_regions(self._options.grpc_port, command.http_port, self._admin_key)
                time.sleep(0.05 if ready_at is None else 0.25)
            self.ready = False
            if fault is None:
                break
            killed = triton.exit_code == -signal.SIGKILL  # as the kernel does for want of memory
            self.stop()
            health.close()
            if not announced:
                message = f"the server did not start: {triton.first_error or fault}"
                raise OutOfMemory(message) if killed else failure(message)
            failed_starts += ready_at is None
            self.live = failed_starts < _FAILED_STARTS
            steady = ready_at is not None and time.monotonic() - ready_at > _STEADY_SECONDS
            faults = 1 if steady else faults + 1
            pause = min(0.5 * 2 ** min(faults - 1, 10), _LONGEST_PAUSE)
            log.error("Not ready: %s. Restarting in %g s.", fault, pause)
            self._restarts.inc()
            _wait_until(stopping, time.monotonic() + pause)

    def drain(self, give_up: Callable[[], bool], deadline: float) -> None:
        """Answer what has arrived, and refuse what comes later.

        SIGTERM alone would lose answers: Triton does not count those that workers still owe,
        and refuses their calls to the stages.
        """
        if (triton := self._triton) is None:
            return

        def total(field: str) -> int:
            return sum(getattr(each, field) for each in pulse.read_pulses(self._pulses).values())

        def wait_until(done: Callable[[], bool]) -> None:
            _wait_until(lambda: done() or give_up() or triton.exit_code is not None, deadline)

        # A batch on its way from the queue to an instance is in neither count.
        owed = waiting_requests(self._metrics_port)
        time.sleep(0.05)
        owed += total("received")
        wait_until(lambda: total("received") >= owed or not waiting_requests(self._metrics_port))
        time.sleep(0.05)
        pulse.close_instances(self._pulses)
        wait_until(lambda: not total("in_flight"))
        if unanswered := total("in_flight"):
            log.warning("Stopping with %d requests unanswered.", unanswered)
        # Unloading takes Triton seconds. It only needs time to put the last answers on the wire.
        last = max((each.moved_at for each in pulse.read_pulses(self._pulses).values()), default=0)
        triton.ask_to_stop()
        _wait_until(lambda: give_up() or triton.exit_code is not None, last + _FLUSH_SECONDS)

    def stop(self) -> None:
        if self._triton:
            self._triton.stop()
            self._triton = None
            for pid in pulse.read_pulses(self._pulses):
                mark_process_dead(pid, str(self._metrics))

    def _start(self, command: Command) -> TritonProcess:
        shutil.rmtree(self._pulses, ignore_errors=True)
        self._pulses.mkdir(parents=True)
        self._metrics_port = command.metrics_port
        options = self._options
        supervision = Supervision(
            str(self._pulses),
            str(self.tickets),
            command.metrics_port,
            options.max_queue,
            options.log_requests,
        )
        environment = supervision.to_environment()
        environment["PROMETHEUS_MULTIPROC_DIR"] = str(self._metrics)
        self._triton = TritonProcess(command, environment, self._secret)
        return self._triton


def _wait_until(done: Callable[[], bool], deadline: float) -> None:
    while not done() and time.monotonic() < deadline:
        time.sleep(0.02)
