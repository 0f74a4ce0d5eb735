"""The prompts of embedding models and rerankers, laid out as sentence-transformers lays them out."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from PIL import Image

from mmproc import checks
from mmproc.checkpoint.sentence_layout import SentenceLayout, read_layout
from mmproc.checkpoint.template import read_template
from mmproc.errors import NotNativeError, OptionError, RequestError
from mmproc.inputs import ModelInputs
from mmproc.media import is_remote
from mmproc.processing.examples import MEDIA_FIELDS, is_empty
from mmproc.processing.spellings import described
from mmproc.processor import MultiModalProcessor
from mmproc.protocols.readouts import POOLINGS, LabelTokens, Pooling
from mmproc.readouts.labels import Labeller

Message = Mapping[str, Any]

RELEVANT, IRRELEVANT = "yes", "no"
"""The labels by which a reranker's score is reported."""
_MEDIA_NAME = re.compile(r".{,4096}\.(jpe?g|png|gif|bmp|webp|tiff?|heic|avif|pdf|mp4|mov|mkv|avi|webm)", re.I)
_WITHOUT_LAYOUT = SentenceLayout(call_options={"add_generation_prompt": True})

# The prompt on which generative rerankers are trained, for a checkpoint that brings none.
_JUDGE = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".'
)
_DEFAULT_TASK = "Given a search query, retrieve relevant candidates that answer the query."

# A reranker's own template reads the roles "query" and "document". They reach it as two user messages,
# so that their text is escaped as any user's is.
_AS_PAIR = """
{%- set mmproc_pair = messages | selectattr("role", "eq", "user") | list -%}
{%- set messages = messages | selectattr("role", "eq", "system") | list + [
    {"role": "query", "content": mmproc_pair[0].content},
    {"role": "document", "content": mmproc_pair[-1].content},
] -%}
{{- "" }}"""


@dataclass(frozen=True)
class EmbedOptions:
    """The caller's choices. None stands for the checkpoint's."""

    pooling: str | None = None
    instruction: str | None = None
    prompt_name: str | None = None
    dimensions: int | None = None

    def __post_init__(self) -> None:
        if self.pooling is not None:
            checks.choice("pooling", self.pooling, POOLINGS)
        if self.dimensions is not None:
            object.__setattr__(self, "dimensions", checks.count("dimensions", self.dimensions))
        _check_instruction(self.instruction)
        if self.instruction is not None and self.prompt_name is not None:
            raise OptionError("give an instruction or a prompt_name, not both")


@dataclass(frozen=True)
class RerankOptions:
    """The caller's choice. None stands for the checkpoint's."""

    instruction: str | None = None

    def __post_init__(self) -> None:
        _check_instruction(self.instruction)


class Embedder:
    """Turns inputs into prompts whose pooled output is their vector. Threads may share it."""

    def __init__(self, processor: MultiModalProcessor, options: EmbedOptions) -> None:
        if not processor.is_native:
            raise NotNativeError.of("embed", processor.model_type)
        checkpoint = processor.checkpoint
        self._processor = processor
        self._layout = layout = read_layout(checkpoint) or _WITHOUT_LAYOUT
        mode = options.pooling or layout.pooling
        if mode is None:
            raise OptionError(
                f"{checkpoint.name} does not say how to pool, so it may not be an embedding model; "
                "to use it as one, give pooling: 'last' or 'mean'"
            )
        width = checkpoint.model_setting("hidden_size")  # a config may leave it to its class's default
        if width and options.dimensions:
            checks.count("dimensions", options.dimensions, most=width)
        self.pooling = Pooling(mode, options.dimensions or layout.dimensions)
        self.dimensions: int = self.pooling.dimensions or width or 0
        self.instruction = layout.default_prompt if options.instruction is None else options.instruction
        if options.prompt_name is not None:
            if not isinstance(options.prompt_name, str) or options.prompt_name not in layout.prompts:
                raise OptionError(checks.unknown("prompt_name", options.prompt_name, layout.prompts))
            self.instruction = layout.prompts[options.prompt_name]
        self._has_own_instruction = bool(options.instruction or options.prompt_name)

    @property
    def digested(self) -> list[Any]:
        """JSON for all of it that shapes a vector, so that a job never mixes two kinds."""
        return [self.pooling.mode, self.pooling.dimensions, self.instruction, self._layout.call_options]

    def prepare(self, item: Any, **options: Any) -> tuple[ModelInputs, Pooling]:
        """`item` is anything that `as_messages` takes. The keywords are those of the processor's call."""
        messages = as_messages(item)
        if messages[0].get("role") not in ("system", "developer"):
            messages = [*_system(self.instruction), *messages]
        elif self._has_own_instruction:
            raise RequestError(
                "an input with an instruction or system message of its own cannot take another"
            )
        return self._processor(messages, **self.call_options(options)), self.pooling

    def call_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """A call's keywords over the checkpoint's."""
        return _over(self._layout.call_options, options)


class Reranker:
    """Turns a query and a document into a prompt whose next token says if the document is relevant."""

    def __init__(self, processor: MultiModalProcessor, options: RerankOptions) -> None:
        self._processor = processor
        self._layout = layout = read_layout(processor.checkpoint) or _WITHOUT_LAYOUT
        if layout.pooling:
            raise OptionError(
                f"{processor.checkpoint.name} is an embedding model and cannot rerank; compare its vectors"
            )
        self._instruction = layout.default_prompt if options.instruction is None else options.instruction
        self._judge = Labeller(processor, [RELEVANT, IRRELEVANT], both_cases=False)
        self._template = read_template(processor.checkpoint) or ""

    def messages(self, query: Any, document: Any) -> list[Message]:
        """The conversation about one pair, of which each is anything that `as_parts` takes."""
        asked, offered = as_parts(query), as_parts(document)
        if self._layout.verdict_ids:
            return [*_system(self._instruction), _user(asked), _user(offered)]
        task = f"<Instruct>: {self._instruction or _DEFAULT_TASK}<Query>:"
        return [*_system(_JUDGE), _user([_text(task), *asked, _text("\n<Document>:"), *offered])]

    def prepare(self, messages: list[Message], **options: Any) -> tuple[ModelInputs, LabelTokens]:
        """`messages` are this object's. The keywords are those of the processor's call."""
        if self._layout.verdict_ids is None:
            return self._judge.prepare(messages, **options)
        relevant, irrelevant = self._layout.verdict_ids
        verdicts = LabelTokens({RELEVANT: ((relevant,),), IRRELEVANT: ((irrelevant,),)})
        return self._processor(messages, **self.call_options(options)), verdicts

    def call_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """A call's keywords over the checkpoint's."""
        merged = _over(self._layout.call_options, options)
        if self._layout.verdict_ids:
            merged["chat_template"] = _AS_PAIR + (merged.get("chat_template") or self._template)
        return merged


def input_list(name: str, inputs: Any) -> list[Any]:
    """A Python caller's inputs. Other libraries read a string that names a picture as that picture."""
    if isinstance(inputs, str | bytes | Mapping | Image.Image) or not isinstance(inputs, Iterable):
        raise RequestError(f"{name} must be a list, got {described(inputs)}; for one, pass [it]")
    listed = list(inputs)
    for text in listed:
        names_media = isinstance(text, str) and _MEDIA_NAME.fullmatch(text)
        if names_media and (is_remote(text) or os.path.isfile(text)):
            raise RequestError(
                f"{name}: {text!r} could be a text or a file; give a Path, or a dict such as "
                "{'image': ...} or {'text': ...}"
            )
    return listed


def as_messages(item: Any) -> list[Message]:
    """A conversation, or else what `as_parts` takes. A dict may have its own `instruction`."""
    if isinstance(item, list | tuple) and item and all(_is_message(each) for each in item):
        messages = [_without_empty_text(message) for message in item]
        if not any(message.get("content") for message in messages if message["role"] != "system"):
            raise RequestError("the input is empty")
        return messages
    if isinstance(item, Mapping) and "instruction" in item:
        rest = {name: value for name, value in item.items() if name != "instruction"}
        _check_instruction(item["instruction"])
        return [*_system(item["instruction"]), _user(as_parts(rest))]
    return [_user(as_parts(item))]


def as_parts(item: Any) -> list[Any]:
    """A text, a picture, a file's `Path`, a part, a dict such as {"image": ..., "text": ...}, or a list."""
    parts = [part for each in _listed(item) for part in _parts_of_one(each) if part != _EMPTY_TEXT]
    if not parts:
        raise RequestError("the input is empty")
    return parts


def _parts_of_one(item: Any) -> list[Any]:
    if isinstance(item, str):
        return [_text(item)]
    if isinstance(item, os.PathLike | bytes):  # its content says whether it is a picture, pages or a clip
        return [{"type": "document", "document": item}]
    if isinstance(item, Image.Image) or hasattr(item, "ndim"):
        kind = "video" if getattr(item, "ndim", 3) == 4 else "image"
        return [{"type": kind, kind: item}]
    if not isinstance(item, Mapping):
        raise RequestError(f"an input must be a text, a picture, a Path or a dict, got {described(item)}")
    if "type" in item:
        return [item]
    checks.known_names(item, ["text", *MEDIA_FIELDS], "field of an input")
    parts = []
    for name, value in item.items():
        kind = "text" if name == "text" else MEDIA_FIELDS[name]
        values = [value] if name == "video" else _listed(value)  # a video may be a list of frames
        parts += [{"type": kind, kind: each} for each in values if not is_empty(each)]
    return parts


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and "role" in value


def _without_empty_text(message: Message) -> Message:
    """A job's row of media has an empty prompt, which some templates would put a separator before."""
    content = message.get("content")
    if not isinstance(content, list):
        return message
    return {**message, "content": [part for part in content if part != _EMPTY_TEXT]}


def _over(defaults: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """The caller's keywords over the checkpoint's."""
    merged = {**defaults, **{name: value for name, value in options.items() if value is not None}}
    for name in ("chat_template_kwargs", "mm_processor_kwargs"):
        own = checks.mapping(name, options.get(name))
        merged[name] = {**defaults.get(name, {}), **own}
    for group, settings in defaults.get("mm_processor_kwargs", {}).items():  # a group would beat a plain name
        kept = {name: value for name, value in settings.items() if name not in own}
        merged["mm_processor_kwargs"][group] = {**kept, **checks.mapping(group, own.get(group))}
    return merged


def _check_instruction(instruction: Any) -> None:
    if not isinstance(instruction, str | None):
        raise checks.refusal("instruction", "a string", instruction)


def _system(text: str | None) -> list[Message]:
    return [{"role": "system", "content": [_text(text)]}] if text else []


def _user(parts: list[Any]) -> Message:
    return {"role": "user", "content": parts}


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


_EMPTY_TEXT = _text("")
