"""HunyuanOCR."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mmproc.families.hunyuan.tokens import IMAGE_NUMBERS
from mmproc.models import Media, ModelAdapter


class HunyuanAdapter(ModelAdapter):
    """The decoder takes positions on four axes. The last of them travels as a token extra."""

    token_extras = (IMAGE_NUMBERS,)
    packed_vision = False

    @property
    def rope_limit(self) -> int | None:
        """The maker's RoPE is called dynamic, but with `alpha` its base is fixed."""
        return None if self.decoder.config.rope_parameters.get("alpha") else super().rope_limit

    def decode(
        self, input_ids: Tensor, positions: Tensor, media: Media | None, arguments: Mapping[str, Any]
    ) -> Tensor:
        others = dict(arguments)
        if (numbers := others.pop(IMAGE_NUMBERS, None)) is not None:
            numbers = numbers.reshape(1, -1)
            positions = torch.cat([positions, torch.where(numbers > 0, numbers - 1, positions[:1])])
        return super().decode(input_ids, positions, media, others)

    def position_ids(self, positions: Tensor) -> Tensor:
        """Given no fourth row, it takes the tokens for text."""
        index, row, column, *image = positions
        leading_axes = len(self.decoder.config.rope_parameters["mrope_section"]) - 3
        return torch.stack([*[index] * leading_axes, column, row, *(image or [index])])[:, None]
