"""Settles whether a request thinks, and fills in what FastDeploy's thinking budget reads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mmproc import checks
from mmproc.checkpoint.tokenizer import Tokenizer
from mmproc.errors import OptionError
from mmproc.processing.parts import valid_text


def requested_thinking(request: Mapping[str, Any]) -> bool | None:
    """The request's `enable_thinking`, as a field or a template variable. None if it does not say."""
    for_template = checks.mapping("chat_template_kwargs", request.get("chat_template_kwargs"))
    given = [fields.get("enable_thinking") for fields in (request, for_template)]
    flags = [checks.flag("enable_thinking", value) for value in given if value is not None]
    return flags[0] if flags else None


def logits_processors_args(given: Any, prompt_ids: Sequence[int], tokenizer: Tokenizer) -> dict[str, Any]:
    """The request's arguments, with the sentence that ends a thought as ids, and the prompt's thought."""
    arguments = dict(checks.mapping("logits_processors_args", given))
    if sentence := arguments.pop("think_stop_sentence", None):
        ids = tokenizer.encode(valid_text(sentence, "think_stop_sentence"))
        arguments["think_stop_sentence_token_ids"] = ids
    budget = arguments.get("thinking_budget")
    if budget is not None and checks.integer("thinking_budget", budget, least=-1) >= 0:
        arguments |= _thought_in_prompt(prompt_ids, tokenizer)
    return arguments


def _thought_in_prompt(ids: Sequence[int], tokenizer: Tokenizer) -> dict[str, Any]:
    """Whether the prompt's last thought has begun and ended. Its tokens do not count toward the budget."""
    opener, closer = tokenizer.token_id("<think>"), tokenizer.token_id("</think>")
    if opener is None or closer is None:
        raise OptionError("thinking_budget needs a model with the tokens <think> and </think>")
    tags = [token for token in ids if token in (opener, closer)]
    started = opener in tags
    state: dict[str, Any] = {
        "think_prompt_checked": True,
        "think_prompt_started": started,
        "think_prompt_ended": started and tags[-1] == closer,
        "think_prompt_tokens_after_start": 0,
    }
    if started:
        state["think_prompt_last_token_id"] = ids[-1]
    return state
