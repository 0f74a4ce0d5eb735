"""Who may use a server: the real application, called in this process."""

import socket
from contextlib import closing

import pytest
from fastapi.testclient import TestClient

from mmproc.backends.engine import EngineBackend
from mmproc.errors import OptionError
from mmproc.server.intake import Intake
from mmproc.server.options import Access, ServerOptions
from mmproc.server.process import serve
from mmproc.server.routes import create_app
from tests.server.servers import ask

PAGE = "https://page.test"
COUNT = "/v1/count_tokens"


def options_with(access):
    return ServerOptions("m", access, False, 2**20, 4, 1, "error", {}, workers=1)


@pytest.fixture(scope="module")
def client_of(checkpoint):
    backend = EngineBackend(checkpoint("qwen3_vl"), {"device": "cpu"})
    with closing(backend), closing(Intake(backend, None, options_with(Access()))) as intake:
        yield lambda access: TestClient(
            create_app(backend, intake, options_with(access)), "http://localhost:8000"
        )


@pytest.mark.parametrize(
    ("access", "headers", "code"),
    [
        (Access(), {}, None),
        (Access(), {"Host": "127.0.0.1:8000"}, None),
        (Access(), {"Host": "[::1]:8000"}, None),
        (Access(), {"Origin": "http://localhost:8000"}, None),
        (Access(), {"Origin": PAGE}, "origin_forbidden"),
        (Access(), {"Origin": "null"}, "origin_forbidden"),
        (Access(), {"Origin": "http://localhost:3000"}, "origin_forbidden"),
        (Access(), {"Host": "page.test:8000", "Origin": "http://page.test:8000"}, "host_forbidden"),
        (Access(), {"Host": "localhost.page.test"}, "host_forbidden"),
        (Access(), {"Host": "192.0.2.1"}, "host_forbidden"),
        (Access(wants_no_key=True), {"Host": "192.0.2.1:8000"}, None),
        (Access(wants_no_key=True), {"Host": "page.test"}, "host_forbidden"),
        (Access(wants_no_key=True), {"Origin": PAGE}, "origin_forbidden"),
        (Access(hosts=["Models.test"]), {"Host": "models.test:443"}, None),
        (Access(origins=["https://Page.test:443/"]), {"Origin": PAGE}, None),
        (Access(origins=[PAGE]), {"Origin": f"{PAGE}.other.test"}, "origin_forbidden"),
        (Access("k"), {"Host": "models.test", "Origin": PAGE, "Authorization": "Bearer k"}, None),
    ],
)
def test_a_foreign_page_or_name_is_refused_unless_there_is_a_key(client_of, access, headers, code):
    client = client_of(access)
    for response in (
        client.post(COUNT, json={"messages": ask()}, headers=headers),
        client.get("/health", headers=headers),
    ):
        assert (response.status_code, response.json().get("error", {}).get("code")) == (
            403 if code else 200,
            code,
        )


def test_an_allowed_page_passes_its_preflight_and_can_read_a_refusal(client_of):
    client = client_of(Access("k", origins=[PAGE]))
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    preflight = client.options(COUNT, headers={"Origin": PAGE, **asked})
    assert (preflight.status_code, preflight.headers["access-control-allow-headers"]) == (
        200,
        "authorization",
    )
    refusal = client.post(COUNT, headers={"Origin": PAGE})
    assert (refusal.status_code, refusal.headers["access-control-allow-origin"]) == (401, PAGE)
    other = client.options(COUNT, headers={"Origin": "https://other.test", **asked})
    assert other.status_code == 400 and "access-control-allow-origin" not in other.headers


def test_with_no_key_it_opens_no_socket_beyond_loopback(monkeypatch):
    class Opened(Exception):
        pass

    def no_socket(*_):
        raise Opened

    monkeypatch.setattr(socket, "socket", no_socket)
    monkeypatch.setattr("os.environ", {})
    with pytest.raises(OptionError, match="--no-api-key"):
        serve(None, "0.0.0.0", 0, options_with(Access()))
    for host, access in [
        ("127.0.0.1", Access()),
        ("0.0.0.0", Access("k")),
        ("0.0.0.0", Access(wants_no_key=True)),
    ]:
        with pytest.raises(Opened):
            serve(None, host, 0, options_with(access))
