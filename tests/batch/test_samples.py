"""The files in samples/."""

import json
import runpy
import sys

import jsonschema
import pytest

from mmproc.batch import run_batch
from tests.batch.helpers import read_output, text_of
from tests.support.media import SAMPLES


@pytest.mark.real_model
@pytest.mark.timeout(900)
def test_smolvlm2_answers_the_sample_batch(tmp_path):
    path = SAMPLES.parent / "batch.jsonl"
    summary = run_batch("HuggingFaceTB/SmolVLM2-256M-Video-Instruct", path, tmp_path / "out.jsonl")
    assert (summary.succeeded, summary.failed) == (3, 0)
    texts = {name: text_of(record).lower() for name, record in read_output(tmp_path / "out.jsonl").items()}
    assert "coffee" in texts["coffee"] and "cat" in texts["clip"]
    animal = json.loads(texts["cat-as-json"])
    row = json.loads(path.read_text().splitlines()[1])
    jsonschema.validate(animal, row["body"]["response_format"]["json_schema"]["schema"])
    assert animal["animal"] == "cat"


@pytest.mark.parametrize(
    ("script", "words"),
    [("model_inputs", "pixel_values: float32"), ("describe", " "), ("caption_photos", "4 succeeded")],
)
def test_an_example_runs(checkpoint, tmp_path, monkeypatch, capsys, script, words):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [script, str(checkpoint("smolvlm"))])
    runpy.run_path(str(SAMPLES.parent / f"{script}.py"))
    assert words in capsys.readouterr().out
