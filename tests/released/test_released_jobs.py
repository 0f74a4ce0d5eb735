"""Jobs that the release began are resumed, and its shards are read."""

import json

import pytest

from mmproc.batch import Shards
from tests.released import scenes


def assert_resumed(output, ids):
    """The stored lines are untouched, and the other rows follow them with answers."""
    before, after = (scenes.FIXTURES / output.name).read_bytes(), output.read_bytes()
    assert after.startswith(before)
    assert sorted(json.loads(line)["custom_id"] for line in after.splitlines()) == sorted(ids)
    added = [json.loads(line) for line in after.removeprefix(before).splitlines()]
    assert added
    assert all(row["error"] is None for row in added)


def test_a_job_on_a_file_resumes(root):
    summary = scenes.answer_file(root)

    assert (summary.rows, summary.resumed, summary.failed) == (6, 4, 1)
    assert_resumed(root / "from_file.jsonl", ["image", "video", "3", "corrupt", "both", "text"])


@pytest.mark.slow
def test_a_job_on_a_folder_resumes(root):
    finished = scenes.answer_folder(root)

    assert finished.returncode == 0, finished.stderr
    assert_resumed(root / "from_folder.jsonl", ["cat.png", "clip.mp4", "more/coffee.jpg"])


def test_shards_are_read(root):
    shards, expected = Shards(root / "shards"), scenes.stored("shard_inputs.json")

    assert shards.ids == ["image", "video", "3", "both", "text"]
    assert list(shards.errors) == ["corrupt"]
    assert shards.config(0).max_new_tokens == 2
    assert {name: scenes.describe(shards[shards.ids.index(name)]) for name in expected} == expected


def test_preprocessing_adds_to_the_shards(root):
    with (root / "rows.jsonl").open("a") as rows:
        rows.write('{"id": "new", "prompt": "Hi"}\n')

    summary = scenes.write_shards(root)

    assert (summary.rows, summary.resumed) == (7, 6)
    assert len(list(Shards(root / "shards"))) == 6
