"""Which classes serve which checkpoints. It holds names only, so a family is imported on first use."""

from __future__ import annotations

from collections.abc import Mapping

from mmproc.registry import Auto, Family, OtherType, Vllm

# What several rows share.
_GLM41 = Family(
    "glm",
    "Glm41ImageProcessor",
    "Glm41Encoding",
    "ModelAdapter",
    Auto(
        "Glm4vProcessor", {"Glm4vImageProcessor": "merged_patches", "Glm4vVideoProcessor": "merged_patches"}
    ),
)
_GLM46 = Family(
    "glm",
    "Glm46ImageProcessor",
    "Glm46Encoding",
    "ModelAdapter",
    Auto(
        "Glm46VProcessor",
        {"Glm46VImageProcessor": "merged_patches", "Glm46VVideoProcessor": "merged_patches"},
    ),
)
_LLAVA = Family(
    "llava",
    "LlavaImageProcessor",
    "LlavaEncoding",
    "LlavaAdapter",
    Auto(
        "LlavaProcessor",
        {
            "CLIPImageProcessor": "stacked",
            "LlavaImageProcessor": "stacked",
            "SiglipImageProcessor": "stacked",
        },
    ),
)
_PIXTRAL = Family(
    "pixtral",
    "PixtralImageProcessor",
    "PixtralEncoding",
    "PixtralAdapter",
    Auto("PixtralProcessor", {"PixtralImageProcessor": "padded"}),
)
# It has no `vllm`: vLLM's model fails on the odd numbers of patches that transformers' processor gives it.
_LIGHTON = Family(
    "pixtral",
    "LightOnImageProcessor",
    "LightOnEncoding",
    "PixtralAdapter",
    Auto("LightOnOcrProcessor", {"PixtralImageProcessor": "padded"}),
    recipe="lighton-ocr",
)
_QWEN2_WRITERS = {"Qwen2VLImageProcessor": "merged_patches", "Qwen2VLVideoProcessor": "merged_patches"}
_QWEN3 = Family(
    "qwen3",
    "Qwen3ImageProcessor",
    "Qwen3Encoding",
    "Qwen3Adapter",
    Auto(
        "Qwen3VLProcessor",
        {"Qwen2VLImageProcessor": "merged_patches", "Qwen3VLVideoProcessor": "merged_patches"},
    ),
)
_QWEN35 = _QWEN3._replace(tokens="Qwen35Encoding", model="Qwen35Adapter")

# A key is config.json's `model_type`. Where one type has several kinds of preprocessing, "type:Class" serves
# the checkpoints that name that processor class or architecture.
FAMILIES: Mapping[str, Family] = {
    "cosmos3_omni": _QWEN3._replace(model=None),
    "deepseek_ocr2": Family(
        "deepseek",
        "DeepseekImageProcessor",
        "DeepseekEncoding",
        "DeepseekAdapter",
        Auto("DeepseekOcr2Processor", {"DeepseekOcr2ImageProcessor": "stacked"}),
        recipe="deepseek-ocr",
    ),
    "ernie4_5_moe_vl": Family(
        "ernie", "MakersImageProcessor", "MakersEncoding", "MakersAdapter", fastdeploy="ernie4_5_vl"
    ),
    "ernie4_5_vl_moe": Family(
        "ernie",
        "ErnieImageProcessor",
        "ErnieEncoding",
        "ErnieAdapter",
        Auto("Ernie4_5_VLMoeProcessor", {"Ernie4_5_VLMoeImageProcessor": "merged_patches"}),
        fastdeploy="ernie4_5_vl",
    ),
    "gemma3": Family(
        "gemma3",
        "Gemma3ImageProcessor",
        "Gemma3Encoding",
        "Gemma3Adapter",
        Auto("Gemma3Processor", {"Gemma3ImageProcessor": "stacked"}),
        Vllm("Gemma3"),
    ),
    "gemma4": Family(
        "gemma4",
        "Gemma4ImageProcessor",
        "Gemma4Encoding",
        "Gemma4Adapter",
        Auto(
            "Gemma4Processor",
            {"Gemma4ImageProcessor": "padded_patches", "Gemma4VideoProcessor": "padded_patches"},
        ),
        Vllm("Gemma4"),
    ),
    "gemma4_unified": Family(
        "gemma4",
        "UnifiedImageProcessor",
        "Gemma4Encoding",
        "UnifiedAdapter",
        Auto(
            "Gemma4UnifiedProcessor",
            {
                "Gemma4UnifiedImageProcessor": "padded_patches",
                "Gemma4UnifiedVideoProcessor": "padded_patches",
            },
        ),
        Vllm("Gemma4Unified"),
    ),
    "glm46v": _GLM46,
    "glm4v": _GLM41._replace(vllm=Vllm("Glm4v")),
    "glm4v:Glm46VProcessor": _GLM46._replace(vllm=Vllm("Glm4v")),
    "glm4v_moe": _GLM41._replace(vllm=Vllm("Glm4vMoe")),
    "glm4v_moe:Glm46VProcessor": _GLM46._replace(vllm=Vllm("Glm4vMoe")),
    "glm5_next": Family(
        "glm",
        "Glm5ImageProcessor",
        "Glm5Encoding",
        None,
        Auto(
            "Glm5NextProcessor",
            {"Glm5NextImageProcessor": "merged_patches", "Glm5NextVideoProcessor": "merged_patches"},
        ),
    ),
    "glm_ocr": _GLM46._replace(vllm=Vllm("GlmOcr"), recipe="glm-ocr"),
    "granite_docling": Family(
        "granite",
        "GraniteImageProcessor",
        "GraniteEncoding",
        "GraniteAdapter",
        Auto("GraniteDoclingProcessor", {"GraniteDoclingImageProcessor": "tile_rows"}),
        recipe="granite-doclang",
    ),
    "hunyuan_vl": Family(
        "hunyuan",
        "HunyuanImageProcessor",
        "HunyuanEncoding",
        "HunyuanAdapter",
        Auto("HunYuanVLProcessor", {"HunYuanVLImageProcessor": "patches"}),
        recipe="hunyuan-ocr",
    ),
    "idefics3": Family(
        "smolvlm",
        "Idefics3ImageProcessor",
        "Idefics3Encoding",
        "SmolVlmAdapter",
        Auto("Idefics3Processor", {"Idefics3ImageProcessor": "masked_tiles"}),
        Vllm("Idefics3"),
        recipe="granite-docling",
    ),
    "internvl": Family(
        "internvl",
        "InternVlImageProcessor",
        "InternVlEncoding",
        "TileAdapter",
        Auto("InternVLProcessor", {"GotOcr2ImageProcessor": "stacked", "InternVLVideoProcessor": "stacked"}),
        Vllm("InternVL", video_as_image=True),
    ),
    "lfm2_vl": Family(
        "lfm2",
        "Lfm2ImageProcessor",
        "Lfm2Encoding",
        "Lfm2Adapter",
        Auto("Lfm2VlProcessor", {"Lfm2VlImageProcessor": "padded_patches"}),
        Vllm("Lfm2Vl"),
    ),
    "lfm3_vl": Family(
        "lfm2",
        "Lfm3ImageProcessor",
        "Lfm3Encoding",
        "Lfm3Adapter",
        Auto(
            "Lfm3VlProcessor",
            {"Qwen2VLImageProcessor": "merged_patches", "Qwen3VLVideoProcessor": "merged_patches"},
        ),
    ),
    "lighton_ocr": _LIGHTON,
    "llama4": Family(
        "llama4",
        "Llama4ImageProcessor",
        "Llama4Encoding",
        None,
        Auto("Llama4Processor", {"Llama4ImageProcessor": "half_precision_tiles"}),
        Vllm("Llama4"),
    ),
    "llava": _LLAVA._replace(vllm=Vllm("Llava")),
    "llava:PixtralProcessor": _PIXTRAL._replace(vllm=Vllm("Llava")),
    "llava_next": Family(
        "llava",
        "NextImageProcessor",
        "NextEncoding",
        "NextAdapter",
        Auto("LlavaNextProcessor", {"LlavaNextImageProcessor": "padded"}),
        Vllm("LlavaNext"),
    ),
    "llava_onevision": Family(
        "llava",
        "OneVisionImageProcessor",
        "OneVisionEncoding",
        "OneVisionAdapter",
        Auto(
            "LlavaOnevisionProcessor",
            {"LlavaOnevisionImageProcessor": "padded", "LlavaOnevisionVideoProcessor": "stacked"},
        ),
        Vllm("LlavaOnevision"),
    ),
    "minicpm_ocr": Family(
        "minicpm",
        "MiniCpmOcrImageProcessor",
        "MiniCpmEncoding",
        "MiniCpmAdapter",
        Auto("MiniCPMOcrProcessor", {"MiniCPMOcrImageProcessor": "strip"}),
        recipe="minicpm-ocr",
    ),
    "minicpmv4_6": Family(
        "minicpm",
        "MiniCpmImageProcessor",
        "MiniCpmEncoding",
        "MiniCpmAdapter",
        Auto("MiniCPMV4_6Processor", {"MiniCPMV4_6ImageProcessor": "strip"}),
        Vllm("MiniCPMV4_6"),
    ),
    "minicpmv4_7": Family(
        "minicpm",
        "MiniCpmImageProcessor",
        "MiniCpm47Encoding",
        "MiniCpm47Adapter",
        Auto("MiniCPMV4_7Processor", {"MiniCPMV4_6ImageProcessor": "strip"}),
        recipe="minicpm-v",
    ),
    "mistral3": _PIXTRAL._replace(vllm=Vllm("Mistral3")),
    "mistral3:LightOnOCRForConditionalGeneration": _LIGHTON,
    "mistral3:LightOnOCRProcessor": _LIGHTON,
    "mistral3:LightOnOcrForConditionalGeneration": _LIGHTON,
    "mistral3:LightOnOcrProcessor": _LIGHTON,
    "mistral_large4": _PIXTRAL._replace(model=None),
    "paddleocr_vl": Family(
        "paddleocr",
        "PaddleOcrImageProcessor",
        "PaddleOcrEncoding",
        "PaddleOcrAdapter",
        Auto("PaddleOCRVLProcessor", {"PaddleOCRVLImageProcessor": "patches"}),
        Vllm("PaddleOCRVL"),
        recipe="paddleocr-vl",
    ),
    "qianfan_ocr": Family("internvl", "QianfanImageProcessor", "QianfanEncoding"),
    "qwen2_5_omni": Family("qwen_omni", "Omni25ImageProcessor", "Omni25Encoding", "Omni25Adapter"),
    "qwen2_5_vl": Family(
        "qwen2",
        "Qwen25ImageProcessor",
        "Qwen25Encoding",
        "ModelAdapter",
        Auto("Qwen2_5_VLProcessor", _QWEN2_WRITERS),
        Vllm("Qwen2_5_VL"),
        fastdeploy="qwen_vl",
    ),
    "qwen2_vl": Family(
        "qwen2",
        "Qwen2ImageProcessor",
        "Qwen2Encoding",
        "ModelAdapter",
        Auto("Qwen2VLProcessor", _QWEN2_WRITERS),
        Vllm("Qwen2VL"),
        fastdeploy="qwen_vl",
    ),
    "qwen3_5": _QWEN35._replace(vllm=Vllm("Qwen3_5", video_lead=1)),
    "qwen3_5_moe": _QWEN35._replace(vllm=Vllm("Qwen3_5Moe", video_lead=1)),
    "qwen3_omni_moe": Family("qwen_omni", "Omni3ImageProcessor", "Omni3Encoding", "Omni3Adapter"),
    "qwen3_vl": _QWEN3._replace(vllm=Vllm("Qwen3VL", video_lead=1), fastdeploy="qwen3_vl"),
    "qwen3_vl_moe": _QWEN3._replace(vllm=Vllm("Qwen3VLMoe", video_lead=1), fastdeploy="qwen3_vl"),
    "qwen4": _QWEN35._replace(model=None),
    "qwen4_exp": _QWEN35._replace(model=None),
    "qwen4_moe": _QWEN35._replace(model=None),
    "smolvlm": Family(
        "smolvlm",
        "SmolVlmImageProcessor",
        "SmolVlmEncoding",
        "SmolVlmAdapter",
        Auto("SmolVLMProcessor", {"SmolVLMImageProcessor": "masked_tiles"}),
        Vllm("SmolVLM", video_as_image=True),
    ),
    "unlimited_ocr": Family(
        "deepseek",
        "UnlimitedImageProcessor",
        "UnlimitedEncoding",
        None,
        Auto("UnlimitedOcrProcessor", {"UnlimitedOcrImageProcessor": "stacked"}),
        recipe="unlimited-ocr",
    ),
    "vipllava": _LLAVA._replace(model=None),
}

DOCUMENT_MODEL = "ibm-granite/granite-docling-258M"  # the default of `mmproc convert`

# How models read a page for `mmproc convert`. A value is a folder, and a name in its recipe.py.
RECIPES: Mapping[str, str] = {
    "deepseek-ocr": "deepseek.RECIPE",
    "glm-ocr": "glm.RECIPE",
    "granite-doclang": "granite.RECIPE",
    "granite-docling": "smolvlm.RECIPE",
    "hunyuan-ocr": "hunyuan.RECIPE",
    "lighton-ocr": "pixtral.RECIPE",
    "mineru": "qwen2.MINERU",
    "minicpm-ocr": "minicpm.REGIONS",
    "minicpm-v": "minicpm.WHOLE",
    "olmocr": "qwen2.OLMOCR",
    "paddleocr-vl": "paddleocr.RECIPE",
    "unlimited-ocr": "deepseek.UNLIMITED",
}

# Models with no family. A key is a `model_type`, or else the architecture of a maker's layout that has the
# `model_type` of a family.
OTHER_TYPES: Mapping[str, OtherType] = {
    "phi4_multimodal": OtherType("Phi4MultimodalForCausalLM", picture_adapter="vision-lora"),
    # These two have families, but no auto class loads their *thinker*, the model without its voice.
    "qwen2_5_omni": OtherType("Qwen2_5OmniThinkerForConditionalGeneration"),
    "qwen3_omni_moe": OtherType("Qwen3OmniMoeThinkerForConditionalGeneration"),
    # These need their makers' own code.
    "deepseek_vl_v2": OtherType(conversion="deepseek-community/DeepSeek-OCR-2 for DeepSeek-OCR-2"),
    "internvl_chat": OtherType(conversion="OpenGVLab/InternVL3-1B-hf"),
    "llava_llama": OtherType(conversion="llava-hf/llava-1.5-7b-hf"),
    "llava_mistral": OtherType(conversion="llava-hf/llava-v1.6-mistral-7b-hf"),
    "llava_qwen2": OtherType(conversion="KamilaMila/FastVLM-7B for FastVLM"),
    "llavaonevision1_5": OtherType(conversion="Deep-VLM/LLaVA-OneVision-1.5-4B-Instruct-hf"),
    "multi_modality": OtherType(
        conversion="deepseek-community/Janus-Pro-1B or deepseek-community/deepseek-vl-1.3b-chat"
    ),
    "ovis": OtherType(conversion="thisisiron/Ovis2-1B-hf"),
    "videollama3_qwen2": OtherType(conversion="lkhl/VideoLLaMA3-2B-Image-HF"),
    "LlavaLlamaForCausalLM": OtherType(conversion="llava-hf/llava-1.5-7b-hf"),
    "LlavaMistralForCausalLM": OtherType(conversion="llava-hf/llava-v1.6-mistral-7b-hf"),
    "LlavaQwenForCausalLM": OtherType(conversion="llava-hf/llava-onevision-qwen2-7b-ov-hf"),
}
