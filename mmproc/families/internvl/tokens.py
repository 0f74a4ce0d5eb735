"""InternVL: an image is one run between tags, and a video is a numbered line for each frame."""

from __future__ import annotations

from collections.abc import Sequence

from mmproc.encodings import Arrays, Checkpoint, Encoding, ItemPlan, Modality, ModelInputs, Tokenizer
from mmproc.encodings.vllm import Field, Fields, VllmItem, counted_tiles
from mmproc.grounding import BARE_LISTS, BoxFormat, JsonFormat, tagged


class InternVlEncoding(Encoding):
    """Frames are filled with the image token, and join the images' tiles in prompt order."""

    control_pattern = r"</?img>|<\|(endoftext|im_\w+|(vision|image|video)_\w+)\|>"
    box_formats: Sequence[BoxFormat] = (
        tagged(("<ref>", "</ref>"), ("<box>", "</box>")),
        JsonFormat(),
        BARE_LISTS,
    )
    packable = True

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        super().__init__(checkpoint, tokenizer)
        named = tokenizer.named_tokens
        context = named.get("context_image_token", "<IMG_CONTEXT>")
        self.placeholders = {"image": context, "video": context}
        self._markers = {"image": context, "video": named.get("video_token", "<video>")}
        self._picture = (
            named.get("start_image_token", "<img>") + context + named.get("end_image_token", "</img>")
        )

    def markers(self, modality: Modality) -> Sequence[str]:
        return (self._markers[modality],)

    def expand(self, plan: ItemPlan, number: int = 0) -> str:
        if plan.frames is None:
            return self._picture
        return "\n".join(f"Frame{frame + 1}: {self._picture}" for frame in range(len(plan.frames)))

    @classmethod
    def media_arrays(cls, inputs: ModelInputs) -> Arrays:
        return {"pixel_values": cls.pixel_values(inputs.items)} if inputs.items else {}

    @classmethod
    def vllm_fields(cls, source: VllmItem) -> Fields:
        token = Field(source.placeholder_id, "shared", on_cpu=True)
        return {**counted_tiles(source.tensors["pixel_values"], "image_num_patches"), "image_token_id": token}


class QianfanEncoding(InternVlEncoding):
    """Qianfan-OCR, whose template marks an image with a text of its own."""

    box_formats = ()

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        super().__init__(checkpoint, tokenizer)
        self._markers["image"] = checkpoint.json("processor_config.json").get(
            "image_placeholder_token", "<image>"
        )
