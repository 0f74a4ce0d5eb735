"""Qwen3.5's tokens."""

from __future__ import annotations

from tokenizers import Regex, normalizers, pre_tokenizers

from mmproc.checkpoint.files import Checkpoint
from mmproc.checkpoint.tokenizer import Tokenizer
from mmproc.families.qwen3.tokens import Qwen3Encoding
from mmproc.protocols.formats.xml_calls import XmlCallParser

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
