"""What the operator of a server decides: its bounds, and who may use it."""

from __future__ import annotations

import hmac
import ipaddress
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from mmproc import checks
from mmproc.errors import OptionError
from mmproc.limits import Limits
from mmproc.processing.request import POLICIES

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+")
_HOST = re.compile(r"(\[[^\]]+\]|[\w.-]+)(:\d*)?")

_LIMITS = Limits(max_download_bytes=1 << 30, max_decoded_bytes=1 << 30, max_decode_seconds=120)


@dataclass(frozen=True)
class ServerOptions:
    """A server's checked options. The errors name the flags of `mmproc serve`."""

    model_name: str
    """What requests call the model."""
    access: Access
    shared_uuids: bool
    max_body_bytes: int
    max_requests: int
    drain_seconds: int
    overflow: str
    chat_template_kwargs: Mapping[str, Any]
    workers: int = 2
    queue_bytes: int = 512 << 20
    """For the requests' sources, and as much again for their pixels."""
    worker_bytes: int = 1 << 30
    """What reading one request's media may take, beside its pixels."""

    def __post_init__(self) -> None:
        checks.count("--max-body-bytes", self.max_body_bytes)
        checks.count("--max-requests", self.max_requests)
        checks.count("--drain-seconds", self.drain_seconds)
        checks.count("--workers", self.workers)
        checks.count("--queue-size", self.queue_bytes, most=math.inf)
        checks.count("--worker-memory", self.worker_bytes, most=math.inf)
        checks.choice("--overflow", self.overflow, POLICIES)


def server_limits(given: Limits | None) -> Limits:
    """The limits that the operator has changed, over defaults that suit requests from strangers."""
    usual = asdict(Limits())
    changed = {name: value for name, value in asdict(given or Limits()).items() if value != usual[name]}
    return replace(_LIMITS, **changed)


@dataclass(frozen=True)
class Access:
    """Who may use a server. With no key, being on this machine is the only proof, and a browser is there too.

    Any web page can have a browser post to loopback, which the `Origin` header gives away. It can also point
    its own name at loopback, and then read the answers too, which the `Host` header gives away.
    """

    api_key: str | None = field(default=None, repr=False)
    wants_no_key: bool = False
    origins: Sequence[str] = ()
    """Of the web pages that may call it."""
    hosts: Sequence[str] = ()
    """Its names, beside `localhost`."""

    def __post_init__(self) -> None:
        if self.api_key is not None and not self.api_key.strip():
            raise OptionError("--api-key is empty")
        if self.api_key is not None and self.wants_no_key:
            raise OptionError("give a key (--api-key or MMPROC_API_KEY) or --no-api-key, not both")
        for origin in self.origins:
            if not _ORIGIN.fullmatch(_plain_origin(origin)):
                raise OptionError(f"--allow-origin takes one such as http://localhost:3000, not {origin!r}")
        for host in self.hosts:
            if not _host_name(host):
                raise OptionError(f"--allow-host takes a name such as models.example.com, not {host!r}")
        object.__setattr__(self, "origins", tuple(map(_plain_origin, self.origins)))
        object.__setattr__(self, "hosts", tuple(map(_host_name, self.hosts)))

    def check_listening(self, address: str) -> None:
        if self.api_key is None and not self.wants_no_key and not ipaddress.ip_address(address).is_loopback:
            raise OptionError(
                f"anyone who can reach {address} could use the server; "
                "set a key with MMPROC_API_KEY or --api-key, or give --no-api-key"
            )

    def allows_key(self, authorization: str) -> bool:
        if self.api_key is None:
            return True
        scheme, _, key = authorization.partition(" ")
        matches = hmac.compare_digest(key.strip().encode("latin-1"), self.api_key.strip().encode())
        return scheme.lower() == "bearer" and matches

    def allows_origin(self, origin: str, host: str) -> bool:
        is_own = origin in (f"http://{host}", f"https://{host}")
        return self.api_key is not None or is_own or origin in self.origins or "*" in self.origins

    def allows_host(self, host: str) -> bool:
        name = _host_name(host)
        if self.api_key is not None or name == "localhost" or name in self.hosts:
            return True
        try:  # no page can point a numeric address elsewhere
            return ipaddress.ip_address(name).is_loopback or self.wants_no_key
        except ValueError:
            return False


def _plain_origin(origin: str) -> str:
    """As a browser sends it."""
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin.lower().removesuffix("/"))


def _host_name(host: str) -> str:
    """Without its port and brackets. Empty if it is malformed."""
    match = _HOST.fullmatch(host.lower())
    return match[1].strip("[]").removesuffix(".") if match else ""
