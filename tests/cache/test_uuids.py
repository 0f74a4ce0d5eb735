"""Parts that carry a uuid, with and without their data."""

import os
import pickle
import shutil
import subprocess
import sys

import pytest
from PIL import Image

from mmproc.cache import MemoryCache
from mmproc.errors import CacheDisabledError, MMProcError, UuidMissError
from tests.cache.chats import CAT, CLIP, ROCKET, chat, fingerprint, image, video
from tests.support.media import photo

SEND = """
import os, pickle, sys
processor, messages = pickle.load(sys.stdin.buffer)
processor(messages)
os._exit(0)  # no chance to flush anything
"""


def missing(processor, messages, **options):
    with pytest.raises(UuidMissError) as caught:
        processor(messages, **options)
    assert all(uuid in str(caught.value) for uuid in caught.value.uuids)
    return caught.value.uuids


def test_another_process_is_served_by_uuid_even_after_kill_9(load, serve, folder):
    server = serve("--dir", folder / "disk")
    cat, frames = shutil.copy(CAT, folder), [photo(112, 84, seed) for seed in range(3)]
    messages = chat(
        image(cat, uuid="cat"), video(CLIP, uuid="clip"), video(frames, uuid="frames", timestamps=[0, 1, 5])
    )
    processor, expected = load(server.client(), "qwen3_vl"), load(False, "qwen3_vl")(messages)
    sent = pickle.dumps((processor, messages))
    subprocess.run([sys.executable, "-c", SEND], input=sent, check=True)
    os.unlink(cat)

    by_uuid = chat(
        {"type": "image_url", "image_url": None, "uuid": "cat"},
        {"type": "video", "uuid": "clip"},
        video(uuid="frames"),
    )
    assert fingerprint(processor(by_uuid)) == fingerprint(expected)
    assert processor.count_tokens(by_uuid) == len(expected)
    server.kill()
    server.start()
    assert fingerprint(processor(by_uuid)) == fingerprint(expected)
    server.client().clear()
    assert missing(processor, by_uuid) == ["cat", "clip", "frames"]


def test_the_bytes_decide_when_a_uuid_is_reused(load, new_cache):
    cache, uncached = new_cache(10**7), load(False)
    sender, reader = load(cache), load(cache)
    for source in (CAT, ROCKET, CAT):  # the third is a hit
        expected = fingerprint(uncached(chat(image(source))))
        assert fingerprint(sender(chat(image(source, uuid="u")))) == expected
        assert fingerprint(reader(chat(image(uuid="u")))) == expected
    for parts, sources in [
        ([image(CAT, uuid="u"), image(ROCKET, uuid="u")], [CAT, ROCKET]),
        ([image(CAT, uuid="new"), image(uuid="new")], [CAT, CAT]),
    ]:
        assert fingerprint(sender(chat(*parts))) == fingerprint(uncached(chat(*map(image, sources))))


@pytest.mark.parametrize("overflow", ["truncate", "drop_turns"])
def test_a_reused_uuid_whose_part_was_dropped_does_not_keep_its_old_picture(load, overflow):
    processor = load(None)
    cat = processor(chat(image(CAT, uuid="u")))
    assert fingerprint(processor(chat(image(uuid="u")))) == fingerprint(cat)
    turns = [*chat(image(ROCKET, uuid="u")), {"role": "assistant", "content": "A rocket."}, *chat()]
    room = 5 if overflow == "truncate" else processor.count_tokens(chat()) + 1
    assert not processor(turns, max_model_len=room, overflow=overflow).items
    assert missing(processor, chat(image(uuid="u"))) == ["u"]


def test_a_uuid_is_never_served_for_another_page_or_timing(load, tmp_path):
    processor, uncached, path = load(None), load(False), tmp_path / "pages.tif"
    first, second = (Image.fromarray(photo(56, 56, seed)) for seed in range(2))
    first.save(path, save_all=True, append_images=[second])
    processor(chat(image(path, uuid="u", page=0), image(path, uuid="u", page=1)))
    latest = processor(chat(image(uuid="u", page=1)))
    assert fingerprint(latest) == fingerprint(uncached(chat(image(path, page=1))))
    assert missing(processor, chat(image(uuid="u", page=0))) == ["u"]

    frames = [first, second] * 2
    processor(chat(video(frames, uuid="u", fps=1)))
    same = processor(chat(video(uuid="u", fps=1)))
    assert fingerprint(same) == fingerprint(uncached(chat(video(frames, fps=1))))
    for timing in ({"fps": 4}, {"source_fps": 4}, {"timestamps": [0, 2, 4, 9]}):
        assert missing(processor, chat(video(uuid="u", **timing))) == ["u"]


def test_a_miss_lists_every_uuid_to_send_again(load):
    cache = MemoryCache(400_000)
    processor = load(cache)
    processor(chat(image(CAT, uuid="evicted")))
    for seed in range(8):
        processor.count_tokens(chat(image(uuid="evicted")))  # keeps the record, but not the pixels
        processor(chat(image(photo(224, 224, seed), uuid="kept")))
    parts = [image(uuid="kept"), image(uuid="evicted"), image(uuid="new"), image(ROCKET), image(uuid="new")]
    assert sorted(missing(processor, chat(*parts))) == ["evicted", "new"]
    assert missing(processor, chat(*parts[:2])) == ["evicted"]

    kept = chat(image(uuid="kept"))
    assert missing(processor, kept, mm_processor_kwargs={"max_pixels": 10_000}) == ["kept"]
    assert missing(load(cache, "smolvlm"), kept) == ["kept"]
    assert missing(processor, chat(video(uuid="kept"))) == ["kept"]


def test_a_uuid_alone_with_the_cache_off_is_another_error(load):
    processor = load(False)
    assert len(processor(chat(image(CAT, uuid="a"))).items) == 1
    with pytest.raises(CacheDisabledError, match="cache is off") as caught:
        processor(chat(image(uuid="a"), image(CAT, uuid="b"), video(uuid="c")))
    assert isinstance(caught.value, MMProcError) and not isinstance(caught.value, UuidMissError)
    assert pickle.loads(pickle.dumps(caught.value)).uuids == ["a", "c"]


def test_with_no_server_data_succeeds_and_a_uuid_alone_misses(load, endpoint):
    processor, messages = load(endpoint), chat(image(CAT, uuid="u"))
    with pytest.warns(RuntimeWarning, match="no cache server") as caught:
        assert fingerprint(processor(messages)) == fingerprint(load(False)(messages))
        assert missing(processor, chat(image(uuid="u"))) == ["u"]
    assert len(caught) == 1
