import tempfile
from pathlib import Path

import pytest
import zmq

import mmproc
from mmproc.cache import MemoryCache
from tests.cache.servers import Server


@pytest.fixture
def folder():
    """Like `tmp_path`, but short enough to hold a socket."""
    with tempfile.TemporaryDirectory(prefix="mm") as name:
        yield Path(name)


@pytest.fixture(autouse=True)
def own_defaults(folder, monkeypatch):
    """Keep every test away from the user's own server and keys."""
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(folder))
    monkeypatch.delenv("MMPROC_CACHE_KEYS", raising=False)


@pytest.fixture
def endpoint(folder):
    return f"ipc://{folder}/socket"


@pytest.fixture
def serve(endpoint):
    """`serve(*flags)` starts a server, which is killed after the test."""
    servers = []

    def start(*flags, endpoint=endpoint, **popen):
        servers.append(Server(endpoint, *flags, **popen))
        return servers[-1].start()

    yield start
    for server in servers:
        if server.process:
            server.kill()


@pytest.fixture
def raw_socket():
    """`raw_socket(kind)` is a plain ZeroMQ socket."""
    context, sockets = zmq.Context(), []

    def make(kind):
        sockets.append(context.socket(kind))
        return sockets[-1]

    yield make
    context.destroy(linger=0)


@pytest.fixture(params=["memory", "server"])
def new_cache(request, serve):
    """`new_cache(max_bytes)` is an in-process cache in one run of the test, and a server in the other."""
    if request.param == "memory":
        return MemoryCache
    return lambda max_bytes: serve("--max-size", max_bytes).client()


@pytest.fixture
def load(checkpoint):
    """`load(cache, name, **options)` is a processor."""

    def make(cache, name="qwen2_5_vl", **options):
        return mmproc.MultiModalProcessor.from_pretrained(checkpoint(name), cache=cache, **options)

    return make
