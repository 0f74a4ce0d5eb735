"""`mmproc generate`, and real weights."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from mmproc import Engine, GenerationConfig
from mmproc.cli.app import app
from mmproc.errors import MMProcError
from tests.generation.support import QWEN, answer, chat, reference_model, reference_tokens, shared_engine
from tests.support.media import SAMPLES

SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
CAT = str(SAMPLES / "cat.jpg")


def run(model, *arguments):
    return CliRunner().invoke(app, ["generate", "--model", str(model), "--device", "cpu", *arguments])


@pytest.mark.slow
def test_flags_reach_the_engine_and_torchvision_is_not_needed(checkpoint):
    code = "import sys; sys.modules['torchvision'] = None; from mmproc.cli.app import main; main()"
    flags = f"--device cpu --max-tokens 9 --temperature 2 --seed 4 --top-k 50 --image {CAT}".split()
    command = [sys.executable, "-c", code, "generate", "--model", checkpoint(QWEN), *flags, "What?"]
    done = subprocess.run(command, capture_output=True, check=True)
    options = {"max_new_tokens": 9, "do_sample": True, "temperature": 2, "seed": 4, "top_k": 50}
    expected = answer(shared_engine(), chat({"type": "image", "image": CAT}, "What?"), **options)
    assert done.stdout.decode() == expected.text + "\n"
    assert done.stderr.decode() == "note: the answer was cut at 9 tokens; see --max-new-tokens\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_schema_file_as_people_save_it(checkpoint, tmp_path, encoding):
    (tmp_path / "schema.json").write_text('{\r\n"enum": ["oui", "déjà"]}', encoding)
    done = run(checkpoint(QWEN), "--json-schema", str(tmp_path / "schema.json"), "?")
    assert json.loads(done.stdout) in ("oui", "déjà")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--image", "missing.png"], "missing.png"),
        (["--json-schema", "missing.json"], "cannot read missing.json"),
        (["--json-schema", "{}", "--json-object"], "not both"),
        (["--generation-config", '{"top_q": 1}'], "top_q"),
        (["--generation-config", '{"n": 2}'], "one answer"),
        (["--temperature", "-1"], "temperature"),
    ],
)
def test_a_mistake_is_a_refusal(checkpoint, flags, message):
    error = run(checkpoint(QWEN), *flags, "?").exception
    assert isinstance(error, MMProcError) and message in str(error)


@pytest.mark.real_model
@pytest.mark.parametrize(
    ("flags", "prompt", "word"),
    [
        (["--image", CAT], "Describe this photo.", "cat"),
        pytest.param(
            ["--video", str(SAMPLES / "clip.mp4")],
            "Which animal is in this video?",
            "cat",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["photo", "clip"],
)
def test_smolvlm2_answers(flags, prompt, word):
    options = '{"do_image_splitting": false, "num_frames": 2}'
    done = run(SMOLVLM2, *flags, "--mm-processor-kwargs", options, "--max-new-tokens", "20", prompt)
    assert done.exit_code == 0 and word in done.stdout.lower()


@pytest.mark.slow
@pytest.mark.real_model
def test_smolvlm2_gives_transformers_tokens_and_follows_a_schema():
    engine = Engine.from_pretrained(SMOLVLM2, "cpu", mm_processor_kwargs={"do_image_splitting": False})
    inputs = engine.processor(chat({"type": "image", "image": CAT}, "Which animal is this?"))
    schema = {
        "type": "object",
        "properties": {"animal": {"enum": ["dog", "cat", "horse"]}},
        "required": ["animal"],
        "additionalProperties": False,
    }
    form = {"type": "json_schema", "json_schema": {"schema": schema}}
    configs = [GenerationConfig(max_new_tokens=12), GenerationConfig(response_format=form)]
    free, formatted = engine.generate([inputs, inputs], configs)
    assert free.token_ids == reference_tokens(SMOLVLM2, inputs, max_new_tokens=12)
    assert json.loads(formatted.text) == {"animal": "cat"}
    reference_model.cache_clear()
