"""A job's output as a table: its order, its columns and their types."""

import csv
import json
import random
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mmproc.batch import read_results, run_batch
from mmproc.batch.output.export import export_results
from mmproc.batch.output.ledger import Ledger, resume
from mmproc.batch.output.records import ANSWER_KIND, Stamp
from mmproc.batch.rows.inputs import open_rows
from mmproc.batch.rows.row_options import RowOptions
from mmproc.errors import BatchError, OptionError
from mmproc.protocols.openai.responses import Failure
from tests.batch.helpers import SCHEMA, SHORT, read_output, schema_format, text_of, write_xlsx

STANDARD = ["custom_id", "text", "finish_reason", "prompt_tokens", "completion_tokens", "error_code", "error"]


def finish(rows, out, messages=None, choose=reversed, **options):
    """Write the lines of a job with no model: for the unfinished rows that `choose` picks, in its order."""
    ledger = Ledger(out, Stamp(ANSWER_KIND, "aa", "bb"), retry_failed=False)
    with open_rows(rows, RowOptions.from_keywords(options)) as source, resume(source, ledger) as remainder:
        ledger.begin()
        for row in choose(list(remainder.rows or ())):
            if isinstance(row.payload, Failure):
                ledger.append(row, {"response": None}, row.payload)
                continue
            message = messages[row.line - 1] if messages else {"content": "Yes."}
            body = {"choices": [{"message": message, "finish_reason": "stop"}], "usage": {}}
            ledger.append(row, {"response": {"body": body}})
    return out


@pytest.mark.parametrize("seed", range(12))
def test_rows_stay_in_input_order_however_they_are_added_and_finished(tmp_path, seed):
    dice, ids = random.Random(seed), []

    def some(rows):
        return dice.sample(rows, dice.randrange(len(rows) + 1))

    for run in range(6):
        for _ in range(dice.randrange(5)):
            ids.insert(dice.randrange(len(ids) + 1), str(dice.random()))
        rows = [{"id": name, "prompt": "?"} for name in ids]
        (tmp_path / "in").write_text(json.dumps(rows, indent=dice.choice([None, 1])))
        finish(
            dice.choice([tmp_path / "in", iter(rows)]), tmp_path / "out", choose=some if run < 5 else reversed
        )
        done = read_output(tmp_path / "out")
        assert read_results(tmp_path / "out")["custom_id"].to_pylist() == [
            name for name in ids if name in done
        ]


def test_kept_columns_come_back_with_their_own_types(tmp_path):
    cells = {
        "small": pa.scalar(3, pa.int8()),
        "huge": pa.scalar(2**64 - 1, pa.uint64()),
        "single": pa.scalar(0.1, pa.float32()),
        "endless": pa.scalar(float("inf")),
        "flag": pa.scalar(True),
        "price": pa.scalar(Decimal("1.50"), pa.decimal128(9, 2)),
        "day": pa.scalar(date(2024, 2, 29)),
        "moment": pa.scalar(pd.Timestamp("2024-01-02 03:04:05.000000006", tz="Europe/Paris")),
        "naive": pa.scalar(datetime(2024, 1, 2, 3), pa.timestamp("ms")),
        "clock": pa.scalar(time(3, 4, 5)),
        "span": pa.scalar(timedelta(days=2, microseconds=1)),
        "raw": pa.scalar(b"\xff\0"),
        "long": pa.scalar("é", pa.large_string()),
        "boxes": pa.scalar([{"at": [1, 2], "seen": datetime(2024, 1, 1, tzinfo=UTC)}]),
        "pairs": pa.scalar([("a", 1)], pa.map_(pa.string(), pa.int32())),
    }
    columns = {name: pa.array([cell, None], cell.type) for name, cell in cells.items()}
    columns |= {"label": pa.array(["cat", "dog"]).dictionary_encode(), "none": pa.nulls(2, pa.int16())}
    kept = pa.table(columns)
    table = kept.append_column("image", pa.array(["a.png", None]))

    results = read_results(finish(table, tmp_path / "out", prompt="?", keep=kept.column_names))
    assert results.column_names == STANDARD + kept.column_names
    assert results["error_code"].to_pylist() == [None, "media_unavailable"]
    assert results.select(kept.column_names).equals(kept)
    export_results(tmp_path / "out", tmp_path / "t.parquet")
    assert pq.read_table(tmp_path / "t.parquet").to_pylist() == results.to_pylist()


def test_a_column_with_no_one_type_is_text(tmp_path, monkeypatch):
    monkeypatch.setattr("mmproc.batch.output.results._BATCH_ROWS", 2)
    day = datetime(2024, 5, 1)
    grid = [
        ["image", "text", "when", "size", "odd"],
        *(["a.png", "x", day, 1, 1.5],) * 2,
        ["b.png", 2, None, 2.5, True],
    ]
    out = finish(write_xlsx(tmp_path / "t.xlsx", grid), tmp_path / "out", prompt="?", keep=grid[0][1:])
    assert read_results(out).drop_columns(STANDARD).to_pydict() == {
        "input_text": ["x", "x", "2"],
        "when": [day, day, None],
        "size": [1, 1, 2.5],
        "odd": ["1.5", "1.5", "true"],
    }


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([{"a": 1}, None, {"b": "x"}], [{"a": 1, "b": None}, None, {"a": None, "b": "x"}]),
        ([{"a": 1}, {"a": "x"}], ['{"a": 1}', '{"a": "x"}']),
        ([{}, {}], ["{}", "{}"]),
        ([2**70, 1], [str(2**70), "1"]),
        (["\udce9", "x"], ["\\udce9", "x"]),
    ],
)
def test_metadata_is_a_column(tmp_path, given, expected):
    out = finish([{"body": {"prompt": "?", "metadata": each}} for each in given], tmp_path / "out")
    export_results(out, tmp_path / "t.parquet")
    assert pq.read_table(tmp_path / "t.parquet")["metadata"].to_pylist() == expected


def test_parsed_answers_never_hide_another_column(tmp_path):
    messages = [{"content": "", "parsed": {"text": "x", "total": 2}}, {"content": "", "parsed": [1]}]
    results = read_results(finish([{"prompt": "?"}] * 2, tmp_path / "out", messages))
    found = results.drop_columns(STANDARD).to_pydict()
    assert found == {"parsed": [None, [1]], "parsed_text": ["x", None], "total": [2, None]}


def test_text_in_a_csv_is_never_a_formula(tmp_path):
    texts = ["=1+1", "+49 30", "- item", "@sum", " =x", "\t=x", "-1.5", 'a\n=b, "é"']
    table = pa.table({"image": ["a.png"] * 8, "=name": texts, "n": [-1] * 8})
    out = finish(table, tmp_path / "out", [{"content": text} for text in texts], prompt="?", keep="=name,n")
    export_results(out, tmp_path / "t.csv")
    with (tmp_path / "t.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    expected = [*(f"'{text}" for text in texts[:6]), *texts[6:]]
    assert [(row["text"], row["'=name"], row["n"]) for row in rows] == [
        (text, text, "-1") for text in expected
    ]


def test_an_unfinished_output_is_read_and_another_file_is_refused(tmp_path):
    out = finish([{"prompt": "?"}] * 2, tmp_path / "out")
    out.write_bytes(out.read_bytes()[:-9])
    assert read_results(out)["custom_id"].to_pylist() == ["2"]
    out.write_text('{"prompt": "?"}')
    with pytest.raises(BatchError, match="not from this kind of job"):
        read_results(out)


def test_a_job_exports_its_answers_and_retries_the_cut_ones(model, folder):
    rows = [
        {"id": "cut", "prompt": "What?", "image": folder / "0.png", "metadata": {"shop": "x"}},
        {
            "id": "json",
            "prompt": "What?",
            "image": None,
            "response_format": schema_format(SCHEMA),
            "max_tokens": 99,
        },
        {
            "id": "long",
            "prompt": "so " * 300,
            "overflow": "truncate",
            "stop": list("aeiou"),
            "max_tokens": 99,
        },
        {"id": "bad", "prompt": "What?", "image": "absent.png"},
    ]
    out, options = folder / "out.jsonl", {"max_model_len": 200, "allow_text_only": True}
    assert run_batch(model, rows, out, SHORT, **options).cut_short == 1
    before = read_output(out)
    resumed = run_batch(model, rows, out, SHORT, export=folder / "t.jsonl", **options)
    assert (resumed.resumed, resumed.cut_short, resumed.without_media) == (4, 1, 1)

    cut, parsed, long, bad = exported = [
        json.loads(line) for line in (folder / "t.jsonl").read_bytes().splitlines()
    ]
    assert exported == read_results(out).to_pylist()
    assert (cut["text"], cut["completion_tokens"], cut["metadata"]) == (
        text_of(before["cut"]),
        6,
        {"shop": "x"},
    )
    assert {name: parsed[name] for name in SCHEMA["required"]} == json.loads(parsed["text"])
    assert long["changes"] and (bad["text"], bad["error_code"]) == (None, "media_unavailable")

    summary = run_batch(model, rows, out, SHORT.update(max_new_tokens=9), retry_truncated=True, **options)
    after = read_output(out)
    assert summary.resumed == 3 and after | {"cut": None} == before | {"cut": None}
    assert read_results(out)["completion_tokens"][0].as_py() == 9


@pytest.mark.parametrize("name", ["t.xls", "absent/t.csv", "out.jsonl", "in.csv"])
def test_an_export_that_cannot_be_written_is_refused_before_the_job(model, tmp_path, name):
    (tmp_path / "in.csv").write_text("image\na.png\n")
    with pytest.raises(OptionError, match="export"):
        run_batch(model, tmp_path / "in.csv", tmp_path / "out.jsonl", prompt="?", export=tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == ["in.csv"]


@pytest.mark.parametrize("rows", ["", "*.csv", "**/*.csv"])
def test_an_export_that_the_next_run_would_read_is_refused(model, tmp_path, rows):
    (tmp_path / "in.csv").write_text("image\na.png\n")
    with pytest.raises(OptionError, match="would read that file as input"):
        run_batch(model, tmp_path / rows, tmp_path / "out.jsonl", prompt="?", export=tmp_path / "new.csv")
