"""The server's bounds: on memory, on time, and on what a body may hold."""

import asyncio
import base64
import io
import json
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import openai
import psutil
import pytest
from PIL import Image

from mmproc.server import body, gate, workers
from mmproc.server.budget import Budget
from mmproc.server.errors import HttpError
from mmproc.server.metrics import Metrics
from mmproc.server.options import Access, ServerOptions
from tests.server.servers import CAT_URL, CHAT, KEY, SMALL, Server, ask
from tests.support.waiting import wait_until


def test_room_is_given_in_turn_and_one_that_is_too_large_runs_alone():
    async def main():
        budget, log = Budget(10), []

        async def hold(nbytes):
            with budget.share() as share:
                await budget.wait_for(share, nbytes)
                log.append((nbytes, budget.used))
                for _ in range(9):
                    await asyncio.sleep(0)

        tasks = [asyncio.create_task(hold(nbytes)) for nbytes in (6, 9, 25, 1, 3)]
        await asyncio.sleep(0)
        assert budget.free == 0
        tasks.pop(1).cancel()
        await asyncio.gather(*tasks)
        assert (log, budget.free) == ([(6, 6), (25, 25), (1, 1), (3, 4)], 10)

    asyncio.run(main())


def test_values_are_counted_outside_strings_only():
    assert body.parse_json(json.dumps(text := ['\\",[{' * 300_000, "\\", "a"]).encode()) == text
    for many in ([[]] * 200_000, ["\\"] * 600_000, ['"', *[0] * 250_000]):
        with pytest.raises(HttpError, match="JSON values"):
            body.parse_json(json.dumps(many).encode())


def test_a_url_in_a_text_is_not_replaced_by_its_download():
    def messages(image):
        parts = ["u", {"type": "text", "text": "u"}, {"image_url": {"url": image}}, {"video": [image]}]
        return [{"role": "system", "content": "u"}, {"role": "user", "content": parts}]

    assert body.with_downloads(messages("u"), {"u": b"file"}) == messages(b"file")


def decoder(kind):
    """Stands for one that meets a bad file."""
    if kind == "crash":
        os._exit(70)
    held = b"a" * (200 << 20) if kind == "grow" else None
    if kind in ("hang", "grow"):
        time.sleep(3600)
    return held or kind


@pytest.mark.slow
def test_a_decoder_that_crashes_hangs_or_grows_costs_one_request(monkeypatch):
    monkeypatch.setattr(workers, "_STALLED_SECONDS", 0)
    monkeypatch.setattr(workers, "_ABANDONED_SECONDS", 0)

    async def main(pool):
        def run(kind, seconds=3600):
            return pool.run(lambda: (kind, 100 << 20), seconds)

        *failures, answer = await asyncio.gather(run("crash"), run("hang", 0.1), run("grow"), run("fine"))
        assert [failure.code for failure in failures] == ["worker_crashed", "timeout", "out_of_memory"]
        assert (answer, pool.fault) == ("fine", None)
        abandoned = asyncio.create_task(run("hang"))
        await asyncio.sleep(0.01)
        assert "every worker" in pool.fault
        abandoned.cancel()
        assert await run("fine") == "fine"

    before = set(psutil.Process().children())
    with closing(workers.MediaWorkers(decoder, 1)) as pool:
        asyncio.run(main(pool))
    assert set(psutil.Process().children()) <= before


def test_a_client_that_stops_reading_loses_its_place(monkeypatch):
    monkeypatch.setattr(gate, "READING_SECONDS", 0.01)
    metrics, messages = Metrics([]), asyncio.Queue()

    async def app(scope, receive, send):
        await send({"type": "http.response.body"})

    async def blocked(message):
        await asyncio.Event().wait()

    messages.put_nowait({"type": "http.request", "body": b"{}"})
    door = gate.Gate(app, ServerOptions("m", Access(), False, 9, 1, 1, "error", {}), metrics, Budget(1))
    asyncio.run(door({"type": "http", "method": "POST", "path": CHAT, "headers": []}, messages.get, blocked))
    read = metrics.registry.get_sample_value
    assert (read("mmproc_disconnects_total"), read("mmproc_requests_in_flight")) == (1, 0)


def post(server, fields):
    """A connection whose answer is never read."""
    text = json.dumps(fields)
    client = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port))
    head = f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(text)}"
    client.sendall(f"{head}\r\n\r\n{text}".encode())
    return client


@pytest.mark.slow
def test_media_wait_for_room_or_get_429_while_text_is_answered_and_sigterm_ends_a_stuck_worker(checkpoint):
    flags = ["--queue-size", "1kB", "--workers", 1, "--drain-seconds", 1, "--shared-uuids"]
    with (
        Server(checkpoint("qwen3_vl"), *flags, "--mm-processor-kwargs", json.dumps(SMALL)) as server,
        ThreadPoolExecutor(1) as threads,
    ):
        Image.new("RGB", (64, 64)).save(png := io.BytesIO(), "PNG")
        small = ask("data:image/png;base64," + base64.b64encode(png.getvalue()).decode())
        endless = {"messages": ask(CAT_URL), "ignore_eos": True, "user": "a" * 300_000}
        with post(server, endless):
            wait_until(lambda: server.metric("mmproc_kv_pages_in_use"))
            held = server.metric("mmproc_pixel_bytes")
            waiting = threads.submit(server.create, small, max_tokens=1)
            wait_until(lambda: server.metric("mmproc_requests_in_flight") == 2)
            with pytest.raises(openai.RateLimitError, match="--queue-size"):
                server.create(user="a" * 300_000)
            assert server.create(max_tokens=20).usage.completion_tokens
            assert server.metric("mmproc_pixel_bytes") == held > 1000 and not waiting.done()
        assert waiting.result().usage.completion_tokens == 1

        sent = server.create(ask(CAT_URL, uuid="cat"), max_tokens=1)
        recalled = [{"role": "user", "content": [{"type": "image_url", "uuid": "cat"}, "What is this?"]}]
        assert server.create(recalled, max_tokens=1).usage == sent.usage
        server.wait_until_idle()
        assert server.metric("mmproc_pixel_bytes") + server.metric("mmproc_source_bytes") == 0

        children = psutil.Process(server.process.pid).children()
        for child in children:
            child.suspend()
        with post(server, {"messages": small}):
            wait_until(lambda: server.metric("mmproc_pixel_bytes"))
            assert server.create(max_tokens=1).usage.completion_tokens == 1
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait() == 0, server.log
        assert children and not any(child.is_running() for child in children)
