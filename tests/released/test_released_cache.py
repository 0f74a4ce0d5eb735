"""A cache folder that the release filled is still hit."""

import json
import subprocess

import pytest

from tests.released import scenes

pytestmark = pytest.mark.usefixtures("fixed_decoder_versions")


@pytest.mark.parametrize("asked_by", ["data", "uuid"])
def test_the_stored_image_and_video_are_hits(root, asked_by):
    parts = {
        "data": [scenes.image(root), scenes.video(root)],
        "uuid": [{"type": "image", "uuid": "cat-1"}, {"type": "video", "uuid": "clip-1"}],
    }
    with scenes.cache_server(root / "cache") as endpoint:
        inputs = scenes.small_processor(root, endpoint)(scenes.chat(*parts[asked_by]))
        command = [*scenes.COMMAND, "cache", "stats", "--json", "--endpoint", endpoint]
        stats = json.loads(subprocess.check_output(command))

    assert stats["misses"] == 0
    assert stats["hits"] >= 2
    assert scenes.describe(inputs) == scenes.stored("cached_inputs.json")


@pytest.mark.parametrize("decoding", scenes.DECODING)
@pytest.mark.parametrize("family", scenes.FAMILIES)
def test_items_keep_their_keys(root, family, decoding):
    if decoding == "decord":
        pytest.importorskip("decord")
    keys, stored = scenes.item_keys(root, family, decoding), scenes.stored("keys.json")[family][decoding]
    # The release's `fast_decode` made videos inexact, and those entries must not be hit.
    inexact = {name for name in stored if name.startswith("video") and "fast" in decoding}
    assert keys.keys() == stored.keys()
    assert {name for name in stored if keys[name] != stored[name]} == inexact
