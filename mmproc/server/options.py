"""What the operator of a server decides."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from mmproc import checks
from mmproc.limits import Limits
from mmproc.processing.request import POLICIES
from mmproc.server.access import Access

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

    def __post_init__(self) -> None:
        checks.count("--max-body-bytes", self.max_body_bytes)
        checks.count("--max-requests", self.max_requests)
        checks.count("--drain-seconds", self.drain_seconds)
        checks.choice("--overflow", self.overflow, POLICIES)


def server_limits(given: Limits | None) -> Limits:
    """The limits that the operator has changed, over defaults that suit requests from strangers."""
    usual = asdict(Limits())
    changed = {name: value for name, value in asdict(given or Limits()).items() if value != usual[name]}
    return replace(_LIMITS, **changed)
