"""`mmproc serve`, through the openai client."""

import json
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import httpx
import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from typer.testing import CliRunner

from mmproc import Engine, GenerationConfig, MMProcError, MultiModalProcessor
from mmproc.cli.app import app
from tests.cache.servers import Server as CacheServer
from tests.server.servers import BY, CAT, CAT_URL, CHAT, KEY, SMALL, TOOLS, Server, ask
from tests.support.waiting import wait_until


@pytest.fixture
def pictures():
    """A loopback server of the sample photos. `visits` has each path that was asked for."""
    visits = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            visits.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=CAT.parent)) as http:
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        yield http.server_port, visits
        http.shutdown()


def test_answers_are_the_engines_and_clients_run_together(server):
    engine = Engine.from_pretrained(server.model, "cpu", mm_processor_kwargs=SMALL)
    chats = [ask(), ask(CAT_URL), ask(CAT_URL, "Which colour?")]
    tokens_before = server.metric("mmproc_tokens_total", kind="completion")
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(partial(server.create, max_tokens=8, temperature=0), chats))
    expected = engine.generate(chats, GenerationConfig(max_new_tokens=8, do_sample=False))
    for answer, result in zip(answers, expected, strict=True):
        ChatCompletion.model_validate(answer.to_dict(), strict=True)
        assert (answer.choices[0].message.content, answer.model) == (result.content, server.model)
        assert answer.usage.total_tokens == result.usage.total_tokens
    counted = server.metric("mmproc_tokens_total", kind="completion") - tokens_before
    assert counted == sum(result.usage.completion_tokens for result in expected)
    count = server.http.post("/v1/count_tokens", json={"messages": chats[1]}).json()
    assert count == {
        "prompt_tokens": expected[1].usage.prompt_tokens,
        "max_model_len": engine.info.max_model_len,
    }


@pytest.mark.parametrize(
    "body",
    [
        {"n": 3, "max_tokens": 12, "logprobs": True, "top_logprobs": 2},
        {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "zoom"}}},
        {"functions": [TOOLS[0]["function"]], "function_call": {"name": "zoom"}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "by", "schema": BY}}},
    ],
    ids=lambda body: next(iter(body)),
)
def test_the_clients_own_joining_of_a_stream_gives_the_whole_answer(server, body):
    def essence(choice):
        message = choice.message
        calls = [call.function for call in message.tool_calls or ()] + [message.function_call]
        tokens = [token.bytes for token in choice.logprobs.content] if choice.logprobs else []
        return (
            message.content or None,
            [(c.name, c.arguments) for c in calls if c],
            tokens,
            choice.finish_reason,
        )

    body = {"model": server.model, "messages": ask(CAT_URL), "seed": 1, "temperature": 1, **body}
    whole = server.client.chat.completions.create(**body)
    with server.client.chat.completions.stream(**body, stream_options={"include_usage": True}) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        joined = stream.current_completion_snapshot
    assert list(map(essence, joined.choices)) == list(map(essence, whole.choices))
    assert (chunks[-1].choices, chunks[-1].usage) == ([], whole.usage)
    assert len({ChatCompletionChunk.model_validate(c.to_dict(), strict=True).id for c in chunks}) == 1


def test_a_thought_streams_apart_from_the_content(server):
    body = {"max_tokens": 12, "temperature": 0}
    opened = {"continue_final_message": True, "reasoning_max_tokens": 4, "ignore_eos": True}
    messages = [*ask(), {"role": "assistant", "content": "<think>"}]
    whole = server.create(messages, **body, extra_body=opened).choices[0].message
    deltas = [
        c.choices[0].delta.to_dict() for c in server.create(messages, **body, extra_body=opened, stream=True)
    ]
    for field in ("reasoning_content", "content"):
        assert "".join(delta.get(field, "") for delta in deltas) == getattr(whole, field) != ""


def test_models_health_and_the_key(server):
    assert [model.id for model in server.client.models.list()] == [server.model]
    assert server.client.models.retrieve(server.model).id == server.model
    assert server.url.startswith("http://127.0.0.1:")
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        assert [stranger.post(path).status_code for path in (CHAT, "/v1/count_tokens")] == [401, 401]
        assert stranger.get("/health").status_code == 200


UUID_ONLY = [{"role": "user", "content": [{"type": "image_url", "image_url": None, "uuid": "cat"}]}]
LARGE = {"min_pixels": 200_000, "max_pixels": 400_000}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "status", "code", "words"),
    [
        ({"model": "other"}, 404, "model_not_found", "other"),
        ({"messages": None}, 400, "invalid_request", "messages"),
        ({"temperature": -1}, 400, "invalid_request", "temperature"),
        ({"\ud800": 1}, 400, "invalid_request", "not supported"),
        ({"logit_bias": {"999999": 1}}, 400, "invalid_request", "logit_bias"),
        ({"n": 129}, 400, "invalid_request", "128"),
        ({"messages": ask(question="a b " * 9000)}, 400, "context_length_exceeded", "tokens"),
        ({"messages": ask("data:image/png;base64,AAAA")}, 400, "media_undecodable", "messages[0]"),
        ({"messages": UUID_ONLY}, 400, "invalid_request", "--shared-uuids"),
        ({"messages": ask(CAT_URL, uuid="cat")}, 400, "invalid_request", "--shared-uuids"),
        ({"messages": ask(str(CAT))}, 403, "media_forbidden", "local files"),
        ({"messages": ask(CAT.as_uri())}, 403, "media_forbidden", "local files"),
        ({"chat_template": "{{ 1 }}"}, 400, "invalid_request", "--chat-template"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, 400, "invalid_request", "--chat-template"),
        ({"limits": {"max_frames": 1e9}}, 400, "invalid_request", "limits"),
        ({"max_model_len": 10**6}, 400, "invalid_request", "max_model_len"),
        ({"messages": ask(CAT_URL), "mm_processor_kwargs": LARGE}, 400, "limit_exceeded", "server allows"),
        ({"messages": ask(CAT_URL, **LARGE)}, 400, "limit_exceeded", "server allows"),
        ({"stop": list(map(str, range(65)))}, 400, "limit_exceeded", "stop has 65"),
        ({"bad_words": ["a" * 1001]}, 400, "limit_exceeded", "bad_words"),
        ({"messages": [{"role": "user", "content": ["a"] * 10_001}]}, 400, "limit_exceeded", "parts"),
        ({"metadata": [0] * 250_000}, 413, "limit_exceeded", "JSON values"),
        ({"user": "a" * 1_000_000}, 413, "limit_exceeded", "--max-body-bytes"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_refusal_has_its_status_and_openais_shape(server, stream, body, status, code, words):
    response = server.http.post(CHAT, content=json.dumps({"messages": ask(), "stream": stream, **body}))
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (status, code) and words in error["message"]
    assert error.keys() >= {"message", "type", "param", "code"}


def test_bodies_and_paths_that_are_no_request(server):
    for content in (b"", b"{", b"[]", b"\xff", b"[" * 100_000):
        assert server.http.post(CHAT, content=content).status_code == 400
    assert server.http.post(CHAT, content=(b" " * 100_000 for _ in range(11))).status_code == 413
    for path, status in ((CHAT, 405), ("/v1/moderations", 404)):
        response = server.http.get(path)
        assert response.status_code == status and path in response.json()["error"]["message"]


@pytest.mark.parametrize("host", ["127.0.0.1", "pictures.test"])
def test_no_private_address_is_visited(server, pictures, host):
    port, visits = pictures
    messages = ask(f"http://{host}:{port}/cat.jpg")
    with pytest.raises(openai.PermissionDeniedError, match="loopback"):
        server.create(messages)
    assert server.http.post("/v1/count_tokens", json={"messages": messages}).status_code == 403
    assert not visits


def test_a_full_queue_gives_429_and_clients_that_leave_free_their_places_and_pages(server):
    """The requests never read their answers, of which none ends before the clients leave."""
    tokens_before = server.metric("mmproc_tokens_total", kind="completion")
    disconnects_before = server.metric("mmproc_disconnects_total")
    with ExitStack() as clients:
        for stream in (True, True, False, False):
            body = json.dumps({"messages": ask(), "ignore_eos": True, "stream": stream})
            head = f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}"
            client = clients.enter_context(
                socket.create_connection(("127.0.0.1", httpx.URL(server.url).port))
            )
            client.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        wait_until(lambda: server.metric("mmproc_requests_in_flight") == 4)
        wait_until(lambda: server.metric("mmproc_kv_pages_in_use") >= 4)
        with pytest.raises(openai.RateLimitError) as refusal:
            server.create()
        assert refusal.value.response.headers["retry-after"] == "1"
    server.wait_until_idle()
    assert server.metric("mmproc_disconnects_total") == disconnects_before + 4
    assert server.metric("mmproc_tokens_total", kind="completion") == tokens_before


@pytest.mark.slow
def test_flags_allow_more_a_cache_is_shared_and_sigterm_drains(checkpoint, pictures, tmp_path):
    """With Llama 4, so that the second back end answers."""
    cache = CacheServer(f"ipc://{tmp_path}/cache").start()
    flags = [
        "--allow-dir",
        CAT.parent,
        "--allow-private-addresses",
        "--shared-uuids",
        "--cache",
        cache.endpoint,
    ]
    with ExitStack() as stack:
        stack.callback(cache.kill)
        server = stack.enter_context(Server(checkpoint("llama4"), *flags))
        assert "transformers' generate answers" in server.log
        with pytest.raises(openai.BadRequestError) as miss:
            server.create(UUID_ONLY)
        assert miss.value.body["uuids"] == ["cat"]
        other = MultiModalProcessor.from_pretrained(server.model, cache=cache.endpoint)
        other([{"role": "user", "content": [{"type": "image", "image": CAT, "uuid": "cat"}]}])
        chats = [UUID_ONLY, ask(str(CAT), ""), ask(f"http://pictures.test:{pictures[0]}/cat.jpg", "")]
        answers = [server.create(chat, max_tokens=4, temperature=0) for chat in chats]
        assert len({answer.choices[0].message.content for answer in answers}) == 1
        with pytest.raises(openai.PermissionDeniedError):
            server.create(ask(__file__))

        usage = {"include_usage": True}
        stream = server.create(
            stream=True, stream_options=usage, max_tokens=200, extra_body={"ignore_eos": True}
        )
        server.process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].usage.completion_tokens == 200
        assert server.process.wait() == 0, server.log


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--api-key", " "], "--api-key is empty"),
        (["--api-key", "k", "--no-api-key"], "not both"),
        (["--allow-origin", "page.test"], "--allow-origin takes"),
        (["--allow-host", "http://models.test"], "--allow-host takes"),
        (["--max-requests", "0"], "--max-requests"),
        (["--processor-options", '{"media_policy": {}}'], "--allow-dir"),
        (["--chat-template-kwargs", '{"thinkin": 1}'], "thinkin"),
        (["--chat-template", "absent.jinja"], "cannot read absent.jinja"),
        (["--quantization", "int7"], "int7"),
        (["--port", "IN_USE"], "cannot listen"),
    ],
)
def test_a_mistake_stops_it_before_the_weights_load(checkpoint, pictures, flags, words):
    flags = [flag.replace("IN_USE", str(pictures[0])) for flag in flags]
    error = (
        CliRunner().invoke(app, ["serve", "-m", str(checkpoint("qwen3_vl")), "--port", "0", *flags]).exception
    )
    assert isinstance(error, MMProcError) and words in str(error)


def test_without_the_extra_it_is_named():
    code = "import sys; sys.modules['fastapi'] = None; from mmproc.cli.app import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "serve", "-m", "any"], capture_output=True, text=True)
    assert done.returncode == 1 and "mmproc[server]" in done.stderr and "Traceback" not in done.stderr


def test_a_prediction_is_counted_and_changes_no_stream(server):
    options = {"max_tokens": 24, "temperature": 0, "logit_bias": {"70": 100}, "logprobs": True}
    (plain,) = server.create(ask(), **options).choices
    options["prediction"] = {"type": "content", "content": plain.message.content}
    *chunks, last = server.create(ask(), stream=True, stream_options={"include_usage": True}, **options)
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(each.delta.content or "" for each in choices) == plain.message.content
    logprobs = [token.logprob for each in choices if each.logprobs for token in each.logprobs.content]
    assert logprobs == pytest.approx([token.logprob for token in plain.logprobs.content], abs=1e-4)
    details = last.usage.completion_tokens_details
    assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (24, 0)
