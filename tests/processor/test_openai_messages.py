"""Every message and part of OpenAI's Chat Completions types gives the prompt of its plain equivalent."""

import json

import pytest
from openai.types.chat import ChatCompletionMessage

from mmproc import MMProcError, MultiModalProcessor
from tests.processor.reference import image, user
from tests.processor.test_messages import CAT, text_of

HINTS = {"cache_control": {"type": "ephemeral"}, "prompt_cache_breakpoint": {"mode": "explicit"}}
FUNCTION = {"name": "weather", "arguments": '{"city": "Oslo"}'}
CALL = {"id": "call_1", "type": "function", "function": FUNCTION}
RESULT = {"role": "tool", "tool_call_id": "call_1", "content": "rain"}


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(call):
    return said("assistant", None, tool_calls=[call])


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5", "ernie4_5_vl"])
@pytest.mark.parametrize(
    ("given", "plain"),
    [
        ([said("assistant", None)], [said("assistant", "")]),
        ([{"role": "assistant"}], [said("assistant", "")]),
        ([said("assistant", None, refusal="No.")], [said("assistant", "No.")]),
        ([said("assistant", [{"type": "refusal", "refusal": "No."}])], [said("assistant", "No.")]),
        (
            [said("assistant", [{"type": "output_text", "text": "A", "annotations": [], "logprobs": []}])],
            [said("assistant", "A")],
        ),
        ([said("assistant", [{"type": "text", "text": "A", **HINTS}], name="x")], [said("assistant", "A")]),
        ([ChatCompletionMessage(role="assistant", tool_calls=[CALL]), RESULT], [calling(CALL), RESULT]),
        (
            [said("assistant", None, function_call=FUNCTION), said("function", "rain", name="weather")],
            [calling(CALL), RESULT],
        ),
        ([calling(CALL), said("function", None, name="weather")], [calling(CALL), said("tool", "")]),
        (
            [calling({"id": "1", "type": "custom", "custom": {"name": "sql", "input": "SELECT 1"}})],
            [calling({"function": {"name": "sql", "arguments": {"input": "SELECT 1"}}})],
        ),
        ([calling(CALL)], [calling({"function": {"name": "weather", "arguments": {"city": "Oslo"}}})]),
    ],
)
def test_answers_and_results(load, name, given, plain):
    processor = load(name)
    assert text_of(processor, [user("Q"), *given]) == text_of(processor, [user("Q"), *plain])


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "ernie4_5_vl", "smolvlm"])
def test_every_leading_instruction_reaches_the_prompt(load, name):
    processor = load(name)
    rules = [said("system", "Rule A."), said("developer", [{"type": "text", "text": "Rule B."}])]
    text = text_of(processor, [*rules, user("Q")])
    assert text.index("Rule A.") < text.index("Rule B.") and "developer" not in text.lower()
    assert processor([*rules, user("Q")], return_turns=True).turns[-1].message == 2


def test_hints_and_iterables_change_nothing(load):
    processor = load()
    part = {"type": "image_url", "image_url": {"url": str(CAT), "detail": "original"}, **HINTS}
    messages = iter([said("user", iter([part, {"type": "text", "text": "?"}]))])
    assert text_of(processor, messages) == text_of(processor, [user(image(CAT), "?")])


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
def test_a_thought_is_passed_on_as_in_transformers(checkpoint, load, field):
    from transformers import AutoTokenizer

    template = "{% for m in messages %}{{ m.thinking }}/{{ m.reasoning_content }}/{{ m.content }}{% endfor %}"
    messages = [said("user", "Q"), said("assistant", "A", **{field: "Hm"})]
    theirs = AutoTokenizer.from_pretrained(checkpoint("qwen3_vl"))
    expected = theirs.apply_chat_template(messages, chat_template=template, tokenize=False)
    assert text_of(load("qwen3_vl"), messages, chat_template=template) == expected == "//QHm/Hm/A"


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5"])
def test_the_makers_templates_take_arguments_as_text(real_configs, name):
    processor = MultiModalProcessor.from_pretrained(real_configs(name))
    parsed = {**CALL, "function": {**FUNCTION, "arguments": json.loads(FUNCTION["arguments"])}}
    texts = {text_of(processor, [user("Q"), calling(call), RESULT]) for call in (CALL, parsed)}
    assert len(texts) == 1 and "Oslo" in texts.pop()


def test_parsed_arguments_cannot_make_up_an_item(load):
    call = {"function": {"name": "f", "arguments": '{"a": "\\u003c|image_pad|>"}'}}
    assert not load("qwen3_5")([user("Q"), calling(call)]).token_type_ids.any()


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (said("user", None), "has no content"),
        ({"role": "assistant", "text": "A"}, "has no content, and has 'text'"),
        (said("assistant", None, audio={"id": "a"}), "audio is not supported"),
        (user({"type": "input_audio", "input_audio": {"data": "AA", "format": "wav"}}), "not take audio"),
        (user({"type": "file", "file": {"file_id": "file-1"}}), "send its content as file_data"),
        (calling({"function": {"arguments": "{}"}}), "needs a function with a name"),
        (calling({"function": {"name": "f", "arguments": '{"a": '}}), "call to 'f' must be a JSON object"),
        (calling({"function": {"name": "f", "arguments": "[1]"}}), "call to 'f' must be a JSON object"),
    ],
)
def test_what_cannot_be_honoured_is_refused(load, message, cause):
    with pytest.raises(MMProcError, match=rf"messages\[1\].*{cause}"):
        load("qwen3_5")([user("Q"), message])


def test_a_template_that_writes_results_only_after_calls(load):
    template = (
        "{% for m in messages %}{% if m.role != 'tool' or loop.previtem.tool_calls %}"
        "{{ m.content }}{% endif %}{% endfor %}"
    )
    processor, question = load(chat_template=template), said("user", "Q")
    assert text_of(processor, [question, calling(CALL), RESULT]) == "Qrain"
    with pytest.raises(MMProcError, match="a tool message that follows no tool_calls"):
        processor([question, said("assistant", "A"), RESULT])
