"""Tests wait for what must happen, however busy the machine is. Only pytest's own `timeout` ends a hang."""

import time

FOREVER = 3600
"""Seconds, for a client that must be given a timeout. It is longer than pytest's."""


def wait_until(condition, process=None):
    """The first true value of `condition()`. Fails if `process`, which should cause it, ends first."""
    while not (result := condition()):
        assert process is None or process.poll() is None or condition(), process.communicate()
        time.sleep(0.01)
    return result
