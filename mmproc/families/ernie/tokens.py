"""ERNIE-4.5-VL, in transformers' layout and in the maker's."""

from __future__ import annotations

from collections.abc import Sequence

from mmproc.checkpoint.files import Checkpoint
from mmproc.checkpoint.tokenizer import Tokenizer
from mmproc.encodings.base import GridEncoding
from mmproc.grounding import BARE_LISTS, JsonFormat
from mmproc.image_processors import ItemPlan
from mmproc.inputs import Ints, Modality

_EXPERT_TYPES = {"image": 1, "video": 2}  # as in `token_type_ids`


class ErnieEncoding(GridEncoding):
    """An item is one run between its modality's own start and end tokens."""

    control_pattern = r"<\|(IMAGE|VIDEO|AUDIO|CROP|ASR)_\w+\|>"
    box_formats = (JsonFormat(), BARE_LISTS)
    packable = True
    thinks = True
    reasoning_share = 0.8
    tool_result_frame = ("<tool_output>\n", "\n</tool_output>\n")

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        super().__init__(checkpoint, tokenizer)

        def tokens(role: str, suffix: str) -> dict[Modality, str]:
            named = tokenizer.named_tokens
            return {
                kind: named.get(f"{kind}_{role}", f"<|{kind.upper()}_{suffix}|>") for kind in _EXPERT_TYPES
            }

        self.placeholders = tokens("token", "PLACEHOLDER")
        self.openers = tuple(tokens("start_token", "START").values())
        self.closers = tuple(tokens("end_token", "END").values())

    def markers(self, modality: Modality) -> Sequence[str]:
        return (f"<|{modality}@placeholder|>", self.placeholders[modality])

    def token_extras(self, input_ids: Ints, token_type_ids: Ints) -> dict[str, Ints]:
        """The tokens around an item go to the vision experts too."""
        experts = token_type_ids.copy()
        for token_type, *boundaries in zip(_EXPERT_TYPES.values(), self.openers, self.closers, strict=True):
            for token in boundaries:
                experts[input_ids == self.tokenizer.token_id(token)] = token_type
        return {"moe_mm_token_type_ids": experts}


class MakersEncoding(ErnieEncoding):
    """The maker's vocabulary has no video token: the image token fills videos too."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        super().__init__(checkpoint, tokenizer)
        self.placeholders = dict.fromkeys(_EXPERT_TYPES, self.placeholders["image"])

    def markers(self, modality: Modality) -> Sequence[str]:
        return super().markers(modality) if modality == "image" else ("<|video@placeholder|>",)

    def lead_in(self, plan: ItemPlan, number: int = 0) -> str:
        return dict(zip(_EXPERT_TYPES, self.openers, strict=True))[plan.modality]
