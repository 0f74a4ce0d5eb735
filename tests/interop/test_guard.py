"""`AutoProcessor` gives way to transformers where it would give other tensors, and to a plug-in."""

import copy

import pytest
import transformers

from mmproc import AutoProcessor, EncodingRegistry
from mmproc.errors import NotNativeWarning
from mmproc.kernel import _kernel
from tests.interop.pairs import Pair
from tests.support.media import photo

TWO_SIZES = [photo(200, 100, 1), photo(60, 210, 2)]


def given_way(folder, reason, monkeypatch):
    with pytest.warns(NotNativeWarning, match=reason):
        pair = Pair(folder)
    assert not pair.ours.is_native
    monkeypatch.delattr(_kernel, "resize")
    pair.check(lambda processor: processor.image_processor(TWO_SIZES, return_tensors="pt"))


def test_a_release_that_pads_with_another_value(checkpoint, monkeypatch):
    """One picture has no padding, so only a batch shows this."""
    preprocess = transformers.PixtralImageProcessor._preprocess

    def padding_with_ones(self, *args, **options):
        features = preprocess(self, *args, **options)
        for picture, (height, width) in zip(features["pixel_values"], features["image_sizes"], strict=True):
            picture[:, height:] = picture[:, :, width:] = 1
        return features

    monkeypatch.setattr(transformers.PixtralImageProcessor, "_preprocess", padding_with_ones)
    given_way(checkpoint("pixtral"), r"image_processor .*\(pixel_values differs\)", monkeypatch)


def test_a_release_that_orders_a_videos_patches_otherwise(checkpoint, monkeypatch):
    preprocess = transformers.Qwen2VLVideoProcessor._preprocess

    def backwards(self, *args, **options):
        features = preprocess(self, *args, **options)
        features["pixel_values_videos"] = features["pixel_values_videos"].flip(0)
        return features

    monkeypatch.setattr(transformers.Qwen2VLVideoProcessor, "_preprocess", backwards)
    given_way(checkpoint("qwen2_5_vl"), r"video_processor .*\(pixel_values_videos differs\)", monkeypatch)


def test_a_release_on_which_the_fast_path_fails(checkpoint, monkeypatch):
    monkeypatch.setattr(transformers.Qwen2VLImageProcessor, "model_input_names", ["pixel_values", "grids"])
    given_way(checkpoint("qwen2_5_vl"), "KeyError: 'grids'", monkeypatch)


def test_a_plug_in_that_replaces_the_family(checkpoint, monkeypatch):
    """Qwen3.5 has Qwen3-VL's processor class, and stays fast."""
    monkeypatch.setattr(EncodingRegistry, "_classes", {"qwen3_vl": EncodingRegistry.get("qwen3_vl")})
    assert AutoProcessor.from_pretrained(checkpoint("qwen3_5"), local_files_only=True).is_native
    given_way(checkpoint("qwen3_vl"), "a plug-in has replaced the built-in family of qwen3_vl", monkeypatch)


def test_a_shallow_copy_follows_its_own_settings(qwen):
    def script(processor):
        twin = copy.copy(processor.image_processor)
        twin.image_mean = [0.1, 0.2, 0.3]
        return twin.to_dict(), twin(TWO_SIZES, return_tensors="pt"), processor.image_processor.to_dict()

    qwen.check_native(script)
