"""Downloads, against loopback servers that each test starts."""

import base64
import gzip
import logging
import os
import socket
import subprocess
import sys
import tempfile
import threading

import numpy as np
import pytest
from PIL import Image

from mmproc import Limits, MediaPolicy, MMProcError, load_image, load_video
from mmproc.errors import LimitError, MissingDependencyError, PolicyError, SourceError
from mmproc.media.sources import download
from mmproc.media.sources.http_client import proxy_for
from tests.media.chat import ask
from tests.media.clips import PLAIN, numbered, read_numbers
from tests.media.pictures import encode
from tests.support.media import photo

PIXELS = photo(56, 56)
PNG = encode(Image.fromarray(PIXELS), "PNG")


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(download, "_FIRST_PAUSE", 0.0002)


def redirect(location):
    return lambda request: request.reply(302, Location=location)


def in_turn(*routes):
    remaining = iter(routes)
    return lambda request: next(remaining)(request)


def status(code, body=b"", **headers):
    return lambda request: request.reply(code, body, **headers)


def cut_off(request):
    request.reply(200, PNG[:100], Content_Length=len(PNG))
    request.close_connection = True


def endless(request):
    request.reply(200, Content_Length=None)
    while not request.server.stopped.is_set():
        request.wfile.write(bytes(1 << 16))


def drip(opening):
    def route(request):
        request.wfile.write(opening)
        while not request.server.stopped.wait(0.02):
            request.wfile.write(b"x")

    return route


def test_connections_are_pooled_and_keep_no_cookies(server):
    server.routes = {"/a%20b.png": status(200, PNG, Set_Cookie="user=1"), "/v": PLAIN.data}
    assert np.array_equal(load_image(f"{server.url}/a b.png"), PIXELS)
    assert read_numbers(load_video(f"{server.url}/v?size=big#t").frames) == PLAIN.numbers
    first, second = server.requests
    assert first.client_address == second.client_address
    assert "Cookie" not in second.headers


@pytest.mark.parametrize(
    "fault", [status(408), status(429), status(500), status(503, Retry_After=0), cut_off]
)
def test_a_passing_fault_is_retried(fault, server):
    server.routes["/a"] = in_turn(fault, fault, status(200, PNG))
    assert np.array_equal(load_image(f"{server.url}/a"), PIXELS)


@pytest.mark.parametrize(
    ("route", "message", "tries"),
    [
        (status(404), "HTTP 404 Not Found", 1),
        (status(403), "HTTP 403", 1),
        (status(206, PNG), "HTTP 206", 1),
        (status(503), "HTTP 503", 4),
        (status(429, Retry_After=3600), "HTTP 429", 1),
        (status(503, Retry_After="Fri, 31 Dec 2100 23:59:59 GMT"), "HTTP 503", 1),
        (status(503, Retry_After="Sun Nov  6 08:49:37 1994"), "HTTP 503", 4),
        (status(503, Retry_After="soon"), "HTTP 503", 4),
        (cut_off, "connection broke", 4),
        (redirect("/a"), "more than 10 redirects", 11),
        (redirect("file:///a.png"), "not an http", 1),
        (status(200, gzip.compress(gzip.compress(PNG)), Content_Encoding="gzip, gzip"), "Encoding", 1),
    ],
)
def test_a_lasting_fault_is_named(route, message, tries, server):
    server.routes["/a"] = route
    with pytest.raises(SourceError, match=f"{server.url}/a: .*{message}"):
        load_image(f"{server.url}/a")
    assert len(server.paths) == tries


@pytest.mark.parametrize("encoding", ["gzip", "aws-chunked", "gzip, aws-chunked", "aws-chunked,gzip"])
def test_an_encoded_answer(encoding, server):
    body = gzip.compress(PNG) if "gzip" in encoding else PNG
    server.routes["/a"] = status(200, body, Content_Encoding=encoding)
    assert np.array_equal(load_image(f"{server.url}/a"), PIXELS)


def test_a_redirects_cookie_goes_to_its_own_host_for_that_download_alone(server):
    server.routes = {
        "/a": status(302, Location="/b", Set_Cookie="pass=1"),
        "/b": redirect(f"http://localhost:{server.server_port}/c"),
        "/c": PNG,
    }
    for path in ("a", "c"):
        assert np.array_equal(load_image(f"{server.url}/{path}"), PIXELS)
    assert server.cookies == [None, "pass=1", None, None]


def test_a_proxy_is_used_unless_the_host_is_exempt(server, other_server, monkeypatch):
    url = f"{server.url}/a"
    server.routes["/a"] = other_server.routes[url] = PNG
    monkeypatch.setenv("http_proxy", other_server.host)
    for exempt in ("[::1],fd00::/8,::1", "[::1]:80,127.0.0.0/8"):
        monkeypatch.setenv("no_proxy", exempt)
        assert np.array_equal(load_image(url), PIXELS)
    assert (other_server.paths, server.paths) == ([url], ["/a"])


@pytest.mark.parametrize(
    ("host", "exempting", "others"),
    [
        ("::1", ["::1", "[::1]", "[::1]:80", "::/64", "0:0::1", "*"], ["[::1]:81", "::1:80", "10.0.0.0/8"]),
        (
            "a.example",
            ["example", ".example", "*.example", "A.example:80", "http://a.example"],
            ["ample", ""],
        ),
    ],
)
def test_the_spellings_of_no_proxy(host, exempting, others, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    for entry in exempting + others:
        monkeypatch.setenv("no_proxy", f"other, {entry}")
        assert (proxy_for("http", host, 80) is None) == (entry in exempting), entry


def test_a_socks_proxy_names_its_package(server, other_server, monkeypatch):
    monkeypatch.setitem(sys.modules, "socksio", None)
    monkeypatch.setenv("http_proxy", f"socks5://{other_server.host}")
    monkeypatch.setenv("no_proxy", "other")
    with pytest.raises(MissingDependencyError, match="socksio"):
        load_image(f"{server.url}/a")


def test_a_refused_connection():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        with pytest.raises(SourceError, match="refused"):
            load_image(f"http://127.0.0.1:{bound.getsockname()[1]}/a")


@pytest.mark.parametrize(
    "route",
    [
        lambda request: request.server.stopped.wait(),
        drip(b"HTTP/1.1 200 OK\r\nSlow: "),
        drip(b"HTTP/1.1 200 OK\r\nContent-Length: 99999\r\n\r\n"),
    ],
    ids=["silent", "slow headers", "slow body"],
)
def test_the_deadline_is_total(route, server):
    server.routes["/a"] = route
    with pytest.raises(SourceError, match="timed out"):
        load_image(f"{server.url}/a", limits=Limits(max_download_seconds=0.2))


def test_size_limits_stop_a_download(server):
    server.routes = {"/claims": status(200, Content_Length=2 << 30), "/endless": endless, "/a": PNG}
    with pytest.raises(LimitError, match="max_image_bytes"):
        load_image(f"{server.url}/claims")
    for name in ("max_item_bytes", "max_download_bytes"):
        with pytest.raises(LimitError, match=name):
            load_video(f"{server.url}/endless", limits=Limits(**{name: 1 << 20}))
    with pytest.raises(LimitError, match="list of frames"):
        load_video([f"{server.url}/a?{n}" for n in range(3)], limits=Limits(max_download_bytes=2 * len(PNG)))


def test_a_large_download_goes_to_disk_and_is_removed(server, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(
        tempfile, "TemporaryFile", lambda real=tempfile.TemporaryFile: made.append(1) or real()
    )
    made, server.routes = [], {"/v": PLAIN.data + b"\0\0\0\0free" + bytes(17 << 20), "/endless": endless}
    assert read_numbers(load_video(f"{server.url}/v").frames) == PLAIN.numbers
    with pytest.raises(LimitError):
        load_video(f"{server.url}/endless", limits=Limits(max_download_bytes=20 << 20))
    assert len(made) == 2
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_process_that_is_killed_in_a_download_leaves_no_file(server, tmp_path):
    sent, killed = threading.Event(), threading.Event()

    def stall(request):
        request.send_response(200)
        request.send_header("Content-Length", str(128 << 20))
        request.end_headers()
        request.wfile.write(bytes(64 << 20))  # more than memory and the sockets' buffers hold
        sent.set()
        killed.wait()

    server.routes = {"/v": stall}
    command = [sys.executable, "-c", f"import mmproc; mmproc.load_video('{server.url}/v')"]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}) as worker:
        try:
            while not sent.wait(0.1):
                assert worker.poll() is None
            open_files = [os.readlink(entry) for entry in os.scandir(f"/proc/{worker.pid}/fd")]
        finally:
            worker.kill()
            killed.set()
    assert any(name.startswith(str(tmp_path)) for name in open_files)
    assert not list(tmp_path.iterdir())


def test_hosts_are_checked_at_every_hop(server, other_server):
    server.routes = {"/a": PNG, "/in": redirect("a"), "/out": redirect(f"{other_server.url}/a")}
    other_server.routes["/a"] = PNG
    policy = MediaPolicy(allowed_hosts=[server.host])
    assert np.array_equal(load_image(f"{server.url}/in", media_policy=policy), PIXELS)
    for url in (f"{server.url}/out", f"{other_server.url}/a", f"http://{server.host}@{other_server.host}/a"):
        with pytest.raises(PolicyError, match="allowed_hosts"):
            load_image(url, media_policy=policy)
    with pytest.raises(PolicyError, match="allow_urls"):
        load_video([f"{other_server.url}/a"], media_policy=MediaPolicy(allow_urls=False))
    assert not other_server.requests


def test_a_password_goes_only_to_its_own_server(server, other_server):
    server.routes["/a"], other_server.routes["/a"] = redirect(f"{other_server.url}/a"), PNG
    assert np.array_equal(load_image(f"http://ann:secret@{server.host}/a"), PIXELS)
    assert server.requests[0].headers["Authorization"] == f"Basic {base64.b64encode(b'ann:secret').decode()}"
    assert "Authorization" not in other_server.requests[0].headers


@pytest.mark.parametrize(
    "url",
    [
        "http://ann:s3cr3t@{}/gone",
        "http://s3cr3t@{}/gone?signature=s3cr3t#s3cr3t",
        "http://ann:s3cr3t@{}/text",
        "http://ann:s3cr3t@{}/moved",
        "http://ann:s3cr3t@{}/malformed",
        "http://ann:s3cr3t/s3cr3t@{}/gone",
        "http://ann:s3@cr3t@{}/gone",
        "ftp://ann:s3cr3t@{}/gone",
        "http:/ann:s3cr3t@{}/gone",
        "http:/{}/gone?signature=s3cr3t",
    ],
)
def test_no_credentials_in_errors_or_logs(url, server, processor, caplog):
    server.routes = {
        "/text": b"no picture",
        "/moved": redirect("/gone?signature=s3cr3t"),
        "/malformed": redirect(f"http://{server.host}:s3cr3t/"),
    }
    caplog.set_level(logging.DEBUG)
    for call in (load_image, lambda value: processor()(ask(value))):
        with pytest.raises(MMProcError, match=server.host) as caught:
            call(url.format(server.host))
        error = caught.value
        while error:
            assert "cr3t" not in f"{error} {error!r}"
            error = error.__cause__ or error.__context__
    assert "cr3t" not in caplog.text


def test_the_programs_own_requests_are_still_logged(server, caplog):
    import httpx

    caplog.set_level(logging.INFO)
    httpx.get(f"{server.url}/mine")
    assert "/mine" in caplog.text


def test_items_are_fetched_together_and_once(server, processor):
    together = threading.Barrier(8)  # no answer leaves until eight requests are waiting

    def route(number):
        data = encode(Image.fromarray(numbered(number, 112, 56)), "PNG")
        return lambda request: (together.wait(), request.reply(200, data))

    server.routes = {f"/{number}": route(number) for number in range(32)}
    numbers = list(range(32)) * 2
    urls = [f"{server.url}/{number}" for number in numbers]
    assert read_numbers([item.pixels[0] for item in processor()(ask(*urls)).items]) == numbers
    assert sorted(server.paths) == sorted(server.routes)
    assert read_numbers(load_video(urls, fps=1).frames) == numbers
    assert len(server.paths) == 64
