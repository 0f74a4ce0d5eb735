"""Short ways to write a request, and to compare results."""

import hashlib

from tests.support.media import SAMPLES

CAT, ROCKET, CLIP = SAMPLES / "cat.jpg", SAMPLES / "rocket.jpg", SAMPLES / "clip.mp4"


def image(source=None, **fields):
    return {"type": "image", "image": source, **fields}


def video(source=None, **fields):
    return {"type": "video", "video": source, **fields}


def chat(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is this?"}]}]


def fingerprint(inputs):
    """All that a caller can see of a result."""
    arrays = [inputs.input_ids, inputs.token_type_ids, inputs.position_ids, *inputs.token_extras.values()]
    arrays += [item.pixels for item in inputs.items]
    facts = [[value for name, value in vars(item).items() if name != "pixels"] for item in inputs.items]
    return repr([[(a.shape, hashlib.sha256(a.tobytes()).hexdigest()) for a in arrays], facts, inputs.changes])
