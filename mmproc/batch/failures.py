"""Which cut answers count as none."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from mmproc.protocols.config.fields import json_schema
from mmproc.protocols.config.generation_config import GenerationConfig
from mmproc.protocols.config.tools import tool_use
from mmproc.protocols.openai.responses import ANSWER_CUT, ChatCompletion, Failure

_OPEN_A_CALL = "<[{"  # every family's tool call starts with one of these


def cut_failure(
    completion: ChatCompletion, config: GenerationConfig, context_length: int | None = None
) -> Failure | None:
    """The failure of an answer that is not whole, unless it is prose that the user's own limit cut.

    `config` holds only what the user set, with none of the checkpoint's defaults.
    """
    cut = [choice["message"] for choice in completion["choices"] if choice["finish_reason"] == "length"]
    has_schema = json_schema(config.response_format) is not None
    if cut and not _reached_own_limit(completion["usage"], len(cut), config, context_length):
        why = "a limit that you did not set cut the answer: the context, or the model's or server's default"
    elif cut and has_schema:
        why = "the token limit cut the answer's JSON"
    elif any(_may_be_calling(message, config) for message in cut):
        why = "the token limit cut a tool call"
    elif has_schema and any(_lacks_json(choice["message"]) for choice in completion["choices"]):
        why = "a stop string or token ended the answer before its JSON was whole"
    else:
        return None
    return Failure(
        ANSWER_CUT, f"{why} (after {completion['usage']['completion_tokens']:,} tokens)", completion
    )


def _reached_own_limit(
    usage: Mapping[str, int], num_cut: int, config: GenerationConfig, context_length: int | None
) -> bool:
    prompt = usage["prompt_tokens"]
    limits = [config.max_new_tokens, config.max_length and config.max_length - prompt]
    limit = min((each for each in limits if each is not None), default=None)
    if limit is None or (context_length is not None and prompt + limit > context_length):
        return False
    # Some servers count a thought's tokens only in the total.
    generated = max(usage["completion_tokens"], (usage.get("total_tokens") or 0) - prompt)
    return generated >= limit * num_cut


def _may_be_calling(message: Mapping[str, Any], config: GenerationConfig) -> bool:
    """Whether a cut answer is other than plain prose. An unfinished call is left in the text, or lost."""
    use = tool_use(config)
    if not use.functions:
        return False
    text = message["content"] or ""
    has_calls = use.mode == "required" or message.get("tool_calls")
    return (
        bool(has_calls) or not text.strip() or any(mark in text for mark in (*_OPEN_A_CALL, *use.functions))
    )


def _lacks_json(message: Mapping[str, Any]) -> bool:
    if message.get("tool_calls"):
        return False
    try:
        json.loads(message["content"] or "")
    except (ValueError, RecursionError):
        return True
    return False
