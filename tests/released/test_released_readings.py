"""Rows that are now read otherwise than ae4778e read them, with the ids and digests that it gave."""

import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mmproc.batch import read_results
from mmproc.batch.output.ledger import Ledger
from mmproc.batch.output.records import ANSWER_KIND, Stamp
from mmproc.batch.rows.row import Row
from tests.batch.helpers import read, read_output, write_rows, write_xlsx
from tests.media.pdfs import greys
from tests.released import tables

OWN_SYSTEM = [{"role": "system", "content": "S"}, {"role": "user", "content": "Hi"}]


def unfinished(path, finished, **options):
    """The ids that are left of an input, beside an output with these digests by id."""
    arguments = path.with_name("out.jsonl"), Stamp(ANSWER_KIND, "a", "b"), False
    with Ledger(*arguments) as ledger:
        ledger.begin()
        for line, (row_id, digest) in enumerate(finished.items(), 1):
            ledger.append(Row(row_id, line, digest), {})
    with Ledger(*arguments) as ledger:
        return [row.id for row in ledger.pending(read(path, **options))]


def test_the_pages_of_a_row_whose_id_is_now_shown_otherwise(tmp_path):
    (tmp_path / "a.pdf").write_bytes(greys(2))
    book = openpyxl.load_workbook(path := write_xlsx(tmp_path / "t.xlsx", [["id", "image"], [5, "a.pdf"]]))
    book.active["A2"].number_format = '"P-"000'
    book.save(path)
    assert unfinished(path, {"5#page=1": "f4324163f51c81e0"}, prompt="Read.") == ["P-005#page=2"]


def test_a_row_with_no_value_does_not_shift_a_sheets_numbers(tmp_path):
    path = write_xlsx(tmp_path / "t.xlsx", [["image"], ["a.png"], ["=1+1"], ["b.png"]])
    finished = {"1": "d36d9c8a100cff20", "2": "48bf3f1a5e34235c"}
    assert unfinished(path, finished, prompt="Read.") == ["line-3"]


def test_a_prompt_of_messages_with_a_system_message_of_its_own(tmp_path):
    path = write_rows(tmp_path / "t.jsonl", [{"prompt": OWN_SYSTEM}, {"prompt": json.dumps(OWN_SYSTEM)}])
    assert not unfinished(path, {"1": "73f54f6ad74204fd", "2": "4c69ae6eb49bb565"}, system="Y")
    (tmp_path / "out.jsonl").unlink()
    pq.write_table(pa.Table.from_pylist([{"prompt": OWN_SYSTEM}]), path := tmp_path / "t.parquet")
    assert not unfinished(path, {"1": "4c69ae6eb49bb565"}, system="Y")


def test_a_cell_whose_tag_is_now_text(tmp_path):
    (path := tmp_path / "t.csv").write_text("image,x\na.png,see <image>\n")
    assert not unfinished(path, {"1": "58ef258f9301f4fb"}, prompt_template="Is {x}?")


def test_a_job_that_kept_class_labels_as_numbers_goes_on_so(root):
    tables.answer(root, "labelled")
    kept = read_results(root / tables.FOLDER / "labelled_answers.jsonl")["label"]
    assert kept.to_pylist() == pq.read_table(root / tables.FOLDER / "labelled.parquet")["label"].to_pylist()


@pytest.mark.parametrize("name", ["plain", "kept"])
def test_an_old_cut_answer_runs_again(root, name):
    output = root / tables.FOLDER / f"{name}_answers.jsonl"
    before = read_output(output)

    summary = tables.answer(root, name, retry_truncated=True, allow_text_only=True)

    after = read_output(output)
    assert (summary.resumed, summary.failed, summary.rows) == (0, 0, len(after))
    assert all("provenance" in line for line in after.values()) and len(after) > len(before)
