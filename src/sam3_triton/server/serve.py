"""`sam3 serve`: check the machine, prepare the model, then supervise tritonserver."""

import logging
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from sam3_triton.deployment import Deployment, ModelOptions
from sam3_triton.errors import RuntimeFailed
from sam3_triton.host import keys, ports
from sam3_triton.host.gpus import Gpu, usable_gpus
from sam3_triton.host.janitor import Janitor
from sam3_triton.provision.materials import runtimes_for
from sam3_triton.provision.prepare import provision
from sam3_triton.server.http import Backend, create_api, create_metrics
from sam3_triton.server.http.api import Front
from sam3_triton.server.shared.installation import Installation
from sam3_triton.server.shared.options import HANG_TIMEOUTS, ServeOptions
from sam3_triton.server.supervisor import Supervisor, access, memory
from sam3_triton.server.supervisor.command import make_scratch, triton_command

log = logging.getLogger(__name__)


def serve(model: ModelOptions, options: ServeOptions) -> None:
    """Until SIGINT or SIGTERM. A second signal cuts the drain short. Call from the main thread."""
    started = time.monotonic()
    with ExitStack() as stack:
        signals = _Signals(stack)
        triton = Installation.find()
        cards = () if model.device == "cpu" else usable_gpus()
        model = choose_runtime(model, triton, len(cards))
        memory.check_shared_memory(None, options)
        access.check_tls(options)
        listeners = {
            flag: stack.enter_context(ports.listen(options.host, port, flag))
            for flag, port in options.ports.items()
        }
        if not options.api_key and not ports.is_loopback(listeners["--http-port"]):
            log.warning(
                "Warning: listening on %s with no API key, so anyone who can reach it can use it. "
                "Set %s.",
                *(options.host, keys.API_KEY_VARIABLE),
            )
        listeners["--grpc-port"].close()  # it is free: Triton will take it

        folder = make_scratch()
        key_file = keys.admin_key_file(options.grpc_port)
        stack.callback(Janitor(file=key_file, folder=folder).close)
        admin_key = access.new_admin_key(key_file)
        supervisor = Supervisor(options, folder, admin_key)
        stack.callback(supervisor.stop)
        http_port, metrics_port = ports.free_ports(2, besides=options.ports.values())
        backend = Backend(
            triton_http=f"http://{ports.LOOPBACK}:{http_port}",
            triton_metrics=f"http://{ports.LOOPBACK}:{metrics_port}",
            limits=options.limits,
            api_key=options.api_key,
            max_queue=options.max_queue,
            is_ready=lambda: supervisor.ready,
            is_live=lambda: supervisor.live,
            extra_metrics=supervisor.metrics,
            tickets=supervisor.tickets,
        )
        # Up before the model, so that probes are answered during a long first build.
        tls = {"ssl_certfile": options.tls_cert, "ssl_keyfile": options.tls_key}
        api = Front(create_api(backend), listeners["--http-port"].dup(), **tls)
        stack.callback(api.stop)
        stack.callback(Front(create_metrics(backend), listeners["--metrics-port"].dup()).stop)
        for listener in listeners.values():
            listener.close()

        def run(deployment: Deployment) -> None:
            memory.check_shared_memory(deployment, options)
            private, gpus = (http_port, metrics_port), serving_gpus(deployment, cards)
            command = triton_command(triton, deployment, options, gpus, private, admin_key, folder)
            with signals.patiently():
                supervisor.run(
                    command,
                    options.hang_timeout or HANG_TIMEOUTS[deployment.device],
                    stopping=lambda: signals.count > 0,
                    on_ready=lambda: _announce(deployment, options, len(gpus), started),
                )

        provision(model, run)

        log.info("Stopping, once the requests in flight are answered.")
        deadline = time.monotonic() + options.drain_timeout
        api.stop()
        while api.running and signals.count < 2 and time.monotonic() < deadline:
            time.sleep(0.02)
        supervisor.drain(lambda: signals.count > 1, deadline)


def choose_runtime(model: ModelOptions, triton: Installation, gpus: int) -> ModelOptions:
    if model.runtime == "tensorrt":
        triton.require_tensorrt()
    if model.runtime != "auto":
        return model
    if triton.has_tensorrt and gpus and model.precision != "fp8":
        return replace(model, runtime="tensorrt")
    others = [runtime for runtime in runtimes_for(model.checkpoint) if runtime != "tensorrt"]
    if not others:
        triton.require_tensorrt()
    return replace(model, runtime=others[0] if others else "tensorrt")


def serving_gpus(deployment: Deployment, cards: Sequence[Gpu]) -> list[int]:
    """The indexes of those that can run it. A plan fits only the type that it was built on."""
    if deployment.device == "cpu":
        return []
    kept = []
    for index, card in enumerate(cards):
        if deployment.runtime == "tensorrt" and str(card) != str(cards[0]):
            log.warning("Leaving the %s out: the plans are for the %s.", card, cards[0])
        else:
            kept.append(index)
    return kept


class _Signals:
    def __init__(self, stack: ExitStack) -> None:
        self.count = 0
        self._patient = False  # until there is something to drain, leave at once
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                stack.callback(signal.signal, number, signal.signal(number, self._receive))

    @contextmanager
    def patiently(self) -> Iterator[None]:
        """From here on, unless the block fails."""
        self._patient = True
        try:
            yield
        except RuntimeFailed:
            if self.count:
                raise SystemExit(0) from None
            self._patient = False
            raise

    def _receive(self, *_: Any) -> None:
        self.count += 1
        if not self._patient:
            raise SystemExit(0)


def _announce(deployment: Deployment, options: ServeOptions, gpus: int, started: float) -> None:
    seconds = time.monotonic() - started
    where = "the CPU" if deployment.device == "cpu" else f"{gpus} GPU{'s' * (gpus > 1)}"
    secure = "s" if options.tls_cert else ""
    grpc, http, metrics = (ports.join(options.host, port) for port in options.ports.values())
    print(
        f"Ready in {seconds:.1f} s: {deployment.spec.name} at {deployment.spec.image_size} px, "
        f"{deployment.runtime}{' (split)' * options.split}, {deployment.precision}, on {where}\n"
        f"  gRPC     {'grpcs://' * bool(secure)}{grpc}\n"
        f"  HTTP     http{secure}://{http}  (try /docs)\n"
        f"  Metrics  http://{metrics}/metrics",
        flush=True,
    )
