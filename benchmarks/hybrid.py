"""Decoders with recurrent and windowed layers: the engine beside transformers' `generate`, with cold caches.

The weights are random, in float32. Qwen3.5 has the widths of its 0.8B model and Gemma 4 half those of E2B.
Both have about a third of the layers, in the real proportions, and a vocabulary cut to match.
"""

from __future__ import annotations

import json
from typing import Any, NamedTuple

import torch
import transformers

from benchmarks.generation import Peers, workload
from benchmarks.harness import Settings, print_table
from tests.support.checkpoints import tiny_checkpoint


class Shape(NamedTuple):
    """What turns a family's tiny test checkpoint into a model of a realistic size."""

    family: str
    text: dict[str, Any]
    vision: dict[str, Any]
    media_options: dict[str, Any]


QWEN = Shape(
    "qwen3_5",
    {
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 8,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 2,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "vocab_size": 81920,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
        },
    },
    {"depth": 4, "hidden_size": 768, "intermediate_size": 3072, "num_heads": 12, "out_hidden_size": 1024},
    {"size": {"shortest_edge": 65_536, "longest_edge": 16_777_216}},
)
GEMMA = Shape(
    "gemma4",
    {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 10,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 2,
        "num_kv_shared_layers": 5,
        "sliding_window": 512,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 128,
        "vocab_size": 81920,
        "vocab_size_per_layer_input": 81920,
    },
    {
        "num_hidden_layers": 5,
        "hidden_size": 384,
        "intermediate_size": 1536,
        "num_attention_heads": 6,
        "num_key_value_heads": 6,
        "head_dim": 64,
    },
    {"max_soft_tokens": 280},
)


def random_model(shape: Shape, dtype: torch.dtype) -> Any:
    folder = tiny_checkpoint(shape.family)
    sections = json.loads((folder / "config.json").read_text())
    sections.get("text_config", sections).update(shape.text)
    sections["vision_config"] |= shape.vision
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(
        transformers.AutoConfig.for_model(**sections), dtype=dtype
    )
    model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model


def measure(name: str, shape: Shape, settings: Settings) -> list[str]:
    model = random_model(shape, torch.float32)
    peers = Peers(str(tiny_checkpoint(shape.family)), model, shape.media_options)
    label = f"{name}, {model.num_parameters() / 1e6:.0f}M parameters"
    warm_up = peers.measure(workload(label, [(640, 480)], [2]))
    return warm_up if settings.quick else peers.measure(workload(label, [(640, 480)] * 4, [24] * 16))


def run(settings: Settings) -> None:
    transformers.logging.set_verbosity_error()
    rows = [measure("Qwen3.5", QWEN, settings), measure("Gemma 4", GEMMA, settings)]
    title = "Recurrent and windowed layers: 4 images with 4 questions each, 24 new tokens, float32"
    print_table(title, ["Model", "transformers", "mmproc", "Speed-up"], rows)
