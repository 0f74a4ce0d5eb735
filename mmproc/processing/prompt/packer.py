"""Places items among a prompt's tokens, and lays out the final arrays."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mmproc.checkpoint.tokenizer import BREAK
from mmproc.encodings import Encoding
from mmproc.encodings.expansion import Expansion
from mmproc.errors import CheckpointError, PluginError, RequestError
from mmproc.image_processors import ItemPlan
from mmproc.inputs import Ints, Modality, Span
from mmproc.lru import ENTRY_OVERHEAD, Lru
from mmproc.processing.kinds import MEDIA_KINDS
from mmproc.processing.parts import MediaPart

Plans = Mapping[MediaPart, ItemPlan]
_TOKENS_KEPT_BYTES = 2**20
_ARRAYS_KEPT_BYTES = 2**21  # at 40 bytes a token, some fifty prompts of a thousand


@dataclass(frozen=True, eq=False)
class Placement:
    """One item's place in a draft."""

    part: MediaPart
    plan: ItemPlan
    number: int
    """How many items of its modality come before it in the prompt."""
    expansion: Expansion
    run_indices: Ints
    """For each of its runs, the index in `Draft.ids` of the one placeholder that stands for it."""


@dataclass(frozen=True, eq=False)
class Draft:
    """A planned prompt. With ids [a, P, b] and a run of 3 at P, the final tokens are [a, P, P, P, b]."""

    text: str | None
    """The rendered prompt, with markers; None if there was none or the ids no longer match it."""
    ids: Ints
    placements: tuple[Placement, ...]
    """In prompt order."""
    changes: tuple[str, ...] = ()

    def __len__(self) -> int:
        """The number of tokens once the runs are expanded."""
        added = sum(placed.plan.num_tokens - len(placed.run_indices) for placed in self.placements)
        return len(self.ids) + added

    @cached_property
    def repeats(self) -> Ints:
        """How many tokens each of `ids` stands for."""
        repeats = np.ones(len(self.ids), np.int64)
        for placed in self.placements:
            repeats[placed.run_indices] = placed.expansion.run_lengths
        return repeats

    @cached_property
    def ends(self) -> Ints:
        """Where each of `ids` ends in the expanded prompt."""
        return self.repeats.cumsum()

    def spans(self, placed: Placement) -> tuple[Span, ...]:
        """Where the item's runs lie in the expanded prompt."""
        runs = zip(self.ends[placed.run_indices].tolist(), placed.expansion.run_lengths, strict=True)
        return tuple(Span(end - length, length) for end, length in runs)

    def followed_by(self, ids: Ints) -> Draft:
        return replace(self, ids=np.concatenate([self.ids, ids])) if len(ids) else self


class TokenArrays(NamedTuple):
    """A draft with its runs expanded."""

    ids: Ints
    """(N,)"""
    types: Ints
    """(N,)"""
    positions: Ints
    """(3, N)"""
    spans: tuple[tuple[Span, ...], ...]
    """For each placement."""


class Packer:
    """Applies one family's `Encoding`: from text with markers to a draft, and from a draft to arrays."""

    def __init__(self, encoding: Encoding, modalities: Sequence[Modality]) -> None:
        self.encoding = encoding
        self._tokenizer = encoding.tokenizer
        self.placeholder_ids = {modality: _placeholder_id(encoding, modality) for modality in modalities}
        self._modality_of = {marker: kind for kind in modalities for marker in encoding.markers(kind)}
        longest_first = sorted(self._modality_of, key=len, reverse=True)
        self.marker_pattern = re.compile("|".join(map(re.escape, longest_first)))
        self._tokenized = Lru[str, tuple[Ints, Ints]](_TOKENS_KEPT_BYTES)
        self._laid_out = Lru[Hashable, tuple[TokenArrays, list[ItemPlan]]](_ARRAYS_KEPT_BYTES)

    def marked(self, text: str) -> list[Modality]:
        """The modality of each marker in the text."""
        return [self._modality_of[marker] for marker in self.marker_pattern.findall(text)]

    def check_markers(self, text: str, parts: Sequence[MediaPart]) -> None:
        """Refuse a text that has not exactly one marker for each part."""
        marked, given = self.marked(text), [part.modality for part in parts]
        for kind in MEDIA_KINDS:
            markers, items = marked.count(kind), given.count(kind)
            if markers != items:
                raise RequestError(
                    f"the prompt has {markers} {kind} placeholder(s) for {items} {kind} item(s)"
                )

    def draft(self, text: str, parts: Sequence[MediaPart], plans: Plans) -> Draft:
        """The text has a marker for each part; those of one modality are in the parts' order."""
        numbered = {
            kind: enumerate([part for part in parts if part.modality == kind]) for kind in MEDIA_KINDS
        }
        expanded: list[tuple[MediaPart, int, Expansion]] = []

        def expand_marker(match: re.Match[str]) -> str:
            number, part = next(numbered[self._modality_of[match[0]]])
            if part.sound is None or part.sound not in plans:
                expansion = self.encoding.expansion(plans[part], number)
                expanded.append((part, number, expansion))
            else:
                expansion, sound = self.encoding.expansions_with_sound(plans[part], plans[part.sound], number)
                expanded.extend([(part, number, expansion), (part.sound, 0, sound)])
            return expansion.text

        expanded_text = self.marker_pattern.sub(expand_marker, text)
        ids, indices = self._tokenize(expanded_text)
        needed = sum(len(expansion.run_lengths) for _, _, expansion in expanded)
        if len(indices) != needed:
            raise RequestError(
                f"the prompt has {len(indices)} placeholder tokens, and its items need {needed}"
            )
        placements = []
        for part, number, expansion in expanded:
            runs = len(expansion.run_lengths)
            if part.sound in plans:  # its runs may lie among those of its sound, which comes next
                own = np.flatnonzero(ids[indices] != self.placeholder_ids["audio"])[:runs]
                taken, indices = indices[own], np.delete(indices, own)
            else:
                taken, indices = indices[:runs], indices[runs:]
            placements.append(Placement(part, plans[part], number, expansion, taken))
        return Draft(text.replace(BREAK, ""), ids, tuple(placements))

    def _tokenize(self, text: str) -> tuple[Ints, Ints]:
        """A prompt's ids and its placeholders' indices. Later drafts share them, so they are read-only."""
        if kept := self._tokenized.get(text):
            return kept
        ids = np.array(self._tokenizer.encode(text, framed=True), np.int64)
        indices = self.placeholder_indices(ids)
        ids.flags.writeable = indices.flags.writeable = False
        cost = ENTRY_OVERHEAD + 4 * len(text) + ids.nbytes + indices.nbytes
        self._tokenized.put(text, (ids, indices), cost)
        return ids, indices

    def placeholder_indices(self, ids: Ints) -> Ints:
        """Where `ids` has a placeholder of any modality."""
        is_placeholder = np.zeros(len(ids), bool)
        for token_id in self.placeholder_ids.values():
            is_placeholder |= ids == token_id
        return is_placeholder.nonzero()[0]

    def cost(self, plan: ItemPlan, number: int) -> int:
        """The item's tokens, with the text that comes with them."""
        expansion = self.encoding.expansion(plan, number)
        return len(self._tokenizer.encode(expansion.text)) - len(expansion.run_lengths) + plan.num_tokens

    def extent(self, draft: Draft, placed: Placement) -> tuple[int, int]:
        """The stretch of `draft.ids` that belongs to an item, with its text and boundary tokens."""
        before, *_, after = placed.expansion.text.split(self.encoding.placeholders[placed.plan.modality])
        start = max(int(placed.run_indices[0]) - len(self._tokenizer.encode(before)), 0)
        end = min(int(placed.run_indices[-1]) + 1 + len(self._tokenizer.encode(after)), len(draft.ids))
        if start > 0 and draft.ids[start - 1] in map(self._tokenizer.token_id, self.encoding.openers):
            start -= 1
        if end < len(draft.ids) and draft.ids[end] in map(self._tokenizer.token_id, self.encoding.closers):
            end += 1
        return start, end

    def arrays(self, draft: Draft) -> TokenArrays:
        """New arrays, which are copies where a recent draft had the same ids and plans."""
        key: list[Hashable] = [draft.ids.tobytes()]
        for placed in draft.placements:
            if placed.plan.modality != "image":  # only for an image does the planner give one plan again
                return self._lay_out(draft)
            key.append((id(placed.plan), placed.number, placed.run_indices.tobytes()))
        kept = self._laid_out.get(tuple(key))
        ids, types, positions, spans = arrays = kept[0] if kept else self._lay_out(draft)
        if not kept:
            plans = [placed.plan for placed in draft.placements]  # held, so that no other gets their `id`
            cost = ENTRY_OVERHEAD * len(key) + draft.ids.nbytes + ids.nbytes + types.nbytes + positions.nbytes
            self._laid_out.put(tuple(key), (arrays, plans), cost)
        return TokenArrays(ids.copy(), types.copy(), positions.copy(), spans)

    def _lay_out(self, draft: Draft) -> TokenArrays:
        ids = draft.ids.repeat(draft.repeats)
        types = np.zeros(len(ids), np.int64)
        items = [(placed.plan, draft.spans(placed)) for placed in draft.placements]
        for placed, (_, spans) in zip(draft.placements, items, strict=True):
            for offset, length in spans:
                types[offset : offset + length] = placed.part.kind.token_type
        positions = self.encoding.prompt_positions(ids, items)
        return TokenArrays(ids, types, positions, tuple(spans for _, spans in items))


def _placeholder_id(encoding: Encoding, modality: Modality) -> int:
    if modality not in encoding.placeholders:
        raise PluginError(f"{type(encoding).__name__}.placeholders has no token for {modality}")
    token_id = encoding.tokenizer.token_id(encoding.placeholders[modality])
    if token_id is None:
        raise CheckpointError(f"the tokenizer has no {modality} token {encoding.placeholders[modality]}")
    return token_id


def draft_from_ids(packer: Packer, ids: Ints, parts: Sequence[MediaPart], plans: Plans) -> Draft:
    """The ids hold each part's placeholders in full; parts of one modality are in their order there."""
    unclaimed = packer.placeholder_indices(ids)
    waiting = list(parts)
    numbers = dict.fromkeys(MEDIA_KINDS, 0)
    is_kept = np.ones(len(ids), bool)
    placements = []
    collapsed = 0  # how many placeholders the draft has left out so far
    while waiting:
        candidates = [(part, numbers[part.modality]) for part in _first_of_each_modality(waiting)]
        part, number = _next_item(packer, ids, unclaimed, candidates, plans)
        plan = plans[part]
        expansion = packer.encoding.expansion(plan, number)
        if not _runs_match(ids, unclaimed, expansion.run_lengths, packer.placeholder_ids[part.modality]):
            raise _mismatch(part, expansion.run_lengths, unclaimed)
        run_indices = []
        for length in expansion.run_lengths:
            start = int(unclaimed[0])
            is_kept[start + 1 : start + length] = False
            run_indices.append(start - collapsed)
            collapsed += length - 1
            unclaimed = unclaimed[length:]
        placements.append(Placement(part, plan, number, expansion, np.array(run_indices, np.int64)))
        waiting.remove(part)
        numbers[part.modality] += 1
    if len(unclaimed):
        raise RequestError(
            f"prompt_token_ids has {len(unclaimed)} placeholders that no item fills, "
            f"from index {unclaimed[0]}"
        )
    return Draft(None, ids[is_kept], tuple(placements))


def _first_of_each_modality(parts: Sequence[MediaPart]) -> list[MediaPart]:
    firsts: dict[str, MediaPart] = {}
    for part in parts:
        firsts.setdefault(part.modality, part)
    return list(firsts.values())


def _next_item(
    packer: Packer, ids: Ints, unclaimed: Ints, candidates: Sequence[tuple[MediaPart, int]], plans: Plans
) -> tuple[MediaPart, int]:
    """The (part, number) that the next placeholder belongs to.

    Its token usually says which. Where modalities share a token, the runs' lengths decide, and then the
    longest lead-in that stands before it.
    """
    if len(candidates) == 1 or len(unclaimed) == 0:
        return candidates[0]
    encoding, start = packer.encoding, int(unclaimed[0])

    def evidence(candidate: tuple[MediaPart, int]) -> tuple[bool, bool, int]:
        part, number = candidate
        placeholder_id = packer.placeholder_ids[part.modality]
        run_lengths = encoding.expansion(plans[part], number).run_lengths
        lead_in = encoding.lead_in(plans[part], number)
        earliest = max(start - len(lead_in.encode()), 0)  # a token has at least one byte
        is_led_in = encoding.tokenizer.decode(ids[earliest:start].tolist()).endswith(lead_in)
        return (
            bool(ids[start] == placeholder_id),
            _runs_match(ids, unclaimed, run_lengths, placeholder_id),
            len(lead_in) if is_led_in else 0,
        )

    return max(candidates, key=evidence)


def _runs_match(ids: Ints, unclaimed: Ints, run_lengths: Sequence[int], placeholder_id: int) -> bool:
    """Whether the next placeholders are this token, in unbroken runs of these lengths."""
    lengths = np.array(run_lengths)
    ends = np.cumsum(lengths)
    if len(unclaimed) < ends[-1] or (ids[unclaimed[: ends[-1]]] != placeholder_id).any():
        return False
    firsts, lasts = unclaimed[ends - lengths], unclaimed[ends - 1]
    return np.array_equal(lasts - firsts + 1, lengths)


def _mismatch(part: MediaPart, run_lengths: Sequence[int], unclaimed: Ints) -> RequestError:
    if len(set(run_lengths)) == 1:
        needed = f"{len(run_lengths)} span(s) of {run_lengths[0]}"
    else:
        needed = f"spans of {', '.join(map(str, run_lengths))}"
    if len(unclaimed) == 0:
        seen = "none is left"
    else:
        gaps = np.flatnonzero(np.diff(unclaimed) != 1)
        seen = f"the next span has {gaps[0] + 1 if len(gaps) else len(unclaimed)}"
    return RequestError(
        f"{part.where}: prompt_token_ids does not match this {part.modality}: "
        f"it needs {needed} placeholder tokens, and {seen}"
    )
