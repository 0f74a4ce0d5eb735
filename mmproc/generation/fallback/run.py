"""One request inside transformers' `generate`, which computes the logits while mmproc chooses the tokens."""

from __future__ import annotations

import inspect
import math
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, LogitsProcessorList

from mmproc.errors import GenerationError
from mmproc.generation.decoding.request import EngineRequest
from mmproc.generation.device.sampling import choose
from mmproc.generation.events import StepOutput
from mmproc.inputs import ModelInputs

Outcome = StepOutput | Exception | None

# A checkpoint's generation_config.json is part of the request's config, and must not apply twice.
_OPTIONS_TO_UNSET = (
    "eos_token_id", "pad_token_id", "max_length", "min_length", "min_new_tokens", "max_time", "stop_strings",
    "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "no_repeat_ngram_size", "bad_words_ids",
    "forced_bos_token_id", "forced_eos_token_id", "length_penalty", "early_stopping", "num_beam_groups",
    "guidance_scale", "penalty_alpha", "prompt_lookup_num_tokens", "cache_implementation",
)  # fmt: skip


class _Ended(Exception):
    """Leaves `generate` once the request has its result, or is no longer wanted."""


class Run:
    """`generate` has a loop of its own, so it runs in a thread that pauses after each token.

    Only that thread changes the request. An interrupt in `step` therefore leaves nothing half done.
    """

    def __init__(self, model: Any, request: EngineRequest, inputs: ModelInputs, vocab_size: int) -> None:
        self.id = request.id
        self.wants_events = False
        self._request = request
        self._model = model
        self._inputs = inputs
        self._vocab_size = vocab_size
        self._sequences = list(request.live)  # one for each row of the batch
        self._changed = threading.Condition()
        self._is_paused = False
        self._is_acknowledged = False
        self._is_cancelled = False
        self._outcome: Outcome = None
        self._thread = threading.Thread(target=self._work, name="mmproc-generate", daemon=True)

    @property
    def has_started(self) -> bool:
        return self._thread.ident is not None

    @property
    def has_pictures(self) -> bool:
        return bool(self._inputs.token_type_ids.any())

    def step(self) -> Outcome:
        """Compute the next token, and return what is new or what went wrong.

        Until `acknowledge` is called, a further call returns the same outcome.
        """
        with self._changed:
            if not self.has_started:
                self._request.wants_events = self.wants_events
                self._thread.start()
            elif self._is_acknowledged:
                self._is_acknowledged = self._is_paused = False
                self._changed.notify_all()
            self._changed.wait_for(lambda: self._is_paused)
            return self._outcome

    def acknowledge(self) -> None:
        self._is_acknowledged = True

    def end(self) -> None:
        """Leave `generate`, which frees its cache. It returns when the model is free for another request."""
        if not self.has_started:
            return
        with self._changed:
            self._is_cancelled = True
            self._changed.notify_all()
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _work(self) -> None:
        try:
            self._generate()
        except _Ended:
            return
        except Exception as error:
            self._publish(error.with_traceback(None))  # its frames would keep the tensors alive
        else:
            self._publish(GenerationError("transformers' generate ended before the answer did"))

    def _generate(self) -> None:
        model, rows = self._model, len(self._sequences)
        tensors = self._inputs.to_transformers(dtype=model.dtype)
        with torch.inference_mode():
            _plain_generate(model)(
                **{name: tensor.to(model.device) for name, tensor in tensors.items()},
                **dict.fromkeys(_OPTIONS_TO_UNSET),
                logits_processor=LogitsProcessorList([self._take_token]),
                max_new_tokens=self._sequences[0].settings.max_new_tokens,
                num_beams=1,
                num_return_sequences=rows,
                do_sample=rows > 1,  # or it refuses several rows; each has only one token to draw from
                use_cache=True,
            )

    def _take_token(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        """Choose each live sequence's token, and return logits that leave `generate` no other."""
        live = self._request.live
        rows = [self._sequences.index(sequence) for sequence in live]
        # A model may read tokens that it never writes, and the penalties look those up too.
        padding = (0, self._vocab_size - logits.shape[1])
        choices = choose(torch.nn.functional.pad(logits[rows], padding, value=-math.inf), live)
        self._publish(self._request.advance(choices))
        self._wait_for_next_step()
        chosen = [sequence.token_ids[-1] for sequence in self._sequences]
        forced = torch.full_like(logits, -math.inf)
        forced[list(range(len(chosen))), chosen] = 0
        return forced

    def _publish(self, outcome: Outcome) -> None:
        with self._changed:
            self._outcome, self._is_paused = outcome, True
            self._changed.notify_all()

    def _wait_for_next_step(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._is_cancelled or not self._is_paused)
            if self._is_cancelled:
                raise _Ended


def _plain_generate(model: Any) -> Callable[..., Any]:
    """The model's `generate`, unless an override keeps `logits_processor` for itself, to draw pictures."""
    if "logits_processor" in inspect.signature(model.generate).parameters:
        return partial(GenerationMixin.generate, model)
    generate: Callable[..., Any] = model.generate
    return generate
