"""`Handoff`: prompts for a vLLM engine that the caller drives."""

from __future__ import annotations

import uuid
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from mmproc.errors import OptionError, OptionWarning, RequestError
from mmproc.inputs import ModelInputs, require_family
from mmproc.interop.vllm.checked import why_unchecked
from mmproc.interop.vllm.ordinary import PicturePrompt
from mmproc.processor import Messages, MultiModalProcessor
from mmproc.registry import family_name


class Handoff:
    """Turns conversations into the prompts of one vLLM engine: an `LLM`, an `LLMEngine` or an `AsyncLLM`.

    Where the hand-off is checked, vLLM gets mmproc's tensors and its own processor is skipped. Elsewhere its
    processor gets resized pictures, and a warning says why.
    """

    def __init__(self, processor: MultiModalProcessor, llm: Any) -> None:
        self._processor = processor
        self._engine = getattr(llm, "llm_engine", llm)
        self._family = family_name(processor.checkpoint)
        self._why_ordinary = why_engine_unchecked(self._family, self._engine.model_config)
        if self._why_ordinary:
            warn_of_ordinary_route(self._why_ordinary)

    @property
    def is_direct(self) -> bool:
        """Whether vLLM's own processor is skipped."""
        return self._why_ordinary is None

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
        from mmproc.interop.vllm.tensors import direct_prompt  # imports torch and vLLM

        if self._why_ordinary:
            raise RequestError(f"{self._why_ordinary}, so give the messages in place of ModelInputs")
        require_family(inputs, self._family)
        return direct_prompt(inputs, self._engine.model_config)


class _NotForGenerate:
    """`LLM.generate` would take a finished prompt for bare tokens, and drop its pictures with no error.

    Only on that path does vLLM look at a prompt's `multi_modal_data`, so this stands there and objects.
    """

    def __bool__(self) -> NoReturn:
        raise RequestError(
            "LLM.generate would drop this prompt's pictures; use Handoff.generate or the engine's add_request"
        )


def why_engine_unchecked(family: str, model_config: Any) -> str | None:
    """`why_unchecked`, for an engine that is running."""
    pruning_rate = getattr(model_config.multimodal_config, "video_pruning_rate", None)
    options = {"model_impl": model_config.model_impl, "video_pruning_rate": pruning_rate}
    return why_unchecked(family, model_config.architecture, options)


def warn_of_ordinary_route(reason: str) -> None:
    warnings.warn(f"{reason}, so vLLM's own processor gets resized pictures", OptionWarning, stacklevel=3)
