"""Where a job's server is, and how hard the job may press it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from ipaddress import ip_address
from typing import Any, Self

import httpx

from mmproc import checks
from mmproc.errors import OptionError
from mmproc.media.sources.urls import printable

_ROUTE = "/chat/completions"


@dataclass(frozen=True)
class RemoteOptions:
    """The checked options of a job on a server, as in docs/big-models.md."""

    base_url: str
    served_model_name: str | None = None
    concurrency: int = 32
    max_retries: int = 6
    timeout: float = 600
    max_reply_bytes: int = 64 * 2**20
    check_prompt_tokens: bool = True

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        """An option that is None counts as not given."""
        given = {name: value for name, value in options.items() if value is not None}
        checks.known_names(given, [option.name for option in fields(cls)], "option of a job on a server")
        return cls(**given)

    def __post_init__(self) -> None:
        _chat_url(self.base_url)
        if not isinstance(self.served_model_name, str | None):
            raise checks.refusal("served_model_name", "a string", self.served_model_name)
        object.__setattr__(self, "concurrency", checks.count("concurrency", self.concurrency, most=1024))
        object.__setattr__(self, "max_retries", checks.integer("max_retries", self.max_retries))
        object.__setattr__(self, "timeout", checks.positive("timeout", self.timeout, most=1e6))
        object.__setattr__(self, "max_reply_bytes", checks.count("max_reply_bytes", self.max_reply_bytes))
        checks.flag("check_prompt_tokens", self.check_prompt_tokens)

    @property
    def chat_url(self) -> httpx.URL:
        return _chat_url(self.base_url)


def key_variable(url: httpx.URL, environ: Mapping[str, str] = os.environ) -> str:
    """The environment variable with this server's key. OpenAI's key must not reach another's server."""
    if url.scheme == "https" and f".{url.host}".endswith(".api.openai.com"):
        return "OPENAI_API_KEY"
    if environ.get("OPENAI_API_KEY", "").strip():
        if _has_origin(url, environ.get("OPENAI_BASE_URL", "")):
            return "OPENAI_API_KEY"
        if is_loopback(url) and not environ.get("MMPROC_API_KEY", "").strip():
            return "OPENAI_API_KEY"
    return "MMPROC_API_KEY"


def api_key(variable: str) -> str:
    """The key in that variable, or "". It is not among the options, which are printed and pickled."""
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):  # an HTTP library would print it in its error
        raise OptionError(f"{variable} must be one line of ASCII text")
    return key


def is_loopback(url: httpx.URL) -> bool:
    try:
        return ip_address(url.host).is_loopback
    except ValueError:
        return url.host == "localhost"


def _has_origin(url: httpx.URL, base_url: str) -> bool:
    try:
        other = _chat_url(base_url)
    except OptionError:
        return False
    return (url.scheme, url.host, url.port) == (other.scheme, other.host, other.port)


def _chat_url(base_url: Any) -> httpx.URL:
    """The route under `base_url`, which may already end with it. Any query is kept."""
    expected = "base_url must be an http or https URL such as http://127.0.0.1:8000/v1"
    try:
        url = httpx.URL(base_url.strip())
    except (AttributeError, httpx.InvalidURL, UnicodeError):
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        raise OptionError(f"{expected}, got {printable(str(base_url))}")
    if url.userinfo:
        raise OptionError("base_url must hold no name or password; put the key in MMPROC_API_KEY")
    return url.copy_with(path=url.path.rstrip("/").removesuffix(_ROUTE) + _ROUTE)
