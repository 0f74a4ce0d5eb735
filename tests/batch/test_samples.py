"""The files in samples/."""

import json
import runpy
import sys

import jsonschema
import pytest

from mmproc import Engine, GenerationConfig
from mmproc.batch import run_batch
from tests.batch.helpers import chat, read_output, text_of
from tests.support.media import SAMPLES


@pytest.mark.slow
@pytest.mark.real_model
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


@pytest.fixture
def run_example(checkpoint, tmp_path, monkeypatch, capsys):
    """Runs a script of samples/ on the tiny SmolVLM, and returns what it printed."""

    def run(script):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [script, str(checkpoint("smolvlm"))])
        capsys.readouterr()
        runpy.run_path(str(SAMPLES.parent / f"{script}.py"))
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("script", "words"), [("model_inputs", "pixel_values: float32"), ("caption_photos", "4 succeeded")]
)
def test_an_example_runs(run_example, script, words):
    assert words in run_example(script)


def test_the_streaming_example_prints_the_engines_whole_answer(run_example, checkpoint):
    engine = Engine.from_pretrained(checkpoint("smolvlm"), mm_processor_kwargs={"do_image_splitting": False})
    messages = chat("Describe this photo.", SAMPLES / "astronaut.jpg")
    [expected] = engine.generate([messages], GenerationConfig(max_new_tokens=48))

    assert len(expected.text.strip()) > 10
    assert run_example("describe") == expected.text + "\n"
