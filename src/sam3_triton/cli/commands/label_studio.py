"""`sam3 label-studio`."""

import logging
import os
import signal
from contextlib import ExitStack, closing, suppress
from ipaddress import ip_address
from typing import Annotated

from typer import Option

from sam3_triton.cli import labelling, options
from sam3_triton.errors import Sam3Error
from sam3_triton.host import ports
from sam3_triton.limits import Limits
from sam3_triton.prompts import check_conf

log = logging.getLogger(__name__)


def label_studio(
    host: Annotated[str, Option(help="0.0.0.0 lets other machines in.")] = ports.LOOPBACK,
    port: Annotated[int, Option(min=0, max=65535, help="0 is any free port.")] = 9090,
    hosts: Annotated[
        list[str] | None,
        Option(
            "--allow-host",
            envvar="SAM3_ALLOW_HOSTS",
            metavar="HOST[:PORT]",
            help="Also fetch tasks' images from here. Repeat for more.",
        ),
    ] = None,
    classes: labelling.ClassesFile = None,
    conf: options.Conf = 0.5,
    one_label: options.OneLabel = False,
    max_bytes: options.MaxBytes = Limits.max_bytes,
    model: options.Model = options.Model(),
) -> None:
    """Be Label Studio's ML back end: pre-label its tasks, and turn clicks into masks.

    It reads their images from LABEL_STUDIO_URL, with the token in LABEL_STUDIO_API_KEY.
    """
    from sam3_triton.annotation.label_studio.backend import MlBackend
    from sam3_triton.annotation.label_studio.files import URL_VARIABLE, Files
    from sam3_triton.annotation.label_studio.tokens import KEY_VARIABLE
    from sam3_triton.annotation.label_studio.web import PASSWORD_VARIABLE, Server

    url, key, password = (
        os.environ.get(name, "").strip() for name in (URL_VARIABLE, KEY_VARIABLE, PASSWORD_VARIABLE)
    )
    check_conf(conf)
    known, limits = labelling.read_classes(classes, None, None), Limits(max_bytes)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        files = stack.enter_context(closing(Files(url, key, hosts or (), max_bytes)))
        listener = stack.enter_context(ports.listen(host.strip("[]"), port, "--port"))
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGTERM, previous)
        backend = MlBackend(stack.enter_context(model.open(limits)), files, known, conf, one_label)
        try:
            files.check_token()
        except Sam3Error as error:
            log.warning(f"Warning: {error}")
        host, port = listener.getsockname()[:2]
        if not (password or ports.is_loopback(listener)):
            log.warning(
                f"Whoever can reach port {port} can use the model, and get the outlines in "
                f"Label Studio's images. {PASSWORD_VARIABLE} sets a password."
            )
        address = ports.join("localhost" if ip_address(host).is_unspecified else host, port)
        log.info(
            f"The back end is at http://{address}. Label Studio takes a local or private address "
            "only if it runs with ML_BLOCK_LOCAL_IP=false."
        )
        Server(backend, listener, password).serve_forever()
