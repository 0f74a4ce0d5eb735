"""The guides' commands run, and with real weights they give what the guides show."""

import csv
import re
import shlex
from pathlib import Path

import av
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from mmproc.cli.app import app
from tests.support.media import SAMPLES

ROOT = SAMPLES.parents[1]


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Runs a guide's commands in an empty folder, each with more flags, and returns what they printed."""
    (tmp_path / "samples").symlink_to(ROOT / "samples")
    monkeypatch.chdir(tmp_path)

    def run(guide, *flags):
        text, printed = (ROOT / "docs" / "guides" / guide).read_text(), ""
        for command in re.findall(r"^```sh\nmmproc (.*?)^```", text, re.DOTALL | re.MULTILINE):
            result = CliRunner().invoke(app, [*shlex.split(command.replace("\\\n", "")), *map(str, flags)])
            assert result.exit_code == 0, result
            printed += result.stdout
        return printed

    return run


@pytest.mark.slow
@pytest.mark.real_model
def test_granite_docling_converts_the_sample_pdf(follow):
    assert "0 page(s) suspect" in follow("pdfs.md", "--pages", 2)
    text = Path("converted/report.md").read_text()
    assert "The table gives the weight of each crop in kilograms." in text
    assert "| Tomatoes | 5 | 148 |" in text


@pytest.mark.slow
@pytest.mark.real_model
def test_smolvlm2_captions_the_sample_set(follow):
    assert "4 rows: 4 succeeded, 0 failed" in follow("captions.md")
    results, photos = pq.read_table("captions.parquet"), pq.read_table("samples/photos.parquet")
    assert results.select(["credit", "width"]).equals(photos.select(["credit", "width"]))
    assert results["custom_id"].to_pylist() == photos["id"].to_pylist()
    for text, word in zip(results["text"].to_pylist(), ["cat", "astronaut", "coffee", "rocket"], strict=True):
        assert word in text


@pytest.mark.slow
@pytest.mark.real_model
def test_smolvlm2_captions_the_sample_clip_window_by_window(follow):
    printed = follow("windows.md")
    assert "2 rows: 2 succeeded, 0 failed" in printed and "windows.html: 2 rows, 0 suspect" in printed
    with av.open("clip.srt") as subtitles:
        cues = [(cue.pts * cue.time_base, bytes(cue).decode()) for cue in subtitles.demux() if cue.size]
    (first_start, first), (second_start, second) = cues
    assert (first_start, second_start) == (0, 2) and "cat" in first and "rocket" in second


@pytest.mark.slow
@pytest.mark.real_model
def test_smolvlm2_sorts_the_sample_photos(follow):
    assert follow("sorting.md").count("4 rows: 4 succeeded, 0 failed") == 2
    with open("sorted.csv", encoding="utf-8-sig", newline="") as file:
        labels = {row["custom_id"]: row["label"] for row in csv.DictReader(file)}
    assert labels == {
        "astronaut.jpg": "astronaut",
        "cat.jpg": "animal",
        "coffee.jpg": "drink",
        "rocket.jpg": "rocket",
    }
    ranked = pq.read_table("ranked.parquet").sort_by([("yes", "descending")])
    assert ranked["custom_id"][0].as_py() == "cat.jpg"
