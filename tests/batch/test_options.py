"""What a job's options and defaults do to its workers, its engine and the temporary folder."""

import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest

from mmproc.backends.base import BackendSpec
from mmproc.backends.engine import EngineBackend
from mmproc.batch import preprocess, run_batch
from mmproc.batch.job_options import JobOptions
from mmproc.batch.output.digests import model_digest
from mmproc.batch.prepare import Preparer
from mmproc.checkpoint.files import Checkpoint
from mmproc.errors import OptionError
from tests.batch.helpers import SHORT, chat


def test_a_worker_keeps_only_its_recent_pictures(model, tmp_path, monkeypatch):
    monkeypatch.setattr("mmproc.batch.prepare._CACHE_ITEMS", 2)
    preparer = pickle.loads(pickle.dumps(Preparer(model, JobOptions(workers=1), tmp_path)))

    def pixels(shade):
        row = {"prompt": "?", "image": np.full((40, 50, 3), shade, np.uint8)}
        return preparer(row).inputs.items[0].pixels

    first, second, _, _ = map(pixels, (0, 1, 0, 2))
    assert np.shares_memory(first, pixels(0)) and not np.shares_memory(second, pixels(1))


def test_rows_are_fitted_to_the_engines_own_context(model, tmp_path):
    rows, engine = [{"prompt": "so " * 200}], {"max_model_len": 80}
    summary = run_batch(
        model, rows, tmp_path / "out.jsonl", SHORT, overflow="truncate", engine_options=engine
    )
    assert (summary.succeeded, summary.prompt_tokens) == (1, 80 - SHORT.max_new_tokens)


def test_preprocessing_leaves_room_only_for_an_answer_that_a_row_asks_for(model, tmp_path):
    rows = [{"prompt": "so " * 200}, {"prompt": "so " * 200, "max_tokens": 10}]
    summary = preprocess(model, rows, tmp_path / "shards", overflow="truncate", max_model_len=80)
    assert summary.prompt_tokens == 79 + 70


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": 3}, r"GenerationConfig\(max_new_tokens="),
        ({"dtype": "float7"}, "float7"),
        ({"dtype": "float7", "engine_options": {"dtype": "float32"}}, "float7"),
        ({"worker": 3}, "did you mean 'workers'"),
        ({"engine_options": {"max_num_seq": 3}}, "did you mean 'max_num_seqs'"),
        ({"engine_options": 3}, "engine_options must be a dict"),
    ],
)
def test_a_mistaken_option_is_refused_and_leaves_no_output(model, tmp_path, options, message):
    with pytest.raises(OptionError, match=message):
        run_batch(model, [{"prompt": "Hi"}], tmp_path / "out.jsonl", **options)
    assert not (tmp_path / "out.jsonl").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_killed_job_leaves_no_copy_of_its_rows(tmp_path, monkeypatch):
    code = """
import os
from mmproc.batch.rows.inputs import open_rows
with open_rows("-") as source:
    print([row.id for row in source], flush=True)
    os.kill(os.getpid(), 9)
"""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    ran = subprocess.run([sys.executable, "-c", code], input='{"id": "a"}', capture_output=True, text=True)
    assert (ran.returncode, ran.stdout) == (-9, "['a']\n")
    assert not list(tmp_path.iterdir())


def test_a_hub_token_is_in_no_repr():
    options = JobOptions.from_keywords({"token": "hf_secret"}, default_workers=1)
    backend = BackendSpec(EngineBackend, {"token": "hf_secret"}, options.processor)
    assert "secret" not in f"{options} {backend}"


def test_an_actor_loads_the_model_as_the_job_did(model, tmp_path):
    shutil.copytree(model, tmp_path / "inner")
    backend = BackendSpec(
        lambda processor, _: processor,
        {},
        {"subfolder": "inner", "chat_template": "Own: {{ messages[0].content }}"},
    )
    processor = backend.start(str(tmp_path))
    assert processor.tokenizer.decode(processor(chat("Hi")).input_ids.tolist()).startswith("Own: ")


def test_a_hub_models_digest_has_its_subfolder_and_not_its_downloaded_files(tmp_path):
    snapshot = tmp_path / "snapshots" / ("a" * 40)

    def digest(subfolder):
        (snapshot / subfolder).mkdir(parents=True, exist_ok=True)
        (snapshot / subfolder / "config.json").write_text('{"model_type": "qwen2_vl"}')
        return model_digest(Checkpoint.open(snapshot, subfolder=subfolder))

    before = [digest(subfolder) for subfolder in ("", "small", "large")]
    (snapshot / "small" / "model.safetensors").write_bytes(b"weights")
    assert len(set(before)) == 3 and digest("small") == before[1]
