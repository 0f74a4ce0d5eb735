"""The address guard. Names resolve through a stand-in, and only the tests' own servers can be reached."""

import socket

import numpy as np
import pytest
from PIL import Image

from mmproc import MediaPolicy, load_image
from mmproc.errors import PolicyError
from mmproc.media.sources import download
from tests.media.pictures import encode
from tests.support.media import photo

PIXELS = photo(16, 16)
PNG = encode(Image.fromarray(PIXELS), "PNG")
GUARD = MediaPolicy(allow_private_addresses=False)
OUTSIDE, INSIDE = "127.0.0.1", "127.0.0.2"  # with `pretend_public`, the first stands for the internet
NOT_PUBLIC = """
    0.0.0.0 0.1.2.3 10.0.0.1 100.64.0.1 127.9.9.9 168.63.129.16 169.254.0.7 172.16.0.1 172.31.255.255
    192.0.0.192 192.168.1.1 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 ::127.0.0.1 ::ffff:127.0.0.1
    ::ffff:a9fe:7 ::ffff:0:a00:1 64:ff9b::10.0.0.1 64:ff9b:1::1 2001::1 2002:7f00:1:: fd00::1 fe80::1%eth0
    fec0::1 ff0e::1
"""
PUBLIC = "8.8.8.8 172.32.0.1 100.128.0.1 2606:4700::1111 ::ffff:8.8.8.8 64:ff9b::8.8.8.8"


@pytest.fixture(autouse=True)
def names(server, other_server, monkeypatch):
    """Maps a name to its answers, one list for each lookup; the last one repeats."""
    answers = {}
    own = {(OUTSIDE, server.server_port), (OUTSIDE, other_server.server_port)}
    real_lookup, real_connect = socket.getaddrinfo, socket.socket.connect

    def lookup(host, port, *_, **__):
        turns = answers.get(host, [[host]])
        found = turns.pop(0) if len(turns) > 1 else turns[0]
        numeric = {"type": socket.SOCK_STREAM, "flags": socket.AI_NUMERICHOST}
        return [answer for address in found for answer in real_lookup(address, port, **numeric)]

    def connect(self, address):
        if address not in own:
            raise ConnectionRefusedError("not a server of this test")
        real_connect(self, address)

    monkeypatch.setattr(socket, "getaddrinfo", lookup)
    monkeypatch.setattr(socket.socket, "connect", connect)
    monkeypatch.setenv("no_proxy", "*")
    server.routes["/a"] = PNG
    return answers


@pytest.fixture
def pretend_public(monkeypatch):
    monkeypatch.setattr(download, "is_public", lambda address: address != INSIDE)


def test_which_addresses_are_public():
    assert [address for address in NOT_PUBLIC.split() if download.is_public(address)] == []
    assert [address for address in PUBLIC.split() if not download.is_public(address)] == []


def test_loopback_is_refused_however_it_is_spelt(server, names):
    names["inside.test"] = [["127.0.0.1"]]
    for host in ("inside.test", "127.0.0.1", "127.1", "2130706433", "0x7f.1", "[::1]", "[::ffff:7f00:1]"):
        with pytest.raises(PolicyError, match="allow_private_addresses"):
            load_image(f"http://{host}:{server.server_port}/a", media_policy=GUARD)
    assert not server.requests
    assert np.array_equal(load_image(f"http://inside.test:{server.server_port}/a"), PIXELS)


def test_the_checked_address_is_the_one_connected_to(server, names, pretend_public):
    names["rebinds.test"] = [["127.0.0.3", OUTSIDE], [INSIDE]]
    url = f"http://rebinds.test:{server.server_port}/a"
    assert np.array_equal(load_image(url, media_policy=GUARD), PIXELS)
    assert server.requests[0].headers["Host"] == f"rebinds.test:{server.server_port}"
    with pytest.raises(PolicyError):
        load_image(url, media_policy=GUARD)


def test_each_redirect_is_checked(server, names, pretend_public):
    names |= {"outside.test": [[OUTSIDE]], "mixed.test": [[OUTSIDE, INSIDE]]}
    port = server.server_port
    server.routes["/stay"] = lambda request: request.reply(302, Location="/a", Set_Cookie="pass=1")
    server.routes["/go"] = lambda request: request.reply(302, Location=f"http://mixed.test:{port}/a")
    assert np.array_equal(load_image(f"http://outside.test:{port}/stay", media_policy=GUARD), PIXELS)
    assert server.cookies == [None, "pass=1"]
    with pytest.raises(PolicyError, match=r"mixed\.test"):
        load_image(f"http://outside.test:{port}/go", media_policy=GUARD)
    assert server.paths == ["/stay", "/a", "/go"]
    assert len({request.client_address for request in server.requests}) == 3  # no connection is used twice


def test_a_proxy_is_no_way_round(server, other_server, monkeypatch, pretend_public):
    monkeypatch.setenv("http_proxy", other_server.url)
    monkeypatch.setenv("no_proxy", "other")
    with pytest.raises(PolicyError, match="proxy hides"):
        load_image(f"{server.url}/a", media_policy=GUARD)
    assert not other_server.requests
