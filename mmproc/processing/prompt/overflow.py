"""Makes a prompt that is too long fit a context. Every policy works on plans, before any pixel is decoded."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Literal, NamedTuple, Protocol

import numpy as np

from mmproc.errors import ContextLengthError
from mmproc.image_processors import ItemPlan
from mmproc.inputs import Ints
from mmproc.processing.messages import FILLER
from mmproc.processing.parts import MediaPart, SoundPart
from mmproc.processing.prompt.packer import Draft, Packer, Placement, Plans
from mmproc.processing.prompt.parser import ChatPrompt, IdsPrompt, PromptForm, TextPrompt
from mmproc.processing.request import CallOptions

# Sizes to shrink to: 4,096 steps from 1e-7 of the tokens to all of them, so each step adds 0.4%.
_FULL_STEP = 4096
_SMALLEST_SCALE = 1e-7
_ITEMS_NAMED = 12
_SIZES_ARE_FIXED = "prompt_token_ids fixes each item's size"
# Shorter text is simply tokenised: it may well fit, and if not, the error can give exact counts.
_SUSPECT_CHARACTERS = 100_000
_SUSPECT_CHARACTERS_PER_TOKEN = 6


class PlannedPrompt(NamedTuple):
    """A prompt that fits its context."""

    prompt: PromptForm
    """Without any messages that were dropped."""
    draft: Draft
    uncut: Draft
    """The draft of all of `prompt`. Only after truncation does it go on beyond `draft`."""
    is_truncated: bool = False


class Replanner(Protocol):
    """Plans a request's items again."""

    def plans(self, parts: Sequence[MediaPart]) -> Plans:
        """The plans for a prompt of only these items. An item's plan may depend on the others."""

    def smaller(self, part: MediaPart, plan: ItemPlan, scale: float) -> ItemPlan:
        """A plan with about `scale` times the tokens of `plan`."""


@dataclass(frozen=True)
class Fitter:
    """Applies an overflow policy to one prompt."""

    packer: Packer
    replanner: Replanner
    prompt: PromptForm
    plans: Plans
    completion: Ints
    """Tokens that follow the prompt, and count toward its length."""
    max_model_len: int

    def fit(self, too_long: Draft, policy: str) -> PlannedPrompt:
        """Shorten `too_long`, the draft of `prompt` with `plans`, or raise `ContextLengthError`."""
        if policy == "shrink":
            return self._shrink(too_long)
        if policy == "drop_turns":
            return self._drop_turns(too_long)
        if policy == "truncate":
            return self._truncate(too_long)
        raise self._refusal(too_long)

    @property
    def _room(self) -> int:
        """The longest prompt that leaves room for one new token."""
        return self.max_model_len - 1

    def _draft(self, prompt: PromptForm, plans: Plans) -> Draft:
        return prompt.draft(plans).followed_by(self.completion)

    def _shrink(self, original: Draft) -> PlannedPrompt:
        if isinstance(self.prompt, IdsPrompt):
            raise self._refusal(original, f"{_SIZES_ARE_FIXED}, so nothing can shrink")
        parts = [placed.part for placed in original.placements]
        choices = [self._size_choices(placed) for placed in original.placements]
        text_tokens = len(original) - sum(item.cost() for item in choices)
        budget = self._room - text_tokens
        while True:
            plans = dict(zip(parts, share_budget(choices, budget), strict=True))
            draft = self._draft(self.prompt, plans)
            if len(draft) <= self._room:
                break
            if budget < sum(item.cost(0) for item in choices):
                raise self._refusal(draft, "every item is already at its smallest")
            budget -= 1  # an item's text can merge with its neighbours', so costs may be off by a token
        draft = replace(draft, changes=_item_changes(original, draft, "shrank"))
        return PlannedPrompt(self.prompt, draft, uncut=draft)

    def _size_choices(self, placed: Placement) -> SizeChoices:
        at_scale = partial(self.replanner.smaller, placed.part, placed.plan)
        return SizeChoices(placed.plan, at_scale, cache(partial(self.packer.cost, number=placed.number)))

    def _drop_turns(self, original: Draft) -> PlannedPrompt:
        shortest = original
        if isinstance(self.prompt, ChatPrompt):
            for counts, plans in self._counts_by_plans(self.prompt):
                count = self._fewest_to_drop(self.prompt, counts, plans)
                prompt = self.prompt.without_exchanges(count)
                shortest = self._draft(prompt, plans)
                if len(shortest) <= self._room:
                    change = dropped_turns(count, len(original) - len(shortest), "tokens")
                    draft = replace(shortest, changes=(change, *_item_changes(original, shortest)))
                    return PlannedPrompt(prompt, draft, uncut=draft)
        raise self._refusal(shortest, "no older turn is left to drop")

    def _counts_by_plans(self, prompt: ChatPrompt) -> Iterator[tuple[range, Plans]]:
        """The numbers of exchanges that could be dropped, in ranges over which the items keep their plans.

        Within a range, dropping more makes the prompt shorter. Between two it may not, as when an image is
        tiled once it is alone. Most families have one range.
        """
        exchanges = prompt.parts_of_old_exchanges()
        first, plans, remaining = 1, self.plans, prompt.parts
        for count, dropped in enumerate(exchanges, start=1):
            if not dropped:
                continue
            remaining = [part for part in remaining if part not in dropped]
            replanned = self.replanner.plans(remaining)
            if any(replanned[part] != plans[part] for part in remaining):
                if first < count:
                    yield range(first, count), plans
                first, plans = count, replanned
        if exchanges:
            yield range(first, len(exchanges) + 1), plans

    def _fewest_to_drop(self, prompt: ChatPrompt, counts: range, plans: Plans) -> int:
        """The first of `counts` that makes the prompt fit, or else the last."""

        def fits(count: int) -> bool:
            return len(self._draft(prompt.without_exchanges(count), plans)) <= self._room

        return counts[bisect_left(counts[:-1], True, key=fits)]

    def _truncate(self, original: Draft) -> PlannedPrompt:
        """Cut the tail. If that changes the plans of the items that are left, draft and cut again."""
        uncut, plans = original, self.plans
        draft = self._cut(uncut, len(uncut.placements))
        while len(draft.placements) < len(uncut.placements):
            replanned = self.replanner.plans([placed.part for placed in draft.placements])
            if all(replanned[placed.part] == placed.plan for placed in draft.placements):
                break
            if isinstance(self.prompt, IdsPrompt):
                raise self._refusal(original, f"dropping an item resizes the others, but {_SIZES_ARE_FIXED}")
            plans = {**plans, **replanned}
            uncut = self._draft(self.prompt, plans)
            draft = self._cut(uncut, len(draft.placements))
        change = truncated(len(original), len(draft))
        draft = replace(draft, changes=(change, *_item_changes(original, draft)))
        return PlannedPrompt(self.prompt, draft, uncut, is_truncated=True)

    def _cut(self, draft: Draft, max_items: int) -> Draft:
        """The longest beginning of the draft that fits, splits no item, and has at most `max_items`."""
        cut = int(np.searchsorted(draft.ends, self._room, side="right"))
        kept: list[Placement] = []
        previous_end = 0
        for placed in draft.placements:
            if isinstance(placed.part, SoundPart):  # it lies within its video's extent
                kept.append(placed)
                continue
            start, end = self.packer.extent(draft, placed)
            if end > cut or len(kept) == max_items:
                cut = min(cut, max(start, previous_end))
                break
            kept.append(placed)
            previous_end = end
        if cut == 0:
            raise self._refusal(draft, "truncation would leave nothing")
        return Draft(None, draft.ids[:cut], tuple(kept))

    def _refusal(self, draft: Draft, reason: str = "") -> ContextLengthError:
        sizes = [(_name(placed), placed.plan.num_tokens) for placed in draft.placements]
        text_tokens = len(draft) - sum(tokens for _, tokens in sizes)
        if len(sizes) > _ITEMS_NAMED:
            rest = sizes[_ITEMS_NAMED:]
            sizes[_ITEMS_NAMED:] = [(f"{len(rest)} more items", sum(tokens for _, tokens in rest))]
        shares = ", ".join(f"{tokens} for {name}" for name, tokens in [("text", text_tokens), *sizes])
        message = (
            f"the prompt has {len(draft)} tokens ({shares}), but max_model_len={self.max_model_len} "
            f"allows {self._room} before one new token"
        )
        return ContextLengthError(f"{message}; {reason}" if reason else message)


class SizeChoices:
    """An item's possible plans, by step: step 0 is its smallest, and the scale grows geometrically to 1."""

    def __init__(
        self, full: ItemPlan, at_scale: Callable[[float], ItemPlan], cost_of: Callable[[ItemPlan], int]
    ) -> None:
        self._at_scale = at_scale
        self._cost_of = cost_of
        self._plans = {_FULL_STEP: full}
        self._costs: dict[int, int] = {}

    def plan(self, step: int) -> ItemPlan:
        if step not in self._plans:
            self._plans[step] = self._at_scale(_SMALLEST_SCALE ** (1 - step / _FULL_STEP))
        return self._plans[step]

    def cost(self, step: int = _FULL_STEP) -> int:
        """The tokens that the item takes at this step, with its text."""
        if step not in self._costs:
            self._costs[step] = self._cost_of(self.plan(step))
        return self._costs[step]

    def largest_within(self, tokens: int) -> int:
        """The highest step that bisection finds to cost at most `tokens`, or else step 0."""
        if self.cost() <= tokens:
            return _FULL_STEP
        return max(bisect_right(range(_FULL_STEP), tokens, key=self.cost) - 1, 0)


def share_budget(items: Sequence[SizeChoices], budget: int) -> list[ItemPlan]:
    """Each item gets up to the same number of tokens. The remainder goes first to those with least."""

    def total_cost(cap: int) -> int:
        return sum(item.cost(item.largest_within(cap)) for item in items)

    cap = bisect_right(range(max(budget, 0) + 1), budget, key=total_cost) - 1
    steps = [item.largest_within(cap) for item in items]
    costs = [item.cost(step) for item, step in zip(items, steps, strict=True)]
    for index in sorted(range(len(items)), key=lambda index: costs[index]):
        allowance = costs[index] + budget - sum(costs)
        step = items[index].largest_within(allowance)
        cost = items[index].cost(step)
        if costs[index] < cost <= allowance:
            steps[index], costs[index] = step, cost
    return [item.plan(step) for item, step in zip(items, steps, strict=True)]


def without_overlong_text(prompt: PromptForm, options: CallOptions) -> tuple[PromptForm, tuple[str, ...]]:
    """The prompt less what the overflow policy is sure to remove, and sentences that say what went.

    What is left may still be too long. The policy then finishes the work, with exact counts.
    """
    limit = options.max_model_len
    if limit is None or isinstance(prompt, IdsPrompt):
        return prompt, ()
    length = _overlong_prefix(prompt, limit)
    if length is None:
        return prompt, ()
    if options.overflow == "truncate":
        kept = _beginning(prompt, length)
        change = f"cut the last {len(prompt.text) - length:,} characters of the prompt"
        return kept, (change, *_dropped_items(prompt, kept))
    if options.overflow == "drop_turns" and isinstance(prompt, ChatPrompt):
        counts = range(len(prompt.parts_of_old_exchanges()) + 1)

        def may_fit(count: int) -> bool:
            return _overlong_prefix(prompt.without_exchanges(count), limit) is None

        count = bisect_left(counts, True, lo=1, key=may_fit)
        if count in counts:
            kept = prompt.without_exchanges(count)
            change = dropped_turns(count, len(prompt.text) - len(kept.text), "characters")
            return kept, (change, *_dropped_items(prompt, kept))
    raise ContextLengthError(
        f"the prompt's text alone has more tokens than max_model_len={limit} allows: "
        f"it has {len(prompt.text):,} characters, and the first {length:,} are already too many"
    )


def _overlong_prefix(prompt: TextPrompt, limit: int) -> int | None:
    """The length of a beginning of the text that alone exceeds `limit` tokens. None if the text may fit."""
    if len(prompt.text) <= max(_SUSPECT_CHARACTERS, _SUSPECT_CHARACTERS_PER_TOKEN * limit):
        return None
    packer = prompt.packer
    return packer.encoding.tokenizer.overlong_prefix(prompt.text, limit, ignored=packer.marker_pattern)


def _beginning(prompt: TextPrompt, length: int) -> TextPrompt:
    """The first `length` characters, with the parts whose markers are among them."""
    text = prompt.text[:length]
    marked = prompt.packer.marked(text)
    parts = []
    for part in prompt.parts:
        if part.modality in marked:
            marked.remove(part.modality)
            parts.append(part)
    return replace(prompt, text=text, parts=parts)


def lost_question(planned: PlannedPrompt) -> str | None:
    """A sentence if the cut reached the last user message's text, or its media where it has no text."""
    prompt, draft = planned.prompt, planned.draft
    if not planned.is_truncated:
        return None
    if not isinstance(prompt, ChatPrompt):
        return "truncation removed the end of the prompt, where its question is likely to be"
    users = [at for at, each in enumerate(prompt.messages) if each.role == "user" and each.index != FILLER]
    if not users:
        return None
    question = prompt.messages[users[-1]]
    if any(isinstance(part, str) and part.strip() for part in question.parts):
        is_lost = _is_text_cut(planned, prompt, users[-1])
    else:
        kept = [placed.part for placed in draft.placements]
        is_lost = any(isinstance(part, MediaPart) and part not in kept for part in question.parts)
    return f"truncation removed some or all of the question in {question.where}" if is_lost else None


def _is_text_cut(planned: PlannedPrompt, prompt: ChatPrompt, index: int) -> bool:
    through_question = prompt.renderer.render_through(prompt.messages, prompt.variables, index)
    if through_question is None:
        return False
    if len(through_question) > len(prompt.text):
        return True
    plans = {placed.part: placed.plan for placed in planned.uncut.placements}
    return len(prompt.packer.draft(through_question, prompt.parts, plans).ids) > len(planned.draft.ids)


def truncated(length: int, new_length: int) -> str:
    """A shard's only record of a truncation is this sentence, so its first three words are fixed."""
    return f"truncated the prompt from {length:,} to {new_length:,} tokens"


def dropped_turns(count: int, length: int, unit: Literal["tokens", "characters"]) -> str:
    return f"dropped the {count} oldest turn(s), of {length:,} {unit}"


def dropped_item(part: MediaPart) -> str:
    return f"dropped the {part.modality} at {part.where}"


def _item_changes(before: Draft, after: Draft, verb: str = "resized") -> tuple[str, ...]:
    """A sentence for each item that was dropped or has another plan."""
    new_plans = {placed.part: placed.plan for placed in after.placements}
    changes = []
    for placed in before.placements:
        plan = new_plans.get(placed.part)
        if plan is None:
            changes.append(dropped_item(placed.part))
        elif plan != placed.plan and plan.value_type is None:
            changes.append(f"{verb} {placed.part.where} from {_describe(placed.plan)} to {_describe(plan)}")
    return tuple(changes)


def _name(placed: Placement) -> str:
    return f"the {placed.plan.modality} at {placed.part.where}"


def _describe(plan: ItemPlan) -> str:
    frames = "" if plan.frames is None else f"{len(plan.frames)} frames of "
    width, height = plan.resized_size
    return f"{frames}{width}×{height} ({plan.num_tokens:,} tokens)"


def _dropped_items(before: TextPrompt, after: TextPrompt) -> list[str]:
    return [dropped_item(part) for part in before.parts if part not in after.parts]
