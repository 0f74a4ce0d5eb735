"""Tiny checkpoints of the models that can hear, and transformers' results for them."""

import json
from functools import cache, cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers as hf

from mmproc import MultiModalProcessor
from tests.anymodel.strangers import text_config
from tests.support.checkpoints import write_files
from tests.support.families import FAMILIES
from tests.support.families.parts import WIDTH
from tests.support.vocabulary import byte_level, with_tokens

NAMES = ("gemma4", "gemma4_unified", "qwen2_5_omni", "qwen3_omni_moe")
OMNI_TOKENS = {
    "image_token": "<|IMAGE|>",
    "video_token": "<|VIDEO|>",
    "audio_token": "<|AUDIO|>",
    **{f"{kind}_{end}_token": f"<|{kind}_{end}|>" for kind in ("vision", "audio") for end in ("bos", "eos")},
}
OMNI_TEMPLATE = """{% for turn in messages %}<|im_start|>{{ turn.role }}
{% for part in turn.content %}{% set edge = "audio" if part.type == "audio" else "vision" -%}
{{ part.text if part.type == "text" else "<|%s_bos|><|%s|><|%s_eos|>" % (edge, part.type.upper(), edge) -}}
{% endfor %}<|im_end|>
{% endfor %}{{ "<|im_start|>assistant\\n" if add_generation_prompt }}"""


def gemma(name, folder):
    write_files(FAMILIES[name](), folder)
    settings = json.loads((folder / "config.json").read_text())
    tower = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 32}
    settings["audio_config"] = tower if name == "gemma4" else {}
    (folder / "config.json").write_text(json.dumps(settings))
    return hf.AutoConfig.from_pretrained(folder)


def omni(name, folder, bins=128):
    tokens = " ".join(["<|im_start|> <|im_end|> <pad>", *OMNI_TOKENS.values()])
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=with_tokens(byte_level(qwen=True), tokens),
        eos_token="<|im_end|>",
        pad_token="<pad>",
        extra_special_tokens=OMNI_TOKENS,
    )
    is_third = name == "qwen3_omni_moe"
    rope = {"rope_type": "default", "rope_theta": 3.0, "mrope_section": [4, 2, 2]}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32} if is_third else {}
    sound = {"encoder_layers": 1, "encoder_attention_heads": 2, "d_model": 16, "encoder_ffn_dim": 32}
    sound |= {"output_dim": WIDTH, **({"downsample_hidden_size": 4} if is_third else {})}
    vision = {
        "depth": 2,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_heads": 2,
        "out_hidden_size": WIDTH,
    }
    vision |= {"deepstack_visual_indexes": [0]} if is_third else {"fullatt_block_indexes": [1]}
    thinker = {
        "position_id_per_seconds": 13 if is_third else 25,
        "audio_config": sound,
        "vision_config": vision,
        "text_config": text_config(tokenizer, rope_parameters=rope, **experts),
        "vision_start_token_id": tokenizer.vision_bos_token_id,
        "audio_start_token_id": tokenizer.audio_bos_token_id,
        **{
            f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("image", "video", "audio")
        },
    }
    pixels = {"patch_size": 16 if is_third else 14, "size": {"shortest_edge": 28**2, "longest_edge": 112**2}}
    parts = hf.Qwen2VLImageProcessor(**pixels), hf.Qwen2VLVideoProcessor(**pixels)
    prefix = "Qwen3OmniMoe" if is_third else "Qwen2_5Omni"
    features = hf.WhisperFeatureExtractor(feature_size=bins)
    getattr(hf, f"{prefix}Processor")(*parts, features, tokenizer, OMNI_TEMPLATE).save_pretrained(folder)
    config = getattr(hf, f"{prefix}Config")(thinker_config=thinker, enable_audio_output=False)
    config.save_pretrained(folder)
    return config


class Hearer:
    """A checkpoint's folder, with both libraries' processors. Its weights are drawn when first asked for."""

    def __init__(self, name):
        self._temporary = TemporaryDirectory()
        self.name, self.folder = name, Path(self._temporary.name, name)
        self.is_omni = "omni" in name
        self._config = (omni if self.is_omni else gemma)(name, self.folder)
        self.ours, self.theirs = self.processor(), hf.AutoProcessor.from_pretrained(self.folder)

    def processor(self, **options):
        return MultiModalProcessor.from_pretrained(self.folder, **{"cache": False, **options})

    @cached_property
    def model(self):
        """The part that writes. The weights are large enough that the sound decides the next token."""
        with torch.random.fork_rng(devices=[]):
            model = hf.AutoModelForMultimodalLM.from_config(self._config).requires_grad_(False)
        random = torch.Generator().manual_seed(0)
        for _, weight in sorted(model.named_parameters()):
            if weight.ndim > 1:
                weight.normal_(std=2 / weight[0].numel() ** 0.5, generator=random)
        model.save_pretrained(self.folder)
        return getattr(model, "thinker", model).eval()

    def reference(self, kinds, **arguments):
        """transformers' tensors for a question about media of these kinds, which `arguments` hold."""
        messages = question(*({"type": kind} for kind in kinds))
        text = self.theirs.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return dict(self.theirs(text=[text], add_special_tokens=False, return_tensors="pt", **arguments))


hearer = cache(Hearer)


def question(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is said?"}]}]
