"""The token range of each message, for training labels."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import accumulate

from mmproc.checkpoint.tokenizer import Tokenizer
from mmproc.inputs import Turn
from mmproc.processing.messages import FILLER, UNLEARNT_ROLE
from mmproc.processing.prompt.message_text import Body
from mmproc.processing.prompt.packer import Draft
from mmproc.processing.prompt.parser import ChatPrompt


class TurnFinder:
    """Finds each message in the rendered text, and then among the tokens. It costs nothing until used."""

    def __init__(self, tokenizer: Tokenizer, eos_token_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._eos_token_ids = eos_token_ids

    def find(self, prompt: ChatPrompt, draft: Draft, length: int) -> tuple[Turn, ...]:
        """The turns within the first `length` tokens, given the draft of the whole prompt."""
        text = _ExpandedText(prompt, draft)
        ids = draft.ids.tolist()
        cursor = _TokenCursor(self._tokenizer, self._added_tokens, text.text, ids)
        offsets = [0, *draft.ends.tolist()]
        turns = []
        previous_end = 0
        for body in _bodies(prompt):
            message = prompt.messages[body.message]
            start = max(cursor.token_at(text.position(body.start)), previous_end)
            end = cursor.token_after(text.position(body.end))
            if message.role == "assistant" and self._is_ended_by_next_token(ids, end):
                end += 1
            previous_end = end
            role = UNLEARNT_ROLE if prompt.renderer.rewrites_calls(message) else message.role
            turn = Turn(message.index, role, offsets[start], min(offsets[end], length))
            if turn.start < turn.end and message.index != FILLER:
                turns.append(turn)
        return tuple(turns)

    def _is_ended_by_next_token(self, ids: Sequence[int], end: int) -> bool:
        """Some templates close no answer: the model stops by writing the token that opens the next turn."""
        if end == len(ids):
            return False
        return ids[end] in self._eos_token_ids and ids[end - 1] not in self._eos_token_ids

    @cached_property
    def _added_tokens(self) -> dict[int, str]:
        added = self._tokenizer.backend.get_added_tokens_decoder()
        return {token_id: token.content for token_id, token in added.items()}


def _bodies(prompt: ChatPrompt) -> list[Body]:
    """The messages' places in the prompt's text, which may stop before all that the template wrote."""
    messages = prompt.renderer.template_messages(prompt.messages)
    whole = prompt.renderer.template.render(messages, prompt.variables)
    length = len(prompt.text)
    bodies = prompt.renderer.locator.bodies(messages, prompt.variables, whole)
    return [body._replace(end=min(body.end, length)) for body in bodies if body.start < length]


class _ExpandedText:
    """The text that was tokenised for a draft: the prompt's, with each marker expanded."""

    def __init__(self, prompt: ChatPrompt, draft: Draft) -> None:
        pattern = prompt.packer.marker_pattern
        markers = list(pattern.finditer(prompt.text))
        expansions = [placed.expansion.text for placed in draft.placements if placed.expansion.text]
        growths = [len(text) - len(marker[0]) for marker, text in zip(markers, expansions, strict=True)]
        self._marker_ends = [marker.end() for marker in markers]
        self._shifts = [0, *accumulate(growths)]
        remaining = iter(expansions)
        self.text = pattern.sub(lambda _: next(remaining), prompt.text)

    def position(self, in_prompt: int) -> int:
        """Where a position in the prompt's text has moved to."""
        return in_prompt + self._shifts[bisect_right(self._marker_ends, in_prompt)]


class _TokenCursor:
    """Maps increasing positions in a text to indices of its tokens, by tokenising the text up to them.

    The tokenizer's own offsets would be wrong for escaped text. No token spans an added token, so the work
    starts again at the last of those, and stays linear in a long conversation.
    """

    def __init__(self, tokenizer: Tokenizer, added: dict[int, str], text: str, ids: list[int]) -> None:
        self._tokenizer = tokenizer
        self._added = added
        self._text = text
        self._ids = ids
        self._from_character = 0
        bare = tokenizer.encode(text)  # without the BOS that the tokenizer may put in front
        self._from_token = next(at for at in range(len(ids) + 1) if ids[at : at + len(bare)] == bare)

    def token_at(self, position: int) -> int:
        """The index of the token that holds the character at `position`."""
        return self._advance(position)[0]

    def token_after(self, position: int) -> int:
        """The index after the token that holds the character before `position`."""
        index, is_between_tokens = self._advance(position)
        return index if is_between_tokens else min(index + 1, len(self._ids))

    def _advance(self, position: int) -> tuple[int, bool]:
        """How many whole tokens come before `position`, and whether it lies between two."""
        text = self._text[self._from_character : position]
        tokens = self._tokenizer.encode(text)
        index = self._from_token
        for token_id in tokens:
            if index == len(self._ids) or self._ids[index] != token_id:
                return self._advance_by_decoding(index, tokens)
            index += 1
        last = self._added.get(tokens[-1]) if tokens else None
        if last is not None and text.endswith(last):
            self._from_character, self._from_token = position - len(last), index - 1
        return index, True

    def _advance_by_decoding(self, index: int, tokens: list[int]) -> tuple[int, bool]:
        """Go on from `index`, where the text's end was split otherwise than it is with more text after it."""
        wanted = self._tokenizer.decode(tokens)
        while index < len(self._ids):
            with_next = self._tokenizer.decode(self._ids[self._from_token : index + 1])
            if not wanted.startswith(with_next):
                break
            index += 1
        return index, self._tokenizer.decode(self._ids[self._from_token : index]) == wanted
