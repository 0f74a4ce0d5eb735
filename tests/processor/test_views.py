"""Views, facts, offsets and plans that see the prompt, each through a plug-in that uses public names only."""

import json
import pickle
import shutil
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pytest
import safetensors.numpy
import torch
from PIL import Image
from safetensors import safe_open

from mmproc import EncodingRegistry, GenerationConfig, ImageProcessorRegistry, MultiModalProcessor
from mmproc.backends.base import Prepared
from mmproc.batch.output import codec
from mmproc.cache import MemoryCache
from mmproc.cli.drawing import save_sheet
from mmproc.encodings import Encoding
from mmproc.errors import LimitError, UuidMissError
from mmproc.image_processors import ImageProcessor, ItemPlan, PatchLayout, ViewPlan
from mmproc.inputs import Turn
from mmproc.limits import Limits
from tests.processor.reference import image, user, video
from tests.support.media import photo

LAYOUT = PatchLayout(10, 1, 1, (0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
GREY = (127, 127, 127)
TILES = ViewPlan((40, 40), (4, 4), tile_grid=(2, 3))
THUMBNAIL = ViewPlan((40, 40), (4, 4))
SMALL = ViewPlan((30, 20), (4, 4), layout=replace(LAYOUT, patch_size=5))
PHOTO = photo(400, 300)


def anything(name, value):
    return value


@dataclass(frozen=True)
class TintedPlan(ItemPlan):
    tint: int = 0


class ViewsProcessor(ImageProcessor):
    """Makes the views that the `views` option lists. By default it tiles a lone image, and no other."""

    options: ClassVar = {
        "image": {"views": anything, "main_view": anything, "token_count": anything, "tint": anything},
        "video": {"views": anything},
    }

    def options_in_prompt(self, modality, options, modalities):
        return {"views": [THUMBNAIL, TILES] if modalities.count("image") == 1 else [THUMBNAIL], **options}

    def layout(self, modality):
        return LAYOUT

    def plan_image(self, size, options):
        facts = {"unpadded": np.array(size), "tiles": [view.tile_grid for view in options["views"]]}
        return TintedPlan.of_views("image", size, grid_thw=(1, 4, 4), facts=facts, **options)

    def plan_video(self, size, frames, options):
        return ItemPlan.of_views("video", size, options["views"], grid_thw=(len(frames), 4, 4), frames=frames)

    def grid_tokens(self, grid_thw):
        return 16 * grid_thw[0]

    def max_tokens(self, modality, options):
        return 1000


class ViewsEncoding(Encoding):
    placeholders: ClassVar = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
    openers = ("<|vision_start|>",)
    closers = ("<|vision_end|>",)

    @classmethod
    def media_arrays(cls, inputs):
        return {"image_sizes": np.array([item.facts["unpadded"] for item in inputs.items])}


@pytest.fixture(scope="module")
def plugin(checkpoint, tmp_path_factory):
    ImageProcessorRegistry.register("views_vl")(ViewsProcessor)
    EncodingRegistry.register("views_vl")(ViewsEncoding)
    folder = shutil.copytree(checkpoint("qwen2_5_vl"), tmp_path_factory.mktemp("views") / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "views_vl"}))
    return lambda **options: MultiModalProcessor.from_pretrained(folder, **options)


def stretched(pixels, width, height):
    planes = torch.from_numpy(np.array(pixels)).permute(2, 0, 1)[None]
    resized = torch.nn.functional.interpolate(planes, (height, width), mode="bicubic", antialias=True)
    return resized[0].permute(1, 2, 0).numpy()


def tiles_of(pixels):
    whole = stretched(pixels, 120, 80)
    return [whole[y : y + 40, x : x + 40] for y in (0, 40) for x in (0, 40, 80)]


def pasted(pixels, size, offset):
    canvas = Image.new("RGB", size, GREY)
    canvas.paste(Image.fromarray(pixels), offset)
    return np.asarray(canvas)


def test_views_that_differ_are_one_cache_entry_and_pickle_once(plugin, tmp_path):
    cache = MemoryCache()
    processor, messages = plugin(cache=cache), [user(image(PHOTO, views=[TILES, SMALL]))]
    inputs = processor(messages)
    [entry] = cache.get([inputs.items[0].key])
    assert entry.shape == (120 * 80 + 30 * 20, 3)
    for result in (inputs, processor(messages), pickle.loads(pickle.dumps(inputs))):
        tiles, small = result.items[0].views
        np.testing.assert_array_equal(tiles.pixels, tiles_of(PHOTO))
        np.testing.assert_array_equal(small.pixels, [stretched(PHOTO, 30, 20)])
        assert (tiles.layout, small.layout) == (LAYOUT, SMALL.layout)
    assert not any(view.pixels.flags.writeable for view in inputs.items[0].views)
    assert inputs.items[0].num_tokens == 7 * 16
    assert len(pickle.dumps(inputs.items[0])) < 1.1 * entry.nbytes

    save_sheet(inputs.items, tmp_path / "sheet.png", [])
    assert Image.open(tmp_path / "sheet.png").size == (3 * (40 + 9), 2 * (40 + 18) + 20 + 18)


def test_views_that_are_alike_make_one_stack(plugin):
    [item] = plugin()([user(image(PHOTO, views=[TILES, THUMBNAIL]))]).items
    np.testing.assert_array_equal(item.pixels, [*tiles_of(PHOTO), stretched(PHOTO, 40, 40)])


def test_every_frame_of_a_video_gets_every_view(plugin):
    frames = [photo(200, 100, seed) for seed in range(3)]
    [item] = plugin(num_threads=2)([user(video(frames, views=[SMALL, TILES]))]).items
    small, tiles = item.views
    np.testing.assert_array_equal(small.pixels, [stretched(frame, 30, 20) for frame in frames])
    np.testing.assert_array_equal(tiles.pixels, [tile for frame in frames for tile in tiles_of(frame)])
    assert item.num_tokens == 3 * 7 * 16


def test_facts_and_a_stated_token_count_reach_the_result(plugin):
    processor, messages = plugin(), [user(image(PHOTO, token_count=101))]
    inputs = processor(messages)
    assert inputs.items[0].facts == {"unpadded": (400, 300), "tiles": ((1, 1), (2, 3))}
    assert inputs.to_transformers("np")["image_sizes"].tolist() == [[400, 300]]
    assert (inputs.token_type_ids == 1).sum() == 101
    assert processor.count_tokens(messages) == len(inputs)


@pytest.mark.parametrize(
    ("placement", "expected"),
    [
        ({"picture_size": (160, 120), "offset": (-20, 0)}, lambda p: stretched(p, 160, 120)[:, 20:140]),
        (
            {"picture_size": (120, 90), "offset": (0, 15)},
            lambda p: pasted(stretched(p, 120, 90), (120, 120), (0, 15)),
        ),
        ({"picture_size": (100, 75)}, lambda p: pasted(stretched(p, 100, 75), (120, 120), (0, 0))),
        ({"crop": (200, 50, 400, 250)}, lambda p: stretched(p[50:250, 200:], 120, 120)),
        ({"crop": (0, -50, 400, 350)}, lambda p: stretched(pasted(p, (400, 400), (0, 50)), 120, 120)),
    ],
    ids=["centre crop", "centred on grey", "padded right and below", "part of the source", "padded first"],
)
@pytest.mark.parametrize("coordinate_range", [None, 1000])
def test_a_mark_is_where_the_geometry_says(plugin, placement, expected, coordinate_range):
    source = np.zeros((300, 400, 3), np.uint8)
    source[100:200, 240:320, 0] = 255
    box = [240, 100, 320, 200]
    view = ViewPlan((120, 120), (4, 4), fill=GREY, **placement)
    [item] = plugin()([user(image(source, views=[SMALL, view], main_view=1))]).items
    [seen] = item.views[1].pixels
    np.testing.assert_array_equal(seen, expected(source))

    item = replace(item, coordinate_range=coordinate_range)
    ys, xs = np.nonzero(seen[..., 0].astype(int) - seen[..., 1] > 127)
    pixel = (coordinate_range or 120) / 120
    drawn = np.array([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]) * pixel
    assert item.from_source(box) == pytest.approx(drawn, abs=0.51 * pixel)
    assert item.to_source(item.from_source([box[:2], box[2:]])).ravel() == pytest.approx(box)
    assert item.from_source([]).shape == (0,)


def test_keys_cover_views_and_a_subclass_of_the_plan(plugin):
    variants = [
        {"tile_grid": (1, 2)},
        {"crop": (0, 0, 9, 9)},
        {"picture_size": (9, 9)},
        {"offset": (1, 0)},
        {"fill": GREY},
        {"layout": SMALL.layout},
        {"layout": LAYOUT},
        {},
    ]
    parts = [image(PHOTO, views=[THUMBNAIL, replace(THUMBNAIL, **change)]) for change in variants]
    parts.append(image(PHOTO, views=[THUMBNAIL, THUMBNAIL], tint=1))
    assert len({item.key for item in plugin()([user(*parts)]).items}) == len(parts)


def test_limits_cover_a_picture_that_is_mostly_cropped_away(plugin):
    view = replace(THUMBNAIL, picture_size=(40, 40_000))
    with pytest.raises(LimitError, match="pixels"):
        plugin(limits=Limits(max_image_pixels=1_000_000)).count_tokens([user(image(PHOTO, views=[view]))])


def test_a_shard_holds_turns_and_views(plugin, load, tmp_path):
    def stored(inputs):
        data = codec.encode([Prepared(len(inputs), GenerationConfig(), inputs)])
        (tmp_path / "shard").write_bytes(data)
        with safe_open(tmp_path / "shard", "np") as file:
            codec.check_version(file.metadata())
            return file.metadata()["version"], codec.decode(safetensors.numpy.load(data).get, 0).inputs

    plain = replace(load()([user(image(PHOTO))]), turns=(Turn(0, "user", 3, 9),))
    version, restored = stored(plain)
    assert (version, restored.turns[0].role, restored.turns) == ("2", "user", plain.turns)

    inputs = plugin()([user(image(PHOTO, views=[replace(TILES, picture_size=(99, 80)), SMALL]))])
    version, restored = stored(inputs)
    assert (version, restored.turns) == ("2", None)
    np.testing.assert_equal(vars(restored.items[0]), vars(inputs.items[0]))


def view_counts(inputs):
    return [len(item.views) for item in inputs.items]


def test_a_plan_sees_the_other_items_even_those_that_are_only_a_uuid(plugin):
    processor, other = plugin(), photo(90, 70)
    assert view_counts(processor([user(image(PHOTO, uuid="a"), image(other, uuid="b"))])) == [1, 1]
    a, b, unknown = ({"type": "image", "uuid": uuid} for uuid in ("a", "b", "unknown"))
    assert view_counts(processor([user(a, b)])) == [1, 1]
    assert view_counts(processor([user(a, image(other))])) == [1, 1]
    for parts, missed in [([a], ["a"]), ([a, unknown], ["unknown"])]:  # alone, `a` needs tiles
        with pytest.raises(UuidMissError) as refusal:
            processor([user(*parts)])
        assert refusal.value.uuids == missed
    assert view_counts(processor([user(image(PHOTO))])) == [2]


@pytest.mark.parametrize("overflow", ["drop_turns", "truncate"])
def test_an_image_that_overflow_leaves_alone_is_planned_alone(plugin, overflow):
    processor, talk = plugin(), {"role": "assistant", "content": "word " * 200}
    messages = [user(image(PHOTO)), talk, user(image(photo(90, 70)))]
    inputs = processor(messages, max_model_len=200, overflow=overflow)
    assert view_counts(inputs) == [2]
    assert (inputs.token_type_ids == 1).sum() == 7 * 16
    assert processor.count_tokens(messages, max_model_len=200, overflow=overflow) == len(inputs) < 200
