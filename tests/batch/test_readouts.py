"""Jobs that give labels or vectors."""

import csv
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from typer.testing import CliRunner

from mmproc import GenerationConfig
from mmproc.backends.base import Prepared
from mmproc.batch import dry_run, embed, preprocess, read_results, run_batch
from mmproc.batch.output import codec
from mmproc.batch.output.export import export_results
from mmproc.cli.app import app
from mmproc.errors import BatchError, OptionError
from mmproc.readouts.labels import Labeller
from tests.batch.helpers import write_rows
from tests.generation.support import QWEN, chat, processor, shared_engine
from tests.support.checkpoints import tiny_checkpoint
from tests.support.media import photo
from tests.support.retrieval import write_embedder, write_json

STORED = Path(__file__).parents[1] / "released" / "fixtures" / "vectors_v1.jsonl"
LABELS = ["cat", "a, b", "label"]


@pytest.fixture
def pictures(tmp_path):
    folder = tmp_path / "pictures"
    folder.mkdir()
    for seed, name in enumerate(["a.png", "c.png"]):
        Image.fromarray(photo(90, 60, seed)).save(folder / name)
    (folder / "b.png").write_bytes(b"not a picture")
    return folder


def command(*words):
    return CliRunner().invoke(app, [*map(str, words), "--model", str(tiny_checkpoint(QWEN))])


def vectors_of(table):
    column = table["vector"].combine_chunks()
    return column.flatten().to_numpy().reshape(-1, column.type.list_size)


def assert_labelled(rows, pictures):
    assert [bool(row["error"]) for row in rows] == [False, True, False]
    for row in rows[::2]:
        question = chat({"type": "image", "image": pictures / row["custom_id"]}, "Which?")
        (expected,) = shared_engine().classify([question], LABELS)
        shares = [float(row[name]) for name in ("cat", "a, b", "label_label", "probability", "coverage")]
        wanted = [*expected.probabilities.values(), max(expected.probabilities.values()), expected.coverage]
        assert row["label"] == expected.label and shares == pytest.approx(wanted, rel=1e-3)


def test_labels_are_exported_with_a_column_each(pictures, tmp_path):
    output, table = tmp_path / "out.jsonl", tmp_path / "labels.csv"
    words = ["batch", pictures, output, "--prompt", "Which?", "--export", table]
    result = command(*words, "--labels", 'cat, "a, b",label')
    assert result.exit_code == 3, result
    with table.open(encoding="utf-8-sig", newline="") as file:
        assert_labelled(list(csv.DictReader(file)), pictures)
    assert_labelled(read_results(output).to_pylist(), pictures)
    assert isinstance(command(*words, "--labels", "cat,dog").exception, BatchError)


def test_vectors_resume_and_a_bad_row_fails_alone(pictures, tmp_path):
    output, table = tmp_path / "out.jsonl", tmp_path / "vectors.parquet"
    words = ["embed", pictures, output, "--pooling", "last", "--export", table]
    assert command(*words).exit_code == 3
    assert pq.read_table(table)["custom_id"].to_pylist() == ["a.png", "c.png"]
    assert [row["vector"] is None for row in read_results(output).to_pylist()] == [False, True, False]

    finished = [line for line in output.read_text().splitlines() if '"error": null' in line]
    Image.fromarray(photo(60, 90)).save(pictures / "b.png")
    assert command(*words, "--retry-failed").exit_code == 0
    assert set(finished) < set(output.read_text().splitlines())
    exported, expected = pq.read_table(table), shared_engine().embed(sorted(pictures.iterdir()), "last")
    assert exported.schema.field("vector").type == pa.list_(pa.float32(), expected.shape[1])
    np.testing.assert_allclose(vectors_of(exported), expected, atol=1e-4)
    assert isinstance(command(*words, "--dimensions", 8).exception, BatchError)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["texts.csv", "texts.jsonl"])
def test_texts_are_found_by_their_name(name, tmp_path):
    rows = tmp_path / name
    if name == "texts.csv":
        rows.write_text("id,title,text\n1,First,A cat.\n2,Second,\n3,Third,A dog.\n")
    else:
        write_rows(rows, [{"text": "A cat."}, {"text": ""}, {"prompt": "A dog."}])
    options = {"pooling": "mean", "instruction": "Find it.", "dimensions": 8}
    summary = embed(tiny_checkpoint(QWEN), rows, tmp_path / "out.jsonl", **options)
    assert (summary.succeeded, summary.failed) == (2, 1)
    expected = shared_engine().embed(["A cat.", "A dog."], **options)
    np.testing.assert_allclose(vectors_of(read_results(tmp_path / "out.jsonl")), expected, atol=1e-4)


@pytest.mark.slow
def test_a_job_is_not_resumed_with_another_pooling_of_the_checkpoint(tmp_path):
    model, output = write_embedder(tmp_path / "model"), tmp_path / "out.jsonl"
    assert embed(model, [{"text": "A cat."}], output).succeeded == 1
    write_json(model / "1_Pooling" / "config.json", {"pooling_mode": "mean"})
    with pytest.raises(BatchError, match="options"):
        embed(model, [{"text": "A cat."}], output)


@pytest.mark.slow
def test_on_ray(pictures, tmp_path):
    model, output = tiny_checkpoint(QWEN), tmp_path / "vectors.jsonl"
    assert embed(model, pictures, output, pooling="last", ray=True, device="cpu").failed == 1
    expected = shared_engine().embed([pictures / "a.png", pictures / "c.png"], "last")
    np.testing.assert_allclose(vectors_of(read_results(output)), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("job", "options", "message"),
    [
        (
            run_batch,
            {"labels": LABELS, "base_url": "http://127.0.0.1:1/v1"},
            "remote back end cannot give lab",
        ),
        (run_batch, {"labels": LABELS, "backend": "vllm"}, "vllm back end cannot give labels"),
        (embed, {"pooling": "last", "backend": "vllm"}, "vllm back end cannot give vectors"),
        (
            run_batch,
            {"labels": LABELS, "config": GenerationConfig(max_new_tokens=1)},
            "max_new_tokens cannot",
        ),
        (run_batch, {"labels": ["cat"]}, "two or more"),
        (preprocess, {"labels": LABELS}, "labels cannot apply"),
        (embed, {}, "give pooling"),
    ],
)
def test_refusals_come_before_the_job(job, options, message, tmp_path):
    with pytest.raises(OptionError, match=message):
        job(tiny_checkpoint(QWEN), [{"prompt": "Hi"}], tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_windows_label_is_its_subtitle_and_a_vector_is_none(tmp_path):
    model, rows = tiny_checkpoint(QWEN), [{"id": "a.mp4#t=0,2", "prompt": "Which?"}]
    output, subtitles = tmp_path / "out.jsonl", tmp_path / "out.vtt"
    with pytest.raises(OptionError, match="vectors are no subtitles"):
        embed(model, rows, output, pooling="last", export=subtitles)
    run_batch(model, rows, output, labels=["cat", "text"], export=subtitles, workers=1)
    (label,) = read_results(output)["label"].to_pylist()
    assert subtitles.read_text() == f"WEBVTT\n\n00:00:00.000 --> 00:00:02.000\n{label}\n\n"


def test_labels_pass_between_rays_stages():
    inputs, tokens = Labeller(processor(QWEN), LABELS).prepare(chat("Which?"))
    row = Prepared(len(inputs), GenerationConfig(), inputs, readout=tokens)
    assert codec.loads(codec.dumps(row)).readout == tokens


def test_a_dry_run_takes_labels():
    assert dry_run(tiny_checkpoint(QWEN), [{"prompt": "Hi"}], labels=LABELS, workers=1).succeeded == 1


def test_stored_vectors_of_version_1_open(tmp_path):
    expected = json.loads(STORED.with_suffix(".json").read_text())
    assert read_results(STORED)["vector"].to_pylist() == expected
    export_results(STORED, tmp_path / "table.jsonl")
    assert [json.loads(line)["vector"] for line in (tmp_path / "table.jsonl").open()] == expected

    later = tmp_path / "later.jsonl"
    later.write_text(STORED.read_text().replace('"vector_format": 1', '"vector_format": 2'))
    with pytest.raises(BatchError, match="format 1, and the output has 2"):
        read_results(later)
