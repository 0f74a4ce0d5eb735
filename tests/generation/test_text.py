"""Streaming, stop strings, thoughts, tool calls and formats."""

import json
import random
from types import SimpleNamespace

import jsonschema
import pytest

from mmproc import GenerationConfig
from mmproc.errors import OptionError
from mmproc.generation.decoding.detokenizer import Detokenizer, Vocabulary
from mmproc.generation.parsers import ReasoningParser, ToolCall, ToolCallParser
from tests.generation.support import QWEN, answer, chat, new_engine, processor, prompts, script, shared_engine

ERNIE = "ernie4_5_vl"
TEXT = " Naïve  café, 你好 👩‍👩‍👧 ภาษาไทย\n\ufffd the end. "
SCHEMA = {
    "type": "object",
    "properties": {
        "animal": {"enum": ["cat", "naïve <think>"]},
        "legs": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 9}, "maxItems": 3},
    },
    "required": ["animal", "legs"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "pet", "schema": SCHEMA}}


def special_ids(tokenizer):
    return {i for i, token in tokenizer.backend.get_added_tokens_decoder().items() if token.special}


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("name", [QWEN, ERNIE, "paddleocr_vl", "smolvlm"])
def test_pieces_join_to_the_whole_decode(name, skip):
    tokenizer, rng = processor(name).tokenizer, random.Random(0)
    vocabulary, clean = Vocabulary(tokenizer.backend), tokenizer.encode(TEXT * 3)
    for noise in [0, 0.1, 1] * 40:
        ids = [rng.randrange(704) if rng.random() < noise else i for i in clean[: rng.randrange(len(clean))]]
        text = Detokenizer(vocabulary, ("the end of all", "好!"), special_ids(tokenizer) if skip else ())
        for token_id in ids:
            text.push(token_id)
        text.finish()
        assert "".join(text.pieces) == tokenizer.decode(ids, skip)


@pytest.mark.parametrize("name", [QWEN, ERNIE])
@pytest.mark.parametrize("stop", [("\n",), ("é, 你", "end"), ("the end", "he e"), ("👧",)])
def test_a_stop_string_ends_the_text_at_its_last_token(name, stop):
    tokenizer = processor(name).tokenizer
    ids, text = (
        tokenizer.encode(TEXT),
        Detokenizer(Vocabulary(tokenizer.backend), stop, special_ids(tokenizer)),
    )
    for count, token_id in enumerate(ids, 1):
        text.push(token_id)
        whole = tokenizer.decode(ids[:count])
        assert text.stopped == any(each in whole for each in stop)
        if text.stopped:
            break
    assert "".join(text.pieces) == whole[: min(whole.find(each) for each in stop if each in whole)]


@pytest.mark.parametrize("name", [QWEN, ERNIE])
def test_the_work_for_a_token_does_not_grow(name):
    tokenizer, sizes = processor(name).tokenizer, []
    counting = SimpleNamespace(
        backend=tokenizer.backend,
        decode=lambda ids: sizes.append(len(ids)) or tokenizer.decode(ids),
    )
    ids, text = tokenizer.encode("word " * 500 + "👧" * 500), Detokenizer(counting, (), ())
    for token_id in ids:
        text.push(token_id)
    assert sum(sizes) < 20 * len(ids)


def test_a_stream_holds_back_only_what_may_be_a_stop(monkeypatch):
    engine = shared_engine()
    script(engine, monkeypatch, "a #1 b ## 👧 ###! c")
    pieces = list(engine.stream(chat("?"), GenerationConfig(stop="###!")))
    assert "".join(pieces) == "a #1 b ## 👧 "
    assert len(pieces) > 4 and not any(piece.endswith("#") for piece in pieces)


def test_special_tokens_are_skipped_unless_asked_for(monkeypatch):
    for skip, expected in ((None, "Hi"), (False, "Hi<|im_end|>")):
        script(shared_engine(), monkeypatch, "Hi<|im_end|>")
        result = answer(shared_engine(), chat("?"), skip_special_tokens=skip)
        assert (result.text, result.content, result.finish_reason) == (expected, expected, "stop")
        monkeypatch.undo()


def test_content_tokens_stay_in_the_text_and_control_tokens_go(monkeypatch):
    engine, boxed = shared_engine(), "cat<|box_start|>(1,2),(3,4)<|box_end|>"
    for options, expected in [
        ({}, boxed),
        ({"skip_special_tokens": True}, "cat(1,2),(3,4)"),
        ({"stop": "<|box_start|>"}, "cat"),
        ({"stop_token_ids": engine.processor.tokenizer.encode("<|box_start|>")}, "cat"),
    ]:
        script(engine, monkeypatch, f"<|im_start|><|vision_start|><|image_pad|>{boxed}<|im_end|>")
        assert "".join(engine.stream(chat("?"), GenerationConfig(**options))) == expected
        monkeypatch.undo()


@pytest.mark.parametrize("budget", [0, 5])
def test_a_thought_that_the_prompt_opened_is_closed_at_its_budget(budget):
    engine, inputs = shared_engine(ERNIE), prompts(ERNIE)[1]
    options = {"max_new_tokens": 30, "ignore_eos": True}
    free = answer(engine, inputs, **options).token_ids
    result = answer(engine, inputs, reasoning_max_tokens=budget, reasoning_closing=" Enough.", **options)
    thought = free[:budget] + engine.processor.tokenizer.encode(" Enough.</think>")
    rest = answer(engine, inputs.with_tokens(thought), **{**options, "max_new_tokens": 30 - len(thought)})
    assert result.token_ids == thought + rest.token_ids
    assert result.reasoning.endswith("Enough.") and result.content == rest.text.lstrip()


def test_a_thought_that_the_model_opens_with_tags_of_several_tokens(monkeypatch):
    engine = new_engine(reasoning_parser=ReasoningParser("[[", "]]"))
    script(engine, monkeypatch, "[[123456789")
    result = answer(engine, chat("?"), reasoning_max_tokens=3)
    assert (result.text, result.reasoning, result.content) == ("[[123]]6789", "123", "6789")
    assert engine.processor.tokenizer.decode(result.token_ids[: result.reasoning_tokens]) == "[[123"


def test_a_short_thought_is_left_alone_and_tool_calls_are_found(monkeypatch):
    call = '<tool_call>\n{"name": "zoom", "arguments": {"by": 2}}\n</tool_call>'
    text = f"<think>Hm.</think>\nSure.{call}{call}<tool_call>{{broken</tool_call>"
    script(shared_engine(), monkeypatch, text)
    result = answer(shared_engine(), chat("?"), reasoning_max_tokens=20)
    assert (result.reasoning, result.content) == ("Hm.", "Sure.<tool_call>{broken</tool_call>")
    assert result.tool_calls == (ToolCall("zoom", '{"by": 2}'),) * 2


def test_a_parser_plugs_in_and_its_fault_ends_one_request(monkeypatch):
    class Shouts(ToolCallParser):
        def split(self, text):
            name, rest = text.split("!")
            return [ToolCall(name, "{}")], rest

    engine = new_engine(tool_parser=Shouts())
    script(engine, monkeypatch, "go!now")
    result = answer(engine, chat("?"))
    assert (result.tool_calls, result.content) == ((ToolCall("go", "{}"),), "now")
    assert "ValueError" in str(engine.generate([chat("?")])[0].error)


@pytest.mark.parametrize("name", [QWEN, ERNIE, "paddleocr_vl", "smolvlm"])
@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True, "seed": 0, "num_return_sequences": 4}, {"num_beams": 3}], ids=str
)
def test_even_a_random_model_matches_the_schema(name, options):
    result = answer(
        shared_engine(name), prompts(name)[1], response_format=FORMAT, reasoning_max_tokens=4, **options
    )
    for output in result.outputs:
        assert output.finish_reason == "stop" and (output.reasoning is not None) == (name == ERNIE)
        jsonschema.validate(json.loads(output.content), SCHEMA)


def test_json_object_overrides_the_model_only_where_it_must(monkeypatch):
    script(shared_engine(), monkeypatch, '{"a": [1, "é"], "b": {}} Anything else?')
    result = answer(shared_engine(), chat("?"), response_format={"type": "json_object"})
    assert (result.text, result.finish_reason) == ('{"a": [1, "é"], "b": {}}', "stop")


@pytest.mark.parametrize(
    "schema", [{"type": "strin"}, {"$ref": "#/nowhere"}, {"type": "array", "uniqueItems": True}]
)
def test_a_schema_that_cannot_be_enforced_is_refused(schema):
    config = GenerationConfig(response_format={"type": "json_schema", "json_schema": {"schema": schema}})
    with pytest.raises(OptionError, match="cannot be enforced"):
        shared_engine().add_request(chat("?"), config)
