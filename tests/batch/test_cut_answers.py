"""Which cut answers fail, with mmproc's engine: in a job and in `mmproc generate`."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from mmproc.batch import run_batch
from mmproc.cli.app import app
from tests.batch.helpers import SCHEMA, read_output, schema_format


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
