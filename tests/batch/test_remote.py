"""Jobs on a server: `mmproc serve` itself, and a stand-in on loopback that misbehaves on request."""

import base64
import functools
import io
import itertools
import json
import os
import socket
import threading
import time
import warnings
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av
import httpx
import numpy as np
import pytest
from PIL import Image

from mmproc import GenerationConfig, MultiModalProcessor, load_image
from mmproc.backends.base import BackendSpec
from mmproc.backends.remote import client
from mmproc.backends.remote.backend import RemoteBackend
from mmproc.backends.remote.client import RemoteOptions, key_variable
from mmproc.batch import run_batch
from mmproc.batch.answer import Answerer
from mmproc.batch.job_options import JobOptions
from mmproc.batch.prepare import Preparer
from mmproc.errors import BatchError, ContextLengthError, OptionError, OptionWarning, RequestError
from mmproc.protocols.config.fields import TYPES
from mmproc.protocols.openai.responses import Failure
from tests.anymodel.strangers import shared
from tests.batch.helpers import (
    SHORT,
    answers,
    chat,
    line_count,
    questions,
    read_output,
    run,
    schema_format,
    text_of,
    write_rows,
)
from tests.server.servers import KEY, Server
from tests.support.checkpoints import ALL_NAMES
from tests.support.media import SAMPLES, photo

SECRET = "sk-0123456789secret"
ANSWER = {
    "choices": [{"index": 0, "message": {"role": "assistant", "content": "ok"}, "finish_reason": "stop"}]
}
GREETING = [{"role": "user", "content": "Hi"}]
UNUSED_URL = "http://127.0.0.1:1/v1"  # for packing, which sends nothing
UNUSED = BackendSpec(RemoteBackend, {"base_url": UNUSED_URL})


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", SECRET)
    monkeypatch.delenv("MMPROC_API_KEY", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(client, "_FIRST_PAUSE", 0.002)


class StandIn(ThreadingHTTPServer):
    """`reply(body)` gives a status, a body and any headers, None to drop the connection, or a writer."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.reply = lambda body: (200, ANSWER)
        self.requests = []

    def replies(self, *replies):
        """These in turn, and then answers."""
        remaining = iter(replies)
        self.reply = lambda body: next(remaining, (200, ANSWER))


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(
            {"time": time.monotonic(), "path": self.path, "body": body, **self.headers}
        )
        if reply := self.server.reply(body):
            if callable(reply):
                with suppress(OSError):
                    reply(self.wfile)
                return
            status, content, *headers = reply
            with suppress(OSError):  # the job may have ended
                self.send_response(status)
                for header in headers:
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with StandIn() as server:
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        yield server
        server.shutdown()


def error(status, message="no", *headers):
    return status, {"error": {"message": message}}, *headers


def complete(url, **options):
    body = json.dumps({"messages": chat("the row")}).encode()
    return client.ChatClient(RemoteOptions(url, **options), "m").complete(body)


def packer(model, **options):
    """Makes the body that a job would send for a row."""
    preparer = Preparer(
        model, JobOptions.from_keywords(options, default_workers=1), SAMPLES, "answer", UNUSED
    )
    return lambda row: json.loads(preparer(row).packed.data)


def sent_files(body):
    parts = [part for part in body["messages"][-1]["content"] if part["type"] != "text"]
    return [io.BytesIO(base64.b64decode(part[part["type"]]["url"].partition(",")[2])) for part in parts]


@pytest.mark.slow
def test_mmproc_serve_answers_a_job_as_it_answers_the_original_files(model, folder, monkeypatch):
    Image.fromarray(photo(900, 500)).save(folder / "page.pdf")
    tool = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}
    parts = {
        "photo": [{"type": "image", "image": str(SAMPLES / "cat.jpg")}],
        "two": [
            {"type": "image", "image": str(SAMPLES / name), "max_pixels": 9000}
            for name in ("cat.jpg", "rocket.jpg")
        ],
        "document": [{"type": "document", "document": str(folder / "page.pdf")}],
        "video": [{"type": "video", "video": str(folder / "clip.mp4")}],
    }
    bodies = {
        name: {"messages": [{"role": "user", "content": [*media, "Why?"]}]} for name, media in parts.items()
    }
    bodies["sampled"] = {"messages": chat("Hi"), "temperature": 0.8, "top_k": 20, "seed": 3, "n": 2}
    bodies["shaped"] = {
        "messages": chat("Hi"),
        "repetition_penalty": 1.5,
        "logit_bias": {"70": 4},
        "top_logprobs": 2,
    }
    bodies["json"] = {"messages": chat("Hi"), "response_format": {"type": "json_object"}}
    bodies["continued"] = {"messages": [*chat("Hi"), {"role": "assistant", "content": "So"}]}
    bodies["continued"]["continue_final_message"] = True
    bodies["tools"] = {"messages": chat("Hi"), "tools": [tool], "tool_choice": "none"}
    rows = [{"custom_id": name, "body": body} for name, body in bodies.items()]
    monkeypatch.setenv("OPENAI_API_KEY", KEY)

    with Server(model, "--allow-dir", folder, "--allow-dir", SAMPLES) as served, warnings.catch_warnings():
        warnings.simplefilter("error", OptionWarning)  # as it would be if a token count differed
        summary = run_batch(model, rows, folder / "out.jsonl", SHORT, base_url=f"{served.url}/v1")
        assert summary.errors.keys() <= {"answer_cut"} and summary.failed <= 1  # the JSON
        for name, record in read_output(folder / "out.jsonl").items():
            direct = served.http.post("/v1/chat/completions", json=bodies[name] | {"max_tokens": 6}).json()
            answer = record["response"]["body"]
            assert answer["usage"] == direct["usage"], name
            texts = [
                [choice["message"]["content"] for choice in each["choices"]] for each in (answer, direct)
            ]
            assert texts[0] == texts[1], name

        sampled = bodies["sampled"] | {"max_tokens": 520}
        rows = [{"id": "streamed", **sampled}, {"id": "whole", "stop_loops": False, **sampled}]
        rows.append({"id": "loop", "prompt": "Hi", "logit_bias": {"70": 100}})
        run_batch(model, rows, folder / "long.jsonl", base_url=f"{served.url}/v1")
        long = answers(folder / "long.jsonl")
        assert long["loop"]["code"] == "answer_looped" and long["streamed"]["usage"] == long["whole"]["usage"]
        for ours, whole in zip(long["streamed"]["choices"], long["whole"]["choices"], strict=True):
            assert ours | {"message": {"refusal": None, **ours["message"]}} == whole


def test_pictures_are_upright_lossless_and_of_the_planned_size(model, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # turned a quarter
    Image.fromarray(photo(600, 300)).save(tmp_path / "turned.jpg", exif=exif)
    parts = [
        {"type": "image", "image": str(tmp_path / "turned.jpg")},
        {"type": "video", "video": str(SAMPLES / "clip.mp4"), "fps": 1},
    ]
    messages = [{"role": "user", "content": parts}]
    body = packer(model)({"messages": messages})
    image, video = MultiModalProcessor.from_pretrained(model)(messages).items
    png, mp4 = sent_files(body)

    assert Image.open(png).format == "PNG" and Image.open(png).height > Image.open(png).width
    assert np.array_equal(Image.open(png), image.pixels[0])
    with av.open(mp4) as container:
        assert container.streams.video[0].average_rate == pytest.approx(video.fps)
        assert np.array_equal(
            [frame.to_ndarray(format="rgb24") for frame in container.decode()], video.pixels
        )
    assert str(tmp_path) not in json.dumps(body)


@pytest.mark.parametrize("name", ALL_NAMES)
def test_what_is_sent_has_as_many_tokens_as_the_original(name, checkpoint):
    pack, processor = packer(checkpoint(name)), MultiModalProcessor.from_pretrained(checkpoint(name))
    for size in ((640, 427), (61, 333)):
        messages = chat("Why?", photo(*size))
        assert processor.count_tokens(pack({"messages": messages})["messages"]) == processor.count_tokens(
            messages
        )


def test_tiles_are_sent_as_one_picture(checkpoint):
    messages = chat("Why?", str(SAMPLES / "cat.jpg"))
    processor = MultiModalProcessor.from_pretrained(checkpoint("smolvlm"))
    (item,) = processor(messages).items
    (png,) = sent_files(packer(checkpoint("smolvlm"))({"messages": messages}))
    assert len(item.pixels) > 1 and Image.open(png).size == item.resized_size
    assert np.array_equal(
        processor(chat("Why?", load_image(png.getvalue()))).items[0].pixels[:-1], item.pixels[:-1]
    )


def test_a_long_prompt_is_shrunk_or_loses_turns_but_is_not_cut(model):
    row = {"messages": chat("Why?", photo(600, 600))}
    (png,) = sent_files(packer(model, max_model_len=64, overflow="shrink")(row))
    assert max(Image.open(png).size) < 200
    turns = [*chat("word " * 50), {"role": "assistant", "content": "No."}, *chat("Why?")]
    assert packer(model, max_model_len=64, overflow="drop_turns")({"messages": turns})["messages"] == chat(
        "Why?"
    )
    with pytest.raises(ContextLengthError, match="truncate' cannot cut"), pytest.warns(match="question"):
        packer(model, max_model_len=64, overflow="truncate")({"messages": turns})


def test_a_model_with_no_family_is_sent_its_pictures_as_they_are():
    messages = chat("Why?", photo(90, 60))
    chat_with_pictures = shared("video_llama_3").with_pictures(messages)
    (pictures,) = chat_with_pictures.pictures.values()
    assert np.array_equal(pictures.pixels, [photo(90, 60)])
    assert chat_with_pictures.num_tokens == len(shared("video_llama_3")(messages))


def test_a_plain_job_sends_only_openais_own_fields(model):
    assert packer(model)({"prompt": "Why?"}) == {"model": model, "messages": chat("Why?"), "temperature": 0}


TOOLS = [{"type": "function", "function": {"name": "look"}}]
SAMPLING = {"temperature": 1, "top_p": 1}
# Each option, with the fields that it adds to a body, or None if it is refused.
OPTIONS = [
    ({"max_new_tokens": 5, "min_new_tokens": 2}, {"max_tokens": 5, "min_tokens": 2}),
    (
        {"max_length": 100, "min_length": 90},
        lambda prompt: {"max_tokens": 100 - prompt, "min_tokens": 90 - prompt},
    ),
    ({"do_sample": True, "seed": 1, "num_return_sequences": 2}, SAMPLING | {"seed": 1, "n": 2}),
    ({"decode_strategy": "sampling", "min_p": 0.1}, SAMPLING | {"min_p": 0.1}),
    *[
        (same, same)
        for same in (
            {"temperature": 0.5, "top_p": 0.9, "top_k": 4},
            {
                "repetition_penalty": 1.2,
                "presence_penalty": 1,
                "frequency_penalty": -1,
                "logit_bias": {"3": 1},
            },
            {"bad_words": ["no"], "stop": ["."], "stop_token_ids": [4], "ignore_eos": True},
            {"skip_special_tokens": False, "response_format": {"type": "json_object"}},
            {"tools": TOOLS, "tool_choice": "none", "parallel_tool_calls": False},
            {"reasoning_effort": "low"},
            {"reasoning_effort": "high"},
        )
    ],
    ({"logprobs": 3}, {"logprobs": True, "top_logprobs": 3}),
    ({"pad_token_id": 0}, {}),  # nothing is ever padded
    ({"prediction": "Because."}, {}),  # it could only make the answer come sooner
    ({"stop_loops": True}, {}),  # the job sees to that itself
    (
        {
            "num_beams": 4,
            "num_beam_groups": 2,
            "diversity_rate": 1,
            "length_penalty": 2,
            "early_stopping": True,
        },
        None,
    ),
    ({"no_repeat_ngram_size": 2}, None),
    ({"bad_words_ids": [[1]]}, None),
    ({"stop_token_ids": [[1, 2]]}, None),
    ({"reasoning_max_tokens": 9}, None),
    ({"reasoning_closing": "Enough."}, None),
    ({"chat_template": "{{ messages }}"}, None),
    *[({f"{name}_token_id": 1}, None) for name in ("bos", "eos", "forced_bos", "forced_eos")],
]


def test_every_generation_option_is_sent_or_refused(model):
    assert {name for options, _ in OPTIONS for name in options} >= set(TYPES)
    pack, prompt = packer(model), MultiModalProcessor.from_pretrained(model).count_tokens(chat("Why?"))
    plain = pack({"prompt": "Why?"})
    for options, fields in OPTIONS:
        if fields is None:
            with pytest.raises(OptionError, match=next(iter(options))):
                pack({"prompt": "Why?", **options})
        else:
            assert pack({"prompt": "Why?", **options}) == plain | (
                fields(prompt) if callable(fields) else fields
            )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"base_url": "127.0.0.1:1"}, "must be an http or https URL"),
        ({"base_url": "http://me:hunter2@127.0.0.1:1/v1"}, "put the key in MMPROC_API_KEY"),
        ({"engine_options": {"concurency": 2}}, "did you mean 'concurrency'"),
        ({"engine_options": {"concurrency": 0}}, "concurrency must be"),
        ({"dtype": "bfloat16"}, "the server runs the model"),
        ({"backend": "vllm"}, "backend and ray cannot apply"),
        ({"ray": True}, "backend and ray cannot apply"),
        ({"config": GenerationConfig(num_beams=2)}, "num_beams cannot be sent"),
        ({"chat_template": "{{ messages }}"}, "give chat_template to the server"),
        ({"base_url": None, "served_model_name": "m"}, "needs base_url"),
        ({"base_url": None, "backend": "vlm"}, "did you mean 'vllm'"),
    ],
)
def test_a_job_that_cannot_work_is_refused_at_the_start(model, tmp_path, options, message):
    with pytest.raises(OptionError, match=message) as refusal:
        run_batch(model, [{"prompt": "Why?"}], tmp_path / "out.jsonl", **{"base_url": UNUSED_URL} | options)
    assert "hunter2" not in str(refusal.value) and not (tmp_path / "out.jsonl").exists()


@pytest.mark.parametrize("suffix", ["", "/", "/chat/completions", " \n"])
def test_the_base_url_may_be_typed_in_any_usual_way(server, suffix):
    assert complete(server.url + suffix) == ANSWER
    assert server.requests[0]["path"] == "/v1/chat/completions"


def test_passing_faults_are_retried(server):
    server.replies(error(500), None, error(503), error(408), (200, {"error": "overloaded"}), error(429))
    assert complete(server.url) == ANSWER
    assert len(server.requests) == 7


def test_retry_after_is_honoured(server):
    server.replies(error(429, "slow down", ("Retry-After", "1")))
    assert complete(server.url) == ANSWER
    first, second = server.requests
    assert second["time"] - first["time"] >= 1

    server.replies(error(429, "quota", ("Retry-After", "86400")))
    with pytest.raises(BatchError, match="asks to wait 86,400 s"):
        complete(server.url)


def test_a_rate_limit_uses_up_no_retries_while_other_rows_are_answered(server):
    chat_client = client.ChatClient(RemoteOptions(server.url, max_retries=1), "m")

    def reply(body):
        if body == "patient" and len(server.requests) < 10:
            chat_client.complete(b'"another"')
            return error(429)
        return 200, ANSWER

    server.reply = reply
    assert chat_client.complete(b'"patient"') == ANSWER
    assert [request["body"] for request in server.requests].count("patient") == 6


def test_a_row_that_the_server_refuses_or_fails_on_fails_alone(server):
    server.replies(error(400, "too odd"))
    assert complete(server.url) == Failure("invalid_request", "the server refused it with HTTP 400: too odd")
    assert [request["body"]["messages"] for request in server.requests[1:]] == [GREETING]
    server.replies((400, {"error": {"message": "too long", "code": "context_length_exceeded"}}))
    assert complete(server.url).code == "context_length_exceeded"

    server.reply = lambda body: error(500, "oops") if "the row" in str(body) else (200, ANSWER)
    failure = complete(server.url, max_retries=1)
    assert failure.code == "generation_failed" and "HTTP 500: oops" in failure.message


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (error(500), "no answer in 3 tries: HTTP 500"),
        (error(429), "no answer in 3 tries: HTTP 429"),
        (None, "no answer in 3 tries: RemoteProtocolError"),
        ((200, "<html>"), "not a chat completion"),
        (error(401), "check OPENAI_API_KEY"),
        (error(400, "API key not valid"), "not even a greeting.*API key not valid.*check OPENAI_API_KEY"),
        (error(403), "not even a greeting"),
        (error(404), "check --served-model-name"),
        (error(307, "moved", ("Location", "/elsewhere")), "check the base URL"),
    ],
)
def test_a_fault_of_the_server_ends_the_job(server, reply, message):
    server.reply = lambda body: reply
    with pytest.raises(BatchError, match=message):
        complete(server.url, max_retries=2)
    assert {request["path"] for request in server.requests} == {"/v1/chat/completions"}


def test_a_port_that_nobody_listens_on_ends_the_job():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        with pytest.raises(BatchError, match="ConnectError"):
            complete(f"http://127.0.0.1:{held.getsockname()[1]}/v1", max_retries=1)


def test_a_server_that_stays_down_leaves_its_rows_for_the_next_run(model, folder, server):
    rows, output = write_rows(folder / "in.jsonl", questions(6)), folder / "out.jsonl"
    options = {"base_url": server.url, "engine_options": {"concurrency": 1, "max_retries": 2}}
    server.reply = lambda body: (200, ANSWER) if len(server.requests) <= 2 else error(503)
    with pytest.raises(BatchError, match="run the job again to resume"):
        run_batch(model, rows, output, **options)
    assert [text_of(record) for record in read_output(output).values()] == ["ok", "ok"]

    with pytest.raises(BatchError, match="written with other"):
        run_batch(model, rows, output, **options, served_model_name="another")
    server.replies()
    server.requests.clear()
    summary = run_batch(model, rows, output, base_url=server.url + "/")
    assert len(server.requests) == 4 and line_count(output) == 6 and not summary.failed


def test_requests_in_flight_are_bounded(model, folder, server):
    in_flight, counts, together = [], [], threading.Barrier(3)

    def reply(body):
        in_flight.append(body)
        together.wait()  # so fewer than three at once would fail too
        time.sleep(0.05)
        counts.append(len(in_flight))
        together.wait()
        in_flight.pop()
        return 200, ANSWER

    server.reply = reply
    rows = write_rows(folder / "in.jsonl", questions(9))
    run_batch(model, rows, folder / "out.jsonl", base_url=server.url, engine_options={"concurrency": 3})
    assert counts == [3] * 9


def test_the_command_needs_no_torch_warns_once_and_never_shows_the_key(model, folder, server):
    def reply(body):
        if "Question 1" in str(body):
            return error(400, f"Bearer {SECRET} sent this")
        if "Question 4" in str(body):
            return error(401, f"Incorrect API key provided: {SECRET}.")
        return 200, ANSWER | {"echo": SECRET, "usage": {"prompt_tokens": 999, "completion_tokens": 1}}

    server.reply = reply
    blockers = folder / "blockers"  # the workers get this path too
    blockers.mkdir()
    for package in ("torch", "transformers"):
        (blockers / f"{package}.py").write_text(f"raise SystemExit('{package} was imported')")
    rows, output = write_rows(folder / "in.jsonl", questions(5)), folder / "out.jsonl"
    flags = ["--base-url", server.url, "--served-model-name", "big", "--engine-options", '{"concurrency": 1}']
    result = run(
        *["batch", "-m", model, rows, output, "--workers", 1, *flags],
        before="import logging; logging.basicConfig(level=logging.DEBUG)",
        env=os.environ | {"PYTHONPATH": str(blockers), "OPENAI_API_KEY": f"{SECRET}\n"},
    )

    assert result.returncode == 1 and "Incorrect API key provided: [key]" in result.stderr
    assert result.stderr.count("warning: the server counts 999 prompt tokens") == 1
    assert (
        "Bearer [key] sent this" in read_output(output)["q1"]["error"]["message"] and line_count(output) == 4
    )
    assert SECRET not in result.stdout + result.stderr + output.read_text()
    assert {(each["Authorization"], each["body"]["model"]) for each in server.requests} == {
        (f"Bearer {SECRET}", "big")
    }


def test_a_key_that_no_header_can_hold_is_refused_unprinted(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", f"“{SECRET}”")
    with pytest.raises(OptionError, match="one line of ASCII") as refusal:
        complete(UNUSED_URL)
    assert SECRET not in str(refusal.value)


@pytest.mark.parametrize(
    ("url", "environ", "variable"),
    [
        ("https://api.openai.com/v1", {"MMPROC_API_KEY": "m"}, "OPENAI_API_KEY"),
        ("https://eu.api.openai.com/v1", {}, "OPENAI_API_KEY"),
        ("http://api.openai.com/v1", {}, "MMPROC_API_KEY"),
        ("https://api.openai.com.example/v1", {}, "MMPROC_API_KEY"),
        ("https://notapi.openai.com/v1", {}, "MMPROC_API_KEY"),
        ("http://localhost:8000/v1", {}, "OPENAI_API_KEY"),
        ("http://[::1]:8000/v1", {}, "OPENAI_API_KEY"),
        ("http://127.0.0.1:8000/v1", {"MMPROC_API_KEY": "m"}, "MMPROC_API_KEY"),
        ("http://127.0.0.1.example/v1", {}, "MMPROC_API_KEY"),
        ("https://a.example/v1", {"OPENAI_BASE_URL": "https://A.example:443/v1/"}, "OPENAI_API_KEY"),
        ("http://a.example/v1", {"OPENAI_BASE_URL": "https://a.example/v1"}, "MMPROC_API_KEY"),
        ("https://a.example:8443/v1", {"OPENAI_BASE_URL": "https://a.example/v1"}, "MMPROC_API_KEY"),
        ("https://b.example/v1", {"OPENAI_BASE_URL": "https://a.example/v1"}, "MMPROC_API_KEY"),
    ],
)
def test_openais_key_goes_to_no_other_server(url, environ, variable):
    assert key_variable(httpx.URL(url), {"OPENAI_API_KEY": SECRET, **environ}) == variable


def test_a_forbidden_row_fails_alone_even_if_the_model_takes_no_max_tokens(server):
    server.reply = lambda body: (
        error(403, "flagged")
        if "the row" in str(body)
        else error(400)
        if "max_tokens" in body
        else (200, ANSWER)
    )
    assert complete(server.url) == Failure("content_filtered", "the server refused it with HTTP 403: flagged")


@pytest.mark.parametrize(
    "details",
    [
        {"code": 400, "type": "exceed_context_size_error", "message": "too big"},
        {"code": 400, "message": "This model's maximum context length is 4096 tokens."},
        {"message": "The input (9000 tokens) is longer than the model's context length (4096 tokens)."},
    ],
)
def test_each_servers_word_for_a_full_context_is_known(server, details):
    server.replies((400, {"error": details}))
    assert complete(server.url).code == "context_length_exceeded"


@pytest.mark.parametrize("opening", [b"HTTP/1.0 200 OK\r\n\r\n", b"HTTP/1.0 200 OK\r\nSlow:"])
def test_the_timeout_covers_a_reply_that_never_ends(server, opening):
    has_given_up = threading.Event()

    def drip(out):
        out.write(opening)
        while not has_given_up.wait(0.02):
            out.write(b" ")

    server.reply = lambda body: drip
    with pytest.raises(BatchError, match="no whole reply within timeout"):
        complete(server.url, timeout=0.2, max_retries=0)
    has_given_up.set()


def test_an_endless_reply_fails_its_row_at_the_limit(server):
    def flood(out):
        out.write(b"HTTP/1.0 200 OK\r\n\r\n")
        while True:
            out.write(b" " * 4096)

    server.replies(flood)
    assert complete(server.url, max_reply_bytes=10_000).code == "limit_exceeded"


def answered(content="ok", reason="stop", usage=None, **message):
    choice = {"message": {"content": content, **message}, "finish_reason": reason}
    return {"choices": [choice], "usage": usage}


def calling(name, arguments, reason="tool_calls"):
    return answered(None, reason, tool_calls=[{"function": {"name": name, "arguments": arguments}}])


@functools.cache
def preparer_of(model):
    preparer = Preparer(model, JobOptions.from_keywords({}, default_workers=1), SAMPLES, "answer", UNUSED)
    return preparer


def outcome_of(model, server, row, **options):
    """What a job makes of the server's reply to this row."""
    preparer = preparer_of(model)
    answerer = Answerer(RemoteBackend(preparer.processor, {"base_url": server.url, **options}))
    assert answerer.add("row", preparer({"prompt": "Why?", **row})) is None
    while not (ended := dict(answerer.step())):
        pass
    return ended["row"]


PRICE = {"type": "object", "properties": {"total": {"multipleOf": 0.01}}, "required": ["total"]}
PRICED = {"response_format": schema_format(PRICE)}
STRICT = {"tools": [{"type": "function", "function": {"name": "pay", "parameters": PRICE, "strict": True}}]}
PICTURED = {"image": photo(448, 448)}


@pytest.mark.parametrize(
    ("row", "reply", "code"),
    [
        ({}, answered("Half an", "error"), "generation_failed"),
        ({}, answered("Half", "abort"), "generation_failed"),
        ({}, answered("Half") | {"error": {"message": "upstream timed out"}}, "generation_failed"),
        ({}, {"choices": [{"message": {}}]}, "generation_failed"),
        ({}, answered(None, reasoning_content="Hm."), "generation_failed"),
        ({}, answered("", None), "generation_failed"),
        ({}, answered("", "stop"), None),
        ({}, answered("ok", None), None),
        ({}, answered("ok", "eos_token"), None),
        ({}, answered("Ha", "content_filter"), "content_filtered"),
        ({}, answered(None, refusal="I can't."), "content_filtered"),
        ({"n": 3, "temperature": 1}, answered(), "invalid_answer"),
        (PRICED, answered("Sure! It is 5."), "invalid_answer"),
        (PRICED, answered('{"sum": 5}'), "invalid_answer"),
        (PRICED, answered('{"total": NaN}'), "invalid_answer"),
        (PRICED, answered('{"total": 19.99}'), None),
        ({"response_format": {"type": "json_object"}}, answered("[]"), "invalid_answer"),
        ({"tools": TOOLS, "tool_choice": "required"}, answered(), "invalid_answer"),
        ({"tools": TOOLS}, calling("look", '{"at": '), "invalid_answer"),
        ({"tools": TOOLS}, calling("look", ""), None),
        (STRICT, calling("pay", "{}"), "invalid_answer"),
        (STRICT, calling("steal", "{}"), "invalid_answer"),
        (STRICT, calling("pay", {"total": 5}), None),
        (PICTURED, answered(usage={"prompt_tokens": 20}), "prompt_incomplete"),
        (PICTURED, answered(usage={"prompt_tokens": 0}), None),
        ({"prompt": "so " * 500}, answered(usage={"prompt_tokens": 128}), "prompt_incomplete"),
        ({}, answered("Half", "length"), "answer_cut"),
        ({}, answered("Half", "MAX_TOKENS"), "answer_cut"),
        ({"max_tokens": 9}, answered("Half", "length"), None),
        ({"max_tokens": 9}, answered("Half", "length", {"completion_tokens": 9}), None),
        ({"max_tokens": 9}, answered("Half", "length", {"completion_tokens": 4}), "answer_cut"),
        ({"max_tokens": 10**7}, answered("Half", "length"), "answer_cut"),
        ({"max_tokens": 9, **PRICED}, answered('{"total": 1', "length"), "answer_cut"),
        ({"max_tokens": 9, "tools": TOOLS}, answered('<tool_call>{"na', "length"), "answer_cut"),
        ({"max_tokens": 9, "tools": TOOLS}, calling("look", '{"at', "length"), "answer_cut"),
        ({"max_tokens": 9, "tools": TOOLS}, answered("It is a", "length"), None),
    ],
)
def test_only_a_whole_answer_to_the_whole_row_succeeds(checkpoint, server, row, reply, code):
    server.replies((200, reply))
    outcome = outcome_of(checkpoint("qwen3_vl"), server, row)
    assert (outcome.code if isinstance(outcome, Failure) else None) == code, outcome


def test_one_small_picture_among_others_is_missed(model, server):
    large, small = photo(448, 448), photo(112, 112)
    without = preparer_of(model)({"prompt": "Why?", "images": [large]}).num_tokens
    server.replies((200, answered(usage={"prompt_tokens": without})))
    assert outcome_of(model, server, {"images": [large, small]}).code == "prompt_incomplete"


def test_a_server_that_counts_in_another_way_can_be_trusted(model, server):
    server.replies((200, answered(usage={"prompt_tokens": 20})))
    assert outcome_of(model, server, PICTURED, check_prompt_tokens=False)["usage"]["prompt_tokens"] == 20


def test_parts_are_joined_and_half_an_emoji_is_replaced(model, server):
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    server.replies((200, answered([thought, {"type": "text", "text": "A 🐈 \ud83d"}])))
    (choice,) = outcome_of(model, server, {})["choices"]
    assert choice["message"] == {"content": "A 🐈 \ufffd", "reasoning_content": "Hm."}


def test_content_tokens_stay_and_control_tokens_go(model, server):
    box = "<|box_start|>(1,2),(3,4)<|box_end|>"
    server.reply = lambda body: (
        200,
        answered("(1,2),(3,4)" if body.get("skip_special_tokens", True) else box + "<|im_end|>"),
    )
    assert outcome_of(model, server, {})["choices"][0]["message"]["content"] == box

    server.reply = lambda body: (
        error(400, "Unknown: skip_special_tokens") if "skip_special_tokens" in body else (200, ANSWER)
    )
    assert outcome_of(model, server, {})["choices"] == ANSWER["choices"]


def test_a_cut_answer_stays_failed_until_it_is_retried(model, folder, server):
    rows, output = write_rows(folder / "in.jsonl", [{"prompt": "Why?"}]), folder / "out.jsonl"
    server.replies((200, answered("Half", "length")))
    for _ in range(2):
        summary = run_batch(model, rows, output, base_url=server.url, workers=1)
        assert (summary.succeeded, summary.errors, summary.cut_short) == (0, {"answer_cut": 1}, 1)
    assert text_of(read_output(output)["1"]) == "Half" and len(server.requests) == 1
    summary = run_batch(model, rows, output, base_url=server.url, workers=1, retry_truncated=True)
    assert (summary.succeeded, summary.failed, text_of(read_output(output)["1"])) == (1, 0, "ok")


@pytest.fixture(scope="module")
def eight_seconds(tmp_path_factory):
    path = tmp_path_factory.mktemp("video") / "clip.mp4"
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=10, width=64, height=64)
        for level in range(80):
            container.mux(stream.encode(av.VideoFrame.from_image(Image.new("L", (64, 64), 3 * level))))
        container.mux(stream.encode())
    return str(path)


@pytest.mark.parametrize("options", [{}, {"fps": 5}, {"end_time": 3}])
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4", "glm4v", "smolvlm"])
def test_a_clip_keeps_its_frames_and_times(checkpoint, eight_seconds, name, options):
    preparer = preparer_of(checkpoint(name))
    messages = [{"role": "user", "content": [{"type": "video", "video": eight_seconds, **options}, "When?"]}]
    body = json.loads(preparer({"messages": messages}).packed.data)
    (there,) = preparer.processor(body["messages"], mm_processor_kwargs=body["mm_processor_kwargs"]).items
    (here,) = preparer.processor(messages).items
    assert there.num_tokens == here.num_tokens
    distinct = len(set(here.timestamps))
    is_told_seconds = name != "qwen3_vl"  # whole ones
    assert there.timestamps[:distinct] == pytest.approx(
        here.timestamps[:distinct], abs=1 if is_told_seconds else 0.25
    )


def test_a_clip_whose_times_cannot_be_sent_is_refused(checkpoint, model, eight_seconds):
    def row(**video):
        return {"messages": [{"role": "user", "content": [{"type": "video", **video}]}]}

    late = row(video=eight_seconds, start_time=5)
    with pytest.raises(RequestError, match="frame is at 5 s"):
        preparer_of(checkpoint("qwen3_vl"))(late)
    assert preparer_of(model)(late).packed  # this model is told only the frames' distances
    with pytest.raises(RequestError, match="unevenly"):
        preparer_of(model)(row(video=[photo(56, 56)] * 6, timestamps=[0, 1, 2, 3, 30, 31]))


def streamed(texts, ending=("stop",)):
    """A writer of server-sent events: a chunk for each text, and one for the finish reason in `ending`."""

    def write(file):
        file.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n: hello\r\n\r\n")
        deltas = ({"delta": {"content": text}} for text in texts)
        for choice in itertools.chain(deltas, ({"finish_reason": reason} for reason in ending)):
            file.write(f"data: {json.dumps({'choices': [choice]})}\r\n\r\n".encode())

    return write


def test_a_long_answer_is_streamed_and_left_when_it_loops(model, server, tmp_path):
    server.replies(
        streamed(itertools.repeat("And again. ")),
        streamed(["Half"], ending=()),
        streamed(["Wh", "ole \u2028é"]),
        error(400, "Unrecognized request argument: stream_options"),
    )
    options = {"base_url": server.url, "engine_options": {"concurrency": 1}, "workers": 1}
    run_batch(model, [{"prompt": "Why?"}] * 4, tmp_path / "out.jsonl", **options)

    looped, *others = read_output(tmp_path / "out.jsonl").values()
    assert looped["error"]["code"] == "answer_looped" and len(text_of(looped)) < 1000
    assert [(line["error"], text_of(line)) for line in others] == [
        (None, text) for text in ("Whole \u2028é", "ok", "ok")
    ]
    rows = [request["body"] for request in server.requests if request["body"]["messages"] != GREETING]
    assert [body.get("stream") for body in rows] == [True] * 4 + [None] * 2
