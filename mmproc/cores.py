"""How many threads or processes are worth starting."""

import os


def available_cores() -> int:
    """The cores that this process may run on, which a scheduler may have made fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
