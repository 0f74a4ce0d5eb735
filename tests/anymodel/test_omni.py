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

from mmproc import Engine, GenerationConfig, MultiModalProcessor
from mmproc.errors import LimitError
from tests.anymodel.strangers import VISION, new_tokenizer, save, text_config
from tests.generation.support import chat, image
from tests.support.sounds import noisy

pytestmark = pytest.mark.filterwarnings("ignore::mmproc.errors.NotNativeWarning")

CONVERSATIONS = [chat(image(), "What is this?"), chat(image(1), "What is this?"), chat("Hi")]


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


MODELS = [phi4_multimodal]


@cache
def built(build):
    """The checkpoint's folder, and transformers' whole model and processor."""
    folder = TemporaryDirectory()
    config, processor = build(new_tokenizer(audio_token="<audio>"))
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
    output = model.generate(**tensors, max_new_tokens=8)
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
        heard = chat({"type": "audio", "audio": noisy(1)}, "Which?")
        assert "LoRA for speech" in str(engine.classify([heard], ["a", "b"])[0].error)
    with Engine(model, engine.processor) as engine:
        refused, answered = engine.generate(chats[:2], config)
    assert "vision-lora" in str(refused.error) and answered.token_ids == read


def qwen2_audio(tokenizer):
    """It takes no pictures, and its processor cuts a sound at 30 s."""
    tower = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16}
    config = hf.Qwen2AudioConfig(
        audio_config=tower,
        text_config=text_config(tokenizer, model_type="qwen2"),
        audio_token_index=tokenizer.audio_token_id,
    )
    edges = {"audio_bos_token": "<boi>", "audio_eos_token": "<eoi>"}
    return config, hf.Qwen2AudioProcessor(hf.WhisperFeatureExtractor(feature_size=128), tokenizer, **edges)


@pytest.mark.slow
@pytest.mark.parametrize("build", [qwen2_audio, phi4_multimodal])
def test_sound_goes_through_transformers(build):
    folder, model, processor = built(build)
    chats = [chat({"type": "audio", "audio": noisy(seconds)}, "What is said?") for seconds in (1.3, 11)]
    ours = MultiModalProcessor.from_pretrained(folder.name)
    with Engine.from_pretrained(ours, "cpu") as engine:
        for messages in chats:
            tensors = reference_tensors(processor, messages)
            torch.testing.assert_close(ours(messages).to_transformers(), dict(tensors), rtol=0, atol=0)
            (result,) = engine.generate([messages], GenerationConfig(max_new_tokens=8))
            assert result.token_ids == reference_tokens(model, tensors)


def test_a_sound_that_transformers_would_cut_is_refused():
    ours = MultiModalProcessor.from_pretrained(built(qwen2_audio)[0].name)
    assert len(ours(chat({"type": "audio", "audio": noisy(31), "end_time": 30}))) > 750
    with pytest.raises(LimitError, match=r"content\[0\]: .* would drop the end of these 31 s"):
        ours(chat({"type": "audio", "audio": noisy(31)}))
