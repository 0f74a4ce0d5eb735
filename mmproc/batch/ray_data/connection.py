"""Connects this process to Ray for the length of a job, and keeps a Ray that it starts on this machine."""

from __future__ import annotations

import logging
import os
import pkgutil
import signal
import socket
import tempfile
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import ray

from mmproc.errors import BatchError

_LOG_LEVEL = "RAY_BACKEND_LOG_LEVEL"
# Ray's child processes read these: they then listen on loopback only, and report nothing.
_PRIVATE_ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


@contextmanager
def connected(address: bool | str) -> Iterator[None]:
    """Use the Ray that the caller has started, else join `address`, else start a private one."""
    if ray.is_initialized():
        if address is not True:
            raise BatchError(f"this process is already connected to Ray; pass ray=True, not {address!r}")
        yield
        return

    address = "local" if address is True else str(address)
    with ExitStack() as stack:
        # Else Ray's C++ side reports Ray Data's own way of starting actors as an error, on every run.
        stack.enter_context(_environment({_LOG_LEVEL: os.environ.get(_LOG_LEVEL, "fatal")}))
        if address == "local":
            stack.enter_context(_environment(_PRIVATE_ENVIRONMENT))
            stack.enter_context(_confined_to_this_machine())
        stack.callback(ray.shutdown)
        _connect(address)
        _silence_ray_data()
        yield


def _connect(address: str) -> None:
    try:
        if address == "local":
            _init(address, include_dashboard=False)
        else:
            _require_listener(address)
            _init(address)
    except (OSError, OverflowError, RuntimeError, ValueError) as error:
        raise BatchError(f"cannot connect to Ray ({address}): {error}") from None


def _require_listener(address: str) -> None:
    """Raise `OSError` if nothing listens at a `HOST:PORT`. Ray would keep trying it for many minutes."""
    host_and_port = address.rpartition("//")[2]
    host, _, port = host_and_port.rpartition(":")
    if port.isdigit():
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()


def _init(address: str, **options: Any) -> None:
    with _keeping_sigterm_handler(), _hiding_log_level_notice():
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)


def _silence_ray_data() -> None:
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # nothing else bounds restarts


@contextmanager
def _confined_to_this_machine() -> Iterator[None]:
    """While inside, a Ray that this process starts listens on loopback and asks no metadata service.

    No public switch does that, so here is every use of Ray's private names. A release without one is refused.
    """
    with ExitStack() as undo:
        try:
            # Ray read this from the environment when it was imported, and picks its address by it.
            _replace("ray._private.ray_constants", "ENABLE_RAY_CLUSTER", False, undo)
            # Even with the dashboard and usage reports off, Ray starts this process, and it asks the cloud
            # providers' metadata services where it runs.
            _replace("ray._private.node:Node", "start_api_server", _start_no_api_server, undo)
        except (AttributeError, ImportError) as error:
            raise BatchError(
                f"mmproc cannot keep Ray {ray.__version__} on loopback ({error}); "
                "install Ray 2.61, or start Ray yourself and give its address"
            ) from None
        yield


def _replace(owner_name: str, attribute: str, value: object, undo: ExitStack) -> None:
    owner = pkgutil.resolve_name(owner_name)
    original = getattr(owner, attribute)  # raises if it is gone, since setting it would then do nothing
    undo.callback(setattr, owner, attribute, original)
    setattr(owner, attribute, value)


def _start_no_api_server(node: Any, **_: object) -> None:
    node._webui_url = ""


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    previous = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in previous.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    """`ray.init` installs a handler that aborts the process, so a job could not stop cleanly."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def _hiding_log_level_notice() -> Iterator[None]:
    """Hold back standard error, to which Ray's C++ side writes too, and pass on all but that notice."""
    with tempfile.TemporaryFile() as held_back, open(os.dup(2), "wb") as stderr:
        try:
            os.dup2(held_back.fileno(), 2)
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            held_back.seek(0)
            stderr.writelines(line for line in held_back if _LOG_LEVEL.encode() not in line)
