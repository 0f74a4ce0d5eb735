"""DeepSeek-OCR-2 and Unlimited-OCR: an image is one run, for tiles, the whole picture and a separator."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mmproc.encodings import Arrays, Checkpoint, Encoding, ModelInputs, Tokenizer
from mmproc.grounding import BARE_LISTS, BoxFormat, PatternFormat, tagged
from mmproc.kernel.operations import patchify_joined


class DeepseekEncoding(Encoding):
    """The model takes whole pictures and tiles apart, since they differ in size."""

    control_pattern = r"<\|(User|Assistant)\|>|<\uff5c(User|Assistant)\uff5c>"
    box_formats: Sequence[BoxFormat] = (tagged(("<|ref|>", "<|/ref|>"), ("<|det|>", "<|/det|>")), BARE_LISTS)
    packable = True

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        super().__init__(checkpoint, tokenizer)
        self.placeholders = {"image": tokenizer.named_tokens.get("image_token", "<image>")}

    @classmethod
    def media_arrays(cls, inputs: ModelInputs) -> Arrays:
        if not inputs.items:
            return {}
        wholes, tiles, tile_counts = [], [], []
        for item in inputs.items:
            *tiled, whole = item.views
            wholes.append((whole.pixels, whole.layout))
            tiles += [(view.pixels, view.layout) for view in tiled]
            tile_counts.append(sum(len(view.pixels) for view in tiled))
        arrays = {
            "pixel_values": patchify_joined(wholes),
            "num_local_patches": np.array(tile_counts, np.int64),
        }
        if tiles:
            arrays["pixel_values_local"] = patchify_joined(tiles)
        return arrays


class UnlimitedEncoding(DeepseekEncoding):
    """Unlimited-OCR, whose model also takes each image's grid of tiles, as columns and rows."""

    box_formats = (
        PatternFormat(r"<\|det\|>(?P<label>[^\s<\[]*)\s*(?P<numbers>\[[\d,\s\[\]]*\])"),
        BARE_LISTS,
    )
    default_context_length = 32768
    list_arguments = ("num_local_patches", "patches_grid")
    packable = False

    @classmethod
    def media_arrays(cls, inputs: ModelInputs) -> Arrays:
        if not inputs.items:
            return {}
        grids = np.array([item.view_plans[0].tile_grid[::-1] for item in inputs.items], np.int64)
        return {**super().media_arrays(inputs), "patches_grid": grids}
