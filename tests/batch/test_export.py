"""An export harms no other file, and holds every kept value as it was."""

import json
from datetime import UTC, time
from decimal import Decimal
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mmproc.batch import read_results
from mmproc.batch.output.export import check_export, export_results
from mmproc.batch.output.ledger import Ledger
from mmproc.batch.output.records import ANSWER_KIND, SHARD_KIND, Stamp
from mmproc.batch.rows.row import Row
from mmproc.batch.rows.row_options import RowOptions
from mmproc.batch.rows.sources import RowSource
from mmproc.errors import OptionError
from tests.batch.helpers import read_output, run
from tests.batch.test_results import finish


def keep(folder, *columns):
    """The output of a job over one file for each array, which is kept as `cell`."""
    (folder / "in").mkdir()
    for number, column in enumerate(columns):
        table = pa.table({"image": ["a.png"] * len(column), "cell": column})
        with pa.ipc.new_file(folder / "in" / f"{number}.arrow", table.schema) as writer:
            writer.write_table(table)
    return finish(folder / "in", folder / "out.jsonl", prompt="?", keep="cell")


def exported(out):
    for name in ("t.csv", "t.jsonl", "t.parquet"):
        export_results(out, out.with_name(name))
    return pq.read_table(out.with_name("t.parquet"))["cell"]


BEYOND_PYTHON = [
    pa.array([1_700_000_000_123_456_789, -1, 0], pa.timestamp("ns")),
    pa.array([-3 * 10**18 + 1, 1_698_539_400 * 10**9 + 1], pa.timestamp("ns", "Europe/Amsterdam")),
    pa.array([-3 * 10**15, 2**62, -(2**62), None], pa.timestamp("us", "America/St_Johns")),
    pa.array([2**31 - 1, -800_000, 0], pa.date32()),
    pa.array([86_399_999_999_999, 1000, 1], pa.time64("ns")),
    pa.array([2**62 + 1, -(2**62) - 1, 1_234_567_891, 1], pa.duration("ns")),
    pa.array([2**62 + 1, 2**54 + 1], pa.duration("us")),
    pa.array([[{"at": 1}], None], pa.list_(pa.struct({"at": pa.time64("ns")}))),
    pa.array([[("a", 2**62)]], pa.map_(pa.string(), pa.timestamp("ms"))),
]


@pytest.mark.parametrize("column", BEYOND_PYTHON, ids=lambda column: str(column.type))
def test_times_that_python_cannot_hold_are_kept_exactly(tmp_path, column):
    assert exported(keep(tmp_path, column)).combine_chunks().equals(column)


def test_nanoseconds_are_written_alike_without_pandas(tmp_path):
    table = pa.table({str(n): column[:1] for n, column in enumerate(BEYOND_PYTHON)})
    pq.write_table(table.append_column("image", [["a.png"]]), tmp_path / "in.parquet")
    options = {"prompt": "?", "keep": table.column_names}
    program = f"""
import sys
class NoPandas:
    def find_spec(name, *_):
        if name == "pandas":
            raise ImportError(name)
sys.meta_path.insert(0, NoPandas)
from mmproc.batch.cells import unrounded
from tests.batch.helpers import json, read
[row] = read({str(tmp_path / "in.parquet")!r}, **{options})
sys.exit(print(json.dumps(unrounded(row.carried["kept"]))))
"""
    with_pandas = read_output(finish(tmp_path / "in.parquet", tmp_path / "out", **options))["1"]["kept"]
    assert json.loads(run(before=program).stdout) == with_pandas


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (["abcd"], [b"\xff"], ["abcd", "/w=="]),
        ([["abcd"]], [[b"\xff"]], ['["abcd"]', '["/w=="]']),
        ([2**60 + 1], [0.5], [str(2**60 + 1), "0.5"]),
        ([{"n": 2**60 + 1}], [{"n": 0.5}], [f'{{"n": {2**60 + 1}}}', '{"n": 0.5}']),
        ([3], [0.5], [3.0, 0.5]),
        (pa.array([2**64 - 1], pa.uint64()), [-1], [str(2**64 - 1), "-1"]),
        ([Decimal("0.12345678901234567890")], [0.5], ["0.12345678901234567890", "0.5"]),
        (
            pa.array([2**34], pa.timestamp("s")),
            pa.array([0], pa.timestamp("ns")),
            ["2514-05-30T01:53:04", "1970-01-01T00:00:00"],
        ),
        (pa.array([(1, 2, 3)], pa.month_day_nano_interval()), [None], ["[1, 2, 3]", None]),
    ],
)
@pytest.mark.parametrize("batch_rows", [1, 2])
def test_cells_of_two_types_keep_their_values(tmp_path, monkeypatch, first, second, expected, batch_rows):
    monkeypatch.setattr("mmproc.batch.output.results._BATCH_ROWS", batch_rows)
    assert exported(keep(tmp_path, first, second)).to_pylist() == expected


def test_a_null_among_vectors_is_exported(tmp_path):
    cells = exported(keep(tmp_path, pa.array([[1, 2], None], pa.list_(pa.int8(), 2)))).to_pylist()
    assert cells in ([[1, 2], None], ["[1, 2]", None])  # text, where Arrow cannot read back such a column


def test_cells_from_python_keep_their_values(tmp_path):
    moment = pd.Timestamp("2024-01-02 03:04:05.000000006")
    rows = [
        {"prompt": "?", "moment": moment, "clock": time(3, tzinfo=UTC), "nested": [True]},
        {"prompt": "?", "nested": [1.5, True]},
    ]
    results = read_results(finish(rows, tmp_path / "out", keep="moment,clock,nested"))
    assert results.select(["moment", "clock", "nested"]).to_pydict() == {
        "moment": [moment, None],
        "clock": ["03:00:00+00:00", None],
        "nested": ["[true]", "[1.5, true]"],
    }


@pytest.mark.parametrize("kind", [ANSWER_KIND, SHARD_KIND])
def test_no_jobs_output_is_replaced(tmp_path, kind):
    ours, theirs = finish([{"prompt": "?"}], tmp_path / "ours.jsonl"), tmp_path / "theirs.jsonl"
    (tmp_path / "link.csv").symlink_to(theirs)

    def assert_spared():
        before = theirs.read_bytes()
        for table in (theirs, tmp_path / "link.csv"):
            with pytest.raises(OptionError, match="job"):
                check_export(table, ours, RowSource(list, RowOptions(), Path()))
            with pytest.raises(OptionError, match="job"):
                export_results(ours, table)
        assert theirs.read_bytes() == before

    with Ledger(theirs, Stamp(kind, "aa", "bb"), retry_failed=False) as ledger:
        ledger.begin()
        assert_spared()  # still empty
        ledger.append(Row("a", 1, "01"), {})
    line = theirs.read_text()
    for content in (line, "\n" + line[:30], json.dumps(json.loads(line), sort_keys=True)):
        theirs.write_text(content)
        assert_spared()


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl", "t.parquet"])
def test_an_earlier_export_is_replaced_with_its_mode(tmp_path, name):
    out, table = finish([{"prompt": "?"}], tmp_path / "out"), tmp_path / name
    export_results(out, table)
    before = table.read_bytes()
    table.chmod(0o640)

    finish([{"prompt": "?"}] * 2, out)
    export_results(out, check_export(table, out, RowSource(list, RowOptions(), Path())))

    assert table.read_bytes() != before
    assert table.stat().st_mode & 0o777 == 0o640
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", name]
