"""Works out each part's options, and plans the item from its header.

Options come in layers, each over the one before: the checkpoint's, the processor's, the request's and the
part's own.
"""

from __future__ import annotations

import marshal
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mmproc import checks
from mmproc.errors import OptionError, RequestError, located
from mmproc.image_processors import ImageProcessor, ItemPlan, MediaOptions, Modality
from mmproc.image_processors.media_options import (
    checked,
    grouped_by_modality,
    main_name,
)
from mmproc.limits import Limits
from mmproc.lru import Lru
from mmproc.processing.items.opening import Item
from mmproc.processing.kinds import kind_named
from mmproc.processing.kinds.audio import AudioHeader
from mmproc.processing.kinds.image import ImageHeader
from mmproc.processing.parts import MediaPart
from mmproc.processing.spellings import as_list

OptionsByModality = Mapping[Modality, MediaOptions]
"""The options in force for each of the family's modalities."""
_PLANS_KEPT = 256


class Planner:
    """Checks media options, and has a family's `ImageProcessor` plan each item within the limits."""

    def __init__(self, image_processor: ImageProcessor, limits: Limits) -> None:
        self._family = image_processor
        self._limits = limits
        self._recent = Lru[Hashable, ItemPlan](max_items=_PLANS_KEPT)

    def with_kwargs(self, general: OptionsByModality, mm_processor_kwargs: Any) -> OptionsByModality:
        """Lay the options over `general`. Those in `images_kwargs` or `videos_kwargs` reach one modality."""
        given = checks.mapping("mm_processor_kwargs", mm_processor_kwargs)
        tables = {modality: self._table(modality) for modality in self._family.options}
        with located("mm_processor_kwargs"):
            shared = grouped_by_modality(given)
            scoped = {}
            for modality in tables:
                group = kind_named(modality).kwargs_group
                scoped[modality] = checks.mapping(group, shared.pop(group, None))
            known = {name for table in tables.values() for name in table}
            for name in shared:
                if main_name(name) not in known:
                    raise OptionError(checks.unknown("option for this model", name, known))
            in_force = {}
            for modality, table in tables.items():
                applicable = {name: value for name, value in shared.items() if main_name(name) in table}
                options = self._with_layer(modality, general[modality], applicable)
                in_force[modality] = self._with_layer(modality, options, scoped[modality])
        return in_force

    def options_of(
        self, parts: Sequence[MediaPart], general: OptionsByModality, mm_processor_kwargs: Any
    ) -> list[tuple[MediaPart, MediaOptions]]:
        """Each part with the options in force for it, given the processor's options and the request's."""
        videos = [part for part in parts if part.modality == "video"]
        of_video: dict[MediaPart, OptionsByModality] = {}
        if mm_processor_kwargs is not None:
            shared, of_each = _split_rates(checks.mapping("mm_processor_kwargs", mm_processor_kwargs), videos)
            of_video = {part: self.with_kwargs(general, kwargs) for part, kwargs in of_each.items()}
            general = self.with_kwargs(general, shared)
        return [(part, self._part_options(of_video.get(part, general), part)) for part in parts]

    def _part_options(self, general: OptionsByModality, part: MediaPart) -> MediaOptions:
        """The options in force for a part: its own, over those of its modality."""
        with located(part.where):
            if part.modality not in general:
                raise RequestError(f"this model does not take {part.modality}")
            options = general[part.modality]
            if part.options:
                options = self._with_own_options(options, part)
            self._limits.check("max_frames", options.get("num_frames", 0), "too many frames")
        return options

    def plans(self, items: Sequence[Item]) -> dict[MediaPart, ItemPlan]:
        """Each item's plan in a prompt of exactly these items. With fewer, the plans may be others."""
        modalities = [item.part.modality for item in items]
        if modalities.count("audio") > 1:
            items = self._knowing_longest_sound(items)
        return {item.part: self.plan_item(item, modalities) for item in items}

    def _knowing_longest_sound(self, items: Sequence[Item]) -> list[Item]:
        """A family may pad each sound to the longest, as transformers does, and that can add a token."""
        lengths = {}
        for item in items:
            if isinstance(item.header, AudioHeader):
                with located(item.part.where):
                    lengths[item] = len(item.header.window(self._family, item.options))
        longest = {"longest_sound": max(lengths.values())}
        return [
            replace(item, options={**item.options, **longest}) if item in lengths else item for item in items
        ]

    def plan_item(self, item: Item, modalities: Sequence[Modality]) -> ItemPlan:
        """The item's plan in a prompt whose items have these modalities."""
        shape = _image_shape(item, modalities)
        if kept := self._recent.get(shape):
            return kept
        where = item.part.where if item.source is None else f"{item.part.where}: {item.source.name}"
        with located(where):
            options = self._family.options_in_prompt(item.part.modality, item.options, modalities)
            plan = item.part.kind.plan(self._family, item.header, options, self._limits)
            for size in plan.working_sizes:
                if size != item.header.size:  # its reader checks that, and may draw a page smaller
                    self._limits.check_pixels(*size)
        if shape:
            self._recent.put(shape, plan)
        return plan

    def smaller(self, item: Item, plan: ItemPlan, scale: float, items: Sequence[Item]) -> ItemPlan:
        """A plan with about `scale` times the tokens of `plan`, for an item in a prompt of `items`."""
        modalities = [other.part.modality for other in items]
        options = self._family.options_in_prompt(item.part.modality, item.options, modalities)
        return item.part.kind.shrink(self._family, item.header, options, plan, scale)

    def _with_layer(
        self, modality: Modality, general: MediaOptions, given: Mapping[str, Any]
    ) -> MediaOptions:
        if not given:
            return general
        layer = self._settled(modality, checked(given, self._table(modality)))
        return self._family.layered(general, layer)

    def _with_own_options(self, general: MediaOptions, part: MediaPart) -> MediaOptions:
        table = {**self._table(part.modality), **part.kind.source_options, "detail": _detail}
        own = checked(part.options, table, f"{part.modality} option for this model")
        if own.pop("detail", None) == "low":
            general = self._family.layered(general, self._family.low_detail)
        own = part.kind.own_options(own, general, part.source)
        return self._family.layered(general, self._settled(part.modality, own))

    def _table(self, modality: Modality) -> Mapping[str, checks.Check]:
        return {**self._family.options[modality], **kind_named(modality).shared_options}

    def _settled(self, modality: Modality, options: dict[str, Any]) -> MediaOptions:
        return options if modality == "audio" else self._family.settle(modality, options)


def _image_shape(item: Item, modalities: Sequence[Modality]) -> Hashable | None:
    """All that an image's plan depends on. None for another kind, or options that are not plain data."""
    if not isinstance(item.header, ImageHeader):
        return None
    try:
        return item.header.size, marshal.dumps({**item.options}, 2), *modalities  # 2 ignores identity
    except ValueError:
        return None


def _split_rates(
    kwargs: Mapping[str, Any], videos: Sequence[MediaPart]
) -> tuple[Mapping[str, Any], dict[MediaPart, Mapping[str, Any]]]:
    """Where `fps` is a list with a rate for each video: the options without it, and those of each video."""
    scoped = checks.mapping("videos_kwargs", kwargs.get("videos_kwargs"))
    is_scoped = scoped.get("fps") is not None
    rates = as_list(scoped["fps"] if is_scoped else kwargs.get("fps"))
    if rates is None:
        return kwargs, {}
    if len(rates) != len(videos):
        raise OptionError(f"mm_processor_kwargs: fps lists {len(rates)} rate(s) for {len(videos)} video(s)")

    def with_rate(fps: Any) -> dict[str, Any]:
        return {**kwargs, "videos_kwargs": {**scoped, "fps": fps}} if is_scoped else {**kwargs, "fps": fps}

    shared = with_rate(None) if is_scoped else {name: kwargs[name] for name in kwargs if name != "fps"}
    return shared, {video: with_rate(fps) for video, fps in zip(videos, rates, strict=True)}


def _detail(name: str, value: Any) -> str:
    if not isinstance(value, str) or value not in ("auto", "low", "high", "original"):
        raise checks.refusal(name, "'auto', 'low' or 'high', or 'original'", value)
    return value
