"""GraniteDocling, HunyuanOCR, Unlimited-OCR, MiniCPM-OCR, MiniCPM-V 4.7, GLM-5 and LFM3-VL."""

from tests.support.families.glm import glm
from tests.support.families.parts import CLIP, HALF, SIGLIP, WIDTH, decoder, ids
from tests.support.families.quirks import BUDGETS, SMALL_FRAMES, Quirks
from tests.support.families.qwen import qwen
from tests.support.families.tiled import checkpoint, deepseek_ocr2, minicpm, starting_with
from tests.support.vocabulary import byte_level, with_tokens


def granite_docling():
    """A page that is wider than 2:1 is dense."""
    tile = 128  # 8 × 8 patches, shuffled into 4 tokens, or 16 on the fine route
    cells = " ".join(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7))
    roles = {"bos": "<|im_start|>", "eos": "<end_of_utterance>", "pad": "<|pad|>"}
    tokenizer = with_tokens(
        byte_level(qwen=False),
        " ".join(roles.values()) + f" <global-img> {cells} <fake_token_around_image> <image>",
    )
    tower = {**SIGLIP, "patch_size": 16, "image_size": tile, "out_hidden_size": WIDTH}
    config = {"model_type": "granite_docling", **ids(tokenizer, image="<image>", pad="<|pad|>")}
    config["text_config"] = {**decoder(), "embedding_multiplier": 1.5, "attention_multiplier": 0.2}
    config["vision_config"] = {**tower, "deepstack_visual_indexes": [0]}
    pixels = {**HALF, "size": {"height": tile, "width": tile}, "max_patches": 4}
    pixels |= {
        "dense_max_patches": 6,
        "dense_min_aspect": 2.0,
        "dense_max_aspect": 9.0,
        "dense_max_scale": 1.5,
    }
    pixels["image_processor_type"] = "GraniteDoclingImageProcessor"
    processor = {"image_seq_len": 4, "processor_class": "GraniteDoclingProcessor"}
    family = checkpoint(tokenizer, "smolvlm", roles, config, pixels, processor)
    family.files["tokenizer_config"]["tokenizer_class"] = "GPT2Tokenizer"
    return family


def hunyuan_vl():
    """As in the maker's files, RoPE has its older names, and the filter is one that is never used."""
    spare = "<\uff5chy_place\u2581holder\u2581no\u2581{}\uff5c>".format
    named = {"image_start_token": spare(100), "image_end_token": spare(101), "image_token": spare(102)}
    roles = {
        "bos": "<\uff5chy_begin\uff5c>",
        "eos": "<\uff5chy_Assistant\uff5c>",
        "pad": "<\uff5chy_pad\uff5c>",
    }
    special = [*roles.values(), "<\uff5chy_User\uff5c>", spare(3), *named.values()]
    tokenizer = starting_with(with_tokens(byte_level(qwen=False), " ".join(special)), roles["bos"])
    config = {"model_type": "hunyuan_vl", **ids(tokenizer, image=spare(102))}
    config["text_config"] = {**decoder(), "head_dim": 16}
    config["text_config"]["rope_scaling"] = {"type": "xdrope", "alpha": 1.5, "factor": 1.0}
    config["text_config"]["rope_scaling"]["xdrope_section"] = [2, 2, 2, 2]
    config["vision_config"] = {**SIGLIP, "max_image_size": 128}
    pixels = {**CLIP, "min_pixels": 4 * 32**2, "max_pixels": 64 * 32**2, "resample": 1}
    pixels["image_processor_type"] = "HunYuanVLImageProcessor"
    family = checkpoint(
        tokenizer, "hunyuan", roles, config, pixels, {"processor_class": "HunYuanVLProcessor"}
    )
    family.files["tokenizer_config"] |= {
        "extra_special_tokens": named,
        "tokenizer_class": "PreTrainedTokenizerFast",
    }
    return family


def unlimited_ocr():
    """The window on the answer is short enough for a test's answer to pass it."""
    family = deepseek_ocr2()
    config = family.files["config"]
    config["model_type"] = "unlimited_ocr"
    config["text_config"]["sliding_window"] = 4
    config["vision_config"]["sam_config"] |= {"image_size": 256, "mlp_dim": 32, "window_size": 4}
    config["vision_config"]["encoder_config"] = {**SIGLIP, "num_hidden_layers": 1}
    pixels = {"size": {"height": 256, "width": 256}, "tile_size": 128, "max_patches": 6}
    pixels |= {"maximum_pad_value": 128, "image_processor_type": "UnlimitedOcrImageProcessor"}
    family.files["preprocessor_config"] = pixels
    family.files["processor_config"] = {"processor_class": "UnlimitedOcrProcessor"}
    return family


def minicpm_ocr():
    family = minicpm()
    family.files["config"]["model_type"] = "minicpm_ocr"
    pixels = {"image_processor_type": "MiniCPMOcrImageProcessor", "scale_resolution": 112}
    family.files["preprocessor_config"] |= pixels
    family.files["processor_config"] = {"processor_class": "MiniCPMOcrProcessor"}
    return family


def minicpmv4_7():
    family = minicpm()
    config, token_id = family.files["config"], family.tokenizer.token_to_id
    config |= {"model_type": "minicpmv4_7", "newline_id": family.tokenizer.encode("\n").ids[0]}
    for tag in ("image", "slice"):
        config |= {f"{tag}_start_id": token_id(f"<{tag}>"), f"{tag}_end_id": token_id(f"</{tag}>")}
    family.files["processor_config"] = {"processor_class": "MiniCPMV4_7Processor"}
    return family


def glm5_next():
    family = glm("glm5_next", "Glm5Next")
    text = family.files["config"]["text_config"]
    del text["rope_parameters"], text["head_dim"]
    text |= {"num_key_value_heads": 4, "layer_types": ["linear_attention", "indexed_attention"]}
    text |= {"mlp_layer_types": ["dense", "sparse"], "n_routed_experts": 4, "num_experts_per_tok": 2}
    text |= dict.fromkeys(("moe_intermediate_size", "kv_lora_rank", "q_lora_rank"), 32)
    text |= dict.fromkeys(("v_head_dim", "qk_nope_head_dim", "index_head_dim", "linear_head_dim"), 16)
    text |= {"index_n_heads": 2, "linear_num_heads": 2, "hc_mult": 2, "hc_sinkhorn_iters": 2}
    family.files["config"]["vision_config"]["projection_intermediate_size"] = WIDTH
    for name, most in (("preprocessor_config", 64), ("video_preprocessor_config", 256)):
        del family.files[name]["size"]
        family.files[name] |= {"min_image_tokens": 4, "max_image_tokens": most}
    return family


def lfm3_vl():
    """Qwen3-VL's preprocessing, and a decoder with all three kinds of layer."""
    family = qwen("qwen3_vl")
    config = family.files["config"]
    text = config["text_config"] | {"model_type": "lfm3", "pad_token_id": None, "sliding_window": 16}
    del text["rope_scaling"], text["rope_theta"]
    text |= {"num_hidden_layers": 3, "layer_types": ["conv", "sliding_attention", "full_attention"]}
    tower = {**SIGLIP, "num_key_value_heads": 1, "layer_types": ["conv", "full_attention"]}
    config |= {"model_type": "lfm3_vl", "text_config": text, "vision_config": tower}
    config |= {"projector_hidden_size": WIDTH, "tie_word_embeddings": False}
    for name in ("preprocessor_config", "video_preprocessor_config"):
        family.files[name]["processor_class"] = "Lfm3VlProcessor"
    return family


FAMILIES = {
    make.__name__: make
    for make in (granite_docling, hunyuan_vl, unlimited_ocr, minicpm_ocr, minicpmv4_7, glm5_next, lfm3_vl)
}
_SLICED_VIDEO = {
    "light_video": {"scale_resolution": 100},
    "samplings": ({"max_num_frames": 2}, {"max_num_frames": 128}),
}
QUIRKS = {
    "granite_docling": Quirks(
        makers=(),
        end_of_turn="<end_of_utterance>",
        image_options=(
            {"crop_to_patches": False},
            {"min_patches": 2, "max_patches": 5, "dense_max_patches": 3},
            {"fine_route": True},
        ),
    ),
    "hunyuan_vl": Quirks(makers=(), image_options=BUDGETS, position_axes=(0, 2, 1)),
    "unlimited_ocr": Quirks(
        makers=(),
        end_of_turn="",
        light={"max_patches": 2},
        image_options=({"min_patches": 1, "max_patches": 3}, {"crop_to_patches": False}),
    ),
    "minicpm_ocr": Quirks(
        makers=(),
        image_options=(
            {"small_image_upsize": "never", "scale_resolution": 700},
            {"max_slice_nums": 4, "scale_resolution": 200, "downsample_mode": "16x"},
        ),
        **_SLICED_VIDEO,
    ),
    "minicpmv4_7": Quirks(
        makers=(),
        image_options=({"max_slice_nums": 1, "use_image_id": False}, {"scale_resolution": 300}),
        **_SLICED_VIDEO,
    ),
    "glm5_next": Quirks(
        makers=(),
        end_of_turn="<|user|>",
        image_options=(
            {"min_image_tokens": 2, "max_image_tokens": 11},
            {"min_image_tokens": 300, "max_image_tokens": 400},
        ),
        light_video={"min_image_tokens": 100, "max_image_tokens": 120},
        samplings=({"fps": 0.5}, {"fps": 5}, {}),
    ),
    "lfm3_vl": Quirks(
        makers=(),
        end_of_turn="<|im_end|>",
        image_options=BUDGETS,
        video_kwargs={"cap_pixels_per_frame": True},
        light_video=SMALL_FRAMES,
        default_sampling={"fps": 2},
    ),
}
