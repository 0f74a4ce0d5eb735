"""Jobs, the server and `mmproc generate` on a model that has no native family."""

import json

import openai
import pytest
from typer.testing import CliRunner

from mmproc import GenerationConfig
from mmproc.batch import Shards, preprocess, run_batch
from mmproc.cli.app import app
from tests.anymodel.strangers import reference_processor, reference_tensors, stranger
from tests.anymodel.test_delegated import assert_same
from tests.anymodel.test_second_backend import generated
from tests.generation.support import chat
from tests.server.servers import CAT, CAT_URL, Server, ask

pytestmark = pytest.mark.filterwarnings("ignore::mmproc.errors.NotNativeWarning")

NAME, QUESTION = "mllama", "What is this?"
MESSAGES = chat({"type": "image", "path": str(CAT)}, QUESTION)
ROWS = [
    {"custom_id": "cat", "messages": MESSAGES},
    {"custom_id": "lost", "messages": chat({"type": "image", "path": "lost.jpg"})},
]


@pytest.fixture(scope="module")
def tensors():
    return reference_tensors(NAME, MESSAGES)


@pytest.fixture(scope="module")
def text(tensors):
    return reference_processor(NAME).decode(generated(stranger(NAME), tensors), skip_special_tokens=True)


def test_generate(text):
    command = ["generate", "-m", stranger(NAME), "--image", str(CAT), "--max-tokens", "10", QUESTION]
    result = CliRunner().invoke(app, [*command, "--device", "cpu"])
    assert (result.exit_code, result.stdout_bytes.decode().strip()) == (0, text.strip())


@pytest.mark.slow
def test_a_job_answers_and_a_bad_row_fails_alone(tmp_path, text):
    output, config = tmp_path / "out.jsonl", GenerationConfig(max_new_tokens=10)
    run_batch(stranger(NAME), ROWS, output, config, workers=1, device="cpu")
    lines = {line["custom_id"]: line for line in map(json.loads, output.read_bytes().splitlines())}
    assert lines["cat"]["response"]["body"]["choices"][0]["message"]["content"] == text
    assert "messages[0].content[0]" in lines["lost"]["error"]["message"]


@pytest.mark.slow
def test_shards_keep_transformers_arrays(tmp_path, tensors):
    preprocess(stranger(NAME), ROWS, tmp_path / "shards", workers=1)
    assert_same(Shards(tmp_path / "shards")[0], tensors)


@pytest.mark.slow
def test_the_server(tensors, text):
    with Server(stranger(NAME)) as server:
        completion = server.create(ask(CAT_URL), max_tokens=10)
        assert completion.choices[0].message.content == text
        assert completion.usage.prompt_tokens == tensors["input_ids"].shape[1]
        chunks = server.create(ask(CAT_URL), max_tokens=10, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
        with pytest.raises(openai.BadRequestError, match="cannot bring media options"):
            server.create(ask(CAT_URL), extra_body={"mm_processor_kwargs": {"max_image_tiles": 1}})
        with pytest.raises(openai.BadRequestError, match="does not take audio"):  # and not for its options
            sound = {"type": "input_audio", "input_audio": {"data": "AA", "format": "wav"}}
            server.create([{"role": "user", "content": [sound]}])
        asking = {"model": server.model, "max_output_tokens": 2}
        first = server.client.responses.create(input="Hi", **asking)
        turns = [{"role": "user", "content": "Hi"}, *first.output, {"role": "user", "content": "Go on."}]
        assert server.client.responses.create(input=turns, **asking).usage.output_tokens
        server.wait_until_idle()
