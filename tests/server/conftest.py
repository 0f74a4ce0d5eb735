"""One real server for this folder's tests."""

import json

import pytest

from tests.server.servers import KEY, SMALL, Server


@pytest.fixture(scope="session")
def server(checkpoint):
    flags = ["--dtype", "float32", "--max-requests", 4, "--max-body-bytes", 1_000_000]
    with Server(checkpoint("qwen3_vl"), *flags, "--mm-processor-kwargs", json.dumps(SMALL)) as running:
        yield running
        assert "Traceback" not in running.log and KEY not in running.log
