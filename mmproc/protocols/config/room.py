"""How a context is shared between a prompt and its answer. All lengths are in tokens."""

from __future__ import annotations

from mmproc import checks
from mmproc.errors import ContextLengthError, OptionError
from mmproc.protocols.config.generation_config import GenerationConfig

_LARGEST_DEFAULT_ROOM = 1024


def context_limit(max_model_len: int | None, context_length: int | None) -> int | None:
    """The most for a prompt and its answer together: the caller's limit, which must be within the model's."""
    if max_model_len is None:
        return context_length
    limit = checks.count("max_model_len", max_model_len)
    if context_length and limit > context_length:
        raise OptionError(f"max_model_len={limit} is more than the model's {context_length}")
    return limit


def prompt_limit(limit: int | None, overflow: str, config: GenerationConfig) -> int | None:
    """The `max_model_len` to give the processor, so that a prompt which it fits leaves room for an answer.

    The processor itself leaves one token. This leaves `max_new_tokens`, up to half of `limit`, or with no
    such option an eighth of `limit`. With a limit of 80 and `max_new_tokens=20` it returns 61, and the
    prompt is cut to 60. Under `overflow="error"` nothing is cut, so the prompt may take all that it needs.
    """
    if limit is None or overflow == "error":
        return limit
    limit = checks.count("max_model_len", limit)
    wanted = config.max_new_tokens or min(_LARGEST_DEFAULT_ROOM, 1 + limit // 8)
    return limit - min(wanted - 1, limit // 2)


def answer_limit(prompt_length: int, limit: int | None, config: GenerationConfig) -> int | None:
    """The most new tokens after this prompt, under `limit` and the config; None if nothing bounds them."""
    bounds = []
    if limit is not None:
        if prompt_length >= limit:
            raise ContextLengthError(f"the prompt's {prompt_length} tokens leave no room in {limit}")
        bounds.append(limit - prompt_length)
    if config.max_length is not None:
        if prompt_length >= config.max_length:
            raise ContextLengthError(
                f"the prompt's {prompt_length} tokens leave no room under max_length={config.max_length}"
            )
        bounds.append(config.max_length - prompt_length)
    if config.max_new_tokens is not None:
        bounds.append(config.max_new_tokens)
    return min(bounds, default=None)
