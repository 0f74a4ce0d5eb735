"""A server's life: it binds, loads, serves until a signal comes, and drains."""

from __future__ import annotations

import os
import signal
import socket
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing

from mmproc.backends.base import Backend, Packer
from mmproc.errors import MissingDependencyError, OptionError, OptionWarning
from mmproc.server.options import Access, ServerOptions

try:
    import uvicorn

    from mmproc.server.gate import READING_SECONDS
    from mmproc.server.intake import Intake
    from mmproc.server.routes import create_app
except ModuleNotFoundError as error:
    raise MissingDependencyError(
        f"mmproc serve needs {error.name}, from mmproc's 'server' extra: pip install 'mmproc[server]'"
    ) from error


# On a CPU, oneDNN and torch each keep a kernel for every shape of step, 1,024 of them in over 600 MB.
_KERNEL_CACHE_SIZES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
_MOST_KERNELS = 128
_KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep a connection, so that they are first to close


def serve(
    load: Callable[[], tuple[Backend, Packer | None]], host: str, port: int, options: ServerOptions
) -> None:
    """Serve the back end that `load` gives, until SIGTERM or Ctrl-C and then the last request's end."""
    for name in _KERNEL_CACHE_SIZES:  # read when torch first computes
        os.environ.setdefault(name, str(_MOST_KERNELS))
    # In this order, a bad port shows at once.
    with _bound_socket(host, port, options.access) as listener, ExitStack() as stack:
        backend, packer = load()
        stack.callback(backend.close)
        intake = stack.enter_context(closing(Intake(backend, packer, options)))
        config = uvicorn.Config(
            create_app(backend, intake, options),
            lifespan="off",
            ws="none",
            log_level="warning",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=options.drain_seconds,
        )
        server = uvicorn.Server(config)
        for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises the signal again when it has drained
            signal.signal(number, server.handle_exit)
        warnings.simplefilter("ignore", OptionWarning)  # they are for a request's author, who cannot see them
        listener.listen()
        _announce(listener, options)
        server.run([listener])


def _bound_socket(host: str, port: int, access: Access) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        access.check_listening(str(address[0]))
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # or a response that nobody reads stays in memory for ever
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, READING_SECONDS * 1000)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise OptionError(f"cannot listen on {host}, port {port}: {error}") from None
    return listener


def _announce(listener: socket.socket, options: ServerOptions) -> None:
    host, port = listener.getsockname()[:2]
    host = f"[{host}]" if ":" in host else host
    print(f"serving {options.model_name} at http://{host}:{port}/v1", file=sys.stderr, flush=True)
