"""The two routes by which a prompt reaches vLLM, and the choice between them.

On the direct route vLLM gets mmproc's tensors (`tensors.py`). A wrong one gives wrong answers with no error,
so it is taken only for the families that tests/vllm/ has checked, and only if the installed vLLM's own
processor agrees with it on small samples (`check.py`). On the ordinary route that processor gets the prompt's
tokens, and pictures at their planned size.
"""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from importlib import metadata
from typing import Any, Self

import msgspec
import numpy as np
from PIL import Image

from mmproc import checks
from mmproc.checkpoint.files import Checkpoint
from mmproc.checkpoint.tokenizer import Tokenizer
from mmproc.errors import MissingDependencyError, OptionWarning
from mmproc.image_processors import ImageProcessorRegistry
from mmproc.inputs import Modality, ModelInputs, require_family
from mmproc.interop.vllm import check
from mmproc.interop.vllm.launch import engine_arguments, load_renderer
from mmproc.processing.pictures import PicturedChat, Pictures
from mmproc.processor import MultiModalProcessor
from mmproc.registry import built_in_families, family_name


@dataclass(frozen=True)
class Route:
    """How one checkpoint's prompts reach one engine."""

    family: str
    why_ordinary: str | None
    """None on the direct route."""

    @classmethod
    def for_options(cls, checkpoint: Checkpoint, options: Mapping[str, Any]) -> Self:
        """For an engine that is yet to start, with these options of `LLM`. It loads vLLM's front end."""
        config = {**checkpoint.config, **checks.mapping("hf_overrides", options.get("hf_overrides"))}
        family, architecture = family_name(checkpoint), next(iter(config.get("architectures") or ()), None)
        if reason := _why_unchecked(family, architecture, options):
            return cls(family, reason)
        return cls(family, _check_before_start(checkpoint, options))

    @classmethod
    def for_engine(cls, checkpoint: Checkpoint, engine: Any) -> Self:
        family, config = family_name(checkpoint), engine.model_config
        pruning_rate = getattr(config.multimodal_config, "video_pruning_rate", None)
        options = {"model_impl": config.model_impl, "video_pruning_rate": pruning_rate}
        reason = _why_unchecked(family, config.architecture, options)
        return cls(family, reason or disagreement(checkpoint, lambda: engine.renderer))

    def warn_if_ordinary(self) -> None:
        if self.why_ordinary:
            message = f"{self.why_ordinary}, so vLLM's own processor gets resized pictures"
            warnings.warn(message, OptionWarning, stacklevel=3)

    def direct_prompt(self, inputs: ModelInputs, engine: Any) -> dict[str, Any]:
        """The engine's prompt, on the direct route."""
        from mmproc.interop.vllm.tensors import direct_prompt  # imports torch and vLLM

        require_family(inputs, self.family)
        return direct_prompt(inputs, engine.model_config)


def _why_unchecked(family: str, architecture: str | None, options: Mapping[str, Any]) -> str | None:
    """Why vLLM may not be given this family's tensors, or None if it may. `options` are those of `LLM`."""
    installed_release()
    row = built_in_families().get(family)
    if row is None or row.vllm is None:
        return f"the hand-off is not checked for {family} models"
    if architecture != row.vllm.architecture:
        return f"the hand-off is not checked for {family} models that vLLM runs as {architecture}"
    if options.get("model_impl") not in (None, "auto", "vllm"):
        return f"the hand-off is not checked with model_impl={options['model_impl']!r}"
    if options.get("video_pruning_rate"):
        return "the hand-off is not checked with video_pruning_rate"
    return None


def _check_before_start(checkpoint: Checkpoint, options: Mapping[str, Any]) -> str | None:
    arguments = engine_arguments(checkpoint, options)  # whose refusals are no reason for another route
    return disagreement(checkpoint, lambda: load_renderer(arguments))


def disagreement(checkpoint: Checkpoint, get_renderer: Callable[[], Any]) -> str | None:
    """How the direct route differs from vLLM's own processor on a picture or a clip, or None."""
    release = f"vLLM {installed_release()}"
    try:
        from mmproc.interop.vllm.tensors import direct_prompt  # a release may lack what it imports

        renderer, model_class = get_renderer(), built_in_families()[family_name(checkpoint)].vllm
        assert model_class is not None
        config = renderer.model_config.multimodal_config
        processor = MultiModalProcessor(
            checkpoint, mm_processor_kwargs=config.mm_processor_kwargs, cache=False
        )
        has_video = "video" in ImageProcessorRegistry.get(processor.model_type)(checkpoint).options
        for modality in ("image", "video") if has_video and not model_class.video_as_image else ("image",):
            if config.get_limit_per_prompt(modality) == 0:
                continue
            inputs, pictures = _sample_prompts(processor, modality)
            ours, theirs = (
                direct_prompt(inputs, renderer.model_config),
                pictures.processed(renderer, cached=False),
            )
            if how := check.difference(ours, theirs, modality):
                return f"{release} and mmproc disagree on a sample {modality}, in {how}"
    except Exception as error:  # the interface of an unknown release may fail in any way
        return f"the hand-off could not be checked with {release} ({type(error).__name__}: {error!s:.300})"
    return None


def _sample_prompts(processor: MultiModalProcessor, modality: Modality) -> tuple[ModelInputs, PicturePrompt]:
    """A sample for each route. An image keeps its own size, so that vLLM resizes it itself."""
    pixels = check.sample(modality)
    media = {"type": modality, modality: pixels[0] if modality == "image" else pixels}
    messages = [{"role": "user", "content": [media, {"type": "text", "text": "What is this?"}]}]
    chat = processor.with_pictures(messages)
    if modality == "image":
        chat = replace(
            chat, pictures={part: replace(each, pixels=pixels) for part, each in chat.pictures.items()}
        )
    return processor(messages), PicturePrompt.of(chat, processor.tokenizer)


def installed_release() -> str:
    """vLLM's version. It is not imported, which takes seconds."""
    try:
        return metadata.version("vllm")
    except metadata.PackageNotFoundError:
        raise MissingDependencyError("this needs vLLM: pip install 'mmproc[vllm]'") from None


class _Item(msgspec.Struct):
    shape: tuple[int, int, int, int]
    pixels: bytes
    video_metadata: dict[str, Any] | None


class PicturePrompt(msgspec.Struct):
    """A prompt with a marker for each item. It crosses processes as bytes, and needs no vLLM until used."""

    token_ids: list[int]
    """Ids and not text, so that a control token which a user typed stays text."""
    items: list[_Item]

    @classmethod
    def of(cls, chat: PicturedChat, tokenizer: Tokenizer) -> Self:
        items = [
            _Item(each.pixels.shape, each.pixels.tobytes(), _video_metadata(each))
            for each in chat.pictures.values()
        ]
        return cls(tokenizer.encode(chat.text, framed=True), items)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return msgspec.msgpack.decode(data, type=cls)

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode(self)

    def processed(self, renderer: Any, cached: bool = True) -> dict[str, Any]:
        """The prompt for an engine, from that engine's own `renderer`.

        One that will not be sent must not be `cached`, or vLLM would take it that its engine has the pixels.
        """
        media: dict[str, list[Any]] = defaultdict(list)
        for item in self.items:
            pixels = np.frombuffer(item.pixels, np.uint8).reshape(item.shape)
            if item.video_metadata is None:
                media["image"].append(Image.fromarray(pixels[0]))
            else:
                media["video"].append((pixels.copy(), item.video_metadata))
        (prompt,) = renderer.render_cmpl(
            [{"prompt_token_ids": self.token_ids, "multi_modal_data": dict(media)}], skip_mm_cache=not cached
        )
        return dict(prompt)


def _video_metadata(pictures: Pictures) -> dict[str, Any] | None:
    """What vLLM's loaders say of frames that are sampled already. It takes their times from the indices."""
    frames, clip = pictures.frames, pictures.clip
    if frames is None or clip is None:
        return None
    return {
        "fps": float(clip.fps),
        "duration": float(clip.duration),
        "total_num_frames": len(clip),
        "frames_indices": [round(time * clip.fps) for time in frames.times],
        "do_sample_frames": False,
    }
