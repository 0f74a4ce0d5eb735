"""The direct route: `ModelInputs` become what vLLM's own processor would have returned."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from blake3 import blake3
from vllm.inputs import mm_input, tokens_input
from vllm.multimodal import inputs as multimodal

from mmproc.encodings import EncodingRegistry
from mmproc.encodings.vllm import Field, VllmItem
from mmproc.errors import LimitError, RequestError
from mmproc.inputs import MediaItem, ModelInputs
from mmproc.registry import built_in_families


def direct_prompt(inputs: ModelInputs, model_config: Any) -> dict[str, Any]:
    """The prompt for an engine with this `ModelConfig`. The family must be a checked one."""
    token_ids = inputs.input_ids.tolist()
    if not inputs.items:
        return dict(tokens_input(token_ids))

    # A plug-in's tokens and tensors go to the same model, so they take the same fields.
    encoding = EncodingRegistry.built_in(inputs.model_type)
    model_class = built_in_families()[inputs.model_type].vllm
    assert model_class is not None
    arguments, hashes, placeholders = defaultdict(list), defaultdict(list), defaultdict(list)
    for item in inputs.items:
        if item.modality not in ("image", "video"):
            raise RequestError(f"the hand-off to vLLM takes images and video, and no {item.modality}")
        modality = "image" if model_class.video_as_image else item.modality
        if model_config.multimodal_config.get_limit_per_prompt(modality) == 0:  # it may have loaded no tower
            raise LimitError(f"vLLM was started to take no {modality}; see its limit_mm_per_prompt")
        source = VllmItem(item, _tensors(inputs, item, model_config), token_ids[item.spans[0].offset])
        elements = {name: _element(field) for name, field in encoding.vllm_fields(source).items()}
        arguments[modality].append(multimodal.MultiModalKwargsItem(elements))
        hashes[modality].append(_identity(item))
        placeholders[modality].append(_range(item, model_class.video_lead if item.modality == "video" else 0))
    items = multimodal.MultiModalKwargsItems(arguments)
    return dict(mm_input(token_ids, items, dict(hashes), dict(placeholders)))


def _tensors(inputs: ModelInputs, item: MediaItem, model_config: Any) -> dict[str, Any]:
    """An engine that normalises on its device takes uint8 levels, and would normalise floats twice."""
    if not model_config.multimodal_config.mm_device_do_normalize:
        return replace(inputs, items=(item,)).to_transformers(dtype=model_config.dtype)
    # The kernel writes only floats, and casting those is slow. But the low byte of the float16
    # 1024 + x is x, and NumPy takes low bytes eight times as fast.
    levels = replace(item.layout, mean=(-1024,) * 3, std=(1, 1, 1), rescale=1, precision="float32")
    tensors = replace(inputs, items=(replace(item, layout=levels),)).to_transformers(dtype="float16")
    return {
        name: _low_bytes(tensor) if name.startswith("pixel_values") else tensor
        for name, tensor in tensors.items()
    }


def _low_bytes(halves: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(halves.numpy().view(np.uint16).astype(np.uint8))


def _element(field: Field) -> Any:
    data = torch.as_tensor(field.data)
    if field.batching == "stack":
        batching = multimodal.MultiModalBatchedField(keep_on_cpu=field.on_cpu)
    elif field.batching == "concatenate":
        batching = multimodal.MultiModalFlatField(slices=[slice(0, len(data))], keep_on_cpu=field.on_cpu)
    else:
        batching = multimodal.MultiModalSharedField(batch_size=1, keep_on_cpu=field.on_cpu)
    return multimodal.MultiModalFieldElem(data=data, field=batching)


def _identity(item: MediaItem) -> str:
    """vLLM reuses features and KV by this, so it covers what the model is told besides the pixels."""
    return blake3(repr((item.key, item.fps, sorted(item.facts.items()))).encode()).hexdigest()


def _range(item: MediaItem, lead: int) -> Any:
    """One range from the item's first placeholder to its last, with a mask if there is text between them."""
    start = item.spans[0].offset - lead
    length = item.spans[-1].offset + item.spans[-1].length - start
    if length == item.num_tokens:
        return multimodal.PlaceholderRange(start, length)
    is_placeholder = torch.zeros(length, dtype=torch.bool)
    for span in item.spans:
        is_placeholder[span.offset - start : span.offset - start + span.length] = True
    return multimodal.PlaceholderRange(start, length, is_placeholder)
