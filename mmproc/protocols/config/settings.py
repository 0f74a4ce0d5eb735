"""A resolved config in terms of one tokenizer and one prompt."""

from __future__ import annotations

from collections.abc import Iterable

from mmproc.checkpoint.tokenizer import Tokenizer
from mmproc.errors import OptionError
from mmproc.protocols.config.fields import id_tuple, is_constrained
from mmproc.protocols.config.generation_config import GenerationConfig
from mmproc.protocols.config.tools import tool_use


class RequestSettings:
    """What decoding reads at each step: lengths as counts of new tokens, and words as token ids."""

    def __init__(
        self,
        config: GenerationConfig,
        tokenizer: Tokenizer,
        vocab_size: int,
        prompt_length: int,
        max_new_tokens: int,
    ) -> None:
        self.config = config
        self.strategy = config.decode_strategy
        self.logit_bias = config.logit_bias or {}
        self.max_new_tokens = max_new_tokens
        self.min_new_tokens = max(config.min_new_tokens or 0, (config.min_length or 0) - prompt_length)
        self.tool_use = tool_use(config)
        self.has_format = is_constrained(config.response_format) or self.tool_use.mode == "required"
        """Whether a grammar holds from the answer's start, or from the end of a thought that is open."""

        self.eos_ids = id_tuple(config.eos_token_id)
        self.forced_first = id_tuple(config.forced_bos_token_id)
        self.forced_last = id_tuple(config.forced_eos_token_id)
        stops = [id_tuple(stop) for stop in config.stop_token_ids or ()]
        self.stop_ids = frozenset(stop[0] for stop in stops if len(stop) == 1)
        if not config.ignore_eos:
            self.stop_ids |= frozenset(self.eos_ids)
        self.stop_runs = [list(stop) for stop in stops if len(stop) > 1]

        words = [*(config.bad_words_ids or ()), *map(tuple, tokenizer.bad_word_ids(config.bad_words or ()))]
        # The bad word (4, 5, 6) is kept as {2: {(4, 5): [6]}}: after these two tokens, 6 is banned.
        self.bad_endings: dict[int, dict[tuple[int, ...], list[int]]] = {}
        for *before, last in words:
            if before or last not in self.eos_ids:  # as in transformers, the EOS cannot be a bad word
                self.bad_endings.setdefault(len(before), {}).setdefault(tuple(before), []).append(last)

        ids_by_option: dict[str, Iterable[int]] = {
            "eos_token_id": self.eos_ids,
            "forced_bos_token_id": self.forced_first,
            "forced_eos_token_id": self.forced_last,
            "stop_token_ids": map(max, stops),
            "bad_words_ids": map(max, words),
            "logit_bias": self.logit_bias,
        }
        for name, token_ids in ids_by_option.items():
            if (largest := max(token_ids, default=0)) >= vocab_size:
                raise OptionError(f"{name} has token id {largest}, outside the model's {vocab_size} tokens")


def num_sequences(config: GenerationConfig) -> int:
    """How many sequences a request runs at once: its beams, or its samples."""
    return max(config.num_beams or 1, config.num_return_sequences or 1)
