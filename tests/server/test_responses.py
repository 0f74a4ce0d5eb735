"""The Responses API, through the openai client, against the chat route."""

import base64
import io
import json
import re

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from PIL import Image
from pydantic import BaseModel, TypeAdapter

from mmproc.protocols.openai.responses_api import parse_responses_request
from tests.server.servers import BY, CAT, CAT_URL

ZOOM = {"type": "function", "name": "zoom", "parameters": BY, "strict": True}
QUESTION = {"type": "input_text", "text": "What is this?"}


def create(server, given="Hi", **body):
    return server.client.responses.create(model=server.model, input=given, temperature=0, **body)


def test_instructions_an_image_and_a_file_get_the_chat_routes_answer(server):
    Image.open(CAT).save(pdf := io.BytesIO(), "PDF")
    file = {"filename": "a.pdf", "file_data": "data:application/pdf;base64,"}
    file["file_data"] += base64.b64encode(pdf.getvalue()).decode()
    parts = [{"type": "input_image", "image_url": CAT_URL, "detail": "auto"}, {"type": "input_file", **file}]
    given = [{"role": "user", "content": [*parts, QUESTION]}]
    response = create(server, given, instructions="Be brief.", max_output_tokens=8)

    parts = [{"type": "image_url", "image_url": {"url": CAT_URL}}, {"type": "file", "file": file}]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [*parts, "What is this?"]},
    ]
    chat = server.create(messages, max_tokens=8, temperature=0)
    Response.model_validate(response.to_dict())
    assert response.output_text == chat.choices[0].message.content != ""
    assert (response.usage.input_tokens, response.usage.output_tokens) == (chat.usage.prompt_tokens, 8)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")


THINKING = {
    "input": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "<think>"}],
    "extra_body": {"continue_final_message": True, "reasoning_max_tokens": 4, "ignore_eos": True},
    "max_output_tokens": 12,
}


@pytest.mark.parametrize(
    ("body", "types"),
    [
        ({"max_output_tokens": 6, "include": ["message.output_text.logprobs"]}, ["message"]),
        ({"tools": [ZOOM], "tool_choice": {"type": "function", "name": "zoom"}}, ["function_call"]),
        (THINKING, ["reasoning", "message"]),
    ],
)
def test_a_streams_events_are_openais_and_add_up_to_the_whole_answer(server, body, types):
    body = {"model": server.model, "input": "Hi", "temperature": 0, **body}
    whole = server.client.responses.create(**body)
    events = list(server.client.responses.create(**body, stream=True))
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict())
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [item.type for item in whole.output] == types
    assert whole.usage.output_tokens_details.reasoning_tokens == (4 if "reasoning" in types else 0)
    assert [event.item for event in events if event.type.endswith("item.done")] == events[-1].response.output
    for index, item in enumerate(whole.output):
        deltas = [each for each in events if each.type.endswith(".delta") and each.output_index == index]
        text = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(each.delta for each in deltas) == text != ""
    if "include" in body:
        assert len([token for each in deltas for token in each.logprobs]) == len(item.content[0].logprobs) > 0


def test_the_clients_helper_parses_a_streamed_schema(server):
    class Verdict(BaseModel):
        ok: bool

    with server.client.responses.stream(model=server.model, input="Hi", text_format=Verdict) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Verdict)


def test_a_responses_output_can_be_sent_back_with_a_tools_result(server):
    first = create(server, tools=[ZOOM], tool_choice="required", parallel_tool_calls=False)
    (call,) = first.output
    assert json.loads(call.arguments)["by"] in (2, 3)
    thought = {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Hm."}]}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "done"}
    given = [{"role": "user", "content": "Hi"}, thought, call.to_dict(), result]
    function = {"name": "zoom", "arguments": call.arguments}
    calls = [{"id": call.call_id, "type": "function", "function": function}]
    assert parse_responses_request({"input": given}).messages[1:] == [
        {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": call.call_id, "content": "done"},
    ]
    second = create(server, given, tools=[ZOOM], max_output_tokens=2)
    third = create(server, [*given, *second.output, given[0]], tools=[ZOOM], max_output_tokens=2)
    assert first.usage.input_tokens < second.usage.input_tokens < third.usage.input_tokens


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id.*stores nothing"),
        ({"given": [{"type": "item_reference", "id": "a"}]}, r"input\[0\].*item_reference"),
        ({"given": [{"role": "user", "content": [{"type": "input_image", "file_id": "a"}]}]}, "file_id"),
        ({"extra_body": {"structured_outputs": {"grammar": "a"}}}, "grammar"),
        ({"extra_body": {"guided_choice": []}}, "choice"),
        ({"extra_body": {"guided_regex": "("}}, "cannot be enforced"),
        ({"background": True}, "background"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"reasoning": {"efort": "low"}}, "efort"),
        ({"extra_body": {"n": 2}}, "one answer"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(server, body, words):
    with pytest.raises(openai.BadRequestError, match=words):
        create(server, **body)


CHOICES = ["a/b (c)", "1+1 = 2?\n", "$5\\$"]


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_choice": CHOICES}, "|".join(map(re.escape, CHOICES))),
        *[({"structured_outputs": {"choice": [each]}}, re.escape(each)) for each in CHOICES],
        ({"structured_outputs": {"regex": r"^\d{2}/[a-c]$"}}, r"\d{2}/[a-c]"),
        ({"structured_outputs": {"json": json.dumps({"enum": [2, 3]})}}, "2|3"),
    ],
)
def test_vllms_structured_outputs_hold_on_both_routes(server, fields, pattern):
    assert re.fullmatch(pattern, create(server, extra_body=fields).output_text)
    assert re.fullmatch(pattern, server.create(extra_body=fields).choices[0].message.content)
