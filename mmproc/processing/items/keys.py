"""Cache keys. Users' disk caches outlive upgrades, so the text that is hashed here is a stored format.

The text is laid out like Python's reprs, but every name in it is spelt here, so classes and their fields may
be renamed freely. A field that is added later joins the text only when it is not at its default, which leaves
all earlier keys as they were.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property

from blake3 import blake3

from mmproc.image_processors import Frames, ItemPlan, ViewPlan
from mmproc.media import DecodeOptions
from mmproc.media.decode_options import WHITE
from mmproc.media_item import Modality, non_default_fields

FORMAT_VERSION = 1
"""Part of every key. Raise it when a source and plan come to give other pixels, or records change."""

_OWN_PLAN_FIELDS = frozenset(field.name for field in fields(ItemPlan))


@dataclass(frozen=True)
class Keys:
    """Makes the cache keys of one family with one way of decoding."""

    model_type: str
    decoding: DecodeOptions

    def of_pixels(self, digest: bytes, decoder: str, page: int, plan: ItemPlan, fingerprint: str) -> str:
        """The key of what `plan` makes of a page of the source with this digest."""
        source = (digest, decoder, page)
        frames = None if plan.frames is None else (plan.frames.indices, plan.frames.times)
        return self._hash(f"({source!r}, {_plan_text(plan)}, {frames!r}, {fingerprint!r})")

    def of_text_layer(self, digest: bytes, decoder: str, page: int) -> str:
        """The key of a page's text, which is the same at any size."""
        return self._hash(repr(("text layer", digest, decoder, page)))

    def of_uuid(self, modality: Modality, uuid: str | None, dpi: float | None = None) -> str:
        """The key of the record that says which source a uuid stands for. A PDF has one for each `dpi`."""
        subject: tuple[object, ...] = ("uuid", modality, uuid)
        # A record holds the decoder's text, so it serves only processors that leave the same to the picture.
        if self.decoding.background == WHITE:
            subject += ("on white",)
        if self.decoding.apply_color_profile is False:
            subject += ("no profile",)
        return self._hash(repr(subject if dpi is None else (*subject, float(dpi))))

    def _hash(self, subject: str) -> str:
        return blake3(f"({FORMAT_VERSION}, {self._common_text}, {subject})".encode()).hexdigest()

    @cached_property
    def _common_text(self) -> str:
        return f"{self.model_type!r}, {_decoding_text(self.decoding)}"


def _decoding_text(options: DecodeOptions) -> str:
    """Where an option left to the picture changes its pixels, the decoder's text says so."""
    return (
        f"DecodeOptions(background={options.background or WHITE!r}, "
        f"apply_color_profile={bool(options.apply_color_profile)!r}, "
        f"video_backend={options.video_backend!r}, fast_decode={options.fast_decode!r})"
    )


def _plan_text(plan: ItemPlan) -> str:
    name = "ItemPlan" if type(plan) is ItemPlan else type(plan).__qualname__
    later = _later_fields(plan) | _subclass_fields(plan)
    return (
        f"{name}(modality={plan.modality!r}, source_size={plan.source_size!r}, "
        f"resized_size={plan.resized_size!r}, shape={plan.shape!r}, grid_thw={plan.grid_thw!r}, "
        f"token_grid={plan.token_grid!r}, frames={_frames_text(plan.frames)}, "
        f"via={plan.intermediate_sizes!r}, stamped={plan.stamped!r}{_listed(later)})"
    )


def _frames_text(frames: Frames | None) -> str:
    if frames is None:
        return "None"
    return f"Frames(fps={frames.fps!r}, duration={frames.duration!r}, constant_rate={frames.constant_rate!r})"


def _later_fields(plan: ItemPlan) -> dict[str, object]:
    later: dict[str, object] = {}
    if plan.views:
        later["views"] = [_view_values(view) for view in plan.views]
    if plan.source_box is not None:
        later["source_box"] = plan.source_box
    if plan.token_count is not None:
        later["token_count"] = plan.token_count
    if plan.facts:
        later["facts"] = sorted(plan.facts.items())
    if plan.value_type is not None:
        later["value_type"] = plan.value_type
    return later


def _view_values(view: ViewPlan) -> tuple[object, ...]:
    layout = None if view.layout is None else sorted(non_default_fields(view.layout).items())
    placement = (view.crop, view.picture_size, view.offset, view.fill)
    return (view.tile_size, view.token_grid, view.tile_grid, placement, layout)


def _subclass_fields(plan: ItemPlan) -> dict[str, object]:
    """The fields that a plug-in's subclass adds. One with `repr=False` is left to its `fingerprint`."""
    if type(plan) is ItemPlan:
        return {}
    added = [field.name for field in fields(plan) if field.repr and field.name not in _OWN_PLAN_FIELDS]
    return {name: getattr(plan, name) for name in added}


def _listed(values: Mapping[str, object]) -> str:
    return "".join(f", {name}={value!r}" for name, value in values.items())
