"""A request's steps for a delegated model: parse, plan and pixels as usual, and then transformers packs."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from mmproc import checks
from mmproc.encodings import Encoding
from mmproc.encodings.base import Arrays
from mmproc.errors import ContextLengthError, NotNativeError, OptionError
from mmproc.frames import Clip, Frames
from mmproc.image_processors import ImageProcessor, ItemPlan, MediaOptions
from mmproc.image_processors.hearing import AUDIO_OPTIONS, Floats, Hearing
from mmproc.image_processors.media_options import SAMPLING, check_frame_choice
from mmproc.inputs import DelegatedInputs, Ints, Modality, ModelInputs
from mmproc.kernel.layout import PatchLayout
from mmproc.media_item import PLAIN_LAYOUT, Grid, Size
from mmproc.processing.delegated.delegate import Decoded, Delegate, Keywords
from mmproc.processing.items.opening import Item
from mmproc.processing.kinds import MEDIA_KINDS, kind_named
from mmproc.processing.pipeline import Items, Pipeline, Processed
from mmproc.processing.prompt.overflow import PlannedPrompt, dropped_item, dropped_turns
from mmproc.processing.prompt.packer import Draft
from mmproc.processing.prompt.parser import ChatPrompt, PromptForm, TextPrompt
from mmproc.processing.request import CallOptions, Plan, RawPrompt

_LOW_DETAIL_SIDE = 512
_DEFAULT_FPS, _DEFAULT_MAX_FRAMES = 2, 32  # where transformers would take every frame
_ONE_TOKEN = (1, 1, 1)
_OWN_OPTIONS = {
    *SAMPLING,
    *(name for kind in MEDIA_KINDS.values() for name in (*kind.source_options, *kind.shared_options)),
    "low_detail",
}


def for_transformers(options: MediaOptions) -> dict[str, Any]:
    """An item's options, less those that mmproc applies while it reads the source."""
    return {name: value for name, value in options.items() if name not in _OWN_OPTIONS}


@dataclass(frozen=True, kw_only=True)
class SourceSamples(Hearing):
    """Plans a sound as its samples. transformers makes the features afterwards."""

    def plan(self, samples: int, longest: int) -> ItemPlan:
        return ItemPlan.of_values("audio", (samples,), np.float32, 1)

    def fill(self, samples: Floats, plan: ItemPlan, out: Floats) -> None:
        out[:] = samples


class SourcePixels(ImageProcessor):
    """Plans each image, and each chosen frame, at its own size. transformers resizes them afterwards."""

    low_detail: ClassVar[MediaOptions] = {"low_detail": True}

    def __init__(self, delegate: Delegate) -> None:
        self._delegate = delegate
        self.settings = {modality: {"resample": 3} for modality in delegate.markers}
        self.options = {modality: _option_checks(delegate, modality) for modality in delegate.markers}  # type: ignore[misc]
        if "audio" in delegate.markers:
            self.hearing = SourceSamples(sampling_rate=delegate.sampling_rate)

    def settle(self, modality: Modality, options: dict[str, Any]) -> MediaOptions:
        check_frame_choice(options)
        return options

    def layout(self, modality: Modality) -> PatchLayout:
        return PLAIN_LAYOUT

    def plan_image(self, size: Size, options: MediaOptions) -> ItemPlan:
        width, height = _size_for_transformers(size, options)
        return ItemPlan("image", size, (width, height), (1, height, width), _ONE_TOKEN, _ONE_TOKEN)

    def plan_video(self, size: Size, frames: Frames, options: MediaOptions) -> ItemPlan:
        width, height = _size_for_transformers(size, options)
        shape = (len(frames), height, width)
        return ItemPlan("video", size, (width, height), shape, _ONE_TOKEN, _ONE_TOKEN, frames)

    def sample(self, clip: Clip, options: MediaOptions) -> Ints:
        """transformers' own choice by default, if it makes one. Else frames are evenly spaced."""
        most = options.get("max_frames", len(clip))
        if "num_frames" in options:
            count = options["num_frames"]
        elif "fps" in options:
            count = clip.count_at(options["fps"])
        elif self._delegate.samples_by_default:
            steps = self._delegate.sample(clip, for_transformers(options))
            if options.get("min_frames", 1) <= len(steps) <= options.get("max_frames", len(steps)):
                return steps
            count = len(steps)
        else:
            count = min(clip.count_at(_DEFAULT_FPS), options.get("max_frames", _DEFAULT_MAX_FRAMES))
        count = min(max(count, options.get("min_frames", 1)), most, len(clip))
        return np.arange(count, dtype=np.int64) * len(clip) // int(count)

    def grid_tokens(self, grid_thw: Grid) -> int:
        return 1

    def max_tokens(self, modality: Modality, options: MediaOptions) -> int:
        return 1


class MarkerEncoding(Encoding):
    """Knows a delegated model's markers, which is enough to render and escape a conversation."""

    def __init__(self, delegate: Delegate) -> None:
        self.tokenizer = delegate.tokenizer
        self.default_context_length = delegate.context_length  # type: ignore[misc]
        self._markers = delegate.markers
        self.placeholders = {modality: _placeholder(delegate, modality) for modality in delegate.markers}

    def markers(self, modality: Modality) -> Sequence[str]:
        return (self._markers[modality],)

    @classmethod
    def media_arrays(cls, inputs: ModelInputs) -> Arrays:
        raise NotImplementedError("`DelegatedInputs` holds its arrays")


def _placeholder(delegate: Delegate, modality: Modality) -> str:
    """The model's placeholder, which users must not be able to type. Some lie outside the vocabulary."""
    added = delegate.tokenizer.backend.get_added_tokens_decoder()
    token = added.get(delegate.placeholder_id(modality))
    return delegate.markers[modality] if token is None else str(token.content)


def _option_checks(delegate: Delegate, modality: Modality) -> Mapping[str, checks.Check]:
    """transformers checks the values of its own options, but for the bounds that mmproc compares."""
    if modality == "audio":
        return AUDIO_OPTIONS
    table = {
        name: checks.count if name in ("min_pixels", "max_pixels") else _unchecked
        for name in delegate.option_names(modality)
    }
    return {**table, **SAMPLING} if modality == "video" else table


def _unchecked(name: str, value: Any) -> Any:
    return value


def _size_for_transformers(size: Size, options: MediaOptions) -> Size:
    """The source's own size, but for a large picture with `detail="low"`."""
    scale = _LOW_DETAIL_SIDE / max(size)
    if not options.get("low_detail") or scale >= 1:
        return size
    width, height = size
    return max(round(width * scale), 1), max(round(height * scale), 1)


@dataclass(frozen=True)
class DelegatedPipeline(Pipeline):
    """An item's cost is known only once transformers has processed it, so a prompt is fitted afterwards."""

    is_native: ClassVar[bool] = False

    delegate: Delegate

    def process(self, raw: RawPrompt, options: CallOptions) -> Processed:
        if options.overflow in ("shrink", "truncate"):
            raise NotNativeError.of(f"overflow={options.overflow!r}", self.model_type)
        if options.return_turns:
            raise NotNativeError.of("return_turns", self.model_type)
        with ExitStack() as open_sources:
            planned, items = self.parse_and_plan(raw, options, open_sources, remember_uuids=True)
            keywords = _keywords(list(items.values()))
            with_plans = [(items[placed.part], placed.plan) for placed in planned.draft.placements]
            loaded = self.loader.load_items(with_plans)
        media = {
            item.part: Decoded(plan.modality, item.part.where, decoded.pixels, item.header.clip, plan.frames)
            for (item, plan), decoded in zip(with_plans, loaded.items, strict=True)
        }

        def pack(prompt: TextPrompt) -> DelegatedInputs:
            output = self.delegate.process(prompt.text, [media[part] for part in prompt.parts], keywords)
            return self._inputs(output)

        assert isinstance(planned.prompt, TextPrompt)
        inputs = _fitted(planned.prompt, pack, options)
        inputs = replace(inputs, changes=(*planned.draft.changes, *inputs.changes, *loaded.losses))
        return Processed(inputs, Draft(None, inputs.input_ids, (), inputs.changes))

    def plan(self, raw: RawPrompt, options: CallOptions) -> Plan:
        """Unlike a native family's plan, it decodes the media. Like the result, it has no items."""
        inputs, _ = self.process(raw, options)
        return Plan(inputs.input_ids, inputs.token_type_ids, (), inputs.changes, None, inputs.nbytes)

    def draft(self, raw: RawPrompt, options: CallOptions) -> Draft:
        return self.process(raw, options).draft

    def _plan(self, prompt: PromptForm, items: Items, options: CallOptions) -> PlannedPrompt:
        """Plan with no limit on length, which `process` applies once it has the real tokens."""
        return super()._plan(prompt, items, CallOptions())

    def _inputs(self, output: Mapping[str, Any]) -> DelegatedInputs:
        arrays = {name: _array(value) for name, value in output.items()}
        lists = tuple(name for name, value in output.items() if isinstance(value, list))
        (input_ids,) = arrays["input_ids"]
        token_type_ids = np.zeros_like(input_ids)
        for modality in reversed(self.delegate.markers):  # a token that both modalities use counts as image
            token_type_ids[input_ids == self.delegate.placeholder_id(modality)] = kind_named(
                modality
            ).token_type
        position_ids = np.tile(np.arange(len(input_ids)), (3, 1))
        return DelegatedInputs(
            self.model_type, input_ids, token_type_ids, position_ids, arrays=arrays, lists=lists
        )


def _array(value: Any) -> NDArray[Any]:
    """A tensor or a list as an array. NumPy has no bfloat16, which becomes float32."""
    if str(getattr(value, "dtype", "")) == "torch.bfloat16":
        value = value.float()
    return np.asarray(value)


def _keywords(items: Sequence[Item]) -> Keywords:
    """The options for transformers, which takes one set for all the items of a modality."""
    keywords: dict[Modality, dict[str, object]] = {}
    for item in items:
        modality, own = item.part.modality, for_transformers(item.options)
        if keywords.setdefault(modality, own) != own:
            raise OptionError(
                f"{item.part.where}: transformers' processor takes one set of options for all the "
                f"{modality}s of a prompt; give them in mm_processor_kwargs"
            )
    return keywords


def _fitted(
    prompt: TextPrompt, pack: Callable[[TextPrompt], DelegatedInputs], options: CallOptions
) -> DelegatedInputs:
    """The packed prompt. Under "drop_turns", it lacks as few of the oldest exchanges as make it fit."""
    whole, limit = pack(prompt), options.max_model_len
    if limit is None or len(whole) < limit:
        return whole
    if options.overflow != "drop_turns" or not isinstance(prompt, ChatPrompt):
        raise _too_long(whole, limit)
    old = prompt.parts_of_old_exchanges()

    def fits(count: int) -> bool:
        return len(pack(prompt.without_exchanges(count))) < limit

    count = bisect_left(range(len(old)), True, key=fits)
    inputs = pack(prompt.without_exchanges(count))
    if len(inputs) >= limit:
        raise _too_long(inputs, limit, "; no older turn is left to drop")
    changes = [dropped_turns(count, len(whole) - len(inputs), "tokens")]
    changes += [dropped_item(part) for parts in old[:count] for part in parts]
    return replace(inputs, changes=tuple(changes))


def _too_long(inputs: DelegatedInputs, limit: int, reason: str = "") -> ContextLengthError:
    return ContextLengthError(
        f"the prompt has {len(inputs)} tokens ({np.count_nonzero(inputs.token_type_ids)} for images and "
        f"videos), but max_model_len={limit} allows {limit - 1} before one new token{reason}"
    )
