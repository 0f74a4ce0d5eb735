"""Surviving a fork, as in a data loader's workers.

A forked child has only the thread that forked, and shares its parent's sockets and file positions. So state
that holds a lock, a socket or an open file is renewed in the child, through `after_fork`.
"""

from __future__ import annotations

import operator
import os
import threading
import weakref
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

Hook = Callable[[], None]

_hooks: dict[object, tuple[weakref.ref[Any], Callable[[Any], None]]] = {}  # in the order of their making


def after_fork(hook: Hook) -> None:
    """Call `hook`, a method or a module's function, in each forked child. Its object is not kept alive."""
    # Not `WeakMethod`, which prints a traceback if an object and its class die together, as they may at exit.
    owner, call = (hook.__self__, hook.__func__) if isinstance(hook, MethodType) else (hook, operator.call)
    key = object()
    _hooks[key] = weakref.ref(owner, partial(_hooks.pop, key)), call


class ForkSafeLock:
    """A re-entrant lock for state that a child cannot renew, such as a C library's. A fork waits for it.

    Make these only at module level: the waiting cannot be called off.
    """

    def __init__(self) -> None:
        self._renew()
        after_fork(self._renew)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self.__enter__, after_in_parent=self.__exit__)

    def _renew(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


def _run_hooks() -> None:
    for reference, call in _hooks.copy().values():
        if (owner := reference()) is not None:
            call(owner)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_run_hooks)
