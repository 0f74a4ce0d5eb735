"""Works out each part's options, and plans the item from its header.

Options come in layers, each over the one before: the checkpoint's, the processor's, the request's and the
part's own.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mmproc import checks
from mmproc.errors import OptionError, RequestError, located
from mmproc.image_processors import Clip, Frames, ImageProcessor, ItemPlan, MediaOptions, Modality
from mmproc.image_processors.media_options import (
    SOURCE_OPTIONS,
    checked,
    grouped_by_modality,
    main_name,
    rate,
)
from mmproc.limits import Limits
from mmproc.processing.items.opening import Header, Item
from mmproc.processing.parts import MediaPart
from mmproc.processing.spellings import as_list

OptionsByModality = Mapping[Modality, MediaOptions]
"""The options in force for each of the family's modalities."""


class Planner:
    """Checks media options, and has a family's `ImageProcessor` plan each item within the limits."""

    def __init__(self, image_processor: ImageProcessor, limits: Limits) -> None:
        self._family = image_processor
        self._limits = limits

    def with_kwargs(self, general: OptionsByModality, mm_processor_kwargs: Any) -> OptionsByModality:
        """Lay the options over `general`. Those in `images_kwargs` or `videos_kwargs` reach one modality."""
        given = checks.mapping("mm_processor_kwargs", mm_processor_kwargs)
        tables = self._family.options
        with located("mm_processor_kwargs"):
            shared = grouped_by_modality(given)
            scoped = {}
            for modality in tables:
                scoped[modality] = checks.mapping(
                    f"{modality}s_kwargs", shared.pop(f"{modality}s_kwargs", None)
                )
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
        return {item.part: self.plan_item(item, modalities) for item in items}

    def plan_item(self, item: Item, modalities: Sequence[Modality]) -> ItemPlan:
        """The item's plan in a prompt whose items have these modalities."""
        where = item.part.where if item.source is None else f"{item.part.where}: {item.source.name}"
        with located(where):
            options = self._family.options_in_prompt(item.part.modality, item.options, modalities)
            clip = _wanted_clip(item.header, options)
            if clip is None:
                plan = self._family.plan_image(item.header.size, options)
            else:
                frames = self._choose_frames(clip, item.header, options)
                self._limits.check("max_frames", len(frames), "too many frames")
                plan = self._family.plan_video(item.header.size, frames, options)
            for size in plan.working_sizes:
                if size != item.header.size:  # its reader checks that, and may draw a page smaller
                    self._limits.check_pixels(*size)
        return plan

    def smaller(self, item: Item, plan: ItemPlan, scale: float, items: Sequence[Item]) -> ItemPlan:
        """A plan with about `scale` times the tokens of `plan`, for an item in a prompt of `items`."""
        modalities = [other.part.modality for other in items]
        options = self._family.options_in_prompt(item.part.modality, item.options, modalities)
        return self._family.shrink(plan, scale, _wanted_clip(item.header, options), options)

    def _with_layer(
        self, modality: Modality, general: MediaOptions, given: Mapping[str, Any]
    ) -> MediaOptions:
        if not given:
            return general
        layer = self._family.settle(modality, checked(given, self._family.options[modality]))
        return self._family.layered(general, layer)

    def _with_own_options(self, general: MediaOptions, part: MediaPart) -> MediaOptions:
        table = {**self._family.options[part.modality], **SOURCE_OPTIONS[part.modality], "detail": _detail}
        table["dpi" if part.modality == "image" else "source_duration"] = rate
        own = checked(part.options, table, f"{part.modality} option for this model")
        if own.pop("detail", None) == "low":
            general = self._family.layered(general, self._family.low_detail)
        # On frames with no other timing, `fps` is their rate. It must not displace an order to sample.
        is_untimed = _holds_frames(part.source) and own.keys().isdisjoint(SOURCE_OPTIONS[part.modality])
        is_sampled = "num_frames" in own or "num_frames" in general or general.get("do_sample_frames")
        if "fps" in own and is_untimed and is_sampled:
            own["source_fps"] = own.pop("fps")
        return self._family.layered(general, self._family.settle(part.modality, own))

    def _choose_frames(self, clip: Clip, header: Header, options: MediaOptions) -> Frames:
        """A file is sampled by default. Frames that the caller gave are all kept unless an option says."""
        sampling_options = _options_that_sample(clip, header, options)
        sampled_by_default = bool(sampling_options) or not header.given_frames
        if not options.get("do_sample_frames", sampled_by_default):
            if sampling_options:
                raise OptionError(f"do_sample_frames is false, which contradicts {sampling_options[0]}")
            return clip.whole()
        if header.given_frames and sampling_options == ["max_frames"]:
            options = {**options, "fps": clip.fps}  # so that only the cap thins them, not the default rate
        return clip.at_steps(self._family.sample(clip, options))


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


def _wanted_clip(header: Header, options: MediaOptions) -> Clip | None:
    """The stretch of a video that the options ask for; None for an image."""
    if header.clip is None:
        return None
    return header.clip.between(options.get("start_time"), options.get("end_time"))


def _options_that_sample(clip: Clip, header: Header, options: MediaOptions) -> list[str]:
    """The names of the options that ask for a choice among the clip's frames."""
    names = []
    if "fps" in options and not header.fps_is_source_rate:
        names.append("fps")
    if "num_frames" in options:
        names.append("num_frames")
    if "max_frames" in options and len(clip) > options["max_frames"]:
        names.append("max_frames")
    return names


def _holds_frames(source: Any) -> bool:
    return isinstance(source, list | tuple) or hasattr(source, "__array__")


def _detail(name: str, value: Any) -> str:
    if not isinstance(value, str) or value not in ("auto", "low", "high", "original"):
        raise checks.refusal(name, "'auto', 'low' or 'high', or 'original'", value)
    return value
