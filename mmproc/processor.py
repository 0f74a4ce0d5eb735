"""`MultiModalProcessor`: chat messages in, packed model inputs out.

It builds a checkpoint's `Pipeline`, which does the work. Its methods with FastDeploy's names lead to
`mmproc.fastdeploy`, which is imported only when one of them is used.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from mmproc import checks
from mmproc.cache import Cache, open_cache
from mmproc.checkpoint import defaults
from mmproc.checkpoint.files import FINE_TUNE_OPTIONS, Checkpoint
from mmproc.checkpoint.hub import HUB_OPTIONS
from mmproc.checkpoint.tokenizer import Tokenizer
from mmproc.cores import available_cores
from mmproc.encodings import Encoding, EncodingRegistry
from mmproc.errors import CheckpointError, MMProcError, NotNativeError, NotNativeWarning
from mmproc.image_processors import ImageProcessor, ImageProcessorRegistry
from mmproc.inputs import Modality, ModelInputs
from mmproc.limits import Limits
from mmproc.media import DecodeOptions, MediaPolicy
from mmproc.processing.items.loader import Loader
from mmproc.processing.items.opening import Opener
from mmproc.processing.items.planner import Planner
from mmproc.processing.kinds import MEDIA_KINDS
from mmproc.processing.pictures import PicturedChat, with_pictures
from mmproc.processing.pipeline import Pipeline
from mmproc.processing.prompt.chat import Renderers
from mmproc.processing.prompt.packer import Packer
from mmproc.processing.prompt.parser import PromptParser
from mmproc.processing.prompt.turns import TurnFinder
from mmproc.processing.request import CallOptions, Overflow, Plan, RawChat
from mmproc.registry import family_name, has_family

if TYPE_CHECKING:
    from mmproc.fastdeploy.requests import RequestProcessor

Messages = Sequence[Mapping[str, Any]]

_BUILT_IN = ("mmproc.families.", "mmproc.processing.delegated.")
_T = TypeVar("_T")


class MultiModalProcessor:
    """Turns messages with pictures and sound into a model's inputs. It is thread-safe, and it pickles."""

    def __init__(
        self,
        checkpoint: Checkpoint | str | os.PathLike[str],
        model_type: str | None = None,
        *,
        chat_template: str | None = None,
        limit_mm_per_prompt: Mapping[str, int] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        cache: Cache | str | bool | None = None,
        num_threads: int | None = None,
        limits: Limits | None = None,
        media_policy: MediaPolicy | None = None,
        video_backend: str = "pyav",
        apply_color_profile: bool | None = None,
        background: Any = None,
        fast_decode: bool = False,
        allow_damaged: bool = False,
        trust_control_tokens: bool = False,
        **fastdeploy_options: Any,
    ) -> None:
        """`from_pretrained` describes the options. `model_type` and the rest are in docs/fastdeploy.md."""
        if model_type is not None or fastdeploy_options:
            from mmproc.fastdeploy import constructor

            known = [*constructor.OPTIONS, *checks.keywords(MultiModalProcessor.__init__)]
            checks.known_names(fastdeploy_options, known)
            cache = constructor.chosen_cache(cache, fastdeploy_options)
        if not isinstance(checkpoint, Checkpoint):
            checkpoint = Checkpoint.open(checkpoint)
        if model_type is not None:
            constructor.check_model_type(model_type, checkpoint)
        limits = checks.instance_or_default("limits", limits, Limits)
        media_policy = checks.instance_or_default("media_policy", media_policy, MediaPolicy)
        decoding = DecodeOptions(
            background, apply_color_profile, video_backend, fast_decode, allow_damaged=allow_damaged
        )
        threads = available_cores() if num_threads is None else checks.count("num_threads", num_threads)
        item_limits = _item_limits(limit_mm_per_prompt)
        trusting = checks.flag("trust_control_tokens", trust_control_tokens)

        with _reading_settings(checkpoint):
            model_type = family_name(checkpoint)
        self.checkpoint = checkpoint
        self.model_type: str = model_type
        """The name that the family is registered under, as in `ModelInputs`."""
        self.limits: Limits = limits
        self.media_policy: MediaPolicy = media_policy
        self.cache = open_cache(cache)
        self.is_native = has_family(model_type)
        """False where the model has no family in mmproc, and transformers' processor does the work."""
        if self.is_native:
            family, encoding, new_pipeline = _native(checkpoint, model_type)
        else:
            family, encoding, new_pipeline = _delegated(checkpoint, model_type)
        with _reading_settings(checkpoint, [type(encoding), type(family)]):
            modalities = list(family.options)
            planner = Planner(family, limits)
            presets = {name: {} if name == "audio" else family.preset(name) for name in modalities}
            media_options = planner.with_kwargs(presets, mm_processor_kwargs)
            self.encoding = encoding
            self.tokenizer = encoding.tokenizer
            self.eos_token_ids: tuple[int, ...] = defaults.eos_token_ids(checkpoint, self.tokenizer)
            self.context_length = defaults.context_length(checkpoint) or encoding.default_context_length
            packer = Packer(encoding, modalities)
            renderers = Renderers(checkpoint, encoding, modalities, chat_template, trusting=trusting)
            opener = Opener(media_policy, limits, decoding)
            self._pipeline = new_pipeline(
                model_type=model_type,
                encoding=encoding,
                family=family,
                limits=limits,
                media_options=media_options,
                parser=PromptParser(renderers, packer, opener, limits, item_limits),
                planner=planner,
                opener=opener,
                loader=Loader(model_type, family, decoding, self.cache, threads),
                packer=packer,
                turn_finder=TurnFinder(self.tokenizer, self.eos_token_ids),
            )

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str],
        *,
        adapter: str | os.PathLike[str] | None = None,
        processor: str | os.PathLike[str] | None = None,
        revision: str | None = None,
        token: str | bool | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        subfolder: str | None = None,
        local_files_only: bool = False,
        **options: Any,
    ) -> MultiModalProcessor:
        """Load from a hub id or a folder. No weights are fetched, and no code from the checkpoint runs.

        Options:
            adapter: a PEFT adapter for the model. `model` may also be the adapter, which names its base.
            processor: a hub id or folder whose processor files the model borrows.
            revision, token, cache_dir, subfolder, local_files_only: as in transformers' `from_pretrained`.
            chat_template: the text of a Jinja template, in place of the checkpoint's.
            limit_mm_per_prompt: the most items of each modality in a prompt. 0 forbids one.
            mm_processor_kwargs: media options under transformers' names, such as `max_pixels` and `fps`.
            cache: a cache server's endpoint, a `Cache`, or False for none. By default, one in this process.
            num_threads: for one call's decoding and resizing. By default, the cores available.
            limits, media_policy: a `Limits` and a `MediaPolicy`.
            video_backend, apply_color_profile, background, fast_decode: how media are decoded.
            allow_damaged: read what a damaged file still holds, and say so in the result's `changes`.
            trust_control_tokens: read control tokens typed in user and tool text as tokens.
        """
        checks.known_names(options, [*HUB_OPTIONS, *FINE_TUNE_OPTIONS, *checks.keywords(cls.__init__)])
        checkpoint = Checkpoint.open(
            model,
            revision,
            adapter=adapter,
            processor=processor,
            token=token,
            cache_dir=cache_dir,
            subfolder=subfolder,
            local_files_only=local_files_only,
        )
        return cls(checkpoint, **options)

    def __call__(
        self,
        messages: Messages,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool | str = False,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        max_model_len: int | None = None,
        overflow: Overflow = "error",
        return_turns: bool = False,
        return_text_layers: bool = False,
        **misspelt: Any,
    ) -> ModelInputs:
        """Pack one conversation. With `max_model_len`, `overflow` says how to leave room for a new token.

        `continue_final_message` leaves the last message open, for the model to go on writing it.
        `return_turns` fills in the result's `turns`: the token range of each message.
        `return_text_layers` fills in the `text_layer` of each PDF page's item, which the engine drafts from.
        """
        _refuse_misspelt(misspelt, MultiModalProcessor.__call__)
        chat = RawChat(
            messages,
            add_generation_prompt,
            chat_template_kwargs,
            tools,
            continue_final_message,
            chat_template,
        )
        options = CallOptions(
            mm_processor_kwargs,
            max_model_len,
            overflow,
            return_turns=return_turns,
            return_text_layers=return_text_layers,
        )
        return self._pipeline.process(chat, options).inputs

    def plan(self, messages: Messages, **options: Any) -> Plan:
        """What a call with these keywords would give, but for the pixels. It refuses what a call would.

        A native family reads only the headers. For any other model, planning costs as much as a call.
        """
        return self._pipeline.plan(*_request(messages, options))

    def count_tokens(
        self,
        messages: Messages,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool | str = False,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        max_model_len: int | None = None,
        overflow: Overflow = "error",
        **misspelt: Any,
    ) -> int:
        """The length of the plan, for which no array is laid out."""
        _refuse_misspelt(misspelt, MultiModalProcessor.count_tokens)
        chat = RawChat(
            messages,
            add_generation_prompt,
            chat_template_kwargs,
            tools,
            continue_final_message,
            chat_template,
        )
        return len(self._pipeline.draft(chat, CallOptions(mm_processor_kwargs, max_model_len, overflow)))

    def with_pictures(self, messages: Messages, **options: Any) -> PicturedChat:
        """The chat with its media read, for another processor to lay out. It takes a call's keywords."""
        checks.known_names(options, checks.keywords(MultiModalProcessor.count_tokens))
        return with_pictures(self._pipeline, *_request(messages, options))

    def max_item_tokens(self, modality: Modality) -> int | None:
        """The most placeholder tokens that the media options give one item. None if they set no bound."""
        self._require_native("max_item_tokens")
        if modality == "audio":  # no option makes a sound longer or shorter than it is
            return None
        return self._pipeline.family.max_tokens(modality, self._pipeline.media_options[modality])

    def __repr__(self) -> str:
        return f"MultiModalProcessor({self.checkpoint.name!r}, model_type={self.model_type!r})"

    # FastDeploy's interface: see docs/fastdeploy.md.

    def process_request_dict(
        self,
        request: Mapping[str, Any],
        max_model_len: int | None = None,
        *,
        overflow: Overflow | None = None,
    ) -> dict[str, Any]:
        """A copy of a serving request with its tokens, media arrays and sampling settings filled in."""
        self._require_native("process_request_dict")
        return self._fastdeploy.process(request, max_model_len, overflow)

    def text2ids(self, text: str, images: Any = None, videos: Any = None) -> dict[str, Any]:
        """The `multimodal_inputs` of a raw prompt, which has a placeholder for each image and video."""
        self._require_native("text2ids")
        return self._fastdeploy.media_inputs(
            {"prompt": text, "multimodal_data": {"image": images, "video": videos}}
        )

    def request2ids(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """The `multimodal_inputs` of a request's prompt, without completion tokens or a length limit."""
        self._require_native("request2ids")
        return self._fastdeploy.media_inputs(request)

    def append_completion_tokens(self, multimodal_inputs: _T, completion_token_ids: Sequence[int]) -> _T:
        """A copy of `multimodal_inputs`, or of `ModelInputs`, with text tokens at continuing positions."""
        self._require_native("append_completion_tokens")
        return self._fastdeploy.append(multimodal_inputs, completion_token_ids)  # type: ignore[no-any-return]

    def get_mm_max_tokens_per_item(self, seq_len: int) -> dict[str, int]:
        """For each modality the model takes, the most placeholder tokens one item has in `seq_len` tokens."""
        self._require_native("get_mm_max_tokens_per_item")
        seq_len = checks.count("seq_len", seq_len)
        modalities = self._pipeline.media_options
        return {each: min(self.max_item_tokens(each) or seq_len, seq_len) for each in modalities}

    def mm_num_tokens(self, grid_thw: Any) -> int | list[int]:
        """The placeholder tokens for one (t, h, w) grid, or a list of them for a list of grids."""
        self._require_native("mm_num_tokens")
        return self._fastdeploy.grid_tokens(grid_thw)

    @cached_property
    def _fastdeploy(self) -> RequestProcessor:
        from mmproc.fastdeploy.requests import RequestProcessor

        with _reading_settings(self.checkpoint):
            return RequestProcessor(self._pipeline, self.checkpoint, self.context_length)

    def _require_native(self, method: str) -> None:
        if not self.is_native:
            raise NotNativeError.of(method, self.model_type)


_CALL_KEYWORDS = checks.keywords(MultiModalProcessor.__call__)


class _ModelParts(NamedTuple):
    """The parts of a processor that depend on the model."""

    family: ImageProcessor
    encoding: Encoding
    new_pipeline: Callable[..., Pipeline]


def _native(checkpoint: Checkpoint, model_type: str) -> _ModelParts:
    encoding_class = EncodingRegistry.get(model_type)
    family_class = ImageProcessorRegistry.get(model_type)
    with _reading_settings(checkpoint, [encoding_class, family_class]):
        family = family_class(checkpoint)
        return _ModelParts(family, encoding_class(checkpoint, Tokenizer(checkpoint)), Pipeline)


def _delegated(checkpoint: Checkpoint, model_type: str) -> _ModelParts:
    from mmproc.processing.delegated.delegate import Delegate
    from mmproc.processing.delegated.pipeline import DelegatedPipeline, MarkerEncoding, SourcePixels

    delegate = Delegate(checkpoint)
    warnings.warn(
        f"mmproc has no native family for {model_type}, so transformers' {delegate.name} preprocesses it, "
        "which is slower and needs torch",
        NotNativeWarning,
        stacklevel=4,
    )
    new_pipeline = partial(DelegatedPipeline, delegate=delegate)
    return _ModelParts(SourcePixels(delegate), MarkerEncoding(delegate), new_pipeline)


@contextmanager
def _reading_settings(checkpoint: Checkpoint, family_classes: Sequence[type] = ()) -> Iterator[None]:
    """A built-in family fails only on a malformed setting. A plug-in's error may be its own, and passes."""
    try:
        yield
    except MMProcError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        if not all(cls.__module__.startswith(_BUILT_IN) for cls in family_classes):
            error.add_note(
                f"A plug-in was reading the settings of {checkpoint.name}; either may be at fault."
            )
            raise
        message = f"a setting of {checkpoint.name} is missing or malformed: {error!r}"
        raise CheckpointError(message) from error


def _request(messages: Messages, keywords: Mapping[str, Any]) -> tuple[RawChat, CallOptions]:
    """Sort a call's keywords into the template's and the rest."""
    checks.known_names(keywords, _CALL_KEYWORDS)
    for_template = {name: value for name, value in keywords.items() if name in RawChat.__annotations__}
    others = {name: value for name, value in keywords.items() if name not in for_template}
    return RawChat(messages, **for_template), CallOptions(**others)


def _refuse_misspelt(misspelt: Mapping[str, Any], method: Callable[..., object]) -> None:
    if misspelt:  # reading a signature is slow
        checks.known_names(misspelt, checks.keywords(method))


def _item_limits(limit_mm_per_prompt: Any) -> dict[Modality, int]:
    given = checks.mapping("limit_mm_per_prompt", limit_mm_per_prompt)
    checks.known_names(given, MEDIA_KINDS, "modality")
    limits = {name: kind.max_items for name, kind in MEDIA_KINDS.items()}
    for modality in limits:
        if given.get(modality) is not None:
            limits[modality] = checks.integer(f"limit_mm_per_prompt[{modality!r}]", given[modality])
    return limits
