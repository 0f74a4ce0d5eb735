"""The back end of a job on a server: a thread for each request in flight."""

from __future__ import annotations

import queue
import re
import threading
import uuid
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from mmproc.backends.base import Backend, Outcome, Packer, Prepared
from mmproc.backends.remote.body import BodyPacker
from mmproc.backends.remote.client import ChatClient, RemoteOptions
from mmproc.backends.remote.replies import answer_failure
from mmproc.errors import OptionError, OptionWarning
from mmproc.generation.decoding.detokenizer import control_tokens
from mmproc.media.sources.transfer import THREAD_NAME
from mmproc.processor import MultiModalProcessor
from mmproc.protocols.config.generation_config import GenerationConfig
from mmproc.protocols.openai.responses import ChatCompletion, Failure

_STEP_SECONDS = 0.02  # after this, the job may have another row to add
_SHORT_ANSWER = 512  # tokens. A loop takes about half as many to show, so that little could be saved
_STREAM_FIELDS = b', "stream": true, "stream_options": {"include_usage": true}}'
_STREAM = re.compile(r"\bstream", re.IGNORECASE)
_TEMPLATE_TOKENS = 64  # two chat templates may differ by this many, as by a default system message


class _Asked(msgspec.Struct):
    """The fields of a request's body that its answer is held to."""

    n: int = 1
    max_tokens: int | None = None


class RemoteBackend(Backend):
    """Its options are those of `RemoteOptions`."""

    @classmethod
    def packer(
        cls,
        processor: MultiModalProcessor,
        options: Mapping[str, Any],
        config: GenerationConfig,
        processor_options: Mapping[str, Any],
    ) -> Packer:
        return BodyPacker(
            processor, _model_name(processor, RemoteOptions.of(options)), config, processor_options
        )

    @classmethod
    def digested(cls, options: Mapping[str, Any]) -> Mapping[str, Any]:
        """A server may move between two runs of a job, but another name is another model."""
        return {"served_model_name": options.get("served_model_name")}

    def __init__(self, model: str | MultiModalProcessor, options: Mapping[str, Any]) -> None:
        assert isinstance(model, MultiModalProcessor)
        self._options = RemoteOptions.of(options)
        self.processor = model
        self._client = ChatClient(self._options, _model_name(model, self._options))
        self._rows: dict[int, Prepared] = {}  # those in flight
        self._ended: queue.SimpleQueue[tuple[int, Outcome | Exception]] = queue.SimpleQueue()
        self._has_warned = False
        self._streams = True

        controls = control_tokens(model)
        added = model.tokenizer.backend.get_added_tokens_decoder()
        self._asks_for_special_tokens = any(token.special and i not in controls for i, token in added.items())
        self._control_token = re.compile("|".join(map(re.escape, controls.values())))

    @property
    def settings(self) -> Mapping[str, Any]:
        return {"backend": "server"}

    @property
    def wants_rows(self) -> bool:
        return len(self._rows) < self._options.concurrency

    def add(self, request_id: int, row: Prepared) -> None:
        # A daemon, so that an interrupted job waits for no server. The name keeps URLs out of httpx's log.
        threading.Thread(target=self._ask, args=(request_id, row), name=THREAD_NAME, daemon=True).start()
        self._rows[request_id] = row

    def step(self) -> Iterator[tuple[int, Outcome]]:
        fault = None
        for request_id, outcome in self._take_ended():
            row = self._rows.pop(request_id)
            if isinstance(outcome, Exception):
                fault = outcome
            elif isinstance(outcome, Failure):
                yield request_id, outcome
            else:
                yield request_id, self._checked(outcome, row)
        if fault:  # only now, so that the answers that have come are written
            raise fault

    def close(self) -> None:
        self._client.close()

    def _ask(self, request_id: int, row: Prepared) -> None:
        try:
            self._ended.put((request_id, self._watched(row)))
        except Exception as error:
            self._ended.put((request_id, error))

    def _watched(self, row: Prepared) -> Outcome:
        """A text that may be long is asked for as a stream, which can be left if it loops."""
        assert row.packed is not None
        config, body = row.config, row.packed.data
        is_long = config.max_new_tokens is None or config.max_new_tokens > _SHORT_ANSWER
        if self._streams and config.stop_loops and is_long and not config.tools and config.logprobs is None:
            outcome = self._complete(row, body.removesuffix(b"}") + _STREAM_FIELDS)
            if not (
                isinstance(outcome, Failure)
                and outcome.code == "invalid_request"
                and _STREAM.search(outcome.message)
            ):
                return outcome
            self._streams = False
        return self._complete(row, body)

    def _complete(self, row: Prepared, body: bytes) -> Outcome:
        """A server skips all special tokens or none. So it is asked for all, and the controls go here."""
        if not self._asks_for_special_tokens or row.config.skip_special_tokens is not None:
            return self._client.complete(body)
        outcome = self._client.complete(body.removesuffix(b"}") + b', "skip_special_tokens": false}')
        if not isinstance(outcome, Failure):
            for choice in outcome["choices"]:
                for name in ("content", "reasoning_content"):
                    if isinstance(text := choice["message"].get(name), str):
                        choice["message"][name] = self._control_token.sub("", text)
        elif outcome.code == "invalid_request" and "skip_special_tokens" in outcome.message:
            self._asks_for_special_tokens = False  # it takes only OpenAI's fields
            return self._client.complete(body)
        return outcome

    def _take_ended(self) -> list[tuple[int, Outcome | Exception]]:
        try:
            ended = [self._ended.get(timeout=_STEP_SECONDS)]
        except queue.Empty:
            return []
        while not self._ended.empty():
            ended.append(self._ended.get())
        return ended

    def _checked(self, completion: ChatCompletion, row: Prepared) -> Outcome:
        """The completion with the fields that some servers leave out, or why it does not answer the row."""
        assert row.packed is not None
        asked = msgspec.json.decode(row.packed.data, type=_Asked)
        completion["id"] = completion.get("id") or uuid.uuid4().hex
        self._fill_usage(completion, row.num_tokens, asked.max_tokens)
        choices, usage = completion["choices"], completion["usage"]
        if asked.max_tokens and usage["completion_tokens"] >= asked.max_tokens * len(choices):
            for choice in choices:
                choice["finish_reason"] = choice["finish_reason"] or "length"
        failure = self._prompt_failure(usage["prompt_tokens"], row)
        return failure or answer_failure(completion, row.config, asked.n) or completion

    def _fill_usage(self, completion: ChatCompletion, prompt_tokens: int, max_tokens: int | None) -> None:
        """A server that does not count gives no number, or 0."""
        usage = completion["usage"] = completion.get("usage") or {}
        usage["prompt_tokens"] = usage.get("prompt_tokens") or prompt_tokens
        usage["completion_tokens"] = usage.get("completion_tokens") or sum(
            max_tokens
            if max_tokens and choice["finish_reason"] == "length"
            else len(self.processor.tokenizer.encode(choice["message"]["content"] or ""))
            for choice in completion["choices"]
        )
        usage["total_tokens"] = (
            usage.get("total_tokens") or usage["prompt_tokens"] + usage["completion_tokens"]
        )

    def _prompt_failure(self, counted: int, row: Prepared) -> Failure | None:
        """The row's failure, if the server's count shows that the model did not get all of the prompt."""
        assert row.packed is not None
        if counted == row.num_tokens or not self._options.check_prompt_tokens:
            return None
        counts = f"the server counts {counted} prompt tokens in a row where mmproc counts {row.num_tokens}"
        advice = "give it the job's model, chat template and mm_processor_kwargs"
        of_text = max(_TEMPLATE_TOKENS, row.num_tokens // 4)
        if row.num_tokens - counted >= min(of_text, row.packed.noticeable_tokens or of_text):
            return Failure(
                "prompt_incomplete",
                f"{counts}, so it dropped or shrank a picture, frames or text; {advice}, or if it counts in "
                """another way add --engine-options '{"check_prompt_tokens": false}'""",
            )
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{counts}; {advice}", OptionWarning, stacklevel=2)
        return None


def _model_name(processor: MultiModalProcessor, options: RemoteOptions) -> str:
    checkpoint = processor.checkpoint
    has_adapter_beside = checkpoint.adapter is not None and checkpoint.adapter.name != checkpoint.name
    if has_adapter_beside and not options.served_model_name:  # or the base model would answer
        raise OptionError("with an adapter, --served-model-name must say what the server calls it")
    return options.served_model_name or checkpoint.name
