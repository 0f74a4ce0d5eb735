"""`mmproc cache`: starting, stopping, looking in, and who may connect."""

import json
import os
import pickle
import shutil
import signal
import stat
import subprocess
import sys
import tempfile

import pytest

from mmproc.cache import CacheClient, default_endpoint
from mmproc.cache.endpoint import Endpoint
from mmproc.cli.cache import parse_size
from mmproc.errors import CacheError, OptionError
from tests.cache.servers import COMMAND, held, loopback_endpoint, pixels, refusal, run
from tests.support.waiting import wait_until


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_stats_and_clear_on_the_private_default_endpoint(serve, folder):
    server = serve("--max-size", "2MB", endpoint=None, umask=0)
    assert server.endpoint == default_endpoint() == f"ipc://{folder}/mmproc/cache.sock"
    assert (mode(folder / "mmproc"), mode(folder / "mmproc" / "cache.sock")) == (0o700, 0o600)
    server.client().put({"a": pixels(0)})
    assert held(server.client(), "aab") == ["a", "a"]
    assert json.loads(run("stats", "--json").stdout) == {
        "entries": 1,
        "bytes": 30_512,
        "max_bytes": 2_000_000,
        "evictions": 0,
        "hits": 2,
        "misses": 1,
        "puts": 1,
        "declined": 0,
    }
    assert run("clear").returncode == 0
    assert " ".join(run("stats").stdout.split()).startswith("entries 0 bytes 0 B max bytes 2 MB")


def test_the_default_folder_is_made_private_or_refused(folder, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(folder / "gone"))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    own = folder / f"mmproc-{os.getuid()}"
    own.mkdir(0o755)
    assert default_endpoint() == f"ipc://{own}/cache.sock"
    assert mode(own) == 0o700
    own.rmdir()
    own.symlink_to(folder)
    with pytest.raises(CacheError, match="is a link"):
        default_endpoint()
    monkeypatch.setattr(os, "getuid", lambda uid=os.getuid() + 1: uid)  # noqa: B008
    with pytest.raises(CacheError, match="another user"):
        default_endpoint()


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_the_server_and_removes_its_socket(serve, folder, how):
    server = serve()
    client = server.client()
    client.put({"a": pixels(0)})
    assert server.stop(how) == (0, "")
    assert list(folder.iterdir()) == []


def test_the_server_imports_nothing_heavy(serve, folder):
    server = serve("--dir", folder / "disk", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    server.client().put({"a": pixels(0)})
    imported = {line.split("|")[-1].strip() for line in server.stop()[1].splitlines()}
    assert "zmq" in imported
    assert not imported & {"torch", "transformers", "tokenizers", "numpy", "PIL", "av"}


def test_a_live_socket_is_refused_and_a_stale_one_taken_over(serve, endpoint, folder):
    server = serve()
    server.client().put({"a": pixels(0)})
    assert "already running" in refusal(run("serve", "--endpoint", endpoint))
    server.freeze()
    assert "already running" in refusal(run("serve", "--endpoint", endpoint))
    server.thaw()
    assert held(server.client(), ["a"])
    server.kill()
    assert (folder / "socket").is_socket()

    command = [*COMMAND, "serve", "--endpoint", endpoint]
    rivals = [
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) for _ in range(3)
    ]
    try:
        wait_until(lambda: [rival.poll() for rival in rivals].count(1) == 2)
        assert server.stats()["entries"] == 0
    finally:
        for rival in rivals:
            rival.kill()
            rival.wait()


def test_a_stopping_server_leaves_its_successors_socket(serve, folder):
    old = serve()
    (folder / "socket").unlink()
    new = serve()
    old.stop()
    assert (folder / "socket").is_socket()
    assert new.stats()["entries"] == 0


@pytest.mark.slow
def test_mistakes_print_one_line(folder, endpoint):
    (folder / "notes").write_text("mine")
    assert "not a socket" in refusal(run("serve", "--endpoint", f"ipc://{folder}/notes"))
    assert (folder / "notes").read_text() == "mine"
    assert "--max-size" in refusal(run("serve", "--max-size", "lots"))
    assert "needs --dir" in refusal(run("serve", "--max-disk-size", "1GB"))
    assert f"no cache server answered at {endpoint}" in refusal(run("stats", "--endpoint", endpoint))


def test_sizes():
    sizes = {"123": 123, "8b": 8, "4GB": 4 * 10**9, "1.5 GiB": 3 * 2**29, "64m": 2**26, " .5kB ": 500}
    assert {text: parse_size("--size", text) for text in sizes} == sizes
    for text in ("", "0", "-1GB", "GB", "1,5GB", "4 gigs", "1e9", "nan", "0.1", "9" * 30):
        with pytest.raises(OptionError, match="--size must be"):
            parse_size("--size", text)


def test_endpoints(folder, monkeypatch):
    """Parsing alone: nothing here opens a socket."""
    monkeypatch.chdir(folder)
    assert Endpoint.parse("ipc://a b/é").path == folder.resolve() / "a b" / "é"
    assert Endpoint.parse("tcp://localhost:5").address == "tcp://127.0.0.1:5"
    assert Endpoint.parse("tcp://[::1]:5").address == "tcp://[::1]:5"
    for host in ("*", "0.0.0.0", "[::]", "192.0.2.1", "eth0", "127.0.0.1.invalid", "localhost.invalid"):
        with pytest.raises(OptionError, match="needs CURVE keys"):
            Endpoint.parse(f"tcp://{host}:5")
        assert Endpoint.parse(f"tcp://{host}:5", folder).keys == folder
    for text in (
        *("/a/socket", "inproc://a", "ipc://", "ipc://@abstract", "ipc://*", "ipc:///" + "a" * 200),
        *("tcp://127.0.0.1", "tcp://127.0.0.1:0", "tcp://127.0.0.1:65536", "tcp://127.0.0.1:5;a.invalid:5"),
    ):
        with pytest.raises(OptionError, match=r"endpoint|at most"):
            Endpoint.parse(text)


def test_loopback_tcp_needs_no_keys(serve):
    server = serve(endpoint=loopback_endpoint())
    server.client().put({"a": pixels(0)})
    assert held(server.client(), ["a"])
    assert "in use" in refusal(run("serve", "--endpoint", server.endpoint))


@pytest.mark.slow
def test_curve_admits_only_known_clients(serve, folder, monkeypatch):
    ours, theirs = folder / "ours", folder / "theirs"
    assert run("keygen", ours).returncode == run("keygen", theirs).returncode == 0
    assert (mode(ours), {mode(path) for path in ours.iterdir()}) == (0o700, {0o600})
    assert "already holds" in refusal(run("keygen", ours))
    server = serve("--keys", ours, endpoint=loopback_endpoint())
    (ours / "server.key_secret").unlink()  # a client does without
    pickle.loads(pickle.dumps(server.client(ours))).put({"a": pixels(0)})

    shutil.copy(ours / "server.key", theirs)  # the server's public key is not enough
    for keys in (None, theirs):
        with pytest.warns(RuntimeWarning, match="CURVE keys do not match"):
            assert held(CacheClient(server.endpoint, keys, timeout=0.5), ["a"]) == []
    monkeypatch.setenv("MMPROC_CACHE_KEYS", str(ours))
    assert held(server.client(), ["a"]) == ["a"]
    assert server.stats()["hits"] == 1
    assert server.stop() == (0, "")

    assert "server.key_secret is missing" in refusal(run("serve", "--endpoint", server.endpoint))
    for text in ("", 'curve\n  public-key = "short"\n', "public-key\n"):
        (ours / "server.key").write_text(text)
        with pytest.raises(OptionError, match=r"server\.key is unreadable or damaged"):
            server.client()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems' allocators keep freed memory")
def test_memory_stays_near_the_bound_as_sizes_change(serve):
    bound = 48_000_000
    server = serve("--max-size", bound)
    client, empty = server.client(), server.resident_bytes()
    data = pixels(0, 60_000_000)
    for number in range(150):
        rows = 1 + number * 7919 % (100 if number % 3 == 0 else 50_000)
        client.put({str(number): data[:rows]})
        client.get([str(number // 2)])
    client.put({"oversized": data})
    assert 0.8 * bound < client.stats()["bytes"] <= bound
    assert server.resident_bytes() - empty < 1.15 * bound
    client.clear()
    wait_until(lambda: server.resident_bytes() - empty < 0.15 * bound)
