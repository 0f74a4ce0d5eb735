"""LFM2-VL: each tile after its row and column, and then the thumbnail."""

from __future__ import annotations

import math

import numpy as np

from mmproc.encodings import Arrays, Checkpoint, Encoding, ItemPlan, ModelInputs, Pieces, Run, Tokenizer
from mmproc.families.lfm2.formats import Lfm2CallParser
from mmproc.grounding import JsonFormat
from mmproc.kernel.operations import empty_patches, patchify


class Lfm2Encoding(Encoding):
    """The model takes a row of patches for each tile, padded to one length."""

    control_pattern = r"<\|(img_\w+|(image|audio|text|mixed|tool_list|tool_response)_\w+|endoftext)\|>"
    # LFM2.5-VL-450M writes the first, from 0 to 1, and the 3B writes the second.
    box_formats = (JsonFormat(("bbox",), ()), JsonFormat(("bbox_2d",), ("point_2d",), coordinate_range=1000))
    tool_parser = Lfm2CallParser()

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        super().__init__(checkpoint, tokenizer)
        self.placeholders = {"image": tokenizer.named_tokens.get("image_token", "<image>")}
        tokenizer.backend.post_processor = None  # transformers adds no BOS here, not even to a raw prompt

    def expand(self, plan: ItemPlan, number: int = 0) -> Pieces:
        if not plan.facts["labelled"]:
            return [Run(plan.num_tokens)]
        first, *thumbnails = plan.views
        pieces: list[str | Run] = ["<|image_start|>"]
        for row, column in np.ndindex(first.tile_grid):
            label = f"<|img_row_{row + 1}_col_{column + 1}|>" if first.num_tiles > 1 else ""
            pieces += [label, Run(math.prod(first.token_grid))]
        for thumbnail in thumbnails:
            pieces += ["<|img_thumbnail|>", Run(thumbnail.num_tokens)]
        return [*pieces, "<|image_end|>"]

    @classmethod
    def media_arrays(cls, inputs: ModelInputs) -> Arrays:
        if not inputs.items:
            return {}
        layout = inputs.items[0].layout
        tiles = [tile for item in inputs.items for view in item.views for tile in view.pixels]
        shapes = np.array([tile.shape[:2] for tile in tiles], np.int64) // layout.patch_size
        lengths = shapes.prod(axis=1)
        padded = max(item.facts["padded_patches"] for item in inputs.items)
        values = empty_patches((len(tiles), padded, 3 * layout.patch_size**2), layout.dtype)
        for row, tile, length in zip(values, tiles, lengths, strict=True):
            patchify(tile[None], layout, row[:length])
            row[length:] = 0
        mask = (np.arange(padded) < lengths[:, None]).astype(np.int32)
        return {"pixel_values": values, "pixel_attention_mask": mask, "spatial_shapes": shapes}
