"""`Collator`: examples in, a training batch out."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from mmproc import checks
from mmproc.errors import (
    ContextLengthError,
    MissingDependencyError,
    NotNativeError,
    OptionError,
    RequestError,
    located,
)
from mmproc.inputs import DelegatedInputs, ModelInputs, require_family
from mmproc.interop.training.labels import (
    IGNORED,
    LABELS,
    Labels,
    beginning,
    labels_of,
    last_answer,
    with_closed_answer,
)
from mmproc.processing.examples import Conversation, read_example, with_unlearnt_turns
from mmproc.processing.messages import answer_indices
from mmproc.processing.prompt.overflow import truncated
from mmproc.processing.request import POLICIES, Overflow
from mmproc.processor import MultiModalProcessor
from mmproc.threads import in_threads


def _native_processor(processor: Any) -> MultiModalProcessor:
    """The processor itself, or one with the present tokenizer, template and settings of transformers' one."""
    ours = processor if isinstance(processor, MultiModalProcessor) else _from_transformers(processor)
    if not ours.is_native:
        raise NotNativeError.of("Collator", ours.checkpoint.model_type)
    return ours


def _from_transformers(processor: Any) -> MultiModalProcessor:
    if not hasattr(processor, "image_processor") or not hasattr(processor, "save_pretrained"):
        kind = type(processor).__name__
        raise OptionError(f"processor must come from MultiModalProcessor or AutoProcessor, got a {kind}")
    with tempfile.TemporaryDirectory() as folder:
        processor.save_pretrained(folder)
        return MultiModalProcessor.from_pretrained(processor.tokenizer.name_or_path, processor=folder)


try:
    import torch

    from mmproc.interop.training.batches import Example, packed, padded
except ImportError as error:
    raise MissingDependencyError("Collator needs mmproc's 'torch' extra") from error

Policy = Literal["cut_answer"] | Overflow


class Collator:
    """Makes a batch for `model(**batch)`. It pickles, so it serves as a `DataLoader`'s `collate_fn`."""

    def __init__(
        self,
        processor: Any,
        labels: Labels = "assistant",
        packing: bool = False,
        max_length: int | None = None,
        *,
        overflow: Policy | Sequence[Policy] = "cut_answer",
        allow_text_only: bool = False,
    ) -> None:
        """
        Args:
            processor: a `MultiModalProcessor`, or what `AutoProcessor` returned.
            labels: learn every "assistant" message, only the "last" of them, or "all" text.
            packing: lay the examples end to end in one row. It is refused where they would see each other.
            max_length: the most tokens of one example.
            overflow: the policy for a longer example, or several to try in turn. "cut_answer" cuts the
                end of the last answer, and refuses if that is not enough. The others are the processor's.
            allow_text_only: take a record with a `prompt` whose media fields are all empty.
        """
        self._labels = checks.choice("labels", labels, LABELS)
        self._packing = checks.flag("packing", packing)
        self._max_length = None if max_length is None else checks.count("max_length", max_length)
        self._policies = _policies(overflow)
        self._allow_text_only = checks.flag("allow_text_only", allow_text_only)
        self._processor = _native_processor(processor)
        self._family, self._encoding = self._processor.model_type, self._processor.encoding

        checkpoint, tokenizer = self._processor.checkpoint, self._processor.tokenizer
        if self._packing and (obstacle := self._encoding.packing_obstacle(checkpoint)):
            raise OptionError(f"packing is not safe for {checkpoint.name}: {obstacle}; use packing=False")
        self._end_of_answer = self._encoding.end_of_answer(self._processor.eos_token_ids)
        self._pad = self._end_of_answer if tokenizer.pad_token_id is None else tokenizer.pad_token_id

    def __call__(self, examples: Iterable[Any]) -> dict[str, Any]:
        """Each example is a dataset's record, a list of messages, or `ModelInputs`."""
        if isinstance(examples, Mapping | ModelInputs | str):
            raise RequestError("a collator takes a list of examples; for one, pass [example]")
        numbered = list(enumerate(examples))
        if not numbered:
            raise RequestError("a batch needs at least one example")
        threads = min(torch.get_num_threads(), len(numbered))  # torch has one in a DataLoader's worker
        labelled = in_threads(lambda entry: self._labelled(*entry), numbered, threads)
        if self._packing:
            return packed(self._encoding, labelled)
        return padded(self._encoding, labelled, self._pad)

    def _labelled(self, index: int, example: Any) -> Example:
        with located(f"examples[{index}]"):
            if isinstance(example, ModelInputs):
                last = self._last_answer_of_ready(example)
            else:
                example = read_example(example, allow_text_only=self._allow_text_only)
                last = max(answer_indices(example.messages), default=None)
            inputs = self._fitted(example, last)
            labels = labels_of(inputs, self._labels, last)
            if (labels == IGNORED).all():
                self._refuse_no_labels(inputs, last)
        return Example(inputs, labels)

    def _last_answer_of_ready(self, inputs: ModelInputs) -> int | None:
        require_family(inputs, self._family)
        if isinstance(inputs, DelegatedInputs):  # it has no turns, and its media are not among its items
            raise RequestError("these inputs were made before this model had a family; preprocess them again")
        if self._labels == "last" and inputs.is_truncated:
            raise RequestError(
                "these ready inputs were truncated, so their last answer may be gone; for labels='last', "
                "preprocess them whole and give the collator max_length"
            )
        return last_answer(inputs)

    def _refuse_no_labels(self, inputs: ModelInputs, last: int | None) -> None:
        """Such an example teaches nothing, and alone in a batch it has a loss of NaN."""
        if inputs.is_truncated:
            raise ContextLengthError(
                f"truncation to {len(inputs)} tokens left nothing to learn; raise max_length, filter such "
                "examples out, or try overflow='shrink' or 'drop_turns' first"
            )
        if last is None:
            raise RequestError(f"labels={self._labels!r} needs an assistant message, and there is none")
        raise RequestError(
            f"labels={self._labels!r} finds nothing to learn: the answer in messages[{last}] is empty, "
            "marked not to be learnt, or a broken call; filter such examples out"
        )

    def _fitted(self, example: Conversation | ModelInputs, last: int | None) -> ModelInputs:
        """The example's tokens, under the first policy that brings them within `max_length`."""
        if self._max_length is None:
            return self._inputs(example)
        *first_policies, last_policy = self._policies
        for policy in first_policies:
            with suppress(ContextLengthError):
                return self._fit(example, last, policy, self._max_length)
        return self._fit(example, last, last_policy, self._max_length)

    def _fit(
        self, example: Conversation | ModelInputs, last: int | None, policy: Policy, max_length: int
    ) -> ModelInputs:
        if policy == "cut_answer":
            return _with_cut_answer(self._inputs(example), last, max_length)
        if isinstance(example, ModelInputs):
            inputs = self._inputs(_ready_within(example, policy, max_length))
        else:  # the processor leaves room for a new token
            inputs = self._inputs(example, overflow=policy, max_model_len=max_length + 1)
        return beginning(inputs, max_length)  # the token that closes the answer may be one too many

    def _inputs(self, example: Conversation | ModelInputs, **fitting: Any) -> ModelInputs:
        if isinstance(example, Conversation):
            options = {**example.options, **fitting, "add_generation_prompt": False, "return_turns": True}
            example = with_unlearnt_turns(self._processor(example.messages, **options), example.unlearnt)
        return with_closed_answer(example, self._processor.eos_token_ids, self._end_of_answer)


def _with_cut_answer(inputs: ModelInputs, last: int | None, max_length: int) -> ModelInputs:
    """The first `max_length` tokens, which must hold every item and the start of the last answer."""
    if len(inputs) <= max_length:
        return inputs
    starts = [turn.start for turn in inputs.turns or () if turn.message == last]
    needed = max(starts[0] + 1, _items_end(inputs) + 1) if starts else len(inputs)
    if needed > max_length:
        raise ContextLengthError(
            f"it has {len(inputs)} tokens, and max_length={max_length} may only cut the end of its last "
            f"answer, which takes a max_length of at least {needed}; raise max_length, filter such examples "
            "out, or choose overflow='shrink', 'drop_turns' or 'truncate'"
        )
    return beginning(inputs, max_length)


def _ready_within(inputs: ModelInputs, policy: Policy, max_length: int) -> ModelInputs:
    """Ready inputs have their pixels already, so only the text after their last item can go."""
    if len(inputs) <= max_length:
        return inputs
    if policy != "truncate" or _items_end(inputs) >= max_length:
        raise ContextLengthError(
            f"these ready inputs have {len(inputs)} tokens, and max_length is {max_length}; "
            f"preprocess them with max_model_len={max_length + 1} and an overflow policy"
        )
    change = truncated(len(inputs), max_length)
    return replace(beginning(inputs, max_length), changes=(change, *inputs.changes), is_truncated=True)


def _items_end(inputs: ModelInputs) -> int:
    return max((sum(item.spans[-1]) for item in inputs.items), default=0)


def _policies(overflow: Any) -> list[Policy]:
    listed = list(overflow) if isinstance(overflow, list | tuple) and overflow else [overflow]
    return [checks.choice("overflow", policy, ("cut_answer", *POLICIES)) for policy in listed]
