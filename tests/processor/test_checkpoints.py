"""Loading checkpoints in the layouts that people have, and families from other packages."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from mmproc import EncodingRegistry, ImageProcessorRegistry, MultiModalProcessor
from mmproc.errors import CheckpointError
from tests.processor.reference import image, user, video
from tests.support.media import SAMPLES, photo

CHAT = [user(image(photo(100, 80)), "What is  in this picture? " * 5)]


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("qwen2_vl"), tmp_path / "my model")


def edit(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def ids(folder):
    return MultiModalProcessor.from_pretrained(folder)(CHAT).input_ids.tolist()


def test_an_unknown_type_lists_the_known_ones(folder):
    edit(folder / "config.json", model_type="unheard_of")
    with pytest.raises(CheckpointError, match=r"'unheard_of'; known types: .*qwen2_5_vl.*smolvlm"):
        ids(folder)


def test_what_is_not_a_checkpoint(tmp_path):
    for path, cause in [
        (tmp_path / "absent", "no checkpoint folder"),
        (tmp_path, "no config.json"),
        (__file__, "is a file"),
    ]:
        with pytest.raises(CheckpointError, match=cause):
            MultiModalProcessor.from_pretrained(path)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json"])
def test_a_damaged_file_is_named(folder, name):
    (folder / name).write_text((folder / name).read_text()[:40])
    with pytest.raises(CheckpointError, match=name.removesuffix(".json")):
        ids(folder)


def test_without_a_template_only_messages_are_refused(folder):
    for path in folder.glob("chat_template.*"):
        path.unlink()
    processor = MultiModalProcessor.from_pretrained(folder)
    assert processor.text2ids("<|image_pad|>", [photo(56, 56)])["num_input_image_tokens"] == 4
    with pytest.raises(CheckpointError, match="no chat template"):
        processor(CHAT)


def test_saved_truncation_and_padding_are_ignored(folder):
    from tokenizers import Tokenizer

    expected, path = ids(folder), str(folder / "tokenizer.json")
    tokenizer = Tokenizer.from_file(path)
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=500)
    tokenizer.save(path)
    assert ids(folder) == expected


def test_files_saved_again_by_transformers(reference, tmp_path):
    from transformers import AutoConfig

    reference.theirs.save_pretrained(tmp_path)
    AutoConfig.from_pretrained(reference.folder).save_pretrained(tmp_path)
    clip = [video(str(SAMPLES / "clip.mp4"), max_frames=2)] * reference.takes_video
    messages = [*CHAT, user(*clip, "?")]
    saved = MultiModalProcessor.from_pretrained(tmp_path)
    np.testing.assert_equal(
        saved(messages).to_transformers("np"), reference.ours(messages).to_transformers("np")
    )


def test_a_vocabulary_without_tokenizer_json(real_configs, tmp_path):
    source = real_configs("qwen2_5_vl")
    ignored = shutil.ignore_patterns("tokenizer.json", "*.safetensors")
    assert ids(shutil.copytree(source, tmp_path / "model", ignore=ignored)) == ids(source)


def test_both_ernie_layouts_agree(real_configs):
    import sentencepiece

    folder = real_configs("ernie4_5_vl_maker")
    makers, converted = (
        MultiModalProcessor.from_pretrained(f) for f in (folder, real_configs("ernie4_5_vl"))
    )
    messages = [user(video(str(SAMPLES / "clip.mp4"), num_frames=3), "第一 12  <s>", image(photo(90, 70)))]
    ours, expected = (p(messages, add_generation_prompt=False) for p in (makers, converted))
    tensors = expected.to_transformers("np")
    tensors["input_ids"][0, expected.token_type_ids == 2] = makers.checkpoint.config["im_patch_id"]
    np.testing.assert_equal(ours.to_transformers("np"), tensors)
    assert np.array_equal(ours.position_ids, expected.position_ids)
    text = (SAMPLES.parents[1] / "LICENSE").read_text() + "图中有2024只猫。🙂\t"
    theirs = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    assert makers.tokenizer.encode(text) == theirs.encode(text)


def test_a_family_from_an_entry_point(folder, tmp_path):
    expected = ids(folder)
    edit(folder / "config.json", model_type="acme_vl")
    (tmp_path / "acme.py").write_text(
        "from mmproc import ImageProcessorRegistry\n"
        "from mmproc.families.qwen2.tokens import Qwen2Encoding as Encoding\n"
        "ImageProcessorRegistry.register('acme_vl')(ImageProcessorRegistry.get('qwen2_vl'))\n"
    )
    (info := tmp_path / "acme-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[mmproc.encodings]\nacme_vl = acme:Encoding\n[mmproc.image_processors]\nacme_vl = acme\n"
    )
    script = (
        f"import sys; sys.path.append({str(tmp_path)!r})\n"
        "from tests.processor.test_checkpoints import ids\n"
        f"print(ids({str(folder)!r}))"
    )
    run = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=SAMPLES.parents[1]
    )
    assert run.stdout.strip() == str(expected), run.stderr


def test_an_entry_point_comes_before_a_built_in_family(folder, tmp_path, monkeypatch):
    (tmp_path / "acme_over.py").write_text(
        "from mmproc import EncodingRegistry\n"
        "class Captioned(EncodingRegistry.get('qwen2_vl')):\n"
        "    def expand(self, plan, number): return super().expand(plan, number) + 'A caption.'\n"
    )
    (info := tmp_path / "acme-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[mmproc.encodings]\nqwen2_vl = acme_over:Captioned\n")
    edit(folder / "config.json", model_type="qwen2_vl")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(EncodingRegistry, "_classes", {})
    processor = MultiModalProcessor.from_pretrained(folder)
    inputs = processor([user(image(photo(60, 60)))])
    assert "A caption." in processor.tokenizer.decode(inputs.input_ids.tolist())


def test_a_makers_layout_with_a_familys_type_is_told_of_its_conversion(tmp_path):
    (tmp_path / "config.json").write_text(
        '{"model_type": "llava", "architectures": ["LlavaLlamaForCausalLM"]}'
    )
    with pytest.raises(CheckpointError, match=r"maker's own code.*llava-hf/llava-1"):
        MultiModalProcessor.from_pretrained(tmp_path)


@pytest.mark.slow
@pytest.mark.real_model
def test_a_hub_id_fetches_no_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    processor = MultiModalProcessor.from_pretrained("HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    assert processor.checkpoint.folder.is_relative_to(tmp_path)
    assert sum(path.stat().st_size for path in processor.checkpoint.folder.rglob("*")) < 10_000_000


@pytest.mark.parametrize(
    ("file", "setting"),
    [("preprocessor_config.json", {"processor_class": "Acme"}), ("config.json", {"architectures": ["Acme"]})],
)
def test_a_class_that_the_checkpoint_names_chooses_among_families_of_one_type(folder, file, setting):
    class Captioned(EncodingRegistry.get("qwen2_vl")):
        def expand(self, plan, number):
            return "<|image_pad|> a photo"

    ImageProcessorRegistry.register("qwen2_vl:Acme")(ImageProcessorRegistry.get("qwen2_vl"))
    EncodingRegistry.register("qwen2_vl:Acme")(Captioned)
    plain = ids(folder)
    edit(folder / file, **setting)

    processor = MultiModalProcessor.from_pretrained(folder)
    inputs = processor(CHAT)
    assert " a photo" in processor.tokenizer.decode(inputs.input_ids.tolist())
    assert " a photo" not in processor.tokenizer.decode(plain)
    assert "pixel_values" in inputs.to_transformers("np")
