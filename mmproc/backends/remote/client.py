"""Posts requests to a server, tries again, and tells a row's fault from the server's."""

from __future__ import annotations

import json
import os
import re
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, fields
from ipaddress import ip_address
from typing import Any, NamedTuple, Self

import httpx

from mmproc import checks
from mmproc.backends.base import Outcome
from mmproc.backends.remote.replies import join_stream, read_completion, read_json
from mmproc.errors import BatchError, LimitError, OptionError
from mmproc.media.sources.http_client import proxy_for, shared_client
from mmproc.media.sources.transfer import THREAD_NAME
from mmproc.media.sources.urls import printable
from mmproc.protocols.openai.responses import Failure
from mmproc.retries import backoff, is_transient, retry_after

_ROUTE = "/chat/completions"

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0  # seconds, between tries
_LONGEST_RETRY_AFTER = 900
_CONNECT_SECONDS = 10
_BUSY = (429, 503)
_ROW_ERROR_CODES = {
    400: "invalid_request",
    403: "content_filtered",
    413: "limit_exceeded",
    415: "invalid_request",
    422: "invalid_request",
    451: "content_filtered",
}
# Only OpenAI has a code for it. llama.cpp says it in the error's type, and the others in its message.
_TOO_LONG = re.compile(
    r"context_length_exceeded|exceed_context_size|maximum (context|model) length|prompt is too long"
    r"|(exceed|longer than)[^.]{0,40}context (length|size|window)|token count[^.]{0,40}exceeds",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class RemoteOptions:
    """The checked options of a job on a server, as in docs/big-models.md."""

    base_url: str
    served_model_name: str | None = None
    concurrency: int = 32
    max_retries: int = 6
    timeout: float = 600
    max_reply_bytes: int = 64 * 2**20
    check_prompt_tokens: bool = True

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        """An option that is None counts as not given."""
        given = {name: value for name, value in options.items() if value is not None}
        checks.known_names(given, [option.name for option in fields(cls)], "option of a job on a server")
        return cls(**given)

    def __post_init__(self) -> None:
        _chat_url(self.base_url)
        if not isinstance(self.served_model_name, str | None):
            raise checks.refusal("served_model_name", "a string", self.served_model_name)
        object.__setattr__(self, "concurrency", checks.count("concurrency", self.concurrency, most=1024))
        object.__setattr__(self, "max_retries", checks.integer("max_retries", self.max_retries))
        object.__setattr__(self, "timeout", checks.positive("timeout", self.timeout, most=1e6))
        object.__setattr__(self, "max_reply_bytes", checks.count("max_reply_bytes", self.max_reply_bytes))
        checks.flag("check_prompt_tokens", self.check_prompt_tokens)

    @property
    def chat_url(self) -> httpx.URL:
        return _chat_url(self.base_url)


class _Reply(NamedTuple):
    status: int
    headers: httpx.Headers
    text: str


class _TransientError(Exception):
    """Worth another try. `is_busy` means that the server says so itself, and the row is not to blame."""

    def __init__(self, message: str, is_busy: bool = False) -> None:
        super().__init__(message)
        self.is_busy = is_busy


class ChatClient:
    """The connection to one server. Many threads use it at once."""

    def __init__(self, options: RemoteOptions, model_name: str) -> None:
        self._options = options
        self._model_name = model_name
        self._url = url = options.chat_url
        self._name = printable(options.base_url)
        self._key_variable = key_variable(url)
        self._key = api_key(self._key_variable)
        port = url.port or (443 if url.scheme == "https" else 80)
        # A proxy would read a key that is meant for this machine.
        self._http = shared_client(None if is_loopback(url) else proxy_for(url.scheme, url.host, port))
        self._closed = threading.Event()
        self._quiet_until = 0.0  # a Retry-After holds back every thread
        self._last_answer_time = 0.0

    def complete(self, body: bytes) -> Outcome:
        """The server's answer, or why this row has none. Raises `BatchError` if no row can have one."""
        pauses = self._pauses()
        while True:
            started = time.monotonic()
            try:
                return self._try(body)
            except _TransientError as error:
                if (pause := next(pauses, None)) is None:
                    return self._give_up(error)
                self._wait(pause)
                if error.is_busy and self._last_answer_time > started:  # it is serving others
                    pauses = self._pauses()

    def close(self) -> None:
        """End the threads' waiting. They send nothing more."""
        self._closed.set()

    def _pauses(self) -> Iterator[float]:
        return backoff(self._options.max_retries, _FIRST_PAUSE, _LONGEST_PAUSE)

    def _try(self, body: bytes) -> Outcome:
        """A refusal is the row's only if a greeting is answered: a wrong key or model can be a 400 too."""
        outcome = self._post(body)
        may_be_any_row = isinstance(outcome, Failure) and outcome.code in (
            "invalid_request",
            "content_filtered",
        )
        if may_be_any_row and (refusal := self._greet()):
            raise BatchError(
                f"no request is answered at {self._name}, not even a greeting: {refusal.message} "
                f"(check {self._key_variable} and --served-model-name)"
            )
        return outcome

    def _give_up(self, error: _TransientError) -> Failure:
        try:
            answers_others = not error.is_busy and self._greet() is None
        except _TransientError:
            answers_others = False
        if answers_others:
            return Failure("generation_failed", f"the server answers other requests, but not this: {error}")
        raise BatchError(
            f"the server at {self._name} gave no answer in {self._options.max_retries + 1} tries: {error}; "
            "run the job again to resume"
        ) from None

    def _greet(self) -> Failure | None:
        """The server's refusal of the plainest request, if it refuses that."""
        greeting = {"model": self._model_name, "messages": [{"role": "user", "content": "Hi"}]}
        for limit in ({"max_tokens": 1}, {}):  # some models refuse that field, or so low a value
            outcome = self._post(json.dumps(greeting | limit).encode())
            if not isinstance(outcome, Failure):
                return None
        assert isinstance(outcome, Failure)
        return outcome

    def _wait(self, seconds: float) -> None:
        if self._closed.wait(seconds):
            raise BatchError("the job has ended")

    def _post(self, body: bytes) -> Outcome:
        while (seconds_left := self._quiet_until - time.monotonic()) > 0:
            self._wait(seconds_left)
        # A socket's timeout starts anew with each byte, even of a header. This wait does not.
        arrival: Future[_Reply] = Future()
        threading.Thread(target=self._receive, args=(body, arrival), name=THREAD_NAME, daemon=True).start()
        try:
            reply = arrival.result(self._options.timeout)
        except (TimeoutError, httpx.ReadTimeout):
            raise _TransientError(f"no whole reply within timeout={self._options.timeout:g} s") from None
        except httpx.RequestError as error:
            raise _TransientError(self._without_key(f"{type(error).__name__}: {error}")) from None
        except LimitError as error:
            return Failure.of(error)
        return self._completion(reply) if httpx.codes.is_success(reply.status) else self._refusal(reply)

    def _receive(self, body: bytes, arrival: Future[_Reply]) -> None:
        try:
            arrival.set_result(self._exchange(body))
        except Exception as error:
            arrival.set_exception(error)

    def _exchange(self, body: bytes) -> _Reply:
        # A compressed reply could unpack to many times the limit before it is measured.
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity", "User-Agent": "mmproc"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        deadline, most = time.monotonic() + self._options.timeout, self._options.max_reply_bytes
        timeout = httpx.Timeout(self._options.timeout, connect=_CONNECT_SECONDS)

        def pieces(response: httpx.Response) -> Iterator[bytes]:
            size = 0
            for piece in response.iter_bytes():
                size += len(piece)
                if size > most:
                    raise LimitError(f"the server's reply is over {most:,} bytes (max_reply_bytes)")
                if time.monotonic() > deadline:
                    raise TimeoutError
                yield piece

        with self._http.stream("POST", self._url, content=body, headers=headers, timeout=timeout) as response:
            if response.is_success and response.headers.get("Content-Type", "").startswith(
                "text/event-stream"
            ):
                text = join_stream(pieces(response))  # leaving at a loop hangs up, which ends the request
            else:
                text = b"".join(pieces(response)).decode("utf-8-sig", "replace")
        return _Reply(response.status_code, response.headers, text)

    def _completion(self, reply: _Reply) -> Outcome:
        # Only a key so long cannot also be a word of the answer.
        completion = read_completion(self._without_key(reply.text) if len(self._key) >= 16 else reply.text)
        if completion is None:
            raise _TransientError(f"the response is not a chat completion: {self._explanation(reply)}")
        self._last_answer_time = time.monotonic()
        return completion

    def _refusal(self, reply: _Reply) -> Failure:
        """The row's failure, for a status that may blame the request. Any other is raised."""
        status = reply.status
        message = f"HTTP {status}: {self._explanation(reply)}"
        if status in _ROW_ERROR_CODES:
            code = "context_length_exceeded" if _TOO_LONG.search(reply.text) else _ROW_ERROR_CODES[status]
            return Failure(code, f"the server refused it with {message}")
        if not is_transient(status) and status != httpx.codes.CONFLICT:  # which OpenAI's clients retry too
            advice = {
                401: f"check {self._key_variable}",
                404: "check --served-model-name, and that the base URL ends in /v1",
            }.get(status, "check the base URL")
            raise BatchError(f"the server at {self._name} answered {message} ({advice})")

        seconds = retry_after(reply.headers)
        if seconds > _LONGEST_RETRY_AFTER:
            raise BatchError(
                f"the server at {self._name} asks to wait {seconds:,.0f} s ({message}); "
                "run the job again then to resume"
            )
        self._quiet_until = max(self._quiet_until, time.monotonic() + seconds)
        raise _TransientError(message, is_busy=status in _BUSY)

    def _explanation(self, reply: _Reply) -> str:
        """The message of OpenAI's error object, or else the start of the body."""
        text = str(
            _error_object(reply).get("message") or reply.text or httpx.codes.get_reason_phrase(reply.status)
        )
        words = " ".join(self._without_key(text)[:5000].split())[:500]
        return "".join(filter(str.isprintable, words))  # it may be shown in a terminal

    def _without_key(self, text: str) -> str:
        """Servers quote a key that they refuse. A short one, such as "x", is hidden only as a whole word."""
        if len(self._key) >= 8:
            return text.replace(self._key, "[key]")
        return re.sub(rf"(?<!\w){re.escape(self._key)}(?!\w)", "[key]", text) if self._key else text


def key_variable(url: httpx.URL, environ: Mapping[str, str] = os.environ) -> str:
    """The environment variable with this server's key. OpenAI's key must not reach another's server."""
    if url.scheme == "https" and f".{url.host}".endswith(".api.openai.com"):
        return "OPENAI_API_KEY"
    if environ.get("OPENAI_API_KEY", "").strip():
        if _has_origin(url, environ.get("OPENAI_BASE_URL", "")):
            return "OPENAI_API_KEY"
        if is_loopback(url) and not environ.get("MMPROC_API_KEY", "").strip():
            return "OPENAI_API_KEY"
    return "MMPROC_API_KEY"


def api_key(variable: str) -> str:
    """The key in that variable, or "". It is not among the options, which are printed and pickled."""
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):  # an HTTP library would print it in its error
        raise OptionError(f"{variable} must be one line of ASCII text")
    return key


def is_loopback(url: httpx.URL) -> bool:
    try:
        return ip_address(url.host).is_loopback
    except ValueError:
        return url.host == "localhost"


def _has_origin(url: httpx.URL, base_url: str) -> bool:
    try:
        other = _chat_url(base_url)
    except OptionError:
        return False
    return (url.scheme, url.host, url.port) == (other.scheme, other.host, other.port)


def _chat_url(base_url: Any) -> httpx.URL:
    """The route under `base_url`, which may already end with it. Any query is kept."""
    expected = "base_url must be an http or https URL such as http://127.0.0.1:8000/v1"
    try:
        url = httpx.URL(base_url.strip())
    except (AttributeError, httpx.InvalidURL, UnicodeError):
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        raise OptionError(f"{expected}, got {printable(str(base_url))}")
    if url.userinfo:
        raise OptionError("base_url must hold no name or password; put the key in MMPROC_API_KEY")
    return url.copy_with(path=url.path.rstrip("/").removesuffix(_ROUTE) + _ROUTE)


def _error_object(reply: _Reply) -> dict[str, Any]:
    """OpenAI's error object, or an empty one if the body has none."""
    try:
        return dict(read_json(reply.text)["error"])
    except (KeyError, RecursionError, TypeError, ValueError):
        return {}
