"""Real server processes, and ways to talk to one without the client."""

import os
import signal
import socket
import subprocess
import sys

import msgspec
import numpy as np
import psutil

from mmproc.cache import CacheClient, Record
from tests.support.waiting import FOREVER

COMMAND = [sys.executable, "-m", "mmproc", "cache"]


class Server:
    """`mmproc cache serve`, which can be frozen, killed and started again."""

    def __init__(self, endpoint, *flags, **popen):
        self.endpoint = endpoint
        self.flags = [*(["--endpoint", endpoint] if endpoint else []), *map(str, flags)]
        self.popen = popen
        self.process = None

    def start(self):
        self.process = subprocess.Popen(
            [*COMMAND, "serve", *self.flags],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            **self.popen,
        )
        line = self.process.stdout.readline()
        assert line.startswith("serving on "), self.stop()
        self.endpoint = line.removeprefix("serving on ").strip()
        return self

    def stop(self, how=signal.SIGTERM):
        """Returns the exit status and what was written to standard error."""
        process, self.process = self.process, None
        process.send_signal(how)
        errors = process.communicate()[1]
        return process.returncode, errors

    def kill(self):
        return self.stop(signal.SIGKILL)

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def client(self, keys=None):
        """A client that a busy machine cannot time out."""
        return CacheClient(self.endpoint, keys, timeout=FOREVER)

    def stats(self):
        return self.client().stats()

    def resident_bytes(self):
        return psutil.Process(self.process.pid).memory_info().rss


def run(*arguments):
    """Run `mmproc cache ...` to its end."""
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True)


def refusal(result):
    """The one line that a refused command prints."""
    assert result.returncode == 1 and result.stderr.count("\n") == 1, result.stderr
    return result.stderr


def pixels(seed, size=30_000):
    return np.random.default_rng(seed).integers(0, 256, (size // 100, 100), np.uint8)


def record(text):
    return Record.of(text.encode())


def held(cache, keys):
    """Which of the keys the cache holds."""
    return [key for key, array in zip(keys, cache.get(keys), strict=True) if array is not None]


def loopback_endpoint():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


def header(**fields):
    return msgspec.msgpack.encode({"version": 1, "id": 7} | fields)


def assert_unchangeable(array):
    """Try every public way from an array to its memory."""
    holder = array
    while holder is not None:
        if isinstance(holder, np.ndarray):
            try:
                holder.setflags(write=True)
            except ValueError:
                assert not holder.flags.writeable
            else:
                raise AssertionError("the array can be made writable")
        assert not np.asarray(holder).flags.writeable
        holder = getattr(holder, "base", getattr(holder, "obj", None))
