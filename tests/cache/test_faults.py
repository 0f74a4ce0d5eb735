"""A client whose server is absent, frozen or killed."""

import gc
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from mmproc.cache import CacheClient
from tests.cache.servers import held, pixels, record
from tests.support.waiting import wait_until

TIMEOUT = 0.5


def works(client):
    client.put({"a": pixels(0)})
    return held(client, ["a"])


@pytest.mark.parametrize("fault", ["absent", "frozen", "killed"])
def test_an_outage_costs_one_timeout_and_one_warning_and_ends_by_itself(serve, endpoint, recwarn, fault):
    client = CacheClient(endpoint, timeout=TIMEOUT)
    if fault != "absent":
        server = serve()
        wait_until(lambda: works(client))
        server.freeze() if fault == "frozen" else server.kill()
        recwarn.clear()

    with ThreadPoolExecutor(4) as pool:
        assert not any(pool.map(lambda _: works(client), range(4)))
    timeouts = 0
    for _ in range(100):
        started = time.monotonic()
        assert not works(client)
        timeouts += time.monotonic() - started >= TIMEOUT
    assert timeouts < 25  # a busy machine may hold up a few calls that long
    assert [endpoint in str(warning.message) for warning in recwarn] == [True]

    server.thaw() if fault == "frozen" else serve()
    wait_until(lambda: works(client))


def test_a_restart_between_calls_goes_unnoticed(serve, recwarn):
    server = serve()
    client = server.client()
    assert works(client)
    server.kill()
    server.start()
    assert works(client)
    assert not recwarn


@pytest.mark.filterwarnings("ignore:no cache server answered")
def test_a_record_that_changed_during_an_outage_is_forgotten(serve):
    server = serve()
    server.client().put({"changed": record("old"), "same": record("old"), "picture": pixels(1)})
    client = CacheClient(server.endpoint, timeout=TIMEOUT)
    server.freeze()
    assert held(client, ["picture"]) == []
    client.put({"changed": record("new"), "picture": pixels(1)})
    server.thaw()
    assert wait_until(lambda: held(client, ["changed", "same", "picture"])) == ["same", "picture"]
    server.client().put({"changed": record("newer")})
    assert wait_until(lambda: held(client, ["changed"]))  # it is forgotten once only


@pytest.mark.filterwarnings("ignore:no cache server answered")
def test_a_put_that_timed_out_never_stores_what_the_array_became(serve):
    server = serve()
    client = CacheClient(server.endpoint, timeout=TIMEOUT)
    wait_until(lambda: works(client))
    array = pixels(1, 1_000_000)
    server.freeze()
    client.put({"late": array})
    array[:] = 0
    server.thaw()
    wait_until(lambda: works(client))
    found = server.client().get(["late"])[0]
    assert found is None or np.array_equal(found, pixels(1, 1_000_000))


def test_dropped_clients_leave_no_descriptors(serve):
    server = serve()
    gc.collect()
    before = psutil.Process().num_fds()
    for _ in range(20):
        assert works(server.client())
    assert psutil.Process().num_fds() <= before


def test_a_program_exits_cleanly_with_a_request_unanswered(endpoint):
    code = f"""
import os, sys, threading, warnings
from mmproc.cache import CacheClient
warnings.simplefilter("ignore", RuntimeWarning)
down, waiting = CacheClient({endpoint!r}, timeout=0.01), CacheClient({endpoint!r}, timeout=3600)
assert down.get(["a"]) == down.get(["a"]) == [None]
if os.fork() == 0:
    sys.exit()
assert os.wait()[1] == 0
threading.Thread(target=waiting.get, args=[["a"]], daemon=True).start()
down.get(["a"])
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
