"""Chat Completions requests, field by field, through the engine to OpenAI's shapes."""

import json
import random
from typing import get_type_hints

import pytest
from openai.types.chat import ChatCompletion
from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming

from mmproc import GenerationConfig, MMProcError
from mmproc.generation.parsers import ToolCallParser
from mmproc.protocols.openai.requests import is_request_field, parse_chat_request
from mmproc.protocols.openai.responses import chat_completion
from tests.generation.support import QWEN, answer, chat, new_engine, script, shared_engine

QWEN3, ERNIE = "qwen3_vl", "ernie4_5_vl"
BY = {"type": "object", "properties": {"by": {"enum": [2, 3]}}, "required": ["by"]}
FUNCTIONS = [{"name": "zoom", "parameters": BY}, {"name": "snap"}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
CALL = '<tool_call>\n{"name": "zoom", "arguments": {"by": 2}}\n</tool_call>'
HONOURED = {
    "messages": chat("?"),
    "model": "any",
    "frequency_penalty": 0.5,
    "function_call": "auto",
    "functions": FUNCTIONS,
    "logit_bias": {"5": 1},
    "logprobs": True,
    "max_completion_tokens": 1,
    "max_tokens": 1,
    "metadata": {"a": "b"},
    "modalities": ["text"],
    "n": 2,
    "parallel_tool_calls": False,
    "prediction": {"type": "content", "content": "a"},
    "presence_penalty": -1,
    "prompt_cache_key": "a",
    "prompt_cache_options": {"mode": "implicit"},
    "prompt_cache_retention": "24h",
    "reasoning_effort": "low",
    "response_format": {"type": "json_schema", "json_schema": {"name": "a", "strict": None}},
    "safety_identifier": "a",
    "seed": -3,
    "service_tier": "flex",
    "stop": "",
    "store": True,
    "stream": False,
    "stream_options": {"include_usage": True},
    "temperature": 2,
    "tool_choice": "none",
    "tools": TOOLS,
    "top_logprobs": 20,
    "top_p": 0,
    "user": "a",
    "verbosity": "low",
}
REFUSED = {"audio", "moderation", "web_search_options"}


def complete(name=QWEN3, **body):
    request = parse_chat_request({"messages": chat("?"), **body})
    (result,) = shared_engine(name).generate([request.messages], request.config, **request.processor_options)
    assert result.error is None, result.error
    return ChatCompletion.model_validate(chat_completion(result, "m", request.as_function_call), strict=True)


def called(choice):
    return [call.function.name for call in choice.message.tool_calls or ()]


@pytest.mark.filterwarnings("ignore::mmproc.errors.OptionWarning")
def test_every_field_of_the_openai_package_is_taken_or_refused_with_a_reason():
    assert set(get_type_hints(CompletionCreateParamsNonStreaming)) == {*HONOURED, *REFUSED}
    for name, value in HONOURED.items():
        assert is_request_field(name) and complete(**{"max_tokens": 1, name: value}).choices
    for name in REFUSED:
        with pytest.raises(MMProcError, match=f"'{name}' is not supported: "):
            parse_chat_request({name: {}})
    assert complete(**dict.fromkeys({*HONOURED, *REFUSED} - {"messages", "max_tokens"}), max_tokens=1).choices


def test_n_with_temperature_0_gives_the_greedy_answer_n_times():
    (greedy,) = complete(max_tokens=4).choices
    assert [choice.message for choice in complete(max_tokens=4, n=3, temperature=0).choices] == [
        greedy.message
    ] * 3


def test_reasoning_effort_none_ends_a_thought_at_once():
    (choice,) = complete(ERNIE, max_tokens=5, reasoning_effort="none").choices
    assert choice.message.reasoning_content == "" and choice.message.content


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", {"zoom", "snap"}),
        ({"type": "function", "function": {"name": "zoom"}}, {"zoom"}),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}, {"snap"}),
    ],
    ids=["required", "named", "allowed"],
)
def test_even_a_random_model_makes_the_call_that_is_asked_for(choice, names):
    body = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False}
    choices = complete(**body, n=8, seed=1, temperature=2).choices
    assert {(each.finish_reason, each.message.content, len(called(each))) for each in choices} == {
        ("tool_calls", None, 1)
    }
    assert {called(each)[0] for each in choices} == names


@pytest.mark.parametrize(
    ("body", "count"), [({}, 2), ({"parallel_tool_calls": False}, 1), ({"tool_choice": "none"}, 0)], ids=str
)
def test_how_many_calls_a_model_that_wants_two_gets(monkeypatch, body, count):
    script(shared_engine(QWEN3), monkeypatch, f"<think><tool_call>?</think>Sure.{CALL}\n{CALL}")
    (choice,) = complete(tools=TOOLS, **body).choices
    assert called(choice) == ["zoom"] * count
    assert choice.message.reasoning_content == "<tool_call>?" and choice.message.content.startswith("Sure.")


@pytest.mark.parametrize(("text", "content", "names"), [(CALL, None, ["zoom"]), ("{}", "{}", [])])
def test_a_format_leaves_room_for_calls(monkeypatch, text, content, names):
    script(shared_engine(QWEN3), monkeypatch, text)
    (choice,) = complete(tools=TOOLS, response_format={"type": "json_object"}).choices
    assert (choice.message.content, called(choice)) == (content, names)


def test_functions_are_answered_with_a_function_call():
    (choice,) = complete(functions=FUNCTIONS, function_call={"name": "zoom"}).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
    assert json.loads(choice.message.function_call.arguments)["by"] in (2, 3)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "zom"}}}, "mean 'zoom'"),
        ({"tools": TOOLS, "tool_choice": {"type": "zoom"}}, "tool_choice must be"),
        ({"tools": TOOLS, "functions": FUNCTIONS}, "not both"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "custom tools"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
    ],
)
def test_refusals(body, words):
    with pytest.raises(MMProcError, match=words):
        parse_chat_request(body)


def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced():
    parameters = {"properties": {"a": {"type": "array", "uniqueItems": True, "maxItems": 0}}}
    tool = {"name": "f", "parameters": parameters}
    assert called(
        complete(tools=[{"function": tool}], tool_choice={"type": "function", "function": tool}).choices[0]
    )
    with pytest.raises(MMProcError, match="cannot be enforced"):
        shared_engine(QWEN3).add_request(chat("?"), GenerationConfig(tools=[{**tool, "strict": True}]))


def test_a_parser_with_no_grammar_cannot_force_a_call():
    class Own(ToolCallParser):
        def split(self, text):
            return [], text

    for parser in (None, Own()):
        with pytest.raises(MMProcError, match="grammar"):
            config = GenerationConfig(tools=TOOLS, tool_choice="required")
            new_engine(QWEN3, tool_parser=parser).add_request(chat("?"), config)


@pytest.mark.parametrize("name", [QWEN3, ERNIE])
@pytest.mark.parametrize("value", ["<think>", "a </think> <tool_call> <|im_end|> </s>", 2**53])
def test_a_const_comes_out_as_it_is(name, value):
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": value}}}
    (choice,) = complete(name, response_format=form, reasoning_max_tokens=1).choices
    assert json.loads(choice.message.content) == value


@pytest.mark.parametrize("bounds", [(-(2**63), 2**63 - 1), (0, 2**64 - 1), (-1.7e308, 1.7e308)])
@pytest.mark.parametrize("kind", ["integer", "number"])
def test_the_widest_bounds(monkeypatch, kind, bounds):
    script(shared_engine(), monkeypatch, "123456789012345678")
    schema = {"type": kind, "minimum": bounds[0], "maximum": bounds[1]}
    result = answer(
        shared_engine(), chat("?"), response_format={"type": "json_schema", "json_schema": {"schema": schema}}
    )
    assert result.content == "123456789012345678"


@pytest.mark.parametrize("name", [QWEN, ERNIE, "smolvlm"])
def test_logprobs_join_to_the_content(name, monkeypatch):
    words = [" Naïve", "你好", " 👧", "\n\n", "ภ", " the", "</think>", CALL, " picture"]
    rng = random.Random(0)
    for stop in [None, "pict", "👧", "ï"] * 3:
        script(shared_engine(name), monkeypatch, "</think>" * (name == ERNIE) + "".join(rng.sample(words, 6)))
        (choice,) = complete(name, logprobs=True, top_logprobs=1, stop=stop).choices
        monkeypatch.undo()
        joined = b"".join(bytes(token.bytes) for token in choice.logprobs.content)
        assert joined.decode() == (choice.message.content or "")
