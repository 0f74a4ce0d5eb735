"""Small tokenizers of the two kinds that the families use, trained on a few sentences."""

import json

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

CORPUS = """You are a helpful assistant. Describe this image in one sentence, then the video.
User: What is in the picture? Which of these two photos shows an animal, and what colour is it?
Assistant: A cat with green eyes looks at the camera. There is a cup of coffee on the table.

The rocket stands on the launch pad at night; the astronaut smiles in front of a flag.
system user assistant tool Picture Video Frame from seconds Here are the frames, hello world, yes or no.
Read the text on this page and answer with JSON: {"name": "cat", "count": 2, "found": true, "box": [1, 20]}
Café, naïve, 你好，世界。 🙂\n\n\n    def answer():\n\n        return None
"""  # noqa: RUF001
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def byte_level(qwen):
    """Byte-level BPE that splits words as Qwen does, or as SmolVLM does."""
    tokenizer = Tokenizer(models.BPE())
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not qwen)
    if qwen:
        tokenizer.normalizer = normalizers.NFC()
        split = pre_tokenizers.Split(Regex(QWEN_WORDS), "isolated")
    else:
        split = pre_tokenizers.Digits(individual_digits=True)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=560, initial_alphabet=to_bytes.alphabet(), show_progress=False)
    tokenizer.train_from_iterator([CORPUS], trainer)
    return tokenizer


def sentencepiece_style():
    """BPE over characters with `▁` for a space, falling back to bytes, as in PaddleOCR-VL and ERNIE."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Metaspace(prepend_scheme="never"), pre_tokenizers.Digits(individual_digits=True)]
    )
    printable = [chr(code) for code in range(33, 127)]
    trainer = trainers.BpeTrainer(vocab_size=380, initial_alphabet=printable, show_progress=False)
    learner.train_from_iterator(CORPUS.splitlines(), trainer)
    learnt = json.loads(learner.to_str())["model"]

    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    merges = [tuple(pair) for pair in learnt["merges"]]
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return tokenizer


def with_tokens(tokenizer, special, plain=""):
    """Add the space-separated control tokens and the added tokens that are not marked special."""
    tokenizer.add_special_tokens([AddedToken(t, special=True, normalized=False) for t in special.split()])
    tokenizer.add_tokens([AddedToken(t, special=False, normalized=False) for t in plain.split()])
    return tokenizer
