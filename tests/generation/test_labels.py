"""`Engine.classify`, against whole forward passes of transformers' own models."""

import math

import pytest
import torch

from mmproc import Engine, GenerationConfig, MultiModalProcessor
from mmproc.errors import ContextLengthError, OptionError, RequestError
from mmproc.readouts.labels import Labeller
from tests.anymodel.strangers import reference_tensors, shared, stranger
from tests.generation.audit import audit
from tests.generation.support import (
    QWEN,
    answer,
    assert_idle,
    chat,
    image,
    new_engine,
    processor,
    reference_logits,
    reference_model,
    shared_engine,
)
from tests.support.checkpoints import ALL_NAMES, tiny_checkpoint

QUESTION = chat(image(), "What is this?")
ONE_OF_EACH = [
    QWEN,
    pytest.param("gemma3", marks=pytest.mark.slow),
    pytest.param("qwen3_5", marks=pytest.mark.slow),
]
"""Plain, windowed and recurrent layers."""


def probability(name, inputs, token_ids):
    steps = [
        reference_logits(name, inputs, token_ids[:at]).log_softmax(0)[i] for at, i in enumerate(token_ids)
    ]
    return math.exp(sum(steps))


def logs(classification):
    return [math.log(share) for share in (*classification.probabilities.values(), classification.coverage)]


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_probabilities_are_those_of_a_forward_pass(name):
    own = processor(name)
    inputs = own(QUESTION, chat_template_kwargs={"enable_thinking": False})
    endings = {"ox": [[end] for end in own.eos_token_ids], "ox 1": [[]], "Up": [[]]}  # "ox" starts "ox 1"
    expected = [
        sum(
            probability(name, inputs, own.tokenizer.encode(spelling) + ending)
            for spelling in (label.lower(), label.capitalize())
            for ending in endings[label]
        )
        for label in endings
    ]
    with new_engine(name) as engine:
        for _ in ("computed", "from the prefix cache"):
            (result,) = engine.classify([QUESTION], list(endings))
            wanted = [math.log(each / sum(expected)) for each in expected] + [math.log(sum(expected))]
            assert logs(result) == pytest.approx(wanted, abs=1e-3)
        assert result.label == list(endings)[expected.index(max(expected))]
        assert sum(result.probabilities.values()) == pytest.approx(1)
        assert result.usage.cached_tokens > 0 and engine.info.items_encoded == 1
        assert_idle(engine)


@pytest.mark.parametrize("name", ONE_OF_EACH)
@pytest.mark.parametrize("prefix_cache", [True, False])
def test_more_labels_than_sequences_among_other_requests(name, prefix_cache):
    labels = [f"{first}{second} x" for first in "abc" for second in "xyz"]
    questions = [QUESTION, chat("Which?"), chat(image(1), "And this?")]
    expected = [shared_engine(name).classify([each], labels)[0] for each in questions]
    with new_engine(name, max_num_seqs=4, max_step_tokens=24, prefix_cache=prefix_cache) as engine:
        engine.add_request(QUESTION, GenerationConfig(max_new_tokens=8))
        for result, alone in zip(engine.classify(questions, labels), expected, strict=True):
            assert logs(result) == pytest.approx(logs(alone), abs=1e-3)
        audit(engine._backend.scheduler)
        (generated,) = [output.result for output in engine.step() if output.result]
        assert generated.token_ids == answer(shared_engine(name), QUESTION, max_new_tokens=8).token_ids
        assert_idle(engine)


def test_the_prompt_is_computed_once(monkeypatch):
    with new_engine(prefix_cache=False) as engine:
        adapter, counts = engine._backend.adapter, []
        decode = adapter.decode
        monkeypatch.setattr(
            adapter, "decode", lambda ids, *rest: counts.append(len(ids)) or decode(ids, *rest)
        )
        inputs, tokens = Labeller(engine.processor, ["red car", "red bus", "cat"]).prepare(QUESTION)
        engine.classify([QUESTION], list(tokens.spellings))
    starts = {
        ids[:length] for each in tokens.spellings.values() for ids in each for length in range(1, len(ids))
    }
    assert counts[0] == len(inputs) and sum(counts[1:]) == len(starts)


@pytest.mark.parametrize("name", ALL_NAMES)
def test_a_label_follows_the_prompt_outside_any_thought(name):
    own = processor(name)
    inputs, tokens = Labeller(own, ["cat", "Dog"]).prepare(chat("Which?"))
    texts = {own.tokenizer.decode([*inputs.input_ids.tolist(), *ids]) for ids in tokens.spellings["Dog"]}
    assert {text[-3:] for text in texts} == {"Dog", "dog"}
    tags = own.encoding.reasoning_parser
    assert all(text.count(tags.start) == text.count(tags.end) for text in texts)


@pytest.mark.parametrize(
    ("prompt", "answer_start", "expected"),
    [
        ("A:", "A: ", "A: cat"),
        ("A: ", "A: ", "A: cat"),
        ("A:<think>\n", "A:", "A:<think>\n</think>\n\ncat"),
        ("A:<think>\n", "A:<think>\n\n</think>\n\n", "A:<think>\n\n</think>\n\ncat"),
    ],
)
def test_a_label_is_written_as_the_template_writes_it(prompt, answer_start, expected):
    template = (
        "{% for m in messages %}{{ 'Q:' if m.role == 'user' else START }}{{ m.content }}{% endfor %}"
        "{{ PROMPT if add_generation_prompt else '' }}"
    ).replace("START", repr(answer_start)).replace("PROMPT", repr(prompt))  # fmt: skip
    own = processor(QWEN)
    inputs, tokens = Labeller(own, ["cat", "dog"]).prepare(chat("Which?"), chat_template=template)
    whole = [[*inputs.input_ids.tolist(), *ids] for ids in tokens.spellings["cat"]]
    assert own.tokenizer.encode(f"Q:Which?{expected}") in whole


def test_labels_that_differ_in_case_keep_their_own_spelling():
    _, tokens = Labeller(processor(QWEN), ["a", "A", "b"]).prepare(chat("Which?"))
    assert [len(each) for each in tokens.spellings.values()] == [1, 1, 2]


@pytest.mark.parametrize("labels", ["cat,dog", ["cat"], ["cat", " "], ["cat", "cat "], ["cat", 1], None])
def test_bad_labels_are_refused(labels):
    with pytest.raises(OptionError, match="labels must be"):
        shared_engine().classify([QUESTION], labels)


def test_a_bad_conversation_fails_alone():
    good, bad = shared_engine().classify([QUESTION, [{"role": "nobody", "content": "?"}]], ["a", "b"])
    assert good.label and bad.label is None and isinstance(bad.error, RequestError)
    (long,) = shared_engine().classify(
        [QUESTION], ["a", "b " * 50], max_model_len=good.usage.prompt_tokens + 9
    )
    assert isinstance(long.error, ContextLengthError)


@pytest.mark.slow
def test_a_model_with_no_family_scores_single_tokens():
    name, own = "video_llama_3", shared()
    with torch.no_grad():
        shares = reference_model(stranger(name))(**reference_tensors(name, QUESTION)).logits[0, -1].softmax(0)
    a, b = (
        float(shares[own.tokenizer.encode(label) + own.tokenizer.encode(label.upper())].sum())
        for label in "ab"
    )
    with Engine.from_pretrained(own, "cpu") as engine:
        (result,) = engine.classify([QUESTION], ["a", "b"])
        assert logs(result) == pytest.approx(
            [math.log(x) for x in (a / (a + b), b / (a + b), a + b)], abs=1e-3
        )
        with pytest.raises(OptionError, match="embed needs a native family"):
            engine.embed(["a"], "last")


def test_transformers_back_end_scores_single_tokens_and_refuses_the_rest(monkeypatch):
    from mmproc.generation import loading
    from mmproc.models import CannotPageError

    (expected,) = shared_engine().classify([QUESTION], ["a", "b"])

    def cannot_page(*_):
        raise CannotPageError("no pages")

    monkeypatch.setattr(loading, "_adapter", cannot_page)
    with Engine.from_pretrained(MultiModalProcessor.from_pretrained(tiny_checkpoint(QWEN)), "cpu") as engine:
        assert logs(engine.classify([QUESTION], ["a", "b"])[0]) == pytest.approx(logs(expected), abs=1e-3)
        assert "transformers back end scores only" in str(engine.classify([QUESTION], ["a", "b c"])[0].error)
        with pytest.raises(OptionError, match="transformers back end cannot give vectors"):
            engine.embed(["a"], "last")
