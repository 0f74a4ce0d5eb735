"""The four steps of a request: parse, plan, pixels, pack."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from mmproc.encodings import Encoding
from mmproc.grounding import shared_range
from mmproc.image_processors import ImageProcessor, ItemPlan
from mmproc.inputs import ModelInputs, Span
from mmproc.limits import Limits
from mmproc.processing.items.loader import Loaded, Loader
from mmproc.processing.items.opening import Item, Opener
from mmproc.processing.items.planner import OptionsByModality, Planner
from mmproc.processing.items.soundtracks import Soundtracks
from mmproc.processing.items.uuids import Uuids
from mmproc.processing.parts import MediaPart
from mmproc.processing.prompt.overflow import Fitter, PlannedPrompt, lost_question, without_overlong_text
from mmproc.processing.prompt.packer import Draft, Packer, Plans
from mmproc.processing.prompt.parser import ChatPrompt, IdsPrompt, PromptForm, PromptParser
from mmproc.processing.prompt.turns import TurnFinder
from mmproc.processing.request import CallOptions, Plan, PlannedItem, RawPrompt

Items = Mapping[MediaPart, Item]


class Processed(NamedTuple):
    """A request's result, and the draft that it was packed from, which still has the prompt's text."""

    inputs: ModelInputs
    draft: Draft


@dataclass(frozen=True)
class Pipeline:
    """One checkpoint's parts, and the order in which a request goes through them."""

    is_native: ClassVar[bool] = True

    model_type: str
    encoding: Encoding
    family: ImageProcessor
    limits: Limits
    media_options: OptionsByModality
    """The checkpoint's options with the processor's laid over them."""
    parser: PromptParser
    planner: Planner
    opener: Opener
    loader: Loader
    packer: Packer
    turn_finder: TurnFinder

    def process(self, raw: RawPrompt, options: CallOptions) -> Processed:
        """Parse the prompt, plan it from its items' headers, get their pixels, and pack the arrays."""
        with ExitStack() as open_sources:
            planned, items = self.parse_and_plan(raw, options, open_sources, remember_uuids=True)
            placements = planned.draft.placements
            loaded = self.loader.load_items([(items[placed.part], placed.plan) for placed in placements])
            if options.return_text_layers:
                loaded = self.loader.with_text_layers(loaded, [items[placed.part] for placed in placements])
        return Processed(self._pack(planned, loaded, options), planned.draft)

    def plan(self, raw: RawPrompt, options: CallOptions) -> Plan:
        """What `process` would return, but for the pixels. It decodes nothing, and stores nothing."""
        with ExitStack() as open_sources:
            planned, items = self.parse_and_plan(raw, options, open_sources, remember_uuids=False)
        draft, tokens = planned.draft, self._pack(planned, Loaded([], []), options)
        described = tuple(
            _planned_item(items[placed.part], placed.plan, draft.spans(placed)) for placed in draft.placements
        )
        nbytes = tokens.nbytes + sum(item.nbytes for item in described)
        return Plan(tokens.input_ids, tokens.token_type_ids, described, tokens.changes, tokens.turns, nbytes)

    def draft(self, raw: RawPrompt, options: CallOptions) -> Draft:
        """The plan's tokens, with each run of placeholders still one token."""
        with ExitStack() as open_sources:
            planned, _ = self.parse_and_plan(raw, options, open_sources, remember_uuids=False)
        return planned.draft

    def parse_and_plan(
        self, raw: RawPrompt, options: CallOptions, stack: ExitStack, *, remember_uuids: bool
    ) -> tuple[PlannedPrompt, Items]:
        """The first two steps. The items' sources stay open for as long as `stack` lasts."""
        prompt, early_changes = without_overlong_text(self.parser.parse(raw, stack), options)
        items = self._read_headers(prompt.parts, options, stack, remember_uuids=remember_uuids)
        left_out: Mapping[MediaPart, str] = {}
        if any(part.sound for part in prompt.parts):
            soundtracks = Soundtracks(self.family, self.opener, self.loader, self._deafness(prompt))
            sounds, left_out = soundtracks.find(items.values(), remember=remember_uuids)
            items = {**items, **{sound.part: sound for sound in sounds}}
        planned = self._plan(prompt, items, options)
        changes = [*early_changes, *planned.draft.changes]
        changes += [left_out[placed.part] for placed in planned.draft.placements if placed.part in left_out]
        if lost := lost_question(planned):
            warnings.warn(f"{lost}; raise max_model_len, or try overflow='shrink'", stacklevel=4)
            changes.append(lost)
        if changes:
            planned = planned._replace(draft=replace(planned.draft, changes=tuple(changes)))
        return planned, items

    def _deafness(self, prompt: PromptForm) -> str | None:
        """Why the prompt's videos cannot have their sound, if they cannot."""
        if self.family.hearing is None:
            return "this model cannot hear"
        if not self.is_native:
            return "this model takes sound only as an audio part"
        if self.parser.item_limits["audio"] == 0:
            return "limit_mm_per_prompt allows no audio"
        return "prompt_token_ids has no place for it" if isinstance(prompt, IdsPrompt) else None

    def _read_headers(
        self, parts: Sequence[MediaPart], options: CallOptions, stack: ExitStack, *, remember_uuids: bool
    ) -> Items:
        """An item for each part. Every part's options are checked before any source is opened."""
        with_options = self.planner.options_of(parts, self.media_options, options.mm_processor_kwargs)
        with_data = [(part, own) for part, own in with_options if part.source is not None]
        items = self.opener.open(with_data, stack)
        if any(part.uuid is not None for part in parts):
            items = Uuids(self.planner, self.loader).resolve(with_options, items, remember=remember_uuids)
        return {item.part: item for item in items}

    def _plan(self, prompt: PromptForm, items: Items, options: CallOptions) -> PlannedPrompt:
        plans = self.planner.plans(list(items.values()))
        draft = prompt.draft(plans).followed_by(options.completion)
        if options.max_model_len is None or len(draft) < options.max_model_len:
            planned = PlannedPrompt(prompt, draft, uncut=draft)
        else:
            replanner = _Replanner(self.planner, items)
            fitter = Fitter(self.packer, replanner, prompt, plans, options.completion, options.max_model_len)
            planned = fitter.fit(draft, options.overflow)
        decoded_bytes = sum(placed.plan.nbytes for placed in planned.draft.placements)
        self.limits.check("max_decoded_bytes", decoded_bytes, "too many bytes of decoded pixels")
        return planned

    def _pack(self, planned: PlannedPrompt, loaded: Loaded, options: CallOptions) -> ModelInputs:
        """The result. For a plan nothing is loaded, and it has no items."""
        draft, formats = planned.draft, self.encoding.box_formats
        input_ids, token_type_ids, position_ids, spans = self.packer.arrays(draft)
        items = tuple(
            replace(
                item,
                spans=spans[index],
                box_formats=formats,
                coordinate_range=shared_range(formats) or item.coordinate_range,
            )
            for index, item in enumerate(loaded.items)
        )
        turns = None
        if options.return_turns and isinstance(planned.prompt, ChatPrompt):
            turns = self.turn_finder.find(planned.prompt, planned.uncut, len(draft))
        return ModelInputs(
            model_type=self.model_type,
            input_ids=input_ids,
            token_type_ids=token_type_ids,
            position_ids=position_ids,
            token_extras=self.encoding.token_extras(input_ids, token_type_ids),
            items=items,
            changes=(*draft.changes, *loaded.losses),
            turns=turns,
            is_truncated=planned.is_truncated,
        )


def _planned_item(item: Item, plan: ItemPlan, spans: tuple[Span, ...]) -> PlannedItem:
    source = None if item.source is None else item.source.name
    if source is not None and "page" in item.part.options:
        source += f"#page={item.part.options['page'] + 1}"
    return PlannedItem(
        modality=plan.modality,
        where=item.part.where,
        source=source,
        spans=spans,
        source_size=plan.source_size,
        resized_size=plan.resized_size,
        grid_thw=plan.grid_thw,
        timestamps=None if plan.frames is None else plan.frames.times,
        fps=None if plan.frames is None else plan.frames.fps,
        nbytes=plan.nbytes,
        seconds=plan.facts.get("seconds"),
    )


@dataclass(frozen=True)
class _Replanner:
    """The planner as the overflow policies use it: by part, since they know nothing of sources."""

    planner: Planner
    items: Items

    def plans(self, parts: Sequence[MediaPart]) -> Plans:
        with_sounds = dict.fromkeys(each for part in parts for each in (part, part.sound) if each)
        return self.planner.plans([self.items[part] for part in with_sounds if part in self.items])

    def smaller(self, part: MediaPart, plan: ItemPlan, scale: float) -> ItemPlan:
        return self.planner.smaller(self.items[part], plan, scale, list(self.items.values()))
