"""The process's HTTP clients, and keeping their requests out of the logs."""

from __future__ import annotations

import atexit
import logging
import threading
from collections.abc import Hashable
from http.cookiejar import CookieJar, DefaultCookiePolicy

import httpx

from mmproc.errors import MissingDependencyError, SourceError
from mmproc.forks import after_fork
from mmproc.media.sources.transfer import THREAD_NAME

# These log whole URLs and Location headers, with any password or signature in them. httpcore does not
# promise its loggers' names; tests/media/test_download.py fails if a secret reaches any log.
_LOGGERS = ("httpx", "httpcore.http11", "httpcore.proxy", "httpcore.socks")

_clients: dict[Hashable, httpx.Client] = {}


def _forget_clients() -> None:
    _clients.clear()


after_fork(_forget_clients)  # a child must not share its parent's sockets


def shared_client(proxy: str | None = None, *, pooled: bool = True) -> httpx.Client:
    """A client that keeps no cookies and, if `pooled`, keeps its connections. Any thread may use it."""
    key = proxy, pooled
    client = _clients.get(key)
    if client is None:
        no_cookies = CookieJar(DefaultCookiePolicy(allowed_domains=[]))
        client = _clients.setdefault(
            key, httpx.Client(cookies=no_cookies, transport=_transport(proxy, pooled))
        )
        atexit.register(client.close)
    return client


def _transport(proxy: str | None, pooled: bool) -> httpx.HTTPTransport:
    pool = httpx.Limits(max_connections=None, max_keepalive_connections=64 if pooled else 0)
    try:
        return httpx.HTTPTransport(proxy=proxy, limits=pool)
    except ImportError:
        raise MissingDependencyError("a SOCKS proxy needs socksio: pip install 'httpx[socks]'") from None
    except (httpx.InvalidURL, ValueError):
        raise SourceError(
            "the proxy that the environment names is not an http, https or socks5 URL"
        ) from None


def _may_log(_: logging.LogRecord) -> bool:
    """The program's own requests are still logged."""
    return threading.current_thread().name != THREAD_NAME


for _name in _LOGGERS:
    logging.getLogger(_name).addFilter(_may_log)
