"""Caches of resized pixels: one inside the process, and a server that processes share.

Names load on first use, so that the server needs no NumPy and the in-process cache no ZeroMQ.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mmproc.cache.base import Cache, MemoryCache, Record, seal
    from mmproc.cache.client import CacheClient
    from mmproc.cache.endpoint import default_endpoint
    from mmproc.cache.spec import open_cache

__all__ = ["Cache", "CacheClient", "MemoryCache", "Record", "default_endpoint", "open_cache", "seal"]

_HOMES = {
    "Cache": "base",
    "CacheClient": "client",
    "MemoryCache": "base",
    "Record": "base",
    "default_endpoint": "endpoint",
    "open_cache": "spec",
    "seal": "base",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mmproc.cache' has no attribute {name!r}")
    return getattr(import_module(f"mmproc.cache.{_HOMES[name]}"), name)
