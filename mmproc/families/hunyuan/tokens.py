"""HunyuanOCR: an image is one run, and takes up as many positions as it has tokens."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mmproc.encodings import (
    Arrays,
    Checkpoint,
    GridEncoding,
    Ints,
    ItemPlan,
    ModelInputs,
    Span,
    Tokenizer,
)
from mmproc.grounding import BARE_CORNERS, PatternFormat

IMAGE_NUMBERS = "image_numbers"
"""The name of the fourth axis in `token_extras`. It counts images from 1, and is 0 off their grids."""


def _spare_token(number: int) -> str:
    return f"<\uff5chy_place\u2581holder\u2581no\u2581{number}\uff5c>"


BOX, LABEL, FIGURE = ((_spare_token(number), _spare_token(number + 1)) for number in (110, 112, 114))
"""The tokens around a box's corners, a line's text, and a figure's caption."""
# The tokens have digits in them, so they lie outside `numbers`.
_LABELLED_BOX = (
    rf"(?:{LABEL[0]}(?P<label>(?:(?!<\uff5c).)*+){LABEL[1]}\s*)?{BOX[0]}(?P<numbers>[\d(), ]*){BOX[1]}"
)


class HunyuanEncoding(GridEncoding):
    """RoPE has four axes: a token's index, and on an image's grid its column, its row and the image's number.

    Elsewhere all four are the index. `position_ids` has the index, the row and the column.
    """

    grounding_tokens = (*BOX, *LABEL, *FIGURE)
    control_pattern = rf"(?!{'|'.join(grounding_tokens)})<\uff5chy_.+\uff5c>"
    box_formats = (PatternFormat(_LABELLED_BOX), BARE_CORNERS)
    needs_positions = True  # transformers' model would go on numbering images from one example to the next

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        super().__init__(checkpoint, tokenizer)
        rope = checkpoint.model_setting("rope_parameters") or checkpoint.model_setting("rope_scaling") or {}
        sections = rope.get("mrope_section") or rope.get("xdrope_section")
        self._num_axes = len(sections) if sections else 4
        named = tokenizer.named_tokens
        self.placeholders = {"image": named.get("image_token", _spare_token(102))}
        self.openers = (named.get("image_start_token", _spare_token(100)),)
        self.closers = (named.get("image_end_token", _spare_token(101)),)
        tokenizer.backend.post_processor = None  # transformers adds no BOS here, not even to a raw prompt

    def prompt_positions(self, input_ids: Ints, items: Sequence[tuple[ItemPlan, Sequence[Span]]]) -> Ints:
        positions = np.tile(np.arange(len(input_ids)), (3, 1))
        for plan, ((offset, length),) in items:
            _, rows, columns = plan.token_grid
            positions[1:, offset + 1 : offset + length - 1] = np.indices((rows, columns + 1)).reshape(2, -1)
        return positions

    def token_extras(self, input_ids: Ints, token_type_ids: Ints) -> dict[str, Ints]:
        is_image = np.pad(token_type_ids > 0, 1)
        before, here, after = is_image[:-2], is_image[1:-1], is_image[2:]
        return {IMAGE_NUMBERS: np.where(before & here & after, np.cumsum(here & ~before), 0)}

    def padded_positions(self, inputs: ModelInputs) -> Ints:
        index, row, column = inputs.position_ids
        numbers = inputs.token_extras[IMAGE_NUMBERS]
        image = np.where(numbers > 0, numbers - 1, index)
        return np.stack([*[index] * (self._num_axes - 3), column, row, image])

    @classmethod
    def to_transformers(cls, inputs: ModelInputs) -> Arrays:
        arrays = super().to_transformers(inputs)
        del arrays[IMAGE_NUMBERS]  # transformers' model works out its own positions
        return arrays
