"""Builds tiny checkpoints with random weights, with no network, and keeps them between runs."""

import hashlib
import json
import shutil
from functools import cache
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

from tests.support.families import FAMILIES
from tests.support.families.parts import CONTEXT

HERE = Path(__file__).parent
ALL_NAMES = tuple(FAMILIES)
NAMES = (
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_vl_moe",
    "paddleocr_vl",
    "ernie4_5_vl",
    "smolvlm",
    "idefics3",
)
"""The checkpoints on which shared behaviour is tested in depth."""
ONE_PER_FAMILY = {
    "deepseek_ocr2",
    "ernie4_5_vl",
    "gemma3",
    "gemma4",
    "glm46v",
    "granite_docling",
    "hunyuan_vl",
    "internvl",
    "lfm2_vl",
    "llama4",
    "llava_onevision",
    "minicpmv4_6",
    "paddleocr_vl",
    "pixtral",
    "qwen2_5_vl",
    "qwen3_5",
    "qwen3_vl",
    "smolvlm",
}
"""A checkpoint for each folder of mmproc/families/. Tests on the others are marked `slow`."""


@cache
def tiny_checkpoint(name):
    """The checkpoint's folder. Every test process shares it, so copy it before changing a file."""
    family = FAMILIES[name]()
    sources = [HERE / "checkpoints.py", HERE / "vocabulary.py", template_path(family)]
    added_tokens = sorted(family.tokenizer.get_added_tokens_decoder().items())
    recipe = [[path.read_text() for path in sources], family.files, added_tokens, version("transformers")]
    key = hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]
    folder = HERE.parents[1] / ".pytest_cache" / "checkpoints" / key / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            draft = folder.with_suffix(".draft")
            shutil.rmtree(draft, ignore_errors=True)
            write_files(family, draft)
            write_weights(draft)
            draft.rename(folder)
    return folder


def template_path(family):
    return HERE / "templates" / f"{family.template}.jinja"


def write_files(family, folder):
    from PIL import ImageFont

    folder.mkdir()
    family.tokenizer.save(str(folder / "tokenizer.json"))
    shutil.copyfile(template_path(family), folder / "chat_template.jinja")
    family.files["config"]["dtype"] = "float32"
    family.files["tokenizer_config"]["model_max_length"] = CONTEXT
    for stem, content in family.files.items():
        (folder / f"{stem}.json").write_text(json.dumps(content, indent=1))
    if font := family.files.get("processor_config", {}).get("video_processor", {}).get("font"):
        (folder / font).write_bytes(ImageFont.load_default(10).font_bytes)


def write_weights(folder):
    """Draw weights large enough that the picture and every position axis decide the next token."""
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    settings = json.loads((folder / "config.json").read_text())
    config = AutoConfig.from_pretrained(folder)
    config.tie_word_embeddings = settings["tie_word_embeddings"]
    with torch.random.fork_rng(devices=[]):
        model = AutoModelForImageTextToText.from_config(config).requires_grad_(False)

    random = torch.Generator().manual_seed(0)
    for name, weight in sorted(model.named_parameters()):
        weight.normal_(generator=random)
        if weight.ndim == 1 and name.endswith("_model.norm.weight"):
            weight *= 0.3  # of both signs: with tied embeddings, a positive scale echoes the last token
        elif weight.ndim == 1:
            weight.mul_(0.1).add_(name.endswith("weight"))
        elif "embed_tokens" not in name and "lm_head" not in name:
            fan_in = weight.shape[-1] if weight.ndim == 3 else weight[0].numel()
            weight /= fan_in**0.5
        if "self_attn" in name and ("language_model" in name or "text_model" in name):
            weight *= 2  # sharp attention, Qwen3's query and key norms included

    # As in a trained model, media markers and ids past the tokenizer's end are not likely answers.
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    head = model.get_output_embeddings().weight
    head[tokenizer["added_tokens"][-1]["id"] + 1 :] *= 0.1
    media = ("image_", "video_", "vision_s", "vision_e")
    head[[i for key, i in settings.items() if key.startswith(media) and "_token_" in key]] *= 0.1

    model.save_pretrained(folder / "saved")  # apart, since it also writes configs in its own layout
    (folder / "saved" / "model.safetensors").rename(folder / "model.safetensors")
    shutil.rmtree(folder / "saved")
