"""What hits and what misses. The reference is always the same call with the cache off."""

import io
import json
import os
import shutil
from dataclasses import dataclass, field
from importlib.util import find_spec

import numpy as np
import pytest
from PIL import Image, ImageCms

from mmproc import MultiModalProcessor
from mmproc.cache import MemoryCache, Record
from mmproc.errors import UuidMissError
from mmproc.image_processors import Frames, ItemPlan
from mmproc.media import DecodeOptions
from mmproc.processing.items import keys
from mmproc.processing.kinds import MEDIA_KINDS
from tests.cache.chats import CAT, CLIP, ROCKET, chat, fingerprint, image, video
from tests.cache.servers import assert_unchangeable
from tests.support.checkpoints import NAMES
from tests.support.media import photo


@pytest.fixture
def decodes(monkeypatch):
    """The kind of each item that the processor has decoded."""
    log = []

    def logged(name, load):
        return lambda *arguments: log.append(name) or load(*arguments)

    for name, kind in MEDIA_KINDS.items():
        monkeypatch.setattr(kind, "load", logged(name, kind.load))
    return log


@pytest.fixture
def distinct(load):
    """`distinct(messages, ...)` checks a call that shares a cache with the earlier ones, but no key."""
    cache, seen = MemoryCache(), set()

    def check(messages, name="qwen2_5_vl", **options):
        cached = load(cache, name, **options)(messages)
        assert fingerprint(cached) == fingerprint(load(False, name, **options)(messages))
        assert seen.isdisjoint(item.key for item in cached.items)
        seen.update(item.key for item in cached.items)

    return check


def test_a_hit_equals_the_uncached_result_and_decodes_nothing_in_every_family(load, new_cache, decodes):
    cache = new_cache(10**8)
    for name in NAMES:
        clips = [] if name in ("paddleocr_vl", "idefics3") else [video(CLIP, num_frames=3)]
        messages = chat(image(CAT), *clips, image(ROCKET), image(CAT))
        expected = fingerprint(load(False, name)(messages))
        processor = load(cache, name)
        decodes.clear()
        for _ in range(2):
            inputs = processor(messages)
            assert fingerprint(inputs) == expected, name
            assert len(decodes) == 2 + len(clips), name  # so no family found another's entry
            for item in inputs.items:
                assert_unchangeable(item.pixels)


def test_the_default_cache_is_on_and_results_do_not_alias_it(load, decodes):
    processor, array = load(None), photo(56, 56)  # a size that needs no resizing
    first = processor(chat(image(array)))
    expected = first.to_transformers("np")["pixel_values"].copy()
    first.to_transformers("np")["pixel_values"][:] = 0
    array[:] = 0
    again = processor(chat(image(photo(56, 56))))
    np.testing.assert_array_equal(again.to_transformers("np")["pixel_values"], expected)
    assert decodes == ["image"]


def test_the_content_decides_not_the_name_size_or_date(load, decodes, tmp_path):
    processor, path = load(None), tmp_path / "a.bmp"
    Image.fromarray(photo(900, 700)).save(path)
    before, status = processor(chat(image(path))), path.stat()
    for source in (shutil.copy(path, tmp_path / "b"), path.read_bytes(), path.as_uri()):
        assert fingerprint(processor(chat(image(source)))) == fingerprint(before)
    assert len(decodes) == 1

    with path.open("r+b") as file:
        file.seek(status.st_size * 2 // 3)
        file.write(bytes(30_000))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = processor(chat(image(path)))
    assert fingerprint(after) == fingerprint(load(False)(chat(image(path))))
    assert not np.array_equal(after.items[0].pixels, before.items[0].pixels)


def test_keys_cover_geometry_and_decoding_options(distinct):
    ghost = Image.fromarray(photo(400, 300))
    ghost.putalpha(100)
    file = io.BytesIO()
    ghost.save(file, "PNG", icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    messages = chat(image(file.getvalue()))
    distinct(messages)
    distinct(messages, mm_processor_kwargs={"max_pixels": 20_000})
    distinct(chat(image(file.getvalue(), max_pixels=10_000)))
    distinct(messages, background=(0, 0, 0))
    distinct(messages, apply_color_profile=True)
    distinct(messages, fast_decode=True)
    distinct(messages, "smolvlm")
    distinct(messages, "smolvlm", mm_processor_kwargs={"do_image_splitting": False})


def test_keys_cover_frame_sampling_and_the_backend(distinct):
    for options in ({}, {"fps": 1}, {"num_frames": 2}, {"num_frames": 2, "start_time": 1}, {"end_time": 2}):
        distinct(chat(video(CLIP, **options)))
    if find_spec("decord"):
        distinct(chat(video(CLIP)), video_backend="decord")
    frames = [photo(112, 84, seed) for seed in range(2)]
    for part in (video(frames), video(frames[::-1]), video(frames, timestamps=[0, 9])):
        distinct(chat(part), "ernie4_5_vl")  # which draws the times on the frames
    distinct(chat(video(frames, draw_on_frames=False)), "ernie4_5_vl")


def test_keys_cover_all_that_a_viewer_sees_of_a_picture_in_memory(distinct, tmp_path):
    array = photo(56, 56)
    indexed = Image.fromarray(array).quantize(8)
    recoloured, holed, turned = indexed.copy(), indexed.copy(), indexed.copy()
    recoloured.putpalette(indexed.getpalette()[::-1])
    holed.info["transparency"] = 0
    turned.getexif()[0x0112] = 3
    for source in (array, array[::-1], array.reshape(28, 112, 3), indexed, recoloured, holed, turned):
        distinct(chat(image(source)))
    Image.fromarray(array).save(tmp_path / "pages.tif", save_all=True, append_images=[indexed])
    for page in range(2):
        distinct(chat(image(tmp_path / "pages.tif", page=page)))


def test_keys_cover_the_checkpoints_filter_and_the_format_version(checkpoint, tmp_path, monkeypatch):
    def key(folder):
        return MultiModalProcessor.from_pretrained(folder)(chat(image(CAT))).items[0].key

    folder = shutil.copytree(checkpoint("qwen2_5_vl"), tmp_path / "copy")
    original = key(folder)
    assert original == key(checkpoint("qwen2_5_vl"))
    with monkeypatch.context() as patch:
        patch.setattr(keys, "FORMAT_VERSION", keys.FORMAT_VERSION + 1)
        assert key(folder) != original
    config = folder / "preprocessor_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"resample": 2}))
    assert key(folder) != original


@dataclass(frozen=True)
class TintedPlan(ItemPlan):
    tint: int = 0
    note: str = field(default="", repr=False)


def test_a_plugins_own_plan_has_the_key_that_the_first_release_gave_it():
    frames = Frames((0, 3), (0.0, 0.1), 2.5, 0.8, True)
    plan = TintedPlan(
        "video", (9, 8), (4, 2), (2, 2, 4), (1, 1, 2), (1, 1, 1), frames, ((6, 4),), True, 7, "x"
    )
    key = keys.Keys("acme", DecodeOptions()).of_pixels(b"\x00'x", "av 1", 0, plan, "bicubic")
    assert key == "23318238f4cf433cd12c1c8fc660cf59d5faf3af8f9ebb1c675c940584a7e12f"


def test_a_blank_picture_that_0_1_recorded_is_asked_for_again(load):
    class AsOf01(MemoryCache):
        def put(self, items):
            """Its records end with their line of JSON."""
            records = {key: each.tobytes() for key, each in items.items() if isinstance(each, Record)}
            cut = {key: Record.of(data[: data.index(b"\n") + 1]) for key, data in records.items()}
            super().put({**items, **cut})

    blank = np.full((56, 56, 3), 255, np.uint8)
    old, new = load(AsOf01()), load(MemoryCache())
    for processor in (old, new):
        processor(chat(image(blank, uuid="blank"), image(CAT, uuid="cat")))
    with pytest.raises(UuidMissError) as miss:
        old(chat(image(uuid="blank"), image(uuid="cat")))
    assert list(miss.value.uuids) == ["blank"]
    assert new(chat(image(uuid="blank"))).items[0].pixels.min() == 255
