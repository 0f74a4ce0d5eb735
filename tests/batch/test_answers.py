"""What a job writes for good rows and for bad ones."""

import json
import sqlite3
import threading

import jsonschema
import pytest
from openai.types import BatchError as OpenAIBatchError
from openai.types.chat import ChatCompletion
from PIL import Image

from mmproc import Engine, GenerationConfig, MultiModalProcessor
from mmproc.batch import dry_run, run_batch
from mmproc.batch.rows.requests import parse_row
from mmproc.errors import BatchError, DeviceError, OptionError
from mmproc.protocols.openai.responses import chat_completion
from mmproc.protocols.results import Completion, GenerationResult, ToolCall
from tests.batch.helpers import (
    SCHEMA,
    SHORT,
    Crash,
    Hang,
    chat,
    line_count,
    read_output,
    schema_format,
    text_of,
    write_rows,
)


def openai_row(name, **body):
    parts = [{"type": "image_url", "image_url": {"url": "0.png"}}, {"type": "text", "text": "What?"}]
    body = {"model": "any", "messages": [{"role": "user", "content": parts}], **body}
    return {"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": body}


def test_answers_are_the_engines_and_fit_openais_types(model, folder):
    rows = [
        openai_row("defaults", user="someone", stream=False),
        openai_row("own", max_tokens=3.0, logprobs=True, top_logprobs=2),
        openai_row("sampled", n=2, temperature=1.5, seed=4),
        openai_row("schema", max_tokens=200, response_format=schema_format(SCHEMA)),
        {"prompt": "What?", "image": "1.png"},
        {"messages": chat("Only text")},
        {"prompt": "What?", "video": "clip.mp4", "mm_processor_kwargs": {"num_frames": 2}},
    ]
    summary = run_batch(model, write_rows(folder / "in.jsonl", rows), folder / "out.jsonl", SHORT, workers=2)
    records = read_output(folder / "out.jsonl")
    fields = {"id", "custom_id", "response", "provenance", "error"}
    assert all(set(record) == fields for record in records.values())
    assert {(r["error"], r["response"]["status_code"]) for r in records.values()} == {(None, 200)}
    bodies = {
        n: ChatCompletion.model_validate(r["response"]["body"], strict=True) for n, r in records.items()
    }

    first = chat("What?", folder / "0.png")
    clip = {"type": "video", "video": folder / "clip.mp4", "num_frames": 2}
    asked = {
        "defaults": (first, SHORT),
        "own": (first, SHORT.update(max_new_tokens=3)),
        "sampled": (first, SHORT.update(do_sample=True, temperature=1.5, seed=4, num_return_sequences=2)),
        "5": (chat("What?", folder / "1.png"), SHORT),
        "6": (chat("Only text"), SHORT),
        "7": ([{"role": "user", "content": [clip, {"type": "text", "text": "What?"}]}], SHORT),
    }
    engine = Engine.from_pretrained(model)
    for name, (messages, config) in asked.items():
        [result] = engine.generate([messages], config)
        assert [c.message.content for c in bodies[name].choices] == [o.content for o in result.outputs], name
        assert bodies[name].usage.total_tokens == result.usage.total_tokens
    assert text_of(records["defaults"]) != text_of(records["5"])
    assert [len(token.top_logprobs) for token in bodies["own"].choices[0].logprobs.content] == [2, 2, 2]
    jsonschema.validate(json.loads(text_of(records["schema"])), SCHEMA)
    assert (summary.succeeded, summary.failed) == (7, 0)
    assert (
        summary.cut_short
        == sum(any(c.finish_reason == "length" for c in b.choices) for b in bodies.values())
        > 0
    )
    assert summary.completion_tokens == sum(body.usage.completion_tokens for body in bodies.values())


def test_tool_calls_fit_openais_types():
    output = Completion("", [1], "stop", reasoning="Hm.", tool_calls=(ToolCall("zoom", '{"x": 1}'),))
    body = chat_completion(GenerationResult("", [1], "stop", request_id=0, outputs=(output,)), "m")
    [choice] = ChatCompletion.model_validate(body, strict=True).choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert choice.message.tool_calls[0].function.arguments == '{"x": 1}'


BAD = [
    ('{"custom_id": "torn", "body": {', "invalid_json", "not valid JSON"),
    ("[1, 2]", "invalid_request", "must be a JSON object"),
    ({"prompt": "x", "image": "absent.png"}, "media_unavailable", "absent.png"),
    ({"prompt": "x", "image": "in.jsonl"}, "media_undecodable", "in.jsonl"),
    ({"prompt": "x y " * 4000}, "context_length_exceeded", "4"),
    ({"prompt": "x", "image": ["0.png"] * 3}, "limit_exceeded", "got 3, limit is 2"),
    ({"custom_id": "good", "prompt": "again"}, "duplicate_id", "already on line 1"),
    ({"custom_id": ["a"], "prompt": "x"}, "invalid_request", "custom_id must be"),
    ({"prompt": "x", "imgae": "0.png"}, "invalid_request", "did you mean 'image'"),
    ({"prompt": "x", "messages": chat("x")}, "invalid_request", "not both"),
    ({"image": "0.png"}, "invalid_request", "needs 'messages' or a 'prompt'"),
    ({"prompt": "x", "\ud800": 1}, "invalid_request", "not supported"),
    (openai_row("audio", audio={"voice": "x"}), "invalid_request", "'audio' is not supported"),
    (openai_row("stream", stream=True), "invalid_request", "stream=True"),
    (openai_row("forced", tool_choice="required"), "invalid_request", "tool_choice"),
    (openai_row("cold", temperature=-1), "invalid_request", "temperature"),
    (openai_row("schema", response_format=schema_format({"type": "cat"})), "invalid_request", "cat"),
    (openai_row("url") | {"url": "/v1/embeddings"}, "invalid_request", "/v1/embeddings"),
]


def test_a_bad_row_gets_its_cause_and_line_and_a_dry_run_foresees_it(model, folder):
    rows = [openai_row("good"), *(row for row, _, _ in BAD), {"custom_id": "last", "prompt": "Still there?"}]
    path, limit = write_rows(folder / "in.jsonl", rows), {"limit_mm_per_prompt": {"image": 2}}
    summary = run_batch(model, path, folder / "out.jsonl", SHORT, **limit)

    records = read_output(folder / "out.jsonl")
    failed = {name: record for name, record in records.items() if record["error"]}
    assert records.keys() - failed.keys() == {"good", "last"}
    errors = {
        r["error"]["line"]: OpenAIBatchError.model_validate(r["error"], strict=True) for r in failed.values()
    }
    for line, (_, code, words) in enumerate(BAD, 2):
        assert errors[line].code == code, errors[line]
        assert errors[line].message.startswith(f"line {line}: ") and words in errors[line].message
    assert all(record["response"] is None for record in failed.values())
    assert (summary.failed, summary.errors["invalid_json"]) == (len(BAD), 1)

    foreseen = dry_run(model, path, **limit)
    assert foreseen.failures == {name: record["error"]["message"] for name, record in failed.items()}
    assert (foreseen.prompt_tokens, foreseen.errors) == (summary.prompt_tokens, summary.errors)


@pytest.mark.slow
def test_a_row_that_crashes_or_hangs_its_worker_costs_only_itself(model, folder):
    good = {"prompt": "What?", "image": folder / "0.png"}
    run_batch(model, [good, good | {"image": Crash("a")}, good], folder / "crash.jsonl", SHORT, workers=1)
    records = read_output(folder / "crash.jsonl")
    assert records["2"]["error"]["code"] == "worker_crashed" and "70" in records["2"]["error"]["message"]
    assert text_of(records["1"]) == text_of(records["3"])

    summary = dry_run(model, [good | {"image": Hang("a")}, {"prompt": "Hi"}], workers=1, row_timeout=5)
    assert (summary.succeeded, summary.errors) == (1, {"timeout": 1})


def test_any_iterable_works_even_one_that_is_tied_to_its_thread_and_reuses_its_row(model, folder):
    def rows():
        row = {"prompt": "What?"}
        for (number,) in sqlite3.connect(":memory:").execute("values (0), (1), (2)"):
            with Image.open(folder / f"{number}.png") as row["image"]:
                yield row

    run_batch(model, rows(), folder / "objects.jsonl", SHORT)
    run_batch(model, folder, folder / "files.jsonl", SHORT, prompt="What?")
    objects, files = read_output(folder / "objects.jsonl"), read_output(folder / "files.jsonl")
    assert [text_of(objects[n]) for n in "123"] == [text_of(files[f"{n}.png"]) for n in "012"]
    assert len({text_of(record) for record in files.values()}) == 4
    assert run_batch(model, rows(), folder / "objects.jsonl", SHORT).resumed == 3


def test_prompt_options_reach_the_processor_and_rows_override_them(checkpoint):
    model = checkpoint("ernie4_5_vl")
    processor = MultiModalProcessor.from_pretrained(model)
    rows = [
        {"prompt": "Hi"},
        {"prompt": "Hi", "system": "Be brief.", "chat_template_kwargs": {"enable_thinking": True}},
    ]
    expected = processor.count_tokens(chat("Hi"), chat_template_kwargs={"enable_thinking": False})
    expected += processor.count_tokens([{"role": "system", "content": "Be brief."}, *chat("Hi")])
    assert dry_run(model, rows, chat_template_kwargs={"enable_thinking": False}).prompt_tokens == expected

    long = [{"prompt": "word " * 99}, {"prompt": "word " * 99, "overflow": "error"}]
    summary = dry_run(model, long, max_model_len=50, overflow="truncate")
    assert (summary.prompt_tokens, list(summary.failures)) == (43, ["2"])  # an eighth is for the answer
    assert dry_run(model, long, max_model_len=50, overflow="truncate", config=SHORT).prompt_tokens == 50 - 6


def test_a_list_is_several_images_or_videos_but_under_video_it_is_frames():
    row = {"prompt": "", "image": ["a", "b"], "video": ["c", "d"], "videos": ["e"]}
    [turn] = parse_row(row).messages
    assert [part[part["type"]] for part in turn["content"]] == ["a", "b", ["c", "d"], "e"]


def test_max_model_len_bounds_the_answer_too(model, tmp_path):
    run_batch(
        model, [{"prompt": "Hi"}], tmp_path / "out", GenerationConfig(ignore_eos=True), max_model_len=40
    )
    assert read_output(tmp_path / "out")["1"]["response"]["body"]["usage"]["total_tokens"] == 40


@pytest.mark.parametrize(
    "options", [{"workers": 0}, {"row_timeout": "soon"}, {"overflow": "cut"}, {"config": {}}, {"worker": 2}]
)
def test_a_bad_option_is_refused_before_any_output(model, tmp_path, options):
    with pytest.raises(OptionError, match=next(iter(options))):
        run_batch(model, [{"prompt": "Hi"}], tmp_path / "out.jsonl", **options)
    assert not (tmp_path / "out.jsonl").exists()


def test_a_bad_schema_for_the_whole_job_is_refused_once(model, tmp_path):
    config = GenerationConfig(response_format=schema_format({"type": "cat"}))
    with pytest.raises(OptionError, match="schema"):
        run_batch(model, [{"prompt": "Hi"}], tmp_path / "out.jsonl", config)


def test_a_dead_device_aborts_the_job_and_leaves_its_rows_unwritten(model, tmp_path, monkeypatch):
    import torch

    rows, out = [{"prompt": f"Question {n}?"} for n in range(12)], tmp_path / "out.jsonl"
    linear = torch.nn.functional.linear

    def dying(*arguments):
        if line_count(out):
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return linear(*arguments)

    with monkeypatch.context() as patch, pytest.raises(DeviceError):
        patch.setattr(torch.nn.functional, "linear", dying)
        run_batch(model, rows, out, SHORT, engine_options={"max_num_seqs": 2, "accelerate": False})
    assert 0 < line_count(out) < 12
    assert run_batch(model, rows, out, SHORT).succeeded == 12


def test_an_input_that_is_rewritten_after_its_last_row_was_read_fails_the_job(model, folder, gate):
    path = write_rows(folder / "in.jsonl", [{"prompt": "What?", "image": gate.url}])

    def rewrite():
        gate.reached.wait()
        write_rows(path, [{"prompt": "Another"}])
        gate.open.set()

    threading.Thread(target=rewrite, daemon=True).start()
    with pytest.raises(BatchError, match="changed while the job was running"):
        run_batch(model, path, folder / "out.jsonl", SHORT)


def test_piped_progress_names_its_phase_and_repeats_no_line(model, folder, capfd, monkeypatch):
    monkeypatch.setattr("mmproc.batch.progress._LINE_SECONDS", 0.01)
    summary = dry_run(model, [{"prompt": "Hi", "image": None}], progress=True, allow_text_only=True)
    lines = [line.partition(",")[0] for line in capfd.readouterr().err.splitlines()]
    assert lines == ["reading the input", "checking: 0/1 rows", "checking: 1/1 rows"]
    assert "1 of the rows have no media" in str(summary)


def test_a_row_with_functions_is_answered_with_a_function_call(checkpoint, tmp_path):
    parameters = {"type": "object", "properties": {}, "additionalProperties": False}
    row = {
        "prompt": "Go.",
        "functions": [{"name": "snap", "parameters": parameters}],
        "function_call": {"name": "snap"},
    }
    run_batch(checkpoint("qwen3_vl"), [row | {"max_tokens": 99}], tmp_path / "out")
    [choice] = read_output(tmp_path / "out")["1"]["response"]["body"]["choices"]
    assert (choice["finish_reason"], choice["message"]["function_call"]["name"]) == ("function_call", "snap")
    assert "tool_calls" not in choice["message"]
