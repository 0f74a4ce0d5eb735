"""Each family's tool calls: as its template writes them, as a stream, and as its grammar allows them."""

import json
import random
from functools import cache

import jsonschema
import numpy as np
import pytest

from mmproc import EncodingRegistry, GenerationConfig, MultiModalProcessor
from mmproc.generation.decoding.grammar import Grammars
from mmproc.generation.parsers import AnswerReader
from mmproc.protocols.config.settings import RequestSettings
from mmproc.protocols.formats.calls import ToolCallParser
from mmproc.protocols.formats.functions import ToolCall, functions_of
from mmproc.registry import family_name
from tests.support.checkpoints import ALL_NAMES

NAMES = ["qwen3_vl", "qwen3_5", "minicpmv4_6", "gemma4", "glm46v", "mistral3", "lfm2_vl", "llama4"]
SHORT = {"type": "string", "maxLength": 12}
SMALL = {"type": "integer", "minimum": -9, "maximum": 9}
POINT = {
    "type": "object",
    "properties": {"k": SHORT, "x": SMALL},
    "required": ["k"],
    "additionalProperties": False,
}
ZOOM = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "flag": {"type": "boolean"},
        "items": {"type": "array", "items": {"enum": [1, "x"]}, "maxItems": 3},
        "n": SMALL,
        "none": {"anyOf": [SMALL, {"type": "null"}]},
        "point": {"$ref": "#/$defs/point"},
        "text": SHORT,
        "unit": {"enum": ["c", "<think>"]},
    },
    "required": ["code", "text"],
    "$defs": {"point": POINT},
}
TOOLS = [
    {"type": "function", "function": {"name": "zoom", "description": "Zoom.", "parameters": ZOOM}},
    {"type": "function", "function": {"name": "snap", "description": "Snap.", "parameters": {}}},
]
FUNCTIONS = functions_of(TOOLS)
ARGUMENTS = {
    "code": "42",
    "flag": True,
    "items": [1, "x"],
    "n": -2,
    "none": None,
    "point": {"k": "v, w}", "x": 1},
    "text": "é \"b\" 'q'\nc",
}
CALLS = [ToolCall.of("zoom", ARGUMENTS), ToolCall.of("snap", {})]

load = cache(MultiModalProcessor.from_pretrained)


@pytest.fixture(
    params=[(name, source) for name in NAMES for source in ("checkpoint", "real_configs")], ids=str
)
def processor(request):
    name, source = request.param
    if source == "checkpoint" and name not in ALL_NAMES:
        pytest.skip(f"{name} has no tiny checkpoint")
    return load(request.getfixturevalue(source)(name))


def encoding_of(processor):
    return EncodingRegistry.get(family_name(processor.checkpoint))


def rendered(processor, calls):
    """What the template writes for an assistant's turn with these calls, from the first call on."""
    entries = [{"id": "abcdefghi", "type": "function", "function": vars(call)} for call in calls]
    messages = [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": "", "tool_calls": entries},
    ]
    ids = processor(messages, add_generation_prompt=False).input_ids.tolist()
    text = processor.tokenizer.decode(ids)
    return text[text.index(encoding_of(processor).tool_parser.start) :]


def read(pieces, calls, thoughts=None):
    """The content, the thought and the calls."""
    reader = AnswerReader(thoughts, calls, FUNCTIONS)
    parts = [part for piece in pieces for part in reader.feed(piece)] + reader.feed("", last=True)
    texts = [part for part in parts if not isinstance(part, ToolCall)]
    content, thought = ("".join(p.text for p in texts if p.kind == kind) for kind in ("content", "reasoning"))
    return content, thought, [part for part in parts if isinstance(part, ToolCall)]


def values(calls):
    return [(call.name, json.loads(call.arguments)) for call in calls]


def test_calls_that_the_template_writes_are_read_back(processor):
    parser, text = encoding_of(processor).tool_parser, rendered(processor, CALLS)
    content, _, calls = read([text], parser)
    assert values(calls) == values(CALLS)
    assert "zoom" not in content and "snap" not in content
    assert read(text, parser) == (content, "", calls)
    assert [call.name for call in parser.split(text)[0]] == ["zoom", "snap"]


def test_a_call_is_given_as_soon_as_it_ends_and_a_cut_one_stays_text(processor):
    parser, text = encoding_of(processor).tool_parser, rendered(processor, CALLS[:1])
    reader = AnswerReader(None, parser, FUNCTIONS)
    assert any(isinstance(part, ToolCall) for character in text for part in reader.feed(character))
    cut = "Well. " + text[: text.index("42")]
    assert read(cut, parser) == (cut, "", [])


def start_matcher(processor, tools=TOOLS, **options):
    config = GenerationConfig(tools=tools, eos_token_id=processor.eos_token_ids, **options)
    size = processor.tokenizer.backend.get_vocab_size()
    grammars = Grammars(processor.tokenizer, size, encoding_of(processor).tool_parser)
    return grammars.start(RequestSettings(config, processor.tokenizer, size, 1, 999))


def allowed_ids(matcher):
    return np.flatnonzero(np.unpackbits(matcher.allowed(), bitorder="little"))


def random_answer(processor, start, rng):
    matcher, ids = start.fork(), []
    while (token_id := int(rng.choice(allowed_ids(matcher)))) not in processor.eos_token_ids:
        matcher.push(token_id)
        ids.append(token_id)
    return processor.tokenizer.decode(ids)


def test_an_escaped_dollar_at_the_end_of_a_pattern_is_a_dollar_sign(processor):
    price = {"type": "string", "pattern": r"^a\$", "maxLength": 2}
    schema = {"type": "object", "properties": {"price": price}, "required": ["price"]}
    tools = [{"type": "function", "function": {"name": "pay", "parameters": schema}}]
    start = start_matcher(processor, tools, tool_choice="required", parallel_tool_calls=False)
    assert "a$" in random_answer(processor, start, np.random.default_rng(0))


def test_whatever_the_grammar_allows_is_a_valid_call(processor):
    start, rng = start_matcher(processor, tool_choice="required"), np.random.default_rng(0)
    seen = set()
    for _ in range(32):
        text = random_answer(processor, start, rng)
        content, _, calls = read([text], encoding_of(processor).tool_parser)
        assert calls and not content, text
        for name, arguments in values(calls):
            jsonschema.validate(arguments, FUNCTIONS[name].parameters)
            seen |= {name, *arguments}
    assert seen == {"zoom", "snap", *ZOOM["properties"]}


@pytest.mark.parametrize("options", [{"tool_choice": "required"}, {}], ids=str)
def test_the_grammar_allows_the_templates_call_and_no_second_one(processor, options):
    matcher = start_matcher(processor, parallel_tool_calls=False, **options)
    call = ToolCall.of(
        "zoom", {"code": "42", "flag": True, "items": [], "n": 2, "point": {"k": "v"}, "text": "a b"}
    )
    text = rendered(processor, [call])
    _, end = encoding_of(processor).tool_parser.read_at(text, 0, FUNCTIONS)
    assert (matcher.allowed() is None) == (not options)
    for token_id in processor.tokenizer.encode(text[:end]):
        matcher.push(token_id)
    assert set(allowed_ids(matcher)) == set(processor.eos_token_ids)


@pytest.mark.parametrize(
    ("family", "text", "thought"),
    [
        ("qwen3_5", "<think>\nHm.\n</think>\n\nYes", "Hm."),
        ("gemma4", "<|channel>thought\nHm.\n<channel|>Yes", "Hm."),
        ("gemma4", "<|channel>thought\n<channel|>Yes", ""),
        ("glm4v", "<think>Hm.</think><answer>Yes</answer>", "Hm."),
        ("mistral3", "[THINK]Hm.[/THINK]Yes", "Hm."),
    ],
)
def test_thoughts(family, text, thought):
    assert read(text, None, EncodingRegistry.get(family).reasoning_parser) == ("Yes", thought, [])


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("mistral3", '[TOOL_CALLS][{"name": "zoom", "arguments": {"text": "a\\"b"}, "id": "abcdefghi"}]'),
        ("mistral3", '[TOOL_CALLS]zoom[CALL_ID]abcdefghi[ARGS]{"text": "a\\"b"}'),
        ("lfm2_vl", "<|tool_call_start|>[zoom(text='a\"b')]<|tool_call_end|>"),
        ("lfm2_vl", '<|tool_call_start|>[zoom(text="a\\"b")]<|tool_call_end|>'),
    ],
)
def test_other_spellings(family, text):
    assert read(text, EncodingRegistry.get(family).tool_parser) == (
        "",
        "",
        [ToolCall.of("zoom", {"text": 'a"b'})],
    )


def test_json_that_names_no_tool_is_content():
    text = '{"name": "Ann", "parameters": {}} and {"name": "zoom"}'
    assert read(text, EncodingRegistry.get("llama4").tool_parser) == (text, "", [])


def test_a_stream_gives_the_same_however_it_is_cut():
    call = '<tool_call>{"name": "snap", "arguments": {"a": "</tool_call><think>"}}</tool_call>'
    words = ["<think>", "</think>", "<tool_call>", "</tool_call>", call, " ", "\n", "a", "<", "<t"]
    rng, thoughts = random.Random(0), EncodingRegistry.get("qwen3_vl").reasoning_parser
    for _ in range(500):
        text = "".join(rng.choices(words, k=rng.randrange(9)))
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(20)))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert read(pieces, ToolCallParser(), thoughts) == read([text], ToolCallParser(), thoughts), text
