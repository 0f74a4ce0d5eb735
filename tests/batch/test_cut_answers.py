"""Which cut and looping answers fail, with mmproc's engine: in a job and in `mmproc generate`."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest
from typer.testing import CliRunner

from mmproc import MultiModalProcessor
from mmproc.backends.engine import EngineBackend
from mmproc.batch import Summary, progress, run_batch
from mmproc.batch.answer import Answerer
from mmproc.batch.job_options import JobOptions
from mmproc.batch.prepare import Preparer
from mmproc.cli.app import app
from tests.batch.helpers import SCHEMA, read_output, schema_format, text_of
from tests.batch.scripted import run_scripted
from tests.support.waiting import wait_until


def test_only_prose_at_the_users_own_limit_may_be_cut(checkpoint, tmp_path):
    endless, as_json = {"ignore_eos": True}, {"response_format": schema_format(SCHEMA)}
    forced = {"tools": [{"type": "function", "function": {"name": "look"}}], "tool_choice": "required"}
    rows = {
        "own limit": {"max_tokens": 3, **endless},
        "own max_length": {"max_length": 90, **endless},
        "context": endless,
        "context before own limit": {"max_tokens": 5000, **endless},
        "json": {"max_tokens": 3, **as_json},
        "json at a stop": {"stop": ["asleep"], **as_json},
        "call": {"max_tokens": 3, **forced},
    }
    rows = [{"id": name, "prompt": "Why?", **row} for name, row in rows.items()]
    summary = run_batch(checkpoint("qwen3_vl"), rows, tmp_path / "out.jsonl", max_model_len=400, workers=1)

    records = read_output(tmp_path / "out.jsonl")
    assert {name for name, record in records.items() if not record["error"]} == {
        "own limit",
        "own max_length",
    }
    assert summary.errors == {"answer_cut": 5} and all(record["response"] for record in records.values()), (
        records["call"]
    )


@pytest.mark.parametrize(
    ("flags", "exit_code"), [([], 3), (["--max-tokens", "2"], 0), (["--max-tokens", "2", "--json-object"], 3)]
)
def test_generate_exits_3_where_a_row_would_fail(model, tmp_path, flags, exit_code):
    defaults = shutil.copytree(model, tmp_path / "model") / "generation_config.json"
    defaults.write_text(json.dumps({"max_new_tokens": 4}))
    done = CliRunner().invoke(
        app, ["generate", "-m", str(defaults.parent), "--device", "cpu", *flags, "Why?"]
    )
    assert done.exit_code == exit_code and "cut" in done.stderr, done.output


@pytest.mark.slow
def test_a_job_stops_a_loop_and_fails_its_row(model, tmp_path):
    tokenizer = MultiModalProcessor.from_pretrained(model).tokenizer
    word = max(range(len(tokenizer.backend.get_vocab(False))), key=lambda id: _length_as_word(tokenizer, id))
    rows = {"stopped": {}, "twice": {"n": 2}, "allowed": {"stop_loops": False, "max_tokens": 900}}
    rows = [{"id": name, "prompt": "Why?", "logit_bias": {word: 100}, **row} for name, row in rows.items()]
    assert run_batch(model, rows, tmp_path / "out.jsonl", workers=1).errors == {"answer_looped": 2}

    bodies = {name: line["response"]["body"] for name, line in read_output(tmp_path / "out.jsonl").items()}
    reasons = {name: [choice["finish_reason"] for choice in body["choices"]] for name, body in bodies.items()}
    assert reasons == {"stopped": ["repetition"], "twice": ["repetition"] * 2, "allowed": ["length"]}
    assert bodies["stopped"]["usage"]["completion_tokens"] < 850


def _length_as_word(tokenizer, token_id):
    text = tokenizer.decode([token_id])
    return len(text) if text.isascii() and text.strip().isalpha() else 0


def test_a_loop_that_the_back_end_let_run_fails_and_a_table_does_not(model, tmp_path):
    texts = ["The cat is asleep. " * 60 + "The end.", "| 0 | 0 | 0 | 0 |\n" * 100]
    run_scripted(model, [{"prompt": "Read."}] * 2, tmp_path / "out.jsonl", texts=texts)
    looped, table = read_output(tmp_path / "out.jsonl").values()
    assert looped["error"]["code"] == "answer_looped" and text_of(looped) == texts[0]
    assert table["error"] is None


def test_progress_moves_before_any_row_has_ended(model, capsys, monkeypatch):
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0.001)
    summary, preparer = Summary(), Preparer(model, JobOptions(workers=1), Path())
    with closing(EngineBackend(preparer.processor, {})) as backend, progress.Progress(shown=True) as shown:
        shown.enter("answering", summary, 5)
        answerer = Answerer(backend, summary)
        answerer.add("row", preparer({"prompt": "Why?", "logit_bias": {"70": 100}}))
        wait_until(lambda: "0/5 rows, 1 running" in capsys.readouterr().err)
        assert [*answerer.step(), *answerer.step()] == []
        wait_until(lambda: "0/5 rows, 1 running (2 tokens so far)" in capsys.readouterr().err)
