"""Chat models that take audio as well as images, which `AutoModelForImageTextToText` does not load."""

from __future__ import annotations

from collections.abc import Mapping

OMNI_CLASSES: Mapping[str, str] = {
    "phi4_multimodal": "Phi4MultimodalForCausalLM",
    "qwen2_5_omni": "Qwen2_5OmniThinkerForConditionalGeneration",
    "qwen3_omni_moe": "Qwen3OmniMoeThinkerForConditionalGeneration",
}
"""For a `model_type`, the class that answers in text. Qwen's *thinker* is its model without the voice."""

PICTURE_ADAPTERS: Mapping[str, str] = {"phi4_multimodal": "vision-lora"}
"""For a `model_type`, the subfolder of the LoRA that it was trained to see with. Text goes without it."""
