"""The two routes by which a prompt reaches vLLM, and the choice between them.

On the direct route vLLM gets mmproc's tensors (`tensors.py`). A wrong one gives wrong answers with no error,
so it is taken only for the releases and families that tests/vllm/ has checked. On the ordinary route vLLM's
own processor gets the prompt's tokens, and pictures at their planned size.
"""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from typing import Any, Self

import msgspec
import numpy as np
from PIL import Image

from mmproc import checks
from mmproc.checkpoint.files import Checkpoint
from mmproc.checkpoint.tokenizer import Tokenizer
from mmproc.errors import MissingDependencyError, OptionWarning
from mmproc.inputs import ModelInputs, require_family
from mmproc.processing.pictures import PicturedChat, Pictures
from mmproc.registry import built_in_families, family_name

RELEASES = ("0.32",)


@dataclass(frozen=True)
class Route:
    """How one checkpoint's prompts reach one engine."""

    family: str
    why_ordinary: str | None
    """None on the direct route."""

    @classmethod
    def for_options(cls, checkpoint: Checkpoint, options: Mapping[str, Any]) -> Self:
        """For an engine that is yet to start, with these options of `LLM`. It does not import vLLM."""
        config = {**checkpoint.config, **checks.mapping("hf_overrides", options.get("hf_overrides"))}
        family, architecture = family_name(checkpoint), next(iter(config.get("architectures") or ()), None)
        return cls(family, _why_unchecked(family, architecture, options))

    @classmethod
    def for_engine(cls, checkpoint: Checkpoint, engine: Any) -> Self:
        family, config = family_name(checkpoint), engine.model_config
        pruning_rate = getattr(config.multimodal_config, "video_pruning_rate", None)
        options = {"model_impl": config.model_impl, "video_pruning_rate": pruning_rate}
        return cls(family, _why_unchecked(family, config.architecture, options))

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
    release = installed_release()
    if ".".join(release.split(".")[:2]) not in RELEASES:
        return f"the hand-off is checked with vLLM {' and '.join(RELEASES)}, and this is {release}"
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

    def processed(self, renderer: Any) -> dict[str, Any]:
        """The prompt for an engine, from that engine's own `renderer`."""
        media: dict[str, list[Any]] = defaultdict(list)
        for item in self.items:
            pixels = np.frombuffer(item.pixels, np.uint8).reshape(item.shape)
            if item.video_metadata is None:
                media["image"].append(Image.fromarray(pixels[0]))
            else:
                media["video"].append((pixels.copy(), item.video_metadata))
        (prompt,) = renderer.render_cmpl(
            [{"prompt_token_ids": self.token_ids, "multi_modal_data": dict(media)}]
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
