"""Models that also take audio, which transformers loads through other classes than image-text-to-text."""

import copy
import json
import shutil
from functools import cache
from tempfile import TemporaryDirectory

import peft
import pytest
import torch
import transformers as hf

from mmproc import Engine, GenerationConfig, MultiModalProcessor, load_video
from mmproc.errors import RequestError
from tests.anymodel.strangers import VISION, new_tokenizer, save, text_config
from tests.generation.support import chat, image
from tests.support.families.parts import WIDTH
from tests.support.media import photo, write_video

pytestmark = pytest.mark.filterwarnings("ignore::mmproc.errors.NotNativeWarning")

TOKENS = dict.fromkeys(
    ["vision_bos_token", "vision_eos_token", "audio_bos_token", "audio_eos_token"], "<boi>"
)
SIZE = {"shortest_edge": 28**2, "longest_edge": 112**2}
CONVERSATIONS = [chat(image(), "What is this?"), chat(image(1), "What is this?"), chat("Hi")]


def thinker_config(tokenizer, vision, **text):
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 3, 3]}
    return {
        "audio_config": {
            "encoder_layers": 1,
            "encoder_attention_heads": 2,
            "d_model": 16,
            "output_dim": WIDTH,
        },
        "vision_config": {"depth": 2, "hidden_size": 32, "num_heads": 2, "out_hidden_size": WIDTH, **vision},
        "text_config": text_config(tokenizer, rope_parameters=rope, **text),
        "image_token_id": tokenizer.image_token_id,
        "video_token_id": tokenizer.video_token_id,
        "audio_token_id": tokenizer.audio_token_id,
        "vision_start_token_id": tokenizer.vision_bos_token_id,
    }


def qwen_parts(tokenizer):
    images, videos = hf.Qwen2VLImageProcessor(size=SIZE), hf.Qwen2VLVideoProcessor(size=SIZE)
    return images, videos, hf.WhisperFeatureExtractor(), tokenizer


def qwen2_5_omni(tokenizer):
    thinker = thinker_config(tokenizer, {"fullatt_block_indexes": [1]})
    config = hf.Qwen2_5OmniConfig(thinker_config=thinker, enable_audio_output=False)
    return config, hf.Qwen2_5OmniProcessor(*qwen_parts(tokenizer))


def qwen3_omni_moe(tokenizer):
    vision = {"patch_size": 14, "deepstack_visual_indexes": [0]}
    thinker = thinker_config(
        tokenizer, vision, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32
    )
    config = hf.Qwen3OmniMoeConfig(thinker_config=thinker, enable_audio_output=False)
    return config, hf.Qwen3OmniMoeProcessor(*qwen_parts(tokenizer))


def phi4_multimodal(tokenizer):
    side = {"image_size": 448, "patch_size": 14}
    audio = {"hidden_size": 32, "intermediate_size": 32, "num_blocks": 1, "num_attention_heads": 2}
    audio |= {"ext_pw_out_channel": 32, "depthwise_separable_out_channel": 32, "nemo_conv_channels": 8}
    config = hf.Phi4MultimodalConfig(
        **text_config(tokenizer),
        vision_config={**VISION, **side, "image_token_id": tokenizer.image_token_id},
        audio_config={**audio, "audio_token_id": tokenizer.audio_token_id},
        picture_adapter_merged=True,
    )
    images = hf.Phi4MultimodalImageProcessor(dynamic_hd=1)
    return config, hf.Phi4MultimodalProcessor(images, hf.Phi4MultimodalFeatureExtractor(), tokenizer)


MODELS = [qwen2_5_omni, qwen3_omni_moe, phi4_multimodal]


@cache
def built(build):
    """The checkpoint's folder, and transformers' whole model and processor."""
    folder = TemporaryDirectory()
    config, processor = build(new_tokenizer(audio_token="<eoi>", **TOKENS))
    model = save(config, processor, folder.name, hf.AutoModelForMultimodalLM)
    return folder, model.eval(), processor


def reference_tensors(processor, messages, **options):
    return processor.apply_chat_template(
        messages,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=options,
    )


def reference_tokens(model, tensors):
    output = getattr(model, "thinker", model).generate(**tensors, max_new_tokens=8)
    return output[0, tensors["input_ids"].shape[1] :].tolist()


@pytest.mark.parametrize("build", MODELS)
def test_tensors_and_tokens_are_transformers(build):
    folder, model, processor = built(build)
    tensors = [reference_tensors(processor, messages) for messages in CONVERSATIONS]
    expected = [reference_tokens(model, each) for each in tensors]
    assert expected[0] != expected[1]

    ours = MultiModalProcessor.from_pretrained(folder.name)
    for messages, each in zip(CONVERSATIONS, tensors, strict=True):
        torch.testing.assert_close(ours(messages).to_transformers(), dict(each), rtol=0, atol=0)
    for engine in (Engine.from_pretrained(ours, "cpu"), Engine(model, ours)):
        with engine:
            results = engine.generate(CONVERSATIONS, GenerationConfig(max_new_tokens=8))
        assert [result.token_ids for result in results] == expected


@pytest.mark.parametrize("build", [qwen2_5_omni, qwen3_omni_moe])
def test_each_video_is_timed_by_its_own_rate(build, tmp_path):
    folder, model, processor = built(build)
    clip = write_video(tmp_path / "clip.mp4", [photo(64, 48, seed) for seed in range(40)], 10)
    ours = MultiModalProcessor.from_pretrained(folder.name)
    slow, fast = ({"type": "video", "path": clip, "fps": fps} for fps in (1, 5))

    frames = {"type": "video", "video": load_video(clip, fps=1).frames}
    expected = reference_tensors(processor, chat(frames, "What happens?"), fps=1, do_sample_frames=False)
    inputs = ours(chat(slow, "What happens?"))
    torch.testing.assert_close(inputs.to_transformers(), dict(expected), rtol=0, atol=0)
    with Engine.from_pretrained(ours, "cpu") as engine:
        [result] = engine.generate([inputs], GenerationConfig(max_new_tokens=8))
    assert result.token_ids == reference_tokens(model, expected)

    both = ours(chat(slow, fast)).to_transformers()
    assert both["video_second_per_grid"].tolist() == pytest.approx([2.0, 0.4])


def test_phi4_sees_with_its_lora_and_reads_text_without(tmp_path):
    source, model, processor = built(phi4_multimodal)
    folder = shutil.copytree(source.name, tmp_path / "phi4")
    settings = json.loads((folder / "config.json").read_text())
    del settings["picture_adapter_merged"]
    (folder / "config.json").write_text(json.dumps(settings))
    with Engine.from_pretrained(folder, "cpu") as engine:
        refused, answered = engine.generate(
            [CONVERSATIONS[0], chat("Hi")], GenerationConfig(max_new_tokens=1)
        )
    assert "is missing" in str(refused.error) and answered.error is None

    torch.manual_seed(0)
    lora = peft.LoraConfig(target_modules=["qkv_proj", "o_proj"], lora_alpha=64, init_lora_weights=False)
    tuned = peft.get_peft_model(copy.deepcopy(model), lora).eval()
    tuned.save_pretrained(folder / "vision-lora")
    chats, config = [CONVERSATIONS[0], chat("Hi"), CONVERSATIONS[0]], GenerationConfig(max_new_tokens=8)
    picture, text = (reference_tensors(processor, messages) for messages in chats[:2])
    seen, read = reference_tokens(tuned, picture), reference_tokens(model, text)
    assert seen != reference_tokens(model, picture) and read != reference_tokens(tuned, text)

    with Engine.from_pretrained(folder, "cpu") as engine:
        assert [result.token_ids for result in engine.generate(chats, config)] == [seen, read, seen]
    with Engine(model, engine.processor) as engine:
        refused, answered = engine.generate(chats[:2], config)
    assert "vision-lora" in str(refused.error) and answered.token_ids == read


def test_audio_is_refused():
    folder, _, _ = built(qwen2_5_omni)
    with pytest.raises(RequestError, match="audio"):
        MultiModalProcessor.from_pretrained(folder.name)(chat({"type": "audio", "audio": "speech.wav"}))
