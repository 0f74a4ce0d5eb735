"""Finds a page's regions with one of transformers' PP-DocLayout models."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch

from mmproc.errors import CheckpointError
from mmproc.kernel.layout import Pixels
from mmproc.recipes import Region
from mmproc.recipes.blocks import scaled_box

_LEAST_SCORE = 0.3  # as in the pipelines that these models were made for
_MODEL_TYPES = ("pp_doclayout_v2", "pp_doclayout_v3")


class LayoutModel:
    """Runs on the CPU, so that each of a job's workers can have one whatever answers the questions."""

    def __init__(self, name: str) -> None:
        import transformers

        try:
            self._model: Any = transformers.AutoModelForObjectDetection.from_pretrained(name).eval()
            self._processor = transformers.AutoImageProcessor.from_pretrained(name)
        except (OSError, ValueError, ImportError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise CheckpointError(f"cannot load the layout model {name} (--layout-model): {cause}") from None
        if self._model.config.model_type not in _MODEL_TYPES:
            raise CheckpointError(f"the layout model {name} is not a {' or '.join(_MODEL_TYPES)}")
        # The third version orders its boxes as the second does, and its own reader needs OpenCV for outlines.
        self._read_boxes = transformers.PPDocLayoutV2ImageProcessor().post_process_object_detection

    @torch.inference_mode()
    def regions(self, page: Pixels) -> list[Region]:
        """In reading order."""
        inputs = self._processor(images=page, input_data_format="channels_last", return_tensors="pt")
        (found,) = self._read_boxes(self._model(**inputs), threshold=_LEAST_SCORE)
        return [
            Region(self._model.config.id2label[label], box)
            for label, corners in zip(found["labels"].tolist(), found["boxes"].tolist(), strict=True)
            if (box := scaled_box(corners, 1))
        ]


layout_model = cache(LayoutModel)
"""The process's one model of this name."""
