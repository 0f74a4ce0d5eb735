"""Text to ids and back, with a way to keep a control token that someone typed as plain text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers
from tokenizers.pre_tokenizers import Metaspace

from mmproc.checkpoint.files import BORROWING_ADVICE, Checkpoint
from mmproc.errors import CheckpointError, OptionError

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_SPACE = "▁"
BREAK = "\ud800"
"""Stops a token from being recognised across it, and encodes to nothing.

It is a lone surrogate, which valid text never holds, so that it cannot be confused with anything typed.
"""
_PIECE_CHARACTERS = 1 << 15
_TOKENS_FROM_A_CUT = 64  # more than cutting a word or a tag in two can add


class Tokenizer:
    """The checkpoint's tokenizer, without the truncation or padding that its file may ask for."""

    def __init__(self, checkpoint: Checkpoint, backend: Any = None) -> None:
        """`backend` takes the place of the one in the checkpoint's files."""
        self.backend = load_backend(checkpoint) if backend is None else backend
        """A `tokenizers.Tokenizer`."""
        self.backend.no_truncation()
        self.backend.no_padding()
        self.named_tokens = named_tokens(checkpoint)
        """`bos_token`, `eos_token` and the like, as chat templates name them."""
        added = self.backend.get_added_tokens_decoder()
        self._added: dict[int, str] = {token_id: token.content for token_id, token in added.items()}
        self._special = frozenset(token_id for token_id, token in added.items() if token.special)
        self.bos_token_id, self.eos_token_id, self.pad_token_id = (
            self.token_id(self.named_tokens.get(f"{name}_token", "")) for name in ("bos", "eos", "pad")
        )

    def token_id(self, token: str) -> int | None:
        token_id: int | None = self.backend.token_to_id(token)
        return token_id

    def control_tokens(self, template: str) -> list[str]:
        """The special tokens, and tags such as `<tool_call>` that are tokens and occur in the template."""
        return [
            token
            for token_id, token in self._added.items()
            if token_id in self._special or (token.startswith("<") and token in template)
        ]

    def encode(self, text: str, *, framed: bool = False) -> list[int]:
        """`framed` adds what the tokenizer puts around a whole prompt, unless the text starts with BOS."""
        bos = self.named_tokens.get("bos_token")
        framed = framed and not (bos and text.startswith(bos))
        if BREAK not in text:
            return list(self.backend.encode(text, add_special_tokens=framed).ids)
        encoded = self.backend.encode(text.replace(BREAK, "\uffff"), add_special_tokens=framed)
        return self._without_breaks(text, encoded.ids, encoded.offsets)

    def overlong_prefix(self, text: str, tokens: int, ignored: re.Pattern[str]) -> int | None:
        """The length of a start of the text that surely has over `tokens` tokens, without its `ignored` bits.

        None if none is found. The text is read in pieces and no further than needed, since tokenising takes
        over a hundred bytes for each character.
        """
        for start in range(0, len(text), _PIECE_CHARACTERS):
            piece = text[start : start + _PIECE_CHARACTERS]
            tokens -= len(self.encode(ignored.sub("", piece))) - _TOKENS_FROM_A_CUT
            if tokens < 0:
                return start + len(piece)
        return None

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return str(self.backend.decode(list(ids), skip_special_tokens=skip_special_tokens))

    def bad_word_ids(self, words: Iterable[str]) -> list[list[int]]:
        """The ids of each word, at the start of a text and after a space."""
        sequences: dict[tuple[int, ...], None] = {}
        for word in words:
            if not isinstance(word, str) or not word or not is_unicode(word):
                raise OptionError(f"a bad word must be non-empty text, got {word!r}")
            bare = word.lstrip()
            for spelling in (word, bare, f" {bare}") if bare else (word,):
                sequences[tuple(self.encode(spelling))] = None
        return [list(ids) for ids in sequences]

    def _without_breaks(self, text: str, ids: list[int], offsets: list[tuple[int, int]]) -> list[int]:
        """Encode again each stretch between added tokens that holds a break."""
        result: list[int] = []
        stretch: list[int] = []
        start = 0
        for token_id, (begin, end) in zip(ids, offsets, strict=True):
            token = self._added.get(token_id)
            in_text = begin < end  # the tokenizer's own BOS and EOS have no place in it
            if token is None or (in_text and token not in text[begin:end]):
                stretch.append(token_id)
                continue
            if stretch and not in_text:
                begin = end = len(text)
            result += self._encoded_again(text[start:begin], stretch, opens_text=start == 0)
            result.append(token_id)
            stretch, start = [], end
        return result + self._encoded_again(text[start:], stretch, opens_text=start == 0)

    def _encoded_again(self, text: str, ids: list[int], *, opens_text: bool) -> list[int]:
        """`ids`, unless the text that gave them holds a break."""
        return self._plain(text.replace(BREAK, ""), opens_text) if BREAK in text else ids

    def _plain(self, text: str, opens_text: bool) -> list[int]:
        """The tokenizer's own steps, less the search for added tokens."""
        normalizer, splitter = self.backend.normalizer, self.backend.pre_tokenizer
        if not opens_text and isinstance(splitter, Metaspace) and splitter.prepend_scheme == "first":
            # Llama's tokenizers put a space before a whole text, and would take this stretch for one.
            splitter = Metaspace(splitter.replacement, "never", splitter.split)
        text = normalizer.normalize_str(text) if normalizer else text
        words = [word for word, _ in splitter.pre_tokenize_str(text)] if splitter else [text]
        return [token_id for word in words for token_id in self._word(word)]

    def _word(self, word: str) -> list[int]:
        """Merges alone can spell a token such as `<s>`; it is then cut in two."""
        ids = []
        for token in self.backend.model.tokenize(word):
            if token.id in self._added and len(token.value) > 1 and token.value in word:
                ids += self._word(token.value[:1]) + self._word(token.value[1:])
            else:
                ids.append(token.id)
        return ids


class Escaper:
    """Puts `BREAK` into each of the given tokens wherever a text holds or could complete one."""

    def __init__(self, tokens: Iterable[str]) -> None:
        self._tokens = sorted({token for token in tokens if len(token) > 1})
        self._initials = {token[0] for token in self._tokens}

    def __call__(self, text: str) -> str:
        if not any(initial in text for initial in self._initials):
            return text
        # The next part of a message may hold the rest of a token.
        unfinished = any(text[-length:] in self._beginnings for length in range(1, self._longest))
        escaped = self._starts.sub(rf"\1{BREAK}", text)
        return escaped + BREAK if unfinished else escaped

    @cached_property
    def _starts(self) -> re.Pattern[str]:
        """Matches the first character of a token. The class of initials comes first, being quick."""
        initials = "".join(map(re.escape, self._initials))
        return re.compile(f"([{initials}])(?<=(?={_any_of(self._tokens)}).)", re.DOTALL)

    @cached_property
    def _beginnings(self) -> frozenset[str]:
        return frozenset(token[:end] for token in self._tokens for end in range(1, len(token)))

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self._tokens))


def _any_of(words: Sequence[str]) -> str:
    """A pattern for any of the sorted words, branched like a trie: some vocabularies have thousands."""
    if not words[0]:
        return ""
    branches = (
        re.escape(initial) + _any_of([word[1:] for word in group])
        for initial, group in groupby(words, key=lambda word: word[0])
    )
    return f"(?:{'|'.join(branches)})"


def is_unicode(text: str) -> bool:
    """False for a string with lone surrogates, as JSON with half an emoji gives."""
    if text.isascii():  # answered without reading the text
        return True
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def named_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    """Tokens by the names that the tokenizer's config gives them, such as `eos_token`."""
    config = checkpoint.json("tokenizer_config.json")
    legacy = {} if "added_tokens_decoder" in config else checkpoint.json("special_tokens_map.json")
    extra = config.get("extra_special_tokens")
    named = {**(extra if isinstance(extra, dict) else {}), **config, **legacy}
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value for name, value in named.items()
    }
    return {
        name: token for name, token in tokens.items() if name.endswith("_token") and isinstance(token, str)
    }


def load_backend(checkpoint: Checkpoint) -> Any:
    """Read tokenizer.json directly where there is one, which is far lighter than importing transformers."""
    config = checkpoint.json("tokenizer_config.json")
    listed = {int(token_id): token for token_id, token in config.get("added_tokens_decoder", {}).items()}
    try:
        if checkpoint.path("tokenizer.json").is_file():
            backend = tokenizers.Tokenizer.from_file(str(checkpoint.path("tokenizer.json")))
        elif checkpoint.path("tokenizer.model").is_file():
            backend = _from_sentencepiece(checkpoint, listed)
        elif checkpoint.path("vocab.json").is_file():
            backend = _from_vocabulary(checkpoint, config)
        else:
            raise FileNotFoundError(
                f"it has no tokenizer.json, tokenizer.model or vocab.json; {BORROWING_ADVICE}"
            )
    except Exception as error:  # tokenizers raises bare Exceptions
        raise CheckpointError(f"cannot load the tokenizer of {checkpoint.name}: {error}") from error

    present = {token.content for token in backend.get_added_tokens_decoder().values()}
    missing = [token for _, token in sorted(listed.items()) if token["content"] not in present]
    backend.add_tokens(
        [
            AddedToken(token["content"], **{k: token[k] for k in _TOKEN_FLAGS if k in token})
            for token in missing
        ]
    )
    present.update(token["content"] for token in missing)
    named = set(named_tokens(checkpoint).values()) - present
    backend.add_special_tokens([token for token in sorted(named) if backend.token_to_id(token) is not None])
    backend.add_special_tokens([token for token in _unnamed_special_tokens(config) if token not in present])
    return backend


def _unnamed_special_tokens(config: dict[str, Any]) -> list[str]:
    """The special tokens that the config only lists. One that the vocabulary lacks gets the next id."""
    listed = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    if not isinstance(listed, list):
        return []
    return [token["content"] if isinstance(token, dict) else token for token in listed]


def _from_vocabulary(checkpoint: Checkpoint, config: dict[str, Any]) -> Any:
    """vocab.json and merges.txt do not say how text is split; the tokenizer's class does."""
    import transformers

    name = config.get("tokenizer_class", "GPT2Tokenizer").removesuffix("Fast")
    return getattr(transformers, name).from_pretrained(checkpoint.path("vocab.json").parent).backend_tokenizer


def _from_sentencepiece(checkpoint: Checkpoint, listed: dict[int, Any]) -> Any:
    """The same BPE as a sentencepiece model that does not normalise, with the added tokens at their ids."""
    import sentencepiece

    model = sentencepiece.SentencePieceProcessor(model_file=str(checkpoint.path("tokenizer.model")))
    pieces = model.id_to_piece(list(range(len(model))))
    scores = model.get_score(list(range(len(model))))
    vocabulary = {piece: token_id for token_id, piece in enumerate(pieces)}
    reserved = [piece for piece, i in vocabulary.items() if model.is_control(i) or model.is_unknown(i)]
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(vocabulary, key=lambda piece: -scores[vocabulary[piece]])
        for cut in range(1, len(piece))
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary and piece not in reserved
    ]
    added = checkpoint.json("added_tokens.json")
    vocabulary |= {**added, **{token["content"]: token_id for token_id, token in listed.items()}}
    unknown = pieces[model.unk_id()]
    backend = tokenizers.Tokenizer(
        models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    backend.normalizer = normalizers.Replace(" ", _SPACE)
    backend.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    probe = "The  ﬁrst 12 words,\n第一"
    if backend.encode(probe).ids != model.encode(probe):
        raise ValueError("its sentencepiece model is not plain BPE; add a tokenizer.json")
    described = {token["content"] for token in listed.values()}
    backend.add_special_tokens([token for token in (*reserved, *added) if token not in described])
    return backend
