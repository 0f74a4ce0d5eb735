"""The LoRA that a model ships beside its weights, and needs in order to see. It is off for plain text."""

from __future__ import annotations

from dataclasses import replace
from pathlib import PurePosixPath

from mmproc.checkpoint.files import ADAPTER_CONFIG, Checkpoint, Location
from mmproc.errors import RequestError
from mmproc.registry import other_type

ADAPTER_NAME = "mmproc_pictures"
# Weights do not show whether a LoRA was merged into them, so whoever merged it says so in config.json.
_MERGED = "picture_adapter_merged"


def picture_adapter(checkpoint: Checkpoint) -> Location | None:
    """Where it belongs, though a copy of the model may lack it.

    None if the model needs none: it has no such LoRA, has it merged, or was given an adapter in its place.
    """
    folder, base = other_type(checkpoint.model_type).picture_adapter, checkpoint.base
    if folder is None or checkpoint.adapter or checkpoint.config.get(_MERGED) is True:
        return None
    hub = replace(
        base.hub, revision=base.commit, subfolder=str(PurePosixPath(base.hub.subfolder or "", folder))
    )
    if base.commit is None:
        return Location(base.name, base.folder / folder, hub, None)
    return Location.find("model", base.name, hub)


def pictures_refused(adapter: Location) -> RequestError:
    if not adapter.has(ADAPTER_CONFIG):
        return RequestError(
            f"this model sees only with the LoRA in {adapter}, which is missing. Copy that folder from the "
            f'original, or give the LoRA as adapter. If it is merged, put "{_MERGED}": true in config.json'
        )
    return RequestError(
        f"this model sees only with the LoRA in {adapter}, which is not loaded. Use Engine.from_pretrained "
        "or mmproc's own back end, with the 'peft' extra and no quantization; or give the LoRA as adapter"
    )
