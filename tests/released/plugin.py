"""A family as its author would have written it for ae4778e. Don't change it to mend a test.

It overrides the hooks of docs/families.md, and each override leaves a mark on what `results` returns.
"""

import json
import shutil
from typing import ClassVar

import numpy as np

from mmproc import EncodingRegistry, ImageProcessorRegistry, MultiModalProcessor
from mmproc.encodings import GridEncoding
from mmproc.image_processors import PatchImageProcessor
from tests.released import scenes


def number(name, value):
    return int(value)


@ImageProcessorRegistry.register("released_vl")
class ReleasedImageProcessor(PatchImageProcessor):
    options: ClassVar = {
        "image": {**PatchImageProcessor.options["image"], "cells": number, "side": number, "extra": number},
        "video": {"stride": number},
    }
    defaults: ClassVar = {"video": {"min_frames": 1, "max_frames": 8}}
    coordinate_range = 100

    def preset(self, modality):
        return {"stride": 3} if modality == "video" else {"extra": 1}

    def settle(self, modality, options):
        if "side" in options:
            options["cells"] = options.pop("side") ** 2
        return super().settle(modality, options)

    def layered(self, general, specific):
        options = dict(super().layered(general, specific))
        if "extra" in general and "extra" in specific:
            options["extra"] = general["extra"] + specific["extra"]
        return options

    def layout(self, modality):
        return self.patch_layout(modality, 14, 2, 2, "channels_last")

    def plan_image(self, size, options):
        pixels = (options.get("cells", 4) + options["extra"]) * 28**2
        return super().plan_image(size, {"min_pixels": pixels, "max_pixels": pixels})

    def sample(self, clip, options):
        return np.arange(0, len(clip), options["stride"])

    def plan_video(self, size, frames, options):
        return super().plan_video((56, 56), frames, options)

    def shrink(self, plan, scale, clip, options):
        return super().shrink(plan, scale / 4, clip, options)

    def grid_tokens(self, grid_thw):
        return super().grid_tokens(grid_thw) + 1000

    def max_tokens(self, modality, options):
        return 77 if modality == "image" else 88

    def fingerprint(self, plan):
        return super().fingerprint(plan) + " inverted"

    def render_image(self, image, plan, out):
        super().render_image(255 - image, plan, out)

    def render_frame(self, frame, seconds, plan, out):
        out[...] = round(10 * seconds)


@EncodingRegistry.register("released_vl")
class ReleasedEncoding(GridEncoding):
    placeholders: ClassVar = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
    openers = ("<|vision_start|>",)
    closers = ("<|vision_end|>",)

    def markers(self, modality):
        return (*super().markers(modality), f"<{modality} here>")

    def expand(self, plan, number):
        if plan.modality == "video":  # an equal run for each pair of frames
            return " then ".join(["<|video_pad|>"] * plan.token_grid[0])
        width, height = plan.source_size
        return f"<|image_pad|> ({width} by {height})"

    def lead_in(self, plan, number):
        return ""

    def positions(self, plan, length):
        return 2 * super().positions(plan, length)

    def token_extras(self, input_ids, token_type_ids):
        return {"is_media": (token_type_ids > 0).astype(np.int64)}

    @classmethod
    def media_arrays(cls, inputs):
        return {**super().media_arrays(inputs), "item_count": np.array([len(inputs.items)], np.int64)}


def results(root):
    donor = MultiModalProcessor.from_pretrained(root / "checkpoints" / "qwen2_vl").checkpoint
    folder = shutil.copytree(donor.folder, root / "checkpoints" / "released_vl")
    config = {**donor.json("config.json"), "model_type": "released_vl"}
    (folder / "config.json").write_text(json.dumps(config))
    processor = MultiModalProcessor.from_pretrained(folder)

    messages = scenes.chat(scenes.image(root, side=4, extra=8), scenes.video(root))
    inputs = processor(messages)
    shrunk = processor(messages, max_model_len=len(inputs) - 4, overflow="shrink")
    raw = processor.text2ids("<image here>A photo of", images=[scenes.image(root)["image"]])
    return {
        "text": processor.tokenizer.decode(inputs.input_ids.tolist()),
        "count_tokens": processor.count_tokens(messages),
        "inputs": scenes.describe(inputs),
        "shrunk grids": shrunk.grid_thw.tolist(),
        "raw prompt": processor.tokenizer.decode(raw["input_ids"].tolist()),
        "mm_num_tokens": processor.mm_num_tokens([1, 4, 4]),
        "max tokens": processor.get_mm_max_tokens_per_item(4096),
    }
