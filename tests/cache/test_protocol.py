"""The wire format, spoken by hand from each end."""

import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zmq
from msgspec import msgpack

from mmproc.cache import CacheClient
from tests.cache.servers import header, held, pixels
from tests.support.waiting import FOREVER


def ask(socket, *frames):
    socket.send_multipart(frames)
    reply, *data = socket.recv_multipart()
    return msgpack.decode(reply), data


@pytest.mark.parametrize("kind", [zmq.DEALER, zmq.REQ])
def test_the_documented_messages(serve, raw_socket, kind):
    socket = raw_socket(kind)
    socket.connect(serve("--max-size", "1MB").endpoint)
    put = header(op="put", keys=["a", "b", "big"], shapes=[[2, 2], [3], [2_000_000]])
    reply, _ = ask(socket, put, b"1234", b"xyz", bytes(2_000_000))
    assert reply == {"version": 1, "id": 7, "max_item_bytes": 999_488}
    reply, data = ask(socket, header(id=8, op="get", keys=["b", "big", "a"]))
    assert (reply["id"], reply["shapes"], data) == (8, [[3], None, [2, 2]], [b"xyz", b"1234"])
    stats = ask(socket, header(op="stats", forget=["a"]))[0]["stats"]
    assert [stats[name] for name in ("entries", "hits", "misses", "puts", "declined")] == [1, 2, 1, 2, 1]


def test_a_bad_message_gets_an_error_and_changes_nothing(serve, raw_socket):
    server = serve("--max-size", "1MB")
    server.client().put({"kept": pixels(0)})
    socket = raw_socket(zmq.DEALER)
    socket.connect(server.endpoint)
    for frames, request_id, cause in [
        ([b""], 0, "truncated"),
        ([b"hello"], 0, "object"),
        ([pickle.dumps(["kept"])], 0, "bad request"),
        ([header(id=-1, op="ping")], 0, "id"),
        ([header(op="ping")[:-1]], 0, "truncated"),
        ([b"\x81\xa1x" + b"\x91" * 100_000], 0, "bad request"),
        ([header(version=2, op="something new", more=1)], 7, "protocol version 1, not 2"),
        ([header(op="delete")], 7, "delete"),
        ([header(op="get", key="kept")], 7, "unknown field"),
        ([header(op="get", keys="kept")], 7, "keys"),
        ([header(op="get", keys=["k" * 129])], 7, "128"),
        ([header(op="get", keys=["k"] * 4097)], 7, "too many keys"),
        ([header(op="get", keys=["k" * 100] * 50_000)], 0, "header is too large"),
        ([header(op="clear"), b"stray"], 7, "frames do not match"),
        ([header(op="put", keys=["kept"])], 7, "one shape for each key"),
        ([header(op="put", keys=["kept"], shapes=[[4]])], 7, "frames do not match"),
        ([header(op="put", keys=["kept"], shapes=[[4]]), b"123"], 7, "frames do not match"),
        ([header(op="put", keys=["kept"], shapes=[[-1, -1]]), b"1"], 7, "shapes"),
        ([header(op="put", keys=["kept"], shapes=[[17 << 20]]), bytes(17 << 20)], 7, "message is too large"),
    ]:
        reply, _ = ask(socket, *frames)
        assert reply["id"] == request_id and cause in reply["error"], reply
    np.testing.assert_array_equal(server.client().get(["kept"])[0], pixels(0))

    generator = random.Random(0)
    for _ in range(500):
        damaged = bytearray(header(op="put", keys=["a", "b"], shapes=[[2, 2], None], forget=["c"]))
        for _ in range(generator.randint(1, 3)):
            damaged[generator.randrange(len(damaged))] = generator.randrange(256)
        assert ask(socket, damaged, b"1234")[0]["version"] == 1
    assert server.stop() == (0, "")


def test_a_large_request_is_split_into_batches(serve, raw_socket):
    server = serve()
    items = {str(seed): pixels(seed, size) for seed, size in enumerate([7 << 20] * 3 + [18 << 20, 100])}
    server.client().put(items)
    for found, expected in zip(server.client().get(list(items)), items.values(), strict=True):
        assert np.array_equal(found, expected)
    socket = raw_socket(zmq.DEALER)
    socket.connect(server.endpoint)
    notice, _ = ask(socket, header(op="get", keys=list(items)))
    reply, *data = socket.recv_multipart()
    assert len(msgpack.decode(reply)["shapes"]) == 2
    assert notice["pending_bytes"] == sum(map(len, data))


@pytest.fixture
def scripted(endpoint, raw_socket):
    """`scripted(script)` runs `script(receive)` as the server; `receive()` gives a request and a replier."""
    router = raw_socket(zmq.ROUTER)
    router.bind(endpoint)

    def receive():
        sender, request, *_ = router.recv_multipart()
        request = msgpack.decode(request)

        def reply(*data, **fields):
            router.send_multipart([sender, header(**{"id": request["id"]} | fields), *data])

        return request | {"sender": sender}, reply

    with ThreadPoolExecutor(1) as pool:
        yield lambda script: pool.submit(script, receive)


def test_a_late_reply_is_not_taken_for_the_next_and_the_connection_is_kept(endpoint, scripted):
    def script(receive):
        first, reply_to_first = receive()
        reply_to_first(b"old", shapes=[[3]])
        second, reply = receive()
        reply_to_first(b"old", shapes=[[3]])
        reply(b"new", shapes=[[3]])
        return first["sender"] == second["sender"]

    same_connection = scripted(script)
    client = CacheClient(endpoint, timeout=FOREVER)
    assert [client.get([key])[0].tobytes() for key in "ab"] == [b"old", b"new"]
    assert same_connection.result()


@pytest.mark.parametrize(
    ("data", "fields", "cause"),
    [
        ([], {"version": 2}, "protocol version 2, not 1"),
        ([], {"error": "no, thank you"}, "no, thank you"),
        ([b"12"], {"shapes": [[3]]}, "frames do not match"),
        ([], {"shapes": [None, None]}, "2 answers to 1 keys"),
        ([], {"shapes": "x"}, "shapes"),
    ],
)
def test_a_bad_reply_is_a_miss_with_a_warning(endpoint, scripted, data, fields, cause):
    scripted(lambda receive: receive()[1](*data, **fields))
    with pytest.warns(RuntimeWarning, match=cause):
        assert held(CacheClient(endpoint, timeout=FOREVER), ["a"]) == []
