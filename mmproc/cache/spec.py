"""What the processor's `cache=` option stands for."""

from __future__ import annotations

from mmproc.cache.base import Cache, MemoryCache
from mmproc.errors import OptionError


def open_cache(spec: Cache | str | bool | None) -> Cache | None:
    """None or True: a new in-process cache. False: none. An endpoint: a client of that server."""
    if spec is None or spec is True:
        return MemoryCache()
    if spec is False:
        return None
    if isinstance(spec, Cache):
        return spec
    if isinstance(spec, str):
        from mmproc.cache.client import CacheClient

        return CacheClient(spec)
    raise OptionError(
        f"cache must be True, False, an endpoint such as 'ipc:///path/to/socket', or a Cache; got {spec!r}"
    )
