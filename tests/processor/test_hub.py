"""The hub's keywords, against a cache on disk and a hub on loopback."""

import copy
import pickle
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from mmproc import AutoProcessor, Collator, MultiModalProcessor
from mmproc.batch.job_options import JobOptions
from mmproc.errors import CheckpointError, OptionError
from tests.processor.reference import user

COMMIT, TOKEN = "c0" * 20, "hf_not_a_real_token"


def test_a_subfolder_of_a_cached_repository_and_of_a_folder(checkpoint, load, tmp_path):
    repository = tmp_path / "models--acme--vl"
    snapshot = repository / "snapshots" / COMMIT
    shutil.copytree(checkpoint("qwen2_5_vl"), snapshot / "tuned")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    hub = {"token": TOKEN, "cache_dir": str(tmp_path), "subfolder": "tuned", "local_files_only": True}

    cached = MultiModalProcessor.from_pretrained("acme/vl", **hub)
    local = MultiModalProcessor.from_pretrained(snapshot, subfolder="tuned/")
    assert len({processor.count_tokens([user("Hi")]) for processor in (cached, local, load())}) == 1
    assert cached.checkpoint.pretrained_arguments() == ("acme/vl", {"revision": COMMIT, **hub})
    assert local.checkpoint.pretrained_arguments() == (str(snapshot / "tuned"), {})
    assert TOKEN not in repr((cached, cached.checkpoint))
    with pytest.raises(CheckpointError, match="the subfolder other of acme/vl has no config"):
        MultiModalProcessor.from_pretrained("acme/vl", **{**hub, "subfolder": "other"})


def test_no_pickle_holds_the_token(checkpoint):
    folder = checkpoint("qwen2_5_vl")
    processor = MultiModalProcessor.from_pretrained(folder, token=TOKEN)
    options = JobOptions.from_keywords({"token": TOKEN}, default_workers=1)
    for holder in (
        processor,
        Collator(processor),
        options,
        AutoProcessor.from_pretrained(folder, token=TOKEN),
    ):
        assert TOKEN.encode() not in pickle.dumps(holder), holder
    assert pickle.loads(pickle.dumps(processor)).count_tokens([user("Hi")]) == len(processor([user("Hi")]))
    assert copy.deepcopy(processor.checkpoint).base.hub.token == TOKEN


def test_the_token_goes_to_the_hub_and_into_no_error(tmp_path, monkeypatch):
    received = []

    class Gate(BaseHTTPRequestHandler):
        def do_GET(self):
            if "acme/gated" in self.path:
                received.append(self.headers["Authorization"])
            self.send_error(403)

    with HTTPServer(("127.0.0.1", 0), Gate) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        try:
            with pytest.raises(CheckpointError, match="gated or private") as refusal:
                MultiModalProcessor.from_pretrained("acme/gated", token=f"{TOKEN}\n", cache_dir=tmp_path)
        finally:
            server.shutdown()
    assert set(received) == {f"Bearer {TOKEN}"}
    assert TOKEN not in str(refusal.value)


@pytest.mark.parametrize(
    "option",
    [{"token": TOKEN.encode()}, {"token": f"{TOKEN}\nx"}, {"subfolder": "../x"}, {"local_files_only": "no"}],
)
def test_a_bad_keyword_is_named(load, option):
    with pytest.raises(OptionError, match=next(iter(option))) as refusal:
        load(**option)
    assert TOKEN not in str(refusal.value)


@pytest.mark.slow
@pytest.mark.real_model
def test_offline_with_only_what_transformers_cached(tmp_path):
    from transformers import AutoProcessor

    model = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
    online = MultiModalProcessor.from_pretrained(model, cache_dir=tmp_path)
    for unused in ("vocab.json", "merges.txt"):
        (online.checkpoint.folder / unused).unlink()
    theirs = AutoProcessor.from_pretrained(model, cache_dir=tmp_path, local_files_only=True)
    ours = MultiModalProcessor.from_pretrained(model, cache_dir=tmp_path, local_files_only=True)
    expected = theirs.apply_chat_template([user("Hi")], add_generation_prompt=True, tokenize=True)
    assert [ours([user("Hi")]).input_ids.tolist()] == expected
