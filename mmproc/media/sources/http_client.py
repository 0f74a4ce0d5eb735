"""The process's HTTP clients: which proxy they use, and keeping their requests out of the logs."""

from __future__ import annotations

import atexit
import logging
import threading
from collections.abc import Hashable
from http.cookiejar import CookieJar, DefaultCookiePolicy
from ipaddress import ip_address, ip_network
from urllib.request import getproxies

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


def proxy_for(scheme: str, host: str, port: int) -> str | None:
    """The proxy's URL, or None to connect directly. An IPv6 `host` comes without its brackets.

    httpx can read the environment's variables itself, but it refuses every URL if `NO_PROXY` has an entry
    such as `[::1]` or `fd00::/8`, and it does not tell which URLs go through a proxy.
    """
    settings = getproxies()
    proxy = settings.get(scheme) or settings.get("all")
    exemptions = settings.get("no", "").lower().replace(",", " ").split()
    if not proxy or any(_exempts(entry.removeprefix(f"{scheme}://"), host, port) for entry in exemptions):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _exempts(entry: str, host: str, port: int) -> bool:
    """An entry is "*", a domain, an address or a network such as "10.0.0.0/8", and may end in a port."""
    if entry.count(":") == 1 or "]:" in entry:
        entry = entry.removesuffix(f":{port}")
    if entry in ("*", host):
        return True
    try:
        return ip_address(host) in ip_network(entry.strip("[]"), strict=False)
    except ValueError:  # one of the two is a name
        return host.endswith("." + entry.lstrip("*."))
