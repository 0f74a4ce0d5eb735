"""Chats that the chat APIs accept, on templates that are stricter."""

import pytest

from mmproc.errors import RequestError
from tests.processor.reference import image, user
from tests.processor.test_messages import CAT, text_of
from tests.processor.test_turns import decoded
from tests.support.checkpoints import ALL_NAMES

# Mistral's rules: calls and results stand outside the alternation. It needs a call's arguments as a mapping.
STRICT = """
{%- set ns = namespace(asked=false) %}
{%- for m in messages %}
    {%- if m.role == 'system' and not loop.first %}{{ raise_exception('system must be first') }}{% endif %}
    {%- if m.role in ('user', 'assistant') and not m.tool_calls %}
        {%- if (m.role == 'user') == ns.asked %}{{ raise_exception('roles must alternate') }}{% endif %}
        {%- set ns.asked = not ns.asked %}
    {%- endif %}
    {{- m.role }}:{{ m.content if m.content is string else m.content | map(attribute='text') | join }}
    {%- for call in m.tool_calls or [] %}
        {%- for name, value in call.function.arguments.items() %}({{ name }}={{ value }}){% endfor %}
    {%- endfor %};
{%- endfor %}
{%- if add_generation_prompt %}assistant:{% endif %}"""


def say(role, content):
    return {"role": role, "content": content}


def call(arguments):
    function = {"name": "look", "arguments": arguments}
    return say("assistant", None) | {"tool_calls": [{"id": "a", "type": "function", "function": function}]}


Q, A, RULE = say("user", "Q"), say("assistant", "A"), say("system", "Rule")
CALL, RESULT = call('{"at": "sky"}'), say("tool", "R") | {"tool_call_id": "a"}


# As Pixtral's: the system message is written inside the final message, if that is a question.
SYSTEM_IN_FINAL_QUESTION = """
{%- macro text(m) %}{{ m.content if m.content is string else m.content | map(attribute='text') | join }}
{%- endmacro %}
{%- for m in messages if m.role != 'system' %}
    {{- m.role }}:
    {%- if loop.last and m.role == 'user' and messages[0].role == 'system' %}
        {{- text(messages[0]) + '\\n\\n' }}
    {%- endif %}
    {{- text(m) }};
{%- endfor %}"""


@pytest.mark.parametrize(
    ("messages", "expected", "turns"),
    [
        ([RULE, Q, A], "user:Rule\n\nQ;assistant:A;", [1, 2]),
        ([RULE, Q, A, Q, A], "user:Q;assistant:A;user:Rule\n\nQ;assistant:A;", [1, 2, 3, 4]),
        ([RULE], "user:Rule;", [0]),
    ],
)
def test_a_system_message_that_the_template_would_lose(load, messages, expected, turns):
    processor = load(chat_template=SYSTEM_IN_FINAL_QUESTION)
    assert text_of(processor, messages, add_generation_prompt=False) == expected
    inputs = processor(messages, add_generation_prompt=False, return_turns=True)
    assert [turn.message for turn in inputs.turns] == turns


def test_each_result_follows_its_own_call(load):
    # As Gemma 4's: a result takes its function's name from the nearest call message, and fails without.
    template = """
    {%- set ns = namespace(names={}) %}
    {%- for m in messages %}
        {%- if m.tool_calls %}{% set ns.names = {m.tool_calls[0].id: m.tool_calls[0].id} %}call;
        {%- elif m.role == 'tool' %}{{ ns.names.get(m.tool_call_id) + '=' + m.content }};
        {%- else %}{{ m.content }};{% endif %}
    {%- endfor %}"""
    other = CALL | {"tool_calls": [CALL["tool_calls"][0] | {"id": "b"}]}
    messages = [Q, CALL, other, RESULT, say("tool", "S") | {"tool_call_id": "b"}]
    assert text_of(load(chat_template=template), messages) == "Q;call;a=R;call;b=S;"


@pytest.fixture(scope="module")
def strict(load):
    return load(chat_template=STRICT)


@pytest.mark.parametrize(
    ("messages", "expected", "turns"),
    [
        ([RULE, Q, A, Q], "system:Rule;user:Q;assistant:A;user:Q;", [0, 1, 2, 3]),
        ([Q, Q, Q, A], "user:Q\n\nQ\n\nQ;assistant:A;", [0, 3]),
        ([Q, A, RULE, Q, A], "user:Q;assistant:A;user:Rule\n\nQ;assistant:A;", [0, 1, 2, 4]),
        ([RULE, RULE, Q, RULE], "system:Rule\n\nRule;user:Q\n\nRule;", [0, 2]),
        ([A, Q], "user:;assistant:A;user:Q;", [0, 1]),
        ([Q, A, A], "user:Q;assistant:A;user:;assistant:A;", [0, 1, 2]),
        ([Q, CALL, RESULT, Q], "user:Q;assistant:(at=sky);tool:R;assistant:;user:Q;", [0, 1, 2, 3]),
        ([Q, CALL, RULE, RESULT], "user:Q;assistant:(at=sky);tool:R;assistant:;user:Rule;", [0, 1, 3, 2]),
    ],
)
def test_the_order_that_a_strict_template_gets(strict, messages, expected, turns):
    assert text_of(strict, messages, add_generation_prompt=False) == expected
    inputs = strict(messages, add_generation_prompt=False, return_turns=True)
    assert [turn.message for turn in inputs.turns] == turns


@pytest.mark.parametrize("arguments", ['{"at": ', "[1]", "sky", '"{}"', '{"at": "\\ud83d"}'])
def test_a_broken_call_is_history_and_is_not_learnt(strict, arguments):
    messages = [Q, call(arguments), RESULT, A]
    assert f"assistant:(arguments={arguments});tool:R;" in text_of(strict, messages)
    turns = strict(messages, return_turns=True).turns
    assert [turn.role for turn in turns] == ["user", "unlearnt", "tool", "assistant"]
    with pytest.raises(RequestError, match=r"messages\[1\]: .* must be a JSON object"):
        strict(messages[:2])


def test_a_later_system_message_outlives_dropped_turns(strict):
    messages = [say("user", "old " * 50), A, RULE, say("user", "older " * 50), A, Q]
    text = text_of(strict, messages, max_model_len=60, overflow="drop_turns")
    assert text == "system:Rule;user:Q;assistant:"


def test_a_lenient_template_gets_the_chat_as_it_is(load):
    text = text_of(load("qwen2_5_vl"), [RULE, Q, Q, RULE], add_generation_prompt=False)
    assert text == "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in [RULE, Q, Q, RULE])


@pytest.mark.parametrize("name", ALL_NAMES)
def test_every_family_sees_every_message_in_order(load, name):
    processor = load(name)
    messages = [user(image(CAT), "One"), say("user", "Two"), say("assistant", "Three")]
    messages += [say("system", "Four"), say("user", "Five"), say("assistant", "Six")]
    inputs = processor(messages, add_generation_prompt=False, return_turns=True)
    text = processor.tokenizer.decode(inputs.input_ids.tolist())
    positions = [text.index(word) for word in ("One", "Two", "Three", "Four", "Five", "Six")]
    assert positions == sorted(positions)
    first, second = decoded(processor, inputs, "assistant")
    assert "Three" in first and "Four" not in first
    assert "Six" in second and "Five" not in second


def test_every_part_of_a_system_message_is_seen(load):
    parts = [{"type": "text", "text": text} for text in ("Be brief. ", "Use French.")]
    first_only = "{% for m in messages %}[{{ m.content[0].text }}]{% endfor %}"
    assert text_of(load(chat_template=first_only), [say("system", parts), Q]) == "[Be brief. Use French.][Q]"
