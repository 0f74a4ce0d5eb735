"""Labels and vectors as the bodies that a job stores and a server sends."""

from __future__ import annotations

import base64
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmproc.errors import BatchError
from mmproc.protocols.openai.responses import chat_completion, new_id, usage_object
from mmproc.protocols.readouts import ReadoutResult
from mmproc.protocols.results import Completion, GenerationResult

VECTOR_FORMAT = 1
"""The version of a stored vector: little-endian float32 in base64, as in OpenAI's API."""


def job_body(result: ReadoutResult, model: str) -> dict[str, Any]:
    """A chat completion whose answer is the likeliest label, or a list of one embedding."""
    if scores := result.classification:
        label = scores.label or ""
        answer = Completion(label, [], "stop", content=label)
        answered = GenerationResult(**vars(answer), request_id=None, outputs=(answer,), usage=result.usage)
        described = {"label": label, "probabilities": scores.probabilities, "coverage": scores.coverage}
        return {**chat_completion(answered, model), "classification": described}
    body = embedding_list([result], model, "base64")
    return {**body, "usage": usage_object(result.usage), "vector_format": VECTOR_FORMAT}


def embedding_list(results: Sequence[ReadoutResult], model: str, encoding_format: str) -> dict[str, Any]:
    """The response of `/v1/embeddings`. The format is "float" or "base64"."""
    data = []
    for index, result in enumerate(results):
        assert result.vector is not None
        vector = result.vector.astype("<f4")
        encoded = vector.tolist() if encoding_format == "float" else base64.b64encode(vector.data).decode()
        data.append({"object": "embedding", "index": index, "embedding": encoded})
    return {"id": new_id("embd-"), "object": "list", "model": model, "data": data, "usage": _usage(results)}


def ranking(
    ranked: Sequence[Mapping[str, Any]], results: Sequence[ReadoutResult], model: str
) -> dict[str, Any]:
    """The response of `/v1/rerank`."""
    return {"id": new_id("rerank-"), "model": model, "results": list(ranked), "usage": _usage(results)}


def stored_vector(body: Mapping[str, Any] | None) -> NDArray[np.float32] | None:
    """The vector in a job's body, if it is of that kind."""
    if not body or "vector_format" not in body:
        return None
    if (version := body["vector_format"]) != VECTOR_FORMAT:
        raise BatchError(f"this mmproc reads vectors of format {VECTOR_FORMAT}, and the output has {version}")
    try:
        return np.frombuffer(base64.b64decode(body["data"][0]["embedding"], validate=True), "<f4")
    except (LookupError, TypeError, ValueError):
        raise BatchError(f"the vector of {body.get('id')} in the output is damaged") from None


def _usage(results: Sequence[ReadoutResult]) -> dict[str, int]:
    tokens = sum(result.usage.prompt_tokens for result in results)
    return {"prompt_tokens": tokens, "total_tokens": tokens}
