"""Qwen3-VL and Qwen3.5: each group of frames is placed like an image, after its time in words."""

from __future__ import annotations

from collections.abc import Sequence

from tokenizers import Regex, normalizers, pre_tokenizers

from mmproc.checkpoint.files import Checkpoint
from mmproc.checkpoint.tokenizer import Tokenizer
from mmproc.families.qwen2.tokens import Qwen2Encoding
from mmproc.image_processors import ItemPlan
from mmproc.inputs import Modality
from mmproc.protocols.formats.calls import XmlCallParser


class Qwen3Encoding(Qwen2Encoding):
    """A video has one run for each group of frames, after the group's middle time."""

    def markers(self, modality: Modality) -> Sequence[str]:
        """A video's marker includes the template's wrapper, since every group gets its own."""
        bare = super().markers(modality)
        return (*map(self._wrapped, bare), *bare) if modality == "video" else bare

    def expand(self, plan: ItemPlan, number: int = 0) -> str:
        if plan.frames is None:
            return self.placeholders["image"]
        size = self.frames_per_group
        times = plan.frames.padded(size).times
        groups = zip(times[::size], times[size - 1 :: size], strict=True)
        run = self._wrapped(self.placeholders["video"])
        return "".join(f"<{(first + last) / 2:.1f} seconds>{run}" for first, last in groups)

    def _wrapped(self, text: str) -> str:
        return self.openers[0] + text + self.closers[0]


# The maker's `pretokenize_regex`. Unlike Qwen3's, it keeps combining marks with their letters.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class Qwen35Encoding(Qwen3Encoding):
    """Items are laid out as in Qwen3-VL.

    transformers splits this family's text by the maker's rule whatever tokenizer.json says, so a file that
    an older release saved with Qwen3's rule gives the same tokens.
    """

    tool_parser = XmlCallParser()
    packable = False

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        super().__init__(checkpoint, tokenizer)
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        into_words = pre_tokenizers.Split(Regex(_WORDS), "isolated")
        tokenizer.backend.normalizer = normalizers.NFC()
        tokenizer.backend.pre_tokenizer = pre_tokenizers.Sequence([into_words, to_bytes])
