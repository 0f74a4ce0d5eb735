"""The Omni models, which size and sample pictures as Qwen2.5-VL does."""

from __future__ import annotations

from typing import Any

from mmproc.checkpoint.files import Checkpoint
from mmproc.families.qwen2.pixels import Qwen25ImageProcessor
from mmproc.families.qwen_omni.sound import WhisperHearing, WindowedHearing
from mmproc.image_processors import Hearing, Modality

_FRAME_TOKENS = {"min_pixels": 128, "max_pixels": 768}


class Omni25ImageProcessor(Qwen25ImageProcessor):
    """Qwen2.5-Omni."""

    token_side = 28

    def read(self, checkpoint: Checkpoint, modality: Modality) -> dict[str, Any]:
        """transformers' processor has its own bounds for a frame, whatever the checkpoint says."""
        settings = super().read(checkpoint, modality)
        if modality == "video":
            settings |= {name: tokens * self.token_side**2 for name, tokens in _FRAME_TOKENS.items()}
        return settings

    def read_hearing(self, checkpoint: Checkpoint) -> Hearing:
        return WhisperHearing.of(checkpoint.audio_config())


class Omni3ImageProcessor(Omni25ImageProcessor):
    """Qwen3-Omni."""

    token_side = 32
    coordinate_range = 1000

    def read_hearing(self, checkpoint: Checkpoint) -> Hearing:
        tower = checkpoint.config["thinker_config"].get("audio_config") or {}
        return WindowedHearing.of({**checkpoint.audio_config(), "n_window": tower.get("n_window", 50)})
