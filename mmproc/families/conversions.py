"""Makers' layouts that need the makers' own code, and conversions of them that transformers can load."""

from __future__ import annotations

from collections.abc import Mapping

CONVERSIONS: Mapping[str, str] = {
    "deepseek_vl_v2": "deepseek-community/DeepSeek-OCR-2 for DeepSeek-OCR-2",
    "internvl_chat": "OpenGVLab/InternVL3-1B-hf",
    "llava_llama": "llava-hf/llava-1.5-7b-hf",
    "llava_mistral": "llava-hf/llava-v1.6-mistral-7b-hf",
    "llava_qwen2": "KamilaMila/FastVLM-7B for FastVLM",
    "llavaonevision1_5": "Deep-VLM/LLaVA-OneVision-1.5-4B-Instruct-hf",
    "multi_modality": "deepseek-community/Janus-Pro-1B or deepseek-community/deepseek-vl-1.3b-chat",
    "ovis": "thisisiron/Ovis2-1B-hf",
    "videollama3_qwen2": "lkhl/VideoLLaMA3-2B-Image-HF",
}
"""For a maker's `model_type`, an example of a converted checkpoint."""

CONVERSIONS_BY_ARCHITECTURE: Mapping[str, str] = {
    "LlavaLlamaForCausalLM": CONVERSIONS["llava_llama"],
    "LlavaMistralForCausalLM": CONVERSIONS["llava_mistral"],
    "LlavaQwenForCausalLM": "llava-hf/llava-onevision-qwen2-7b-ov-hf",
}
"""The same, for a maker's layout that has the `model_type` of a family."""
