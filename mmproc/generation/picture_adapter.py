"""The LoRA that a model ships beside its weights, and needs in order to see. It is off for plain text."""

from __future__ import annotations

from dataclasses import replace
from pathlib import PurePosixPath

from mmproc.checkpoint.files import ADAPTER_CONFIG, Checkpoint, Location
from mmproc.errors import RequestError
from mmproc.registry import other_type

ADAPTER_NAME = "mmproc_pictures"


def picture_adapter(checkpoint: Checkpoint) -> Location | None:
    """Where it is. None if the model has none, or the caller named an adapter, which takes its place."""
    folder, base = other_type(checkpoint.model_type).picture_adapter, checkpoint.base
    if folder is None or checkpoint.adapter:
        return None
    hub = replace(
        base.hub, revision=base.commit, subfolder=str(PurePosixPath(base.hub.subfolder or "", folder))
    )
    if base.commit is None:
        location = Location(base.name, base.folder / folder, hub, None)
    else:
        location = Location.find("model", base.name, hub)
    return location if location.has(ADAPTER_CONFIG) else None


def pictures_refused(adapter: Location) -> RequestError:
    return RequestError(
        f"this model sees only with the LoRA in {adapter}, which is not loaded. Use Engine.from_pretrained "
        "or mmproc's own back end, with the 'peft' extra and no quantization; or give the LoRA as adapter"
    )
