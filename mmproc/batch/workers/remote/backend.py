"""The back end of a job on a server: a thread for each request in flight."""

from __future__ import annotations

import queue
import threading
import uuid
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from mmproc.batch.failures import Failure
from mmproc.batch.job_options import JobOptions
from mmproc.batch.workers.answering import Backend, Outcome
from mmproc.batch.workers.preparing import Prepared, RowPacker
from mmproc.batch.workers.remote.body import BodyPacker
from mmproc.batch.workers.remote.client import ChatClient
from mmproc.batch.workers.remote.options import RemoteOptions
from mmproc.errors import OptionError, OptionWarning
from mmproc.media.sources.transfer import THREAD_NAME
from mmproc.processing.processor import MultiModalProcessor
from mmproc.protocols.openai.responses import ChatCompletion

_STEP_SECONDS = 0.02  # after this, the job may have another row to add


class RemoteBackend(Backend):
    """Its options are those of `RemoteOptions`."""

    @classmethod
    def packer(cls, processor: MultiModalProcessor, job: JobOptions, options: Mapping[str, Any]) -> RowPacker:
        return BodyPacker(processor, job, _model_name(processor, RemoteOptions.of(options)))

    @classmethod
    def digested(cls, options: Mapping[str, Any]) -> Mapping[str, Any]:
        """A server may move between two runs of a job, but another name is another model."""
        return {"served_model_name": options.get("served_model_name")}

    def __init__(self, model: str | MultiModalProcessor, options: Mapping[str, Any]) -> None:
        assert isinstance(model, MultiModalProcessor)
        self._options = RemoteOptions.of(options)
        self._tokenizer = model.tokenizer
        self._client = ChatClient(self._options, _model_name(model, self._options))
        self._prompt_tokens: dict[int, int] = {}  # our count, for each row in flight
        self._ended: queue.SimpleQueue[tuple[int, Outcome | Exception]] = queue.SimpleQueue()
        self._has_warned = False

    @property
    def settings(self) -> Mapping[str, Any]:
        return {"backend": "server"}

    @property
    def wants_rows(self) -> bool:
        return len(self._prompt_tokens) < self._options.concurrency

    def add(self, request_id: int, row: Prepared) -> None:
        assert row.packed is not None
        # A daemon, so that an interrupted job waits for no server. The name keeps URLs out of httpx's log.
        arguments = request_id, row.packed.data
        threading.Thread(target=self._ask, args=arguments, name=THREAD_NAME, daemon=True).start()
        self._prompt_tokens[request_id] = row.num_tokens

    def step(self) -> Iterator[tuple[int, Outcome]]:
        fault = None
        for request_id, outcome in self._take_ended():
            prompt_tokens = self._prompt_tokens.pop(request_id)
            if isinstance(outcome, Exception):
                fault = outcome
            elif isinstance(outcome, Failure):
                yield request_id, outcome
            else:
                yield request_id, self._completed(outcome, prompt_tokens)
        if fault:  # only now, so that the answers that have come are written
            raise fault

    def close(self) -> None:
        self._client.close()

    def _ask(self, request_id: int, body: bytes) -> None:
        try:
            self._ended.put((request_id, self._client.complete(body)))
        except Exception as error:
            self._ended.put((request_id, error))

    def _take_ended(self) -> list[tuple[int, Outcome | Exception]]:
        try:
            ended = [self._ended.get(timeout=_STEP_SECONDS)]
        except queue.Empty:
            return []
        while not self._ended.empty():
            ended.append(self._ended.get())
        return ended

    def _completed(self, completion: ChatCompletion, prompt_tokens: int) -> ChatCompletion:
        """The server's completion, with the fields that a job reads and that some servers leave out."""
        completion["id"] = completion.get("id") or uuid.uuid4().hex
        for choice in completion["choices"]:
            choice.setdefault("finish_reason", None)
            choice["message"].setdefault("content", None)
        usage = completion["usage"] = completion.get("usage") or {}
        if usage.get("prompt_tokens") is None:
            usage["prompt_tokens"] = prompt_tokens
        if usage.get("completion_tokens") is None:
            texts = [choice["message"]["content"] or "" for choice in completion["choices"]]
            usage["completion_tokens"] = sum(len(self._tokenizer.encode(text)) for text in texts)
        usage.setdefault("total_tokens", usage["prompt_tokens"] + usage["completion_tokens"])

        if usage["prompt_tokens"] != prompt_tokens and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"the server counts {usage['prompt_tokens']} prompt tokens in a row where mmproc counts "
                f"{prompt_tokens}; give it the job's model, chat template and mm_processor_kwargs",
                OptionWarning,
                stacklevel=2,
            )
        return completion


def _model_name(processor: MultiModalProcessor, options: RemoteOptions) -> str:
    checkpoint = processor.checkpoint
    has_adapter_beside = checkpoint.adapter is not None and checkpoint.adapter.name != checkpoint.name
    if has_adapter_beside and not options.served_model_name:  # or the base model would answer
        raise OptionError("with an adapter, --served-model-name must say what the server calls it")
    return options.served_model_name or checkpoint.name
