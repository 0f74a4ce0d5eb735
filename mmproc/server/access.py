"""Who may use a server. With no key, being on this machine is the only proof, and a browser lends that out.

Any web page can have a browser post to loopback, which the `Origin` header gives away. It can also point its
own name at loopback, and then read the answers too, which the `Host` header gives away.
"""

from __future__ import annotations

import hmac
import ipaddress
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from mmproc.errors import OptionError

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+")
_HOST = re.compile(r"(\[[^\]]+\]|[\w.-]+)(:\d*)?")


@dataclass(frozen=True)
class Access:
    """The operator's rules. The errors name the flags of `mmproc serve`."""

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
