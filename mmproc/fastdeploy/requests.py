"""Reads a serving request in any of its three forms: token ids, a raw prompt, or messages."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mmproc import checks
from mmproc.checkpoint.files import Checkpoint
from mmproc.checkpoint.tokenizer import Tokenizer
from mmproc.errors import ContextLengthError, OptionError, RequestError
from mmproc.fastdeploy import arrays
from mmproc.fastdeploy.sampling import SamplingFields, either, is_empty, passed_fields
from mmproc.inputs import ModelInputs
from mmproc.processing.messages import answer_indices, media_parts, parse_messages
from mmproc.processing.parts import MediaPart, parse_multimodal_data, valid_text
from mmproc.processing.pipeline import Pipeline, Processed
from mmproc.processing.request import CallOptions, RawChat, RawIds, RawPrompt, RawText
from mmproc.processing.spellings import as_list

# A raw prompt or ids go through no template, so these could not be honoured with them.
_TEMPLATE_FIELDS = ("continue_final_message", "chat_template", "tools", "functions", "documents")
_UNSUPPORTED_FIELDS = ("suffix", "truncate_prompt_tokens", "prompt_embeds", "media_io_kwargs")


class RequestProcessor:
    """Serves the processor's methods that take and return FastDeploy's dicts, as in docs/fastdeploy.md."""

    def __init__(self, pipeline: Pipeline, checkpoint: Checkpoint, context_length: int | None) -> None:
        self._pipeline = pipeline
        self._encoding = pipeline.encoding
        self._fields = SamplingFields(checkpoint, pipeline.encoding.tokenizer, context_length)

    def process(self, request: Any, max_model_len: Any, overflow: Any) -> dict[str, Any]:
        """A copy of the request with its tokens, media arrays and sampling settings filled in."""
        encoding, fields = self._encoding, self._fields
        prompt, thinks = self._prompt(request)
        request = {**request, **passed_fields(request), "enable_thinking": thinks}
        config = fields.config(request)
        completion = either(request, "completion_token_ids", "generated_token_ids")
        policy = overflow if request.get("overflow") is None else request["overflow"]
        options = CallOptions(
            mm_processor_kwargs=request.get("mm_processor_kwargs"),
            max_model_len=max_model_len,
            overflow=_first_given(policy, "error"),
            completion=fields.token_ids("completion_token_ids", completion),
        )
        process = self._process_keeping_question if policy is None else self._pipeline.process
        inputs, draft = process(prompt, options)
        ids = inputs.input_ids.tolist()
        return {
            **request,
            **fields.sampling(config),
            **fields.stopping(config),
            **fields.lengths(request, config, len(inputs), options.max_model_len, encoding.reasoning_share),
            "prompt_token_ids": ids,
            "prompt_token_ids_len": len(inputs),
            "prompt_tokens": draft.text or encoding.tokenizer.decode(draft.ids.tolist()),
            "multimodal_inputs": self._multimodal_inputs(inputs),
            "logits_processors_args": logits_processors_args(
                request.get("logits_processors_args"), ids, encoding.tokenizer
            ),
            "changes": list(inputs.changes),
        }

    def media_inputs(self, request: Any) -> dict[str, Any]:
        """The `multimodal_inputs` of the request's prompt alone, with no limit on its length."""
        prompt, _ = self._prompt(request)
        options = CallOptions(mm_processor_kwargs=request.get("mm_processor_kwargs"))
        inputs, _ = self._pipeline.process(prompt, options)
        return self._multimodal_inputs(inputs)

    def append(self, inputs: Any, token_ids: Any) -> Any:
        """A copy of `multimodal_inputs`, or of `ModelInputs`, with text tokens appended."""
        ids = self._fields.token_ids("completion_token_ids", token_ids)
        if isinstance(inputs, ModelInputs):
            return inputs.with_tokens(ids.tolist())
        if not isinstance(inputs, Mapping) or not arrays.token_fields(self._encoding).issubset(inputs):
            raise OptionError("append_completion_tokens takes a result's multimodal_inputs, or ModelInputs")
        return arrays.with_tokens(inputs, ids, self._encoding)

    def grid_tokens(self, grid_thw: Any) -> int | list[int]:
        return arrays.grid_tokens(self._pipeline.family, grid_thw)

    def _process_keeping_question(self, prompt: RawPrompt, options: CallOptions) -> Processed:
        """With no overflow policy, only what the model has already answered may be cut."""
        try:
            return self._pipeline.process(prompt, options)
        except ContextLengthError as error:
            if not self._question_fits(prompt, options):
                raise ContextLengthError(
                    f"{error}; a cut would reach the question or the generation prompt, "
                    "so choose overflow='shrink', 'drop_turns' or 'truncate'"
                ) from None
        return self._pipeline.process(prompt, replace(options, overflow="truncate"))

    def _question_fits(self, prompt: RawPrompt, options: CallOptions) -> bool:
        """Whether a request that is too long fits without its completion tokens and its final answer."""
        question = _without_final_answer(prompt)
        if question is prompt and not len(options.completion):
            return False
        try:
            self._pipeline.draft(question, replace(options, completion=options.completion[:0]))
        except ContextLengthError:
            return False
        return True

    def _multimodal_inputs(self, inputs: ModelInputs) -> dict[str, Any]:
        count_tokens = arrays.GridTokens(inputs.model_type, self._pipeline.family)
        return {**arrays.multimodal_inputs(inputs, self._encoding), "mm_num_token_func": count_tokens}

    def _prompt(self, request: Any) -> tuple[RawPrompt, bool]:
        """The first of the three forms that the request has, and whether the model is to think."""
        if not isinstance(request, Mapping):
            raise RequestError(f"a request must be a dict, got a {type(request).__name__}")
        for name in _UNSUPPORTED_FIELDS:
            if not is_empty(request.get(name)):
                raise RequestError(f"the field {name!r} is not supported")
        data = request.get("multimodal_data")
        parts: list[MediaPart] = [] if data is None else parse_multimodal_data(data)
        has_messages = not is_empty(request.get("messages"))
        if not is_empty(request.get("prompt_token_ids")):
            if has_messages and not parts:
                parts = media_parts(parse_messages(request["messages"], self._pipeline.limits))
            ids = self._fields.token_ids("prompt_token_ids", request["prompt_token_ids"])
            return RawIds(ids, parts), self._thinks_without_template(request)
        if not is_empty(request.get("prompt")):
            return RawText(request["prompt"], parts), self._thinks_without_template(request)
        if not has_messages:
            raise RequestError("a request needs prompt_token_ids, prompt or messages")
        if parts:
            raise RequestError(
                "multimodal_data goes with prompt; with messages, put the media in their content"
            )
        return self._chat(request)

    def _thinks_without_template(self, request: Mapping[str, Any]) -> bool:
        """Whether the model is to think after a raw prompt or ids.

        The template's fields are refused, unless the request also has the `messages` that they applied to.
        """
        if is_empty(request.get("messages")):
            given = {**request, **checks.mapping("chat_template_kwargs", request.get("chat_template_kwargs"))}
            for name in _TEMPLATE_FIELDS:
                if given.get(name) is not False and not is_empty(given.get(name)):
                    raise RequestError(f"{name} goes with messages, not with prompt or prompt_token_ids")
        renderer = self._pipeline.parser.renderers.default
        by_default = self._encoding.thinks or (renderer is not None and renderer.template.opens_thought)
        return bool(_first_given(requested_thinking(request), by_default))

    def _chat(self, request: Mapping[str, Any]) -> tuple[RawChat, bool]:
        requested = requested_thinking(request)
        kwargs = dict(request.get("chat_template_kwargs") or {})
        source = _pop_either(kwargs, request, "chat_template")
        continued = _pop_either(kwargs, request, "continue_final_message")
        add_generation_prompt = _pop_either(kwargs, request, "add_generation_prompt")
        template = self._pipeline.parser.renderers.get(source).template
        if "enable_thinking" in template.variables:
            thinks = _first_given(requested, self._encoding.thinks or template.opens_thought)
            kwargs["enable_thinking"] = thinks
        else:  # the template does as it always does, and the result says what that is
            thinks = template.opens_thought or (self._encoding.thinks and requested is not False)
            kwargs.pop("enable_thinking", None)
        if not is_empty(request.get("documents")):
            kwargs["documents"] = request["documents"]
        if "reasoning_effort" in template.variables:
            kwargs["reasoning_effort"] = _pop_either(kwargs, request, "reasoning_effort")
        chat = RawChat(
            messages=as_list(request["messages"]) or request["messages"],
            add_generation_prompt=_first_given(add_generation_prompt, not continued),
            chat_template_kwargs=kwargs,
            tools=_offered_tools(request),
            continue_final_message=continued,
            chat_template=source,
        )
        return chat, thinks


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


def _without_final_answer(prompt: RawPrompt) -> RawPrompt:
    """If a chat's text ends in an answer, the chat as far as that answer's header. Else the prompt itself."""
    if not isinstance(prompt, RawChat) or prompt.add_generation_prompt:
        return prompt
    *earlier, _ = prompt.messages
    if not earlier or len(earlier) not in answer_indices(prompt.messages):
        return prompt
    return replace(prompt, messages=earlier, add_generation_prompt=True, continue_final_message=False)


def _offered_tools(request: Mapping[str, Any]) -> Any:
    """`tools`, or the older `functions`, unless the request says to call none."""
    choices = [request.get("tool_choice"), request.get("function_call")]
    if "none" in choices:
        return None
    if is_empty(request.get("functions")):
        return request.get("tools")
    functions = as_list(request["functions"])
    if functions is None or not is_empty(request.get("tools")):
        raise RequestError("functions must be a list, given in place of tools")
    return [{"type": "function", "function": function} for function in functions]


def _pop_either(kwargs: dict[str, Any], request: Mapping[str, Any], name: str) -> Any:
    """A setting from `chat_template_kwargs`, or else from the request's own field."""
    value = kwargs.pop(name, None)
    return request.get(name) if value is None else value


def _first_given(*values: Any) -> Any:
    return next(value for value in values if value is not None)
