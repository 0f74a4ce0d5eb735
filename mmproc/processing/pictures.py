"""A conversation with whole pictures in place of its media, for a model that has a processor of its own.

Files are read, turned upright, rendered, sampled and resized as ever. Tiling, normalising and the placeholder
tokens are left to the other processor.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import numpy as np

from mmproc.errors import ContextLengthError, NotNativeError, RequestError, located
from mmproc.frames import Clip, Frames
from mmproc.image_processors import ItemPlan, Pixels, Size
from mmproc.kernel.operations import resize
from mmproc.processing.items.opening import Item
from mmproc.processing.messages import Message
from mmproc.processing.parts import MediaPart
from mmproc.processing.pipeline import Pipeline
from mmproc.processing.prompt.parser import ChatPrompt
from mmproc.processing.request import CallOptions, RawChat


@dataclass(frozen=True)
class Pictures:
    """An image, or the frames taken from a video."""

    pixels: Pixels = field(repr=False)
    """(frames, height, width, 3). An image is one frame."""
    plan: ItemPlan
    num_tokens: int
    """Without a family, an equal share of all the items' tokens."""
    clip: Clip | None = None
    """The whole video."""
    losses: Sequence[str] = ()
    """What a damaged file lacked."""

    @property
    def frames(self) -> Frames | None:
        """Which of a video's frames these are."""
        return self.plan.frames


@dataclass(frozen=True)
class PicturedChat:
    """A checked conversation that fits its context."""

    messages: Sequence[Message]
    """Without any that the overflow policy dropped, and with each document's pages in its place."""
    text: str
    """What the chat template makes of them, with a marker for each item."""
    pictures: Mapping[MediaPart, Pictures]
    """In prompt order."""
    num_tokens: int
    """The prompt's length, if the other processor plans the pictures as this one does."""
    changes: tuple[str, ...]
    """As in `ModelInputs`."""


def with_pictures(pipeline: Pipeline, raw: RawChat, options: CallOptions) -> PicturedChat:
    """Parse and plan a conversation as ever, and read its media."""
    if not pipeline.is_native and options.overflow != "error":
        raise NotNativeError.of(f"overflow={options.overflow!r} for another processor", pipeline.model_type)
    with ExitStack() as open_sources:
        planned, items = pipeline.parse_and_plan(raw, options, open_sources, remember_uuids=True)
        prompt, draft = planned.prompt, planned.draft
        assert isinstance(prompt, ChatPrompt)
        if planned.is_truncated:
            raise ContextLengthError(
                f"the prompt's {len(planned.uncut):,} tokens do not fit, and overflow='truncate' cannot cut "
                "a prompt that another processor lays out; try 'shrink' or 'drop_turns'"
            )
        prompt_items = [items[placed.part] for placed in draft.placements]
        pictures = {
            placed.part: _pictures(pipeline, items[placed.part], placed.plan, prompt_items)
            for placed in draft.placements
        }
    # Without a family, only transformers' processor knows how many tokens an item has.
    num_tokens = len(draft) if pipeline.is_native else len(pipeline.draft(raw, options))
    if pictures and not pipeline.is_native:  # the draft has one token for each
        share = (num_tokens - len(draft)) // len(pictures) + 1
        pictures = {part: replace(each, num_tokens=share) for part, each in pictures.items()}
    losses = [f"{part.where}: {loss}" for part, each in pictures.items() for loss in each.losses]
    return PicturedChat(prompt.messages, prompt.text, pictures, num_tokens, (*draft.changes, *losses))


def _pictures(pipeline: Pipeline, item: Item, plan: ItemPlan, prompt_items: Sequence[Item]) -> Pictures:
    if plan.modality not in ("image", "video"):  # all that the other processors are sent
        advice = '; "audio": false leaves it out' if plan.facts.get("of_video") else ""
        raise RequestError(
            f"{item.part.where}: {plan.modality} cannot be handed to another processor{advice}"
        )
    width, height = size = _size_to_send(pipeline, item, plan, prompt_items)
    count = 1 if plan.frames is None else len(plan.frames)
    is_what_the_model_sees = plan.shape == (count, height, width) and not plan.stamped
    if is_what_the_model_sees:  # so the cache may have it
        pixels = pipeline.loader.load_items([(item, plan)]).items[0].pixels
    else:
        with located(item.part.where):
            pixels = _decode(pipeline, item, plan, size)
    return Pictures(
        pixels, plan, plan.num_tokens, item.header.clip, item.reader.losses if item.reader else ()
    )


def _size_to_send(pipeline: Pipeline, item: Item, plan: ItemPlan, prompt_items: Sequence[Item]) -> Size:
    """The planned size, unless a picture of that size would get other tiles or tokens than the source."""
    modalities = [other.part.modality for other in prompt_items]
    for size in (plan.decode_size, plan.source_size):
        again = pipeline.planner.plan_item(replace(item, header=replace(item.header, size=size)), modalities)
        if (again.shape, again.grid_thw, again.num_tokens) == (plan.shape, plan.grid_thw, plan.num_tokens):
            return size
    return plan.decode_size  # it was shrunk, in a way that no size stands for


def _decode(pipeline: Pipeline, item: Item, plan: ItemPlan, size: Size) -> Pixels:
    if item.reader is None:
        raise RequestError("the cache holds only tiles of this uuid's picture; send it with its data")
    frames = item.part.kind.pictures(item.reader, plan, size)
    if size == plan.resized_size:
        return np.stack([pipeline.family.resize(frame, plan) for frame in frames])
    width, height = size
    return np.stack([resize(frame, height, width, pipeline.family.filter(plan.modality)) for frame in frames])
