"""`/v1/embeddings` and `/v1/rerank`: each input of a body becomes a request of its own."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from typing import Any

from fastapi import Request, Response

from mmproc import checks
from mmproc.backends.base import Backend
from mmproc.errors import LimitError, OptionError, RequestError, located
from mmproc.generation.events import Event
from mmproc.protocols.config.generation_config import GenerationConfig
from mmproc.protocols.openai.readouts import embedding_list, ranking
from mmproc.protocols.openai.requests import ChatRequest, non_null_fields
from mmproc.protocols.readouts import ReadoutResult
from mmproc.readouts.retrieval import (
    RELEVANT,
    Embedder,
    EmbedOptions,
    Reranker,
    RerankOptions,
    as_messages,
    as_parts,
)
from mmproc.server.errors import json_response
from mmproc.server.intake import Intake
from mmproc.server.preparing import ReadoutRequest

_MOST_INPUTS = 2048  # as at OpenAI
_MOST_QUERY_PARTS = 64  # each document's request has a copy of them
_AT_ONCE = 16  # of one body's inputs: enough to fill a step, and other clients still get their turns
_NO_ANSWER = GenerationConfig(max_new_tokens=1)  # so that fitting a prompt keeps no room for one
_CALL_FIELDS = ("add_generation_prompt", "chat_template_kwargs", "mm_processor_kwargs", "overflow")
_EMBED_OPTIONS = ("pooling", "instruction", "prompt_name", "dimensions")
_EMBED_FIELDS = ("model", "user", "input", "messages", "encoding_format", *_EMBED_OPTIONS, *_CALL_FIELDS)
_RERANK_FIELDS = ("model", "user", "query", "documents", "top_n", "instruction", *_CALL_FIELDS)

Answer = Callable[[ChatRequest, float], AsyncGenerator[Event]]
"""Prepares and runs one request, which came at the given time."""


class RetrievalRoutes:
    def __init__(self, backend: Backend, intake: Intake, model_name: str, answer: Answer) -> None:
        self._backend = backend
        self._intake = intake
        self._name = model_name
        self._answer = answer

    async def embeddings(self, request: Request) -> Response:
        requests, encoding_format = await self._intake.read(request.state.body, self._parse_embeddings)
        results = await self._results(requests)
        return await asyncio.to_thread(  # millions of numbers would hold up the event loop
            lambda: json_response(embedding_list(results, self._name, encoding_format))
        )

    async def rerank(self, request: Request) -> Response:
        requests, documents, top_n = await self._intake.read(request.state.body, self._parse_rerank)
        results = await self._results(requests)
        scores = [each.classification.probabilities[RELEVANT] for each in results if each.classification]
        order = sorted(range(len(scores)), key=lambda index: -scores[index])[: top_n or None]
        ranked = [
            {"index": at, "document": _echo(documents[at]), "relevance_score": scores[at]} for at in order
        ]
        return json_response(ranking(ranked, results, self._name))

    def _parse_embeddings(self, body: Any) -> tuple[list[ReadoutRequest], str]:
        fields = self._fields(body, _EMBED_FIELDS, "vectors")
        if ("input" in fields) == ("messages" in fields):
            raise RequestError("a request needs either 'input' or 'messages'")
        options = EmbedOptions(**{name: fields.get(name) for name in _EMBED_OPTIONS})
        Embedder(self._backend.processor, options)  # refuses once what every input would
        inputs = _inputs("input", fields["input"]) if "input" in fields else [fields["messages"]]
        requests = []
        for index, item in enumerate(inputs):
            with located(f"input[{index}]" if "input" in fields else "messages"):
                requests.append(_request(as_messages(_content(item)), fields, options))
        encoding_format = fields.get("encoding_format", "float")
        return requests, checks.choice("encoding_format", encoding_format, ["float", "base64"])

    def _parse_rerank(self, body: Any) -> tuple[list[ReadoutRequest], list[Any], int]:
        fields = self._fields(body, _RERANK_FIELDS, "reranking scores")
        if "query" not in fields or "documents" not in fields:
            raise RequestError("a request needs 'query' and 'documents'")
        options = RerankOptions(fields.get("instruction"))
        reranker = Reranker(self._backend.processor, options)
        query, documents = _content(fields["query"]), _inputs("documents", fields["documents"])
        with located("query"):
            if (count := len(as_parts(query))) > _MOST_QUERY_PARTS:
                raise LimitError(f"it has {count:,} parts, and this server takes {_MOST_QUERY_PARTS}")
        requests = []
        for index, document in enumerate(documents):
            with located(f"query and documents[{index}]"):
                requests.append(_request(reranker.messages(query, _content(document)), fields, options))
        return requests, documents, checks.integer("top_n", fields.get("top_n", 0))

    def _fields(self, body: Any, known: Sequence[str], what: str) -> dict[str, Any]:
        if not self._backend.gives_readouts:
            raise OptionError(f"the {self._backend.settings['backend']} back end cannot give {what}")
        fields = non_null_fields(body, "a request")
        checks.known_names(fields, known, "field")
        return fields

    async def _results(self, requests: Sequence[ReadoutRequest]) -> list[ReadoutResult]:
        """In order. The first failure ends them all."""
        results: dict[int, ReadoutResult] = {}
        waiting, started = enumerate(requests), time.monotonic()

        async def take_turns() -> None:
            for index, request in waiting:
                async with aclosing(self._answer(request, started)) as events:
                    (results[index],) = [each async for each in events if isinstance(each, ReadoutResult)]

        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(min(_AT_ONCE, len(requests))):
                    tasks.create_task(take_turns())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return [results[index] for index in range(len(requests))]


def _inputs(name: str, given: Any) -> list[Any]:
    inputs = given if isinstance(given, list) else [given]
    if not inputs:
        raise RequestError(f"{name} is empty")
    first = inputs[0][0] if isinstance(inputs[0], list) and inputs[0] else inputs[0]
    if isinstance(first, int):
        raise RequestError(f"{name} must be text: a client's token ids may be of another vocabulary")
    if len(inputs) > _MOST_INPUTS:
        raise LimitError(f"{name} has {len(inputs):,} entries, and this server takes {_MOST_INPUTS:,}")
    return inputs


def _content(item: Any) -> Any:
    """vLLM spells an input with media as {"content": [parts]}."""
    return item["content"] if isinstance(item, dict) and item.keys() == {"content"} else item


def _request(messages: Any, fields: Mapping[str, Any], task: EmbedOptions | RerankOptions) -> ReadoutRequest:
    options = {name: fields[name] for name in _CALL_FIELDS if name in fields}
    return ReadoutRequest(messages, options, _NO_ANSWER, task=task)


def _echo(document: Any) -> dict[str, Any]:
    """Only a text is sent back, since a picture may be megabytes."""
    text = document.get("text") if isinstance(document, dict) else document
    return {"text": text if isinstance(text, str) else None}
