"""Jobs on tables and documents that ae4778e began are resumed, and its version 2 shards are read."""

import json

import pyarrow.parquet as pq
import pytest
from safetensors import safe_open

from mmproc.batch import Shards
from tests.batch.helpers import read_output
from tests.released import tables

pytestmark = pytest.mark.filterwarnings("ignore::mmproc.errors.NotNativeWarning")

UNFINISHED = {
    "kept": {"last", "report#page=3"},
    "plain": {"last", "pdf#page=2", "pdf#page=3"},  # the release read only the first page of an image
    "zipped": {"last.png"},
}


@pytest.mark.parametrize("name", tables.JOBS)
def test_a_job_resumes_even_if_its_rows_are_now_read_better(root, name):
    output = root / tables.FOLDER / f"{name}_answers.jsonl"
    before, finished = output.read_bytes(), read_output(output)

    summary = tables.answer(root, name)

    assert (summary.resumed, summary.failed) == (len(finished), 0)
    assert output.read_bytes().startswith(before)
    assert read_output(output).keys() - finished.keys() == UNFINISHED.get(name, {"last"})
    assert tables.answer(root, name).resumed == summary.rows


def test_old_and_new_lines_export_the_same_kept_cells(root):
    tables.answer(root, "kept", export=root / "results.parquet")

    results = pq.read_table(root / "results.parquet")
    given = pq.read_table(root / tables.FOLDER / "kept.parquet").drop_columns(["id", "image"])
    assert results["custom_id"].to_pylist() == ["cat", *(f"report#page={n}" for n in (1, 2, 3)), "last"]
    assert results.select(given.column_names).equals(given.take([0, 1, 1, 1, 2]))


@pytest.mark.parametrize("family", tables.SHARD_FAMILIES)
def test_version_2_shards_are_read_and_added_to(root, family):
    folder = root / tables.FOLDER / "shards" / family
    expected = json.loads((root / tables.FOLDER / "shard_inputs.json").read_bytes())[family]
    with safe_open(folder / "shard-000000.safetensors", "np") as shard:
        assert shard.metadata()["version"] == "2"

    summary = tables.write_shards(root, family, {"id": "new", "prompt": "Hi"})

    shards = Shards(folder)
    assert (summary.resumed, shards.ids) == (1, ["cat", "new"])
    assert tables.describe(shards[0]) == expected
