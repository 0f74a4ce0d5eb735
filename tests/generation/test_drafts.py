"""Drafts change how many steps an answer takes, and nothing else."""

import json
import random
from functools import cache

import numpy as np
import pytest

from mmproc import GenerationConfig, MultiModalProcessor
from mmproc.batch import Shards, preprocess, run_batch
from mmproc.errors import OptionError
from mmproc.generation.decoding.drafts import Drafter, Guess, share_rows
from mmproc.media.documents.pdf import Pdf
from mmproc.protocols.openai.requests import parse_chat_request
from mmproc.protocols.openai.responses import chat_completion
from tests.generation.audit import audit
from tests.generation.support import (
    QWEN,
    all_tokens,
    answer,
    assert_idle,
    chat,
    chats,
    finish,
    new_engine,
    processor,
    prompts,
    script,
    shared_engine,
)
from tests.media.pdfs import pdf
from tests.support.checkpoints import tiny_checkpoint
from tests.support.media import photo

WINDOWED, SHARED_KV, RECURRENT = "gemma3", "gemma4", "qwen3_5"
GREEDY = GenerationConfig(max_new_tokens=40, do_sample=False, logprobs=2)
SAMPLED = GREEDY.update(do_sample=True, temperature=0.9, top_p=0.9, top_k=50, seed=3)
PROSE = "The quick brown fox jumps over the lazy dog, and then it naps by a warm wall until six."


def json_format(**properties):
    schema = {"type": "object", "properties": properties, "required": [*properties]}
    return {"type": "json_schema", "json_schema": {"schema": {**schema, "additionalProperties": False}}}


FORM = json_format(kind={"enum": ["animal", "plant"]}, legs={"type": "boolean"}, name={"type": "string"})
CONFIGS = [
    GREEDY,
    SAMPLED,
    GREEDY.update(repetition_penalty=1.3, presence_penalty=0.5, frequency_penalty=0.5),
    GREEDY.update(no_repeat_ngram_size=2, forced_eos_token_id=7),
    SAMPLED.update(stop=["e", "t"], min_new_tokens=9),
    SAMPLED.update(response_format=FORM),
    SAMPLED.update(num_return_sequences=2, max_new_tokens=6),
]


@cache
def plain_engine(name=QWEN):
    return new_engine(name, drafts=False)


def foresee(monkeypatch, requests, results):
    """Have each request draft its known answer, in lengths at random, and now and then with a wrong token."""
    rng = random.Random(0)
    answers = {
        (tuple(prompt.input_ids), config.seed, tuple(result.token_ids[:length])): result.token_ids[length:]
        for (prompt, config), result in zip(requests, results, strict=True)
        for length in range(len(result.token_ids))
    }

    def guess(self, most, least_chance):
        sequence = self._sequence
        known = tuple(sequence.prompt.token_ids), sequence.settings.config.seed, tuple(sequence.token_ids)
        room = min(most, sequence.settings.max_new_tokens - len(sequence.token_ids) - 1, rng.randrange(20))
        return [Guess(5 if rng.random() < 0.1 else each, 1.0) for each in [*answers[known], 5, 5][:room]]

    monkeypatch.setattr(Drafter, "guess", guess)


def assert_same(results, expected):
    assert all_tokens(results) == all_tokens(expected)
    for ours, theirs in zip(results, expected, strict=True):
        assert (ours.text, ours.finish_reason) == (theirs.text, theirs.finish_reason)
        logprobs = [[each.logprob for each in result.logprobs] for result in (ours, theirs)]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=2e-5)


@pytest.mark.parametrize("name", [QWEN, WINDOWED, pytest.param(SHARED_KV, marks=pytest.mark.slow)])
def test_churn_with_drafts_loses_no_page_and_changes_no_answer(name, monkeypatch):
    plain, rng = plain_engine(name), random.Random(1)
    inputs = [processor(name)(messages) for messages in chats(name)[:3]]
    requests = [(inputs[index % 3], config) for index, config in enumerate(CONFIGS)]
    expected = plain.generate(*zip(*requests, strict=True))
    foresee(monkeypatch, requests, expected)
    engine = new_engine(name, kv_cache_tokens=max(len(prompt) for prompt, _ in requests) + 96)
    asked, results, texts = {}, {}, {}
    while len(asked) < 2 * len(requests) or engine.num_unfinished:
        if len(asked) < 2 * len(requests) and rng.random() < 0.4:
            index = len(asked) % len(requests)
            asked[engine.add_request(*requests[index])] = expected[index]
        for output in engine.step():
            texts[output.request_id] = texts.get(output.request_id, "") + output.text
            results[output.request_id] = output.result
        audit(engine._backend.scheduler)
    assert_idle(engine)
    assert_same([results[each] for each in asked], list(asked.values()))
    assert all(texts[each] == results[each].text for each in asked)
    assert 100 < engine.info.accepted_tokens < engine.info.drafted_tokens

    # A next turn reads the pages that the drafts were written to.
    longer = requests[0][0].with_tokens(expected[0].token_ids)
    engine.generate([requests[0][0]], GREEDY)
    (again,) = engine.generate([longer], GREEDY.update(max_new_tokens=1))
    assert again.usage.cached_tokens >= len(longer) - engine.info.page_size
    assert_same([again], plain.generate([longer], GREEDY.update(max_new_tokens=1)))


def run_alone(engine, monkeypatch, text, *parts, **options):
    """The result of a model that writes this text, and how many steps it took."""
    with monkeypatch.context() as patches:
        script(engine, patches, text)
        engine.add_request(
            chat(*parts, "Copy it."), GenerationConfig(do_sample=False, max_new_tokens=400, **options)
        )
        outputs = []
        while engine.num_unfinished:
            outputs.append(engine.step())
    result = outputs[-1][0].result
    assert result.text == text
    return result, len(outputs)


def test_a_prediction_saves_steps_and_is_counted(monkeypatch):
    engine = shared_engine()
    length = len(engine.processor.tokenizer.encode(PROSE))
    _, unaided = run_alone(engine, monkeypatch, PROSE)

    result, steps = run_alone(engine, monkeypatch, PROSE, prediction=PROSE)
    assert steps < unaided / 4
    assert chat_completion(result, "m")["usage"]["completion_tokens_details"] == {
        "accepted_prediction_tokens": length,
        "rejected_prediction_tokens": 0,
    }

    result, steps = run_alone(engine, monkeypatch, PROSE, prediction=PROSE.replace("lazy dog", "12345"))
    assert steps < unaided / 2
    assert result.usage.accepted_prediction_tokens > length * 0.7
    assert result.usage.rejected_prediction_tokens >= 5


def prose_page():
    """PROSE on three lines, of which one ends in the middle of a word."""
    lines = "The quick brown fox jumps over the la-", "zy dog, and then it naps", "by a warm wall until six."
    shown = " T* ".join(f"({line}) Tj" for line in lines)
    font = "/Resources << /Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >> >>"
    return pdf([f"BT /F 9 Tf 11 TL 10 120 Td {shown} ET"], page=font)


def test_a_pages_text_layer_saves_steps(monkeypatch):
    text, page = f"[page 1] {PROSE}", {"type": "document", "document": prose_page(), "dpi": 36}
    _, unaided = run_alone(shared_engine(), monkeypatch, text)
    result, steps = run_alone(shared_engine(), monkeypatch, text, page)
    assert steps < unaided / 2
    assert not result.usage.accepted_prediction_tokens


def test_a_text_layer_is_read_once_and_only_if_it_is_asked_for(monkeypatch):
    reads, real = [], Pdf.text
    monkeypatch.setattr(Pdf, "text", lambda *arguments: reads.append(1) or real(*arguments))
    own = MultiModalProcessor.from_pretrained(tiny_checkpoint(QWEN))
    page = {"type": "image", "image": prose_page(), "uuid": "page"}
    assert own(chat(page)).items[0].text_layer == "" and not reads
    for part in page, page, {"type": "image", "uuid": "page"}:
        inputs = own(chat(part, {"type": "image", "image": photo(60, 60)}), return_text_layers=True)
        assert [item.text_layer for item in inputs.items] == [PROSE, ""]
    assert len(reads) == 1


@pytest.mark.slow
def test_text_layers_and_predictions_pass_through_workers_and_shards(tmp_path):
    (tmp_path / "page.pdf").write_bytes(prose_page())
    row = {"prompt": "Read.", "image": str(tmp_path / "page.pdf"), "max_tokens": 3}
    rows = [
        {**row, "prediction": {"type": "content", "content": PROSE}},
        {**row, "prediction": 7},  # a dataset's own column
        {**row, "completion": "for training"},
    ]
    preprocess(tiny_checkpoint(QWEN), rows, tmp_path / "shards", workers=1)
    shards = Shards(tmp_path / "shards")
    assert [inputs.items[0].text_layer for inputs in shards] == [PROSE, PROSE, ""]
    assert shards.config(0).prediction == PROSE

    assert run_batch(tiny_checkpoint(QWEN), rows[:2], tmp_path / "out.jsonl", workers=1).failed == 0
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    assert sorted("rejected_prediction_tokens" in line for line in lines) == [False, True]


@pytest.mark.parametrize("name", ["smolvlm", QWEN])
def test_pixels_that_repeat_pass_the_tower_once(name, monkeypatch):
    """Two pages that are white but for a corner, and the first again from a file of other bytes."""
    first, second = np.full((2, 300, 300, 3), 255, np.uint8)
    first[:20, :20], second[-20:, -20:] = photo(20, 20), photo(20, 20, 1)
    again = np.dstack([first, np.full((300, 300), 255, np.uint8)])
    pages = [processor(name)(chat({"type": "image", "image": each}, "?")) for each in (first, second, again)]
    items = [page.items[0] for page in pages]
    assert len({item.key for item in items}) == 3

    engine, seen = new_engine(name), []
    adapter = engine._backend.adapter
    expected, encode = [adapter.encode([item]).detach() for item in items], adapter.encode
    monkeypatch.setattr(adapter, "encode", lambda batch: seen.extend(batch) or encode(batch))
    for page, item, features in zip(pages, items, expected, strict=True):
        answer(engine, page, max_new_tokens=1)
        assert engine._backend.runner.vision._alive[item.key].allclose(features, atol=1e-5)
    tiles = [tile.tobytes() for item in items for tile in item.pixels]
    assert sorted(tile.tobytes() for item in seen for tile in item.pixels) == sorted(set(tiles))
    assert engine.info.items_encoded == 2 and (name == QWEN or len(set(tiles)) < len(tiles) / 2)


def test_an_answer_that_repeats_itself_drafts_from_itself(monkeypatch):
    _, once = run_alone(shared_engine(), monkeypatch, PROSE)
    _, thrice = run_alone(shared_engine(), monkeypatch, PROSE * 3)
    assert thrice < 1.6 * once


def test_drafts_that_keep_failing_stop(monkeypatch):
    """In the prediction, each pair of the answer's characters is followed by a wrong one."""
    engine, rng = new_engine(), random.Random(0)
    text = "".join(rng.choices("0123456789#$%&*+=@^~", k=300))
    misleading = "".join(f"{text[index : index + 2]}zzzzzzzz" for index in range(len(text)))
    run_alone(engine, monkeypatch, text, prediction=misleading)
    assert engine.info.drafted_tokens < len(text) / 2  # at first, each step drafts several


def test_a_fuller_step_takes_only_likelier_guesses():
    class Halving:
        def guess(self, most, least_chance):
            return [Guess(index, 0.5**index) for index in range(most)]

    lengths = [len(share_rows({0: Halving()}, rows, 32, 8).get(0, ())) for rows in (1, 5, 24, 32)]
    assert lengths == [3, 2, 1, 0]


@pytest.mark.parametrize("seed", range(4))
def test_forced_text_takes_the_tokenizers_own_tokens_and_few_steps(seed):
    engine = new_engine() if seed == 0 else shared_engine()
    form = json_format(**{f"the picture {name}": {"enum": ["the cat", "the dog"]} for name in "abcde"})
    config = SAMPLED.update(seed=seed, max_new_tokens=200, response_format=form)
    before = engine.info.accepted_tokens
    (result,) = engine.generate([chat("?")], config)
    assert result.token_ids[:-1] == engine.processor.tokenizer.encode(result.text)
    assert engine.info.accepted_tokens - before > len(result.token_ids) * 0.7
    assert_same([result], plain_engine().generate([chat("?")], config))


@pytest.mark.parametrize("text", ["<tool_call>", "a <|im_end|> b", "<think>é\U0001f600"])
def test_forced_text_may_spell_a_tag(text):
    result = answer(shared_engine(), chat("?"), response_format=json_format(tag={"const": text}))
    assert json.loads(result.text) == {"tag": text}


def test_a_failure_among_the_accepted_tokens_costs_no_answer(monkeypatch):
    engine, request = new_engine(), (prompts(QWEN)[0], SAMPLED)
    expected = plain_engine().generate([request[0]], SAMPLED)
    foresee(monkeypatch, [request], expected)
    monkeypatch.setattr(engine._backend.runner, "choose_after_drafts", lambda *_: 1 / 0)
    engine.add_request(*request)
    assert_same(list(finish(engine).values()), expected)
    assert engine.info.accepted_tokens == 1
    assert_idle(engine)


def test_the_engine_says_whether_it_drafts():
    assert shared_engine().info.drafts
    for engine in plain_engine(), shared_engine(RECURRENT):
        result = answer(engine, chat("?"), max_new_tokens=8, prediction=PROSE)
        assert not engine.info.drafts and not engine.info.drafted_tokens
        assert "completion_tokens_details" not in chat_completion(result, "m")["usage"]


def test_a_prediction_is_read_in_openais_forms():
    parts = [{"type": "text", "text": "a "}, {"type": "text", "text": "b"}]
    for content in "a b", parts:
        request = parse_chat_request({"prediction": {"type": "content", "content": content}})
        assert request.config == GenerationConfig(prediction="a b")
    for wrong in 3, {"type": "content"}, {"type": "audio", "content": "a"}, "a" * 1_000_001:
        with pytest.raises(OptionError, match="prediction cannot be"):
            parse_chat_request({"prediction": wrong})
