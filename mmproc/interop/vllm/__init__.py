"""`Handoff`: prompts for a vLLM engine that the caller drives. Importing this does not import vLLM."""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from mmproc.errors import OptionError, RequestError
from mmproc.inputs import ModelInputs
from mmproc.interop.vllm.routes import PicturePrompt, Route
from mmproc.processor import Messages, MultiModalProcessor

__all__ = ["Handoff"]


class Handoff:
    """Turns conversations into the prompts of one vLLM engine: an `LLM`, an `LLMEngine` or an `AsyncLLM`.

    Where the hand-off is checked, vLLM gets mmproc's tensors and its own processor is skipped. Elsewhere its
    processor gets resized pictures, and a warning says why.
    """

    def __init__(self, processor: MultiModalProcessor, llm: Any) -> None:
        self._processor = processor
        self._engine = getattr(llm, "llm_engine", llm)
        self._route = Route.for_engine(processor.checkpoint, self._engine)
        self._route.warn_if_ordinary()

    @property
    def is_direct(self) -> bool:
        """Whether vLLM's own processor is skipped."""
        return self._route.why_ordinary is None

    def prompt(self, conversation: Messages | ModelInputs, **options: Any) -> dict[str, Any]:
        """A prompt for `LLMEngine.add_request` or `AsyncLLM.generate`. `options` are the processor's."""
        if isinstance(conversation, ModelInputs):
            if options:
                raise OptionError(f"{', '.join(options)} cannot apply to ready ModelInputs")
            prompt = self._direct(conversation)
        elif self.is_direct:
            prompt = self._direct(self._processor(conversation, **options))
        else:
            chat = self._processor.with_pictures(conversation, **options)
            prompt = PicturePrompt.of(chat, self._processor.tokenizer).processed(self._engine.renderer)
        return {**prompt, "multi_modal_data": _NotForGenerate()}

    def generate(
        self, conversations: Iterable[Messages | ModelInputs], params: Any, **options: Any
    ) -> list[Any]:
        """In place of `LLM.generate`: a `RequestOutput` for each conversation, in order.

        `params` is one of vLLM's `SamplingParams`, or one for each conversation. The engine must be idle.
        """
        from vllm.sampling_params import RequestOutputKind

        prompts = [self.prompt(conversation, **options) for conversation in conversations]
        all_params = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(all_params) != len(prompts):
            raise OptionError(f"got {len(all_params)} params for {len(prompts)} conversations")
        outputs = {uuid.uuid4().hex: None for _ in prompts}
        try:
            for request_id, prompt, given in zip(outputs, prompts, all_params, strict=True):
                own = given.clone()
                own.output_kind = RequestOutputKind.FINAL_ONLY
                self._engine.add_request(request_id, prompt, own)
            while self._engine.has_unfinished_requests():
                outputs |= {
                    each.request_id: each for each in self._engine.step() if each.request_id in outputs
                }
        except BaseException:
            self._engine.abort_request(list(outputs))
            raise
        return list(outputs.values())

    def _direct(self, inputs: ModelInputs) -> dict[str, Any]:
        if not self.is_direct:
            raise RequestError(f"{self._route.why_ordinary}, so give the messages in place of ModelInputs")
        return self._route.direct_prompt(inputs, self._engine)


class _NotForGenerate:
    """`LLM.generate` would take a finished prompt for bare tokens, and drop its pictures with no error.

    Only on that path does vLLM look at a prompt's `multi_modal_data`, so this stands there and objects.
    """

    def __bool__(self) -> NoReturn:
        raise RequestError(
            "LLM.generate would drop this prompt's pictures; use Handoff.generate or the engine's add_request"
        )
