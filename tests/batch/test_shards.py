"""`preprocess` and its reader."""

import dataclasses
import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from torch.utils.data import DataLoader

from mmproc import Engine, GenerationConfig, MultiModalProcessor
from mmproc.batch import Shards, preprocess, run_batch
from mmproc.batch.output import shards
from mmproc.errors import BatchError
from tests.batch.helpers import SHORT, chat, questions, write_rows


def plain(inputs):
    arrays = {name: (a.dtype, a.shape, a.tobytes()) for name, a in inputs.to_transformers("np").items()}
    items = [dataclasses.astuple(dataclasses.replace(item, pixels=None)) for item in inputs.items]
    return arrays, items, inputs.position_ids.tolist(), inputs.token_type_ids.tolist(), inputs.changes


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "ernie4_5_vl", "smolvlm"])
def test_shards_give_back_what_the_processor_gave(checkpoint, folder, name):
    mixed = chat("Compare.", str(folder / "1.png"))
    mixed[0]["content"].insert(0, {"type": "video", "video": str(folder / "clip.mp4")})
    chats = [mixed, chat("Text"), chat("Again", str(folder / "1.png"))]
    preprocess(checkpoint(name), [{"messages": messages} for messages in chats], folder / "out", workers=1)

    processor = MultiModalProcessor.from_pretrained(checkpoint(name))
    found = Shards(folder / "out")
    assert [plain(inputs) for inputs in found] == [plain(processor(messages)) for messages in chats]
    assert not found[0].items[0].pixels.flags.writeable
    stored = [
        a for path in folder.glob("out/*.safetensors") for n, a in load_file(path).items() if "pixels" in n
    ]
    assert [array.dtype for array in stored] == [np.uint8] * 2


def test_shards_feed_the_engine_and_a_data_loader_in_input_order(model, folder, monkeypatch):
    monkeypatch.setattr(shards, "_SHARD_ROWS", 2)
    rows = [{"custom_id": "late", "prompt": "What?", "image": "late.png", "max_tokens": 2}, *questions(4)]
    path = write_rows(folder / "in.jsonl", rows)
    assert preprocess(model, path, folder / "out").failed == 1
    assert "late.png" in Shards(folder / "out").errors["late"]
    (folder / "late.png").write_bytes((folder / "2.png").read_bytes())
    assert preprocess(model, path, folder / "out", retry_failed=True).resumed == 4

    found = Shards(folder / "out")
    assert (found.ids, found.errors) == (["late", "q0", "q1", "q2", "q3"], {})
    assert len(list(folder.glob("out/*.safetensors"))) == 3
    assert found.config(0) == GenerationConfig(max_new_tokens=2)
    engine = Engine.from_pretrained(model)
    expected = engine.generate([chat(row["prompt"], folder / row["image"]) for row in rows], SHORT)
    assert [r.token_ids for r in engine.generate(found[:], SHORT)] == [r.token_ids for r in expected]
    loader = DataLoader(found, batch_size=2, collate_fn=list, num_workers=1)
    assert [plain(inputs) for batch in loader for inputs in batch] == [plain(inputs) for inputs in found]


def test_other_folders_versions_and_damage_are_refused(model, checkpoint, folder):
    rows, out = [{"prompt": "Hi"}], folder / "out"
    preprocess(model, rows, out)
    for words, call in [
        ("holds other files", lambda: preprocess(model, rows, folder)),
        ("is a file", lambda: preprocess(model, rows, folder / "0.png")),
        ("another model", lambda: preprocess(checkpoint("qwen2_vl"), rows, out)),
        ("is not the output", lambda: run_batch(model, rows, out / "index.jsonl")),
        ("not a folder of shards", lambda: Shards(folder)),
    ]:
        with pytest.raises(BatchError, match=words):
            call()

    [shard] = out.glob("*.safetensors")
    save_file(load_file(shard), shard, {"format": "mmproc.inputs", "version": "9"})
    with pytest.raises(BatchError, match="'version': '9'"):
        Shards(out)[0]
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(BatchError, match=f"{shard.name}.*damaged"):
        Shards(out)[0]
    shard.unlink()
    with pytest.raises(BatchError, match=f"{shard.name} is missing"):
        preprocess(model, rows, out)


def test_shards_follow_a_one_line_array_as_rows_are_added_and_moved(model, tmp_path):
    names = [str(number) for number in range(12, 0, -1)]
    for ids in (names, ["top", *names[:5], "middle", *names[5:]], ["middle", "new", *sorted(names), "top"]):
        (tmp_path / "in.json").write_text(json.dumps([{"id": name, "prompt": name} for name in ids]))
        preprocess(model, tmp_path / "in.json", tmp_path / "out", workers=1)
        assert Shards(tmp_path / "out").ids == ids


def test_only_a_row_with_an_answer_keeps_its_turns_for_labels(model, tmp_path):
    answered = [[*chat("Hi"), {"role": role, "content": "Hello."}] for role in ("assistant", "bot")]
    rows = [{"messages": messages, "add_generation_prompt": False} for messages in answered]
    preprocess(model, [{"prompt": "Hi"}, *rows], tmp_path / "out", workers=1)
    question, *conversations = Shards(tmp_path / "out")
    assert question.turns is None
    tokenizer = MultiModalProcessor.from_pretrained(model).tokenizer
    answers = [inputs.input_ids[inputs.turns[-1].start : inputs.turns[-1].end] for inputs in conversations]
    assert [tokenizer.decode(answer.tolist()) for answer in answers] == ["Hello.<|im_end|>"] * 2
