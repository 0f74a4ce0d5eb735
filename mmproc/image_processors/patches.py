"""Geometry for families that keep an item's shape and fit it into a budget of pixels, per frame or clip."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from mmproc import checks
from mmproc.checkpoint.files import Checkpoint
from mmproc.checks import Check
from mmproc.errors import CheckpointError, OptionError
from mmproc.frames import Clip, Frames, strided_steps
from mmproc.image_processors.base import ImageProcessor
from mmproc.image_processors.media_options import (
    SAMPLING,
    MediaOptions,
    check_frame_choice,
    check_ranges,
    edges,
)
from mmproc.image_processors.plan import ItemPlan
from mmproc.kernel.layout import PatchLayout
from mmproc.media_item import Grid, Modality, Size

MAX_ASPECT = 200
CLIP_COLOURS = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
IMAGE_OPTIONS: Mapping[str, Check] = {
    "min_pixels": checks.count,
    "max_pixels": checks.count,
    "size": edges("shortest_edge", "longest_edge"),
    "resized_height": checks.count,
    "resized_width": checks.count,
    "do_resize": checks.flag,
    "spatial_conv_size": checks.count,
}
VIDEO_OPTIONS: Mapping[str, Check] = {
    **IMAGE_OPTIONS,
    **SAMPLING,
    "total_pixels": checks.count,
    "temporal_conv_size": checks.count,
}
# FastDeploy's names for settings that the model's weights fix.
_FIXED_SETTINGS = {"spatial_conv_size": "merge_size", "temporal_conv_size": "temporal_patch_size"}
_SIZE_KEYS = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}


def fit(size: Size, unit: int, least: float, most: float, copies: int = 1) -> Size:
    """Round the sides to multiples of `unit`, so that `copies` frames hold `least` to `most` pixels.

    The sides go to the nearest multiple if that is within the bounds. Otherwise the picture is scaled to the
    bound that it passed, and rounded to the inside of it. For 1000 × 750 and a unit of 28, the nearest is
    1008 × 756. At most 300,000 pixels scale it to 632 × 474, which rounds down to 616 × 448.

    A sliver beyond the model's largest aspect ratio is thickened to that ratio first.
    """
    if max(size) / min(size) <= MAX_ASPECT:
        columns, rows = _token_grid(*size, unit, least, most, copies)
        return columns * unit, rows * unit
    thickness = max(size) / MAX_ASPECT
    columns, rows = _token_grid(max(size[0], thickness), max(size[1], thickness), unit, least, most, copies)
    return min(columns, rows * MAX_ASPECT) * unit, min(rows, columns * MAX_ASPECT) * unit


def _token_grid(
    width: float, height: float, unit: int, least: float, most: float, copies: int
) -> tuple[int, int]:
    columns, rows = round(width / unit), round(height / unit)
    nearest_pixels = copies * columns * rows * unit * unit
    if nearest_pixels > most:
        excess = math.sqrt(copies * height * width / most)
        columns, rows = math.floor(width / excess / unit), math.floor(height / excess / unit)
    elif nearest_pixels < least:
        shortfall = math.sqrt(least / (copies * height * width))
        columns, rows = math.ceil(width * shortfall / unit), math.ceil(height * shortfall / unit)
    return max(columns, 1), max(rows, 1)


def _most_tokens(least: float, most: float) -> int:
    """The most tokens that `fit` gives a frame, for bounds that are counted in tokens.

    Rounding can pass `most` in two ways, both worst at the largest aspect ratio: an enlarged picture gains
    a row and a column, and a reduced one keeps a row that it had no room for.
    """
    enlarged = least + math.sqrt(least * MAX_ASPECT) + math.sqrt(least / MAX_ASPECT) + 1
    one_row = math.sqrt(most * MAX_ASPECT)
    return int(max(most, enlarged, one_row))


class PatchImageProcessor(ImageProcessor):
    """A family whose items keep their shape, and are resized to whole tokens within a budget of pixels.

    It takes `patch_size`, `merge_size`, `temporal_patch_size`, the budget and colours from the checkpoint.
    """

    options: ClassVar[Mapping[Modality, Mapping[str, Check]]] = {"image": IMAGE_OPTIONS}
    low_detail: ClassVar[MediaOptions] = {"max_pixels": 512 * 512}

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        try:
            for settings in self.settings.values():
                for name in ("patch_size", "merge_size", "temporal_patch_size"):
                    checks.count(name, settings.get(name, 1))
        except OptionError as error:
            raise CheckpointError(f"a setting of {checkpoint.name} is malformed: {error}") from None

    def read(self, checkpoint: Checkpoint, modality: Modality) -> dict[str, Any]:
        settings = checkpoint.media_config(modality)
        bounds = {_SIZE_KEYS.get(key, key): value for key, value in settings.get("size", {}).items() if value}
        return bounds | settings

    def preset(self, modality: Modality) -> MediaOptions:
        if modality == "video" and (frames := self.settings["video"].get("num_frames")):
            return {"num_frames": checks.count("num_frames", frames)}
        return {}

    def settle(self, modality: Modality, options: dict[str, Any]) -> MediaOptions:
        for key, value in options.pop("size", {}).items():
            if options.setdefault(_SIZE_KEYS[key], value) != value:
                raise OptionError(f"size[{key!r}] and {_SIZE_KEYS[key]} disagree; give one")
        for name, setting in _FIXED_SETTINGS.items():
            fixed = self.settings[modality].get(setting)
            if options.pop(name, fixed) != fixed:
                raise OptionError(f"{name} must be {fixed}, the {setting} that this model was built with")
        check_ranges(options)
        if ("resized_height" in options) != ("resized_width" in options):
            raise OptionError("resized_height and resized_width must be given together")
        check_frame_choice(options)
        return options

    def layout(self, modality: Modality) -> PatchLayout:
        settings = self.settings[modality]
        return self.patch_layout(
            modality, settings["patch_size"], settings["merge_size"], settings["temporal_patch_size"]
        )

    def unit(self, modality: Modality) -> int:
        """The side, in pixels, of the square that one token covers."""
        return int(self.settings[modality]["patch_size"] * self.settings[modality]["merge_size"])

    @property
    def group(self) -> int:
        """How many video frames share a token."""
        return int(self.settings["video"]["temporal_patch_size"])

    def budget(self, modality: Modality, options: MediaOptions, frames: int = 1) -> tuple[int, int]:
        """The fewest and the most pixels in each of an item's frames."""
        least = self.setting(modality, options, "min_pixels")
        most = self.setting(modality, options, "max_pixels")
        if "total_pixels" in options:
            most = min(most, max(options["total_pixels"] * self.group // frames, 1))
            if least > most:
                least = 1  # enlarging rounds up, which would pass the bound
        return least, most

    def frame_bounds(self, options: MediaOptions) -> tuple[int, int]:
        """The fewest and the most frames that a rate may come to."""
        least = self.setting("video", options, "min_frames")
        return least, options.get("max_frames", max(self.settings["video"]["max_frames"], least))

    def frames_wanted(self, clip: Clip, options: MediaOptions) -> float:
        """`num_frames`, or what the rate comes to within the frame bounds; never more than there are."""
        if "num_frames" in options:
            return int(min(options["num_frames"], len(clip)))
        least, most = self.frame_bounds(options)
        at_rate = len(clip) / clip.fps * float(self.setting("video", options, "fps"))
        return min(max(at_rate, least), most, len(clip))

    def plan_image(self, size: Size, options: MediaOptions) -> ItemPlan:
        return self.plan_at(size, self._resized_size("image", size, options, 1))

    def plan_video(self, size: Size, frames: Frames, options: MediaOptions) -> ItemPlan:
        return self.plan_at(size, self._resized_size("video", size, options, len(frames)), frames)

    def fitted(self, modality: Modality, size: Size, options: MediaOptions, frames: int) -> Size:
        """The size in whole tokens for an item of this many frames."""
        return fit(
            self.asked_size(size, options), self.unit(modality), *self.budget(modality, options, frames)
        )

    def _resizes(self, modality: Modality, options: MediaOptions) -> bool:
        return self.setting(modality, options, "do_resize") is not False

    def _resized_size(self, modality: Modality, size: Size, options: MediaOptions, frames: int) -> Size:
        if self._resizes(modality, options):
            return self.fitted(modality, size, options, frames)
        (width, height), unit = size, self.unit(modality)
        if width % unit or height % unit:
            raise OptionError(
                f"do_resize is false, so the sides must be multiples of {unit}, got {width}×{height}"
            )
        return size

    def asked_size(self, size: Size, options: MediaOptions) -> Size:
        """The size that is fitted into the budget."""
        return (options["resized_width"], options["resized_height"]) if "resized_width" in options else size

    def plan_at(self, size: Size, resized: Size, frames: Frames | None = None) -> ItemPlan:
        """The plan for a source of `size` at a size that is already chosen; with `frames`, for a video."""
        modality: Modality = "image" if frames is None else "video"
        length = 1 if frames is None else len(frames)
        groups = 1 if frames is None else math.ceil(length / self.group)
        width, height = resized
        patch, unit = self.settings[modality]["patch_size"], self.unit(modality)
        return ItemPlan(
            modality,
            size,
            resized,
            shape=(length, height, width),
            grid_thw=(groups, height // patch, width // patch),
            token_grid=(groups, height // unit, width // unit),
            frames=frames,
        )

    def shrink(self, plan: ItemPlan, scale: float, clip: Clip | None, options: MediaOptions) -> ItemPlan:
        """An image gives up resolution. A video gives up frames and resolution in equal measure.

        At a scale of 1/4, 8 frame groups of 10 × 20 tokens become 4 groups, each of half the area: 7 × 14.
        Tokens that rounding the sides leaves over go to more frames.
        """
        if clip is None:
            return self._reduced(plan, self._smaller_grid(plan, scale, options), plan.frames)
        groups = plan.token_grid[0]
        fewest_groups = math.ceil(options.get("min_frames", 1) / self.group)
        kept_groups = min(max(round(groups * math.sqrt(scale)), fewest_groups), groups)
        rows, columns = self._smaller_grid(plan, scale * groups / kept_groups, options)
        affordable_groups = int(scale * plan.num_tokens / (rows * columns))
        kept_groups = max(kept_groups, affordable_groups)
        if not self._resizes("video", options):
            kept_groups = max(affordable_groups, fewest_groups)
        frames = plan.frames
        if kept_groups < groups:
            frames = clip.at_steps(strided_steps(len(clip), kept_groups * self.group))
        return self._reduced(plan, (rows, columns), frames)

    def _smaller_grid(self, plan: ItemPlan, area_scale: float, options: MediaOptions) -> tuple[int, int]:
        """The rows and columns of tokens in a frame of `area_scale` times the area, or of `min_pixels`."""
        _, rows, columns = plan.token_grid
        if not self._resizes(plan.modality, options):
            return rows, columns
        smallest_scale = min(options.get("min_pixels", 0) / math.prod(plan.resized_size), 1)
        if area_scale < smallest_scale:
            side_scale = math.sqrt(smallest_scale)
            return math.ceil(rows * side_scale), math.ceil(columns * side_scale)
        side_scale = math.sqrt(min(area_scale, 1))
        return max(round(rows * side_scale), 1), max(round(columns * side_scale), 1)

    def _reduced(self, plan: ItemPlan, token_grid: tuple[int, int], frames: Frames | None) -> ItemPlan:
        rows, columns = token_grid
        unit = self.unit(plan.modality)
        reduced = self.plan_at(plan.source_size, (columns * unit, rows * unit), frames)
        return replace(reduced, stamped=plan.stamped)

    def grid_tokens(self, grid_thw: Grid) -> int:
        return math.prod(grid_thw) // int(self.settings["image"]["merge_size"] ** 2)

    def max_tokens(self, modality: Modality, options: MediaOptions) -> int:
        if not self._resizes(modality, options):
            return sys.maxsize
        token_area = self.unit(modality) ** 2

        def per_frame(frames: int) -> int:
            least, most = self.budget(modality, options, frames)
            return _most_tokens(least / token_area, most / token_area)

        if modality == "image":
            return per_frame(1)
        if "num_frames" in options:
            longest = options["num_frames"] + options["num_frames"] % 2  # samplers may round up to a pair
        else:
            _, longest = self.frame_bounds(options)
        # A shorter clip can have more tokens, since its frames may be larger.
        return max(math.ceil(frames / self.group) * per_frame(frames) for frames in range(1, longest + 1))


class ClipBudgetImageProcessor(PatchImageProcessor):
    """The checkpoint's pixel bounds and the `size` option count every frame of an item together.

    The `min_pixels` and `max_pixels` options bound one frame, as in the other families.
    """

    budgeted_whole: ClassVar[tuple[Modality, ...]] = ("video",)
    """An image that is budgeted in this way counts as one group of frames."""

    def settle(self, modality: Modality, options: dict[str, Any]) -> MediaOptions:
        if modality in self.budgeted_whole:
            options.update(options.pop("size", {}))
            if "total_pixels" in options:
                options["longest_edge"] = options.pop("total_pixels") * self.group
        return super().settle(modality, options)

    def fitted(self, modality: Modality, size: Size, options: MediaOptions, frames: int) -> Size:
        """A side shorter than one token is first scaled up to it."""
        if modality not in self.budgeted_whole:
            return super().fitted(modality, size, options, frames)
        unit = self.unit(modality)
        width, height = self.asked_size(size, options)
        if min(width, height) < unit:
            scale = unit / min(width, height)
            width, height = int(width * scale), int(height * scale)
        least, most = self._whole_budget(modality, options, frames)
        return fit((width, height), unit, least, most, copies=self._padded(frames))

    def budget(self, modality: Modality, options: MediaOptions, frames: int = 1) -> tuple[int, int]:
        if modality not in self.budgeted_whole:
            return super().budget(modality, options, frames)
        least, most = self._whole_budget(modality, options, frames)
        return math.ceil(least / self._padded(frames)), math.ceil(most / self._padded(frames))

    def clip_bounds(self, modality: Modality, options: MediaOptions, frames: int) -> tuple[int, int]:
        """The fewest and the most pixels in all the frames together, before the bounds on one frame."""
        settings = self.settings[modality]
        least = options.get("shortest_edge", settings["min_pixels"])
        return least, options.get("longest_edge", settings["max_pixels"])

    def _whole_budget(self, modality: Modality, options: MediaOptions, frames: int) -> tuple[int, int]:
        least, most = self.clip_bounds(modality, options, frames)
        if "max_pixels" in options:
            most = min(most, options["max_pixels"] * self._padded(frames))
        if "min_pixels" in options:
            least = max(least, min(options["min_pixels"] * self._padded(frames), most))
        if least > most:
            least = 1  # enlarging to a higher minimum would pass the bound
        return least, most

    def _padded(self, frames: int) -> int:
        """The count once the last group of frames is filled."""
        return math.ceil(frames / self.group) * self.group
