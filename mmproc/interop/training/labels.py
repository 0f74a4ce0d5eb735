"""Which of an example's tokens the model learns to write."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Literal, get_args

import numpy as np

from mmproc.errors import RequestError
from mmproc.inputs import Ints, ModelInputs
from mmproc.processing.messages import UNLEARNT_ROLE

Labels = Literal["assistant", "last", "all"]
LABELS = get_args(Labels)
IGNORED = -100
"""The label for which transformers computes no loss."""


def last_answer(inputs: ModelInputs) -> int | None:
    """The index of the last message among the inputs' turns that is an answer, learnt or not."""
    answers = [turn.message for turn in inputs.turns or () if turn.role in ("assistant", UNLEARNT_ROLE)]
    return max(answers, default=None)


def labels_of(inputs: ModelInputs, choice: Labels, last: int | None) -> Ints:
    """(N,): each token's own id if it is to be learnt, and else `IGNORED`. The model does the shifting.

    `last` is the index of the conversation's last answer. A cut may have left nothing of it.
    """
    if inputs.turns is None and choice != "all":
        raise RequestError(
            f"labels={choice!r} needs the inputs' turns: preprocess rows that have an assistant message, "
            "or call the processor with return_turns=True"
        )
    learnt = np.full(len(inputs), choice == "all")
    for turn in inputs.turns or ():  # one message has several if a tool's result lies inside it
        if turn.role == UNLEARNT_ROLE:
            learnt[turn.start : turn.end] = False
        elif turn.role == "assistant" and (choice != "last" or turn.message == last):
            learnt[turn.start : turn.end] = True
    learnt[inputs.token_type_ids != 0] = False
    learnt[:1] = False  # in a packed row, the previous example would be made to predict it
    return np.where(learnt, inputs.input_ids, IGNORED)


def with_closed_answer(
    inputs: ModelInputs, eos_token_ids: Collection[int], end_of_answer: int
) -> ModelInputs:
    """The inputs, with an end-of-sequence token after a final answer that the template left without one.

    A model that is trained without that token forgets how to stop.
    """
    if not inputs.turns or inputs.turns[-1].role != "assistant" or inputs.is_truncated:
        return inputs
    *earlier, last = inputs.turns
    if inputs.input_ids[last.end - 1] in eos_token_ids:
        return inputs
    closed = beginning(inputs, last.end).with_tokens([end_of_answer])
    return replace(closed, turns=(*earlier, last._replace(end=last.end + 1)))


def beginning(inputs: ModelInputs, length: int) -> ModelInputs:
    """The first `length` tokens, which must hold every item."""
    turns = inputs.turns
    if turns is not None:
        turns = tuple(turn._replace(end=min(turn.end, length)) for turn in turns if turn.start < length)
    return replace(
        inputs,
        input_ids=inputs.input_ids[:length],
        token_type_ids=inputs.token_type_ids[:length],
        position_ids=inputs.position_ids[:, :length],
        token_extras={name: values[:length] for name, values in inputs.token_extras.items()},
        turns=turns,
    )
