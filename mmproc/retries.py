"""Whether and when to try an HTTP request again."""

from __future__ import annotations

import random
import time
from collections.abc import Iterator, Mapping
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus

_jitter = random.SystemRandom()  # leaves the sequence of a program that seeded `random` alone


def is_transient(status: int) -> bool:
    """Whether the same request may succeed later."""
    return status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS) or status >= 500


def backoff(retries: int, first: float, longest: float, growth: float = 2) -> Iterator[float]:
    """The seconds to pause before each retry. `backoff(4, 0.5, 3)` gives about 0.5, 1, 2 and 3.

    Each is up to a quarter shorter, so that clients that failed together do not come back together.
    """
    pause = first
    for _ in range(retries):
        yield pause * _jitter.uniform(0.75, 1)
        pause = min(pause * growth, longest)


def retry_after(headers: Mapping[str, str]) -> float:
    """The seconds that a server asks a client to wait, or 0. A date is read by the server's own clock."""
    value = headers.get("Retry-After", "")
    if value.isdecimal():
        return float(value)
    then, now = parsedate_tz(value), parsedate_tz(headers.get("Date", ""))
    if then is None:
        return 0
    return max(mktime_tz(then) - (mktime_tz(now) if now else time.time()), 0)
