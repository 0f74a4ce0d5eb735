"""GraniteDocling: a line of labelled tiles for each row, and then the thumbnail."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmproc.encodings import Arrays, Checkpoint, Encoding, ItemPlan, MediaItem, ModelInputs, Tokenizer
from mmproc.families.smolvlm.tokens import Idefics3Encoding
from mmproc.grounding import PatternFormat
from mmproc.kernel.operations import empty_patches, patchify

_EDGE = "<fake_token_around_image>"
_DOCLANG = PatternFormat(
    r"(?:<(?P<label>(?!location)\w+)[^<>/]*>\s*(?:<(?:label|thread|layer)\b[^<>]*/>\s*)*)?"
    r'(?P<numbers>(?:<location value="\d+"/>\s*){4})'
)


class GraniteEncoding(Idefics3Encoding):
    """Unlike its forerunner, it labels a sole tile too, and its mask has one entry for each tile."""

    model_facts = ("fine_route",)

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        super().__init__(checkpoint, tokenizer)
        self.placeholders = {"image": tokenizer.named_tokens.get("image_token", "<image>")}
        self.box_formats = (_DOCLANG,)

    def expand(self, plan: ItemPlan, number: int = 0) -> str:
        tiles, *thumbnail = plan.views
        run = self.placeholders["image"]
        rows, columns = (range(1, count + 1) for count in tiles.tile_grid)
        lines = ("".join(f"{_EDGE}<row_{row}_col_{column}>{run}" for column in columns) for row in rows)
        return "\n".join(lines) + (f"\n\n{_EDGE}<global-img>{run}{_EDGE}" if thumbnail else "\n")

    @classmethod
    def pixel_values(cls, items: Sequence[MediaItem]) -> NDArray[Any]:
        return Encoding.pixel_values(items)

    @classmethod
    def media_arrays(cls, inputs: ModelInputs) -> Arrays:
        return cls.batch_media_arrays([inputs])

    @classmethod
    def batch_media_arrays(cls, examples: Sequence[ModelInputs]) -> Arrays:
        """A row of tiles for each example. A shorter one ends in tiles of zeros."""
        rows = [[tile for item in inputs.items for tile in item.pixels] for inputs in examples]
        if not any(rows):
            return {}
        first = next(item for inputs in examples for item in inputs.items)
        counts = np.array([len(row) for row in rows])
        values = empty_patches((len(rows), counts.max(), 3, *first.pixels.shape[1:3]), first.layout.dtype)
        for row, tiles in zip(values, rows, strict=True):
            for index, tile in enumerate(tiles):
                patchify(tile[None], first.layout, row[index : index + 1])
            row[len(tiles) :] = 0
        return {"pixel_values": values, "pixel_attention_mask": np.arange(counts.max()) < counts[:, None]}
