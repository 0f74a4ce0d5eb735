"""`Engine.embed` and `Engine.rerank`, against sentence-transformers and transformers."""

import json
import shutil

import av
import numpy as np
import pytest
import torch
from PIL import Image

from mmproc import Engine
from mmproc.errors import CheckpointError, OptionError, RequestError, SourceError
from tests.generation.support import (
    QWEN,
    assert_idle,
    chat,
    image,
    new_engine,
    processor,
    reference_logits,
    reference_model,
    shared_engine,
    video,
)
from tests.support.checkpoints import tiny_checkpoint
from tests.support.media import SAMPLES, photo, write_video
from tests.support.retrieval import append_to_every_text, write_embedder, write_json, write_reranker

PICTURE, OTHER = Image.fromarray(photo(150, 100)), Image.fromarray(photo(90, 200, 1))
MIXED = ["A cat on a mat.", PICTURE, {"image": OTHER, "text": "Which?"}, {"text": "Look:", "image": PICTURE}]


def unit(vector):
    return (vector / vector.norm()).numpy()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "pooling", "processing"),
    [
        ("qwen3_vl", "lasttoken", {"chat_template": {"add_generation_prompt": True}}),
        ("qwen3_5", "mean", {"image": {"size": {"shortest_edge": 1024, "longest_edge": 4096}}}),
        ("gemma4", "mean", {}),  # its last layers usually compute only a prompt's last token
    ],
    ids=["as published", "recurrent", "shared KV"],
)
def test_vectors_equal_those_of_sentence_transformers(name, pooling, processing, tmp_path):
    from sentence_transformers import SentenceTransformer

    folder = write_embedder(tmp_path / "model", name, pooling, **processing)
    inputs, their_inputs = MIXED, MIXED
    if pooling == "lasttoken":
        append_to_every_text(folder, "<|endoftext|>")
        clip = tmp_path / "clip.mp4"
        write_video(clip, video(frames=8)["video"], 4)
        with av.open(clip) as file:  # it cannot decode a file without FFmpeg's libraries
            frames = np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
        metadata = {"fps": 4.0, "total_num_frames": 8, "frames_indices": list(range(8))}
        inputs = [*MIXED, {"video": clip}]
        their_inputs = [*MIXED, {"video": {"array": frames, "video_metadata": metadata}}]
    theirs = SentenceTransformer(str(folder), device="cpu")
    expected = theirs.encode(their_inputs, batch_size=1)
    with Engine.from_pretrained(folder, "cpu", max_step_tokens=48) as engine:
        np.testing.assert_allclose(engine.embed(inputs), expected, atol=1e-4)
        np.testing.assert_allclose(engine.embed(inputs), expected, atol=1e-4)  # from the caches
        engine.clear_caches()
        np.testing.assert_allclose(engine.embed(inputs[2:3]), expected[2:3], atol=1e-4)
        for ours, named in [
            ({"prompt_name": "query"}, {"prompt_name": "query"}),
            ({"instruction": "Find it", "dimensions": 8}, {"prompt": "Find it", "truncate_dim": 8}),
        ]:
            wanted = theirs.encode(inputs[:2], batch_size=1, normalize_embeddings=True, **named)
            np.testing.assert_allclose(engine.embed(inputs[:2], **ours), wanted, atol=1e-4)
        assert_idle(engine)


@pytest.mark.slow
def test_scores_equal_those_of_a_cross_encoder(tmp_path):
    from sentence_transformers import CrossEncoder

    folder = write_reranker(tmp_path / "model")
    theirs = CrossEncoder(str(folder), device="cpu")
    (folder / "modules.json").write_text((folder / "modules.json").read_text().replace("1_Logit", "1_Gone"))
    with Engine.from_pretrained(folder, "cpu") as engine:
        for query, instruction in [("A cat?", None), (OTHER, "Match it.")]:
            expected = theirs.predict([(query, each) for each in MIXED], prompt=instruction, batch_size=1)
            np.testing.assert_allclose(
                engine.rerank(query, MIXED, instruction=instruction), expected, atol=1e-4
            )


@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_a_chat_model_pools_its_own_output(pooling):
    messages = chat(image(), "What is this?")
    with torch.no_grad():
        tensors = processor(QWEN)(messages).to_transformers()
        hidden = reference_model(tiny_checkpoint(QWEN)).model(**tensors).last_hidden_state[0]
    expected = unit(hidden[-1] if pooling == "last" else hidden.mean(0))
    with new_engine(max_step_tokens=16) as engine:
        spellings = [messages, messages[0]["content"], {"image": PICTURE, "text": "What is this?"}]
        vectors = engine.embed(spellings, pooling)
        assert vectors.dtype == np.float32 and engine.embed([], pooling).shape == (0, len(expected))
        np.testing.assert_allclose(vectors, [expected] * 3, atol=1e-4)


def test_a_path_is_read_by_its_content():
    clip, cat, report = SAMPLES / "clip.mp4", SAMPLES / "cat.jpg", SAMPLES.parent / "documents" / "report.pdf"
    small = {"mm_processor_kwargs": {"max_pixels": 56 * 56 * 4, "min_pixels": 56 * 56}}
    vectors = shared_engine().embed([cat, clip, report], "last", **small)
    named = shared_engine().embed([{"image": cat}, {"video": clip}, {"document": report}], "last", **small)
    np.testing.assert_allclose(vectors, named, atol=1e-4)


def test_a_checkpoint_with_no_prompt_of_its_own_is_asked_yes_or_no():
    system = (
        "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
        'Note that the answer can only be "yes" or "no".'
    )
    asked = chat("<Instruct>: Find it.", "<Query>:", "A cat", "\n<Document>:", image())
    inputs = processor(QWEN)([{"role": "system", "content": system}, *asked])
    yes, no = (
        sum(reference_logits(QWEN, inputs, ids[:at]).log_softmax(0)[i] for at, i in enumerate(ids))
        for ids in map(processor(QWEN).tokenizer.encode, ["yes", "no"])
    )
    (score,) = shared_engine().rerank("A cat", [PICTURE], instruction="Find it.")
    assert score == pytest.approx(float(torch.sigmoid(yes - no)), rel=1e-3)


def test_a_checkpoint_with_no_language_head_only_embeds(tmp_path):
    folder = shutil.copytree(tiny_checkpoint(QWEN), tmp_path / "model")
    reference_model(tiny_checkpoint(QWEN)).model.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    config["tie_word_embeddings"] = config["text_config"]["tie_word_embeddings"] = False
    write_json(folder / "config.json", config)
    with Engine.from_pretrained(folder, "cpu") as engine:
        np.testing.assert_allclose(
            engine.embed(MIXED, "last"), shared_engine().embed(MIXED, "last"), atol=1e-4
        )
        for result in (*engine.generate([chat("Hi")]), *engine.classify([chat("Hi")], ["a", "b"])):
            assert "no language head" in str(result.error)


@pytest.mark.parametrize(
    ("inputs", "options", "error", "message"),
    [
        (["a"], {"pooling": None}, OptionError, "give pooling"),
        (["a"], {"pooling": "max"}, OptionError, "pooling"),
        (["a"], {"dimensions": 10**4}, OptionError, "dimensions"),
        (["a"], {"prompt_name": "query"}, OptionError, "prompt_name"),
        ("a", {}, RequestError, "must be a list"),
        (["a", ""], {}, RequestError, r"inputs\[1\].*empty"),
        ([{"txt": "a"}], {}, OptionError, "txt"),
        ([str(SAMPLES / "cat.jpg")], {}, RequestError, "a text or a file"),
        (["a", SAMPLES / "missing.jpg"], {}, SourceError, r"inputs\[1\]"),
    ],
)
def test_refusals(inputs, options, error, message):
    with pytest.raises(error, match=message):
        shared_engine().embed(inputs, **{"pooling": "last", **options})


@pytest.mark.parametrize(
    ("filename", "content", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode_cls_token": True}, "pooling by cls_token"),
        ("1_Pooling/config.json", {}, "lacks 1_Pooling"),
        ("modules.json", [{"path": "", "type": "custom_st.Transformer"}], "custom_st.Transformer"),
        ("modules.json", {"a": 1}, "malformed"),
        ("sentence_bert_config.json", {"modality_config": {"text": {}}}, "chat template"),
        (
            "sentence_bert_config.json",
            {"processing_kwargs": {"text": {"add_special_tokens": False}}},
            "add_sp",
        ),
    ],
)
def test_a_layout_that_would_give_other_vectors_is_refused(filename, content, message, tmp_path):
    from mmproc.checkpoint.files import Checkpoint
    from mmproc.checkpoint.sentence_layout import read_layout

    folder = write_embedder(tmp_path / "model")
    write_json(folder / filename, content)
    with pytest.raises(CheckpointError, match=message):
        read_layout(Checkpoint.open(folder))
