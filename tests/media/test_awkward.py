"""Fifty-three ordinary files that loaders get wrong, through the loaders and through the processor."""

import numpy as np
import pytest

from mmproc import MMProcError, load_image, load_video
from tests.media.chat import ask
from tests.media.clips import AWKWARD_CLIPS, bar_error, broken_videos, read_numbers
from tests.media.pictures import awkward_pictures, broken_pictures, difference

BROKEN = {"image": broken_pictures(), "video": broken_videos()}


def saved(folder, name, data):
    (folder / name).write_bytes(data)
    return str(folder / name)


def test_none_is_missing():
    assert len(awkward_pictures()) + len(AWKWARD_CLIPS) + sum(map(len, BROKEN.values())) == 53


@pytest.mark.parametrize("name", awkward_pictures())
def test_picture(name, tmp_path, processor):
    data, seen = awkward_pictures()[name]
    path, profiled = saved(tmp_path, name, data), name == "display_p3.jpg"
    tolerance = 1 if name.endswith((".png", ".tiff")) else 3
    assert difference(load_image(path, apply_color_profile=profiled), seen) <= tolerance

    process = processor(apply_color_profile=profiled)
    if seen.width > 200 * seen.height:  # Qwen's own rule
        for call in (process, process.count_tokens):
            with pytest.raises(MMProcError, match="200"):
                call(ask(path))
        return
    inputs = process(ask(path))
    (item,) = inputs.items
    assert item.source_size == seen.size
    assert difference(item.pixels[0], seen.convert("RGB").resize(item.resized_size)) <= tolerance
    assert process.count_tokens(ask(path)) == len(inputs.input_ids)


@pytest.mark.parametrize("clip", AWKWARD_CLIPS, ids=lambda clip: clip.name)
def test_clip(clip, tmp_path, processor):
    path = saved(tmp_path, clip.name, clip.data)
    video = load_video(path)
    assert video.frames.shape[1:] == (*clip.size[::-1], 3)
    assert read_numbers(video.frames) == clip.numbers
    assert video.timestamps == pytest.approx(clip.times)
    assert video.duration == pytest.approx(clip.duration)
    assert bar_error(video.frames) <= 6

    messages = ask(path, kind="video", fps=2)
    inputs = processor()(messages)
    (item,) = inputs.items
    shown = np.searchsorted(clip.times, np.array(item.timestamps) - 1e-6)
    assert item.source_size == clip.size
    assert item.timestamps == pytest.approx(clip.times[shown])
    assert read_numbers(item.pixels) == [clip.numbers[index] for index in shown]
    assert np.diff([0, *item.timestamps, clip.duration]).max() <= 1.11  # the whole clip is covered
    assert bar_error(item.pixels) <= 6
    assert processor().count_tokens(messages) == len(inputs.input_ids)


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind in BROKEN for name in BROKEN[kind]])
def test_broken_file(kind, name, tmp_path, processor):
    data, cause = BROKEN[kind][name]
    path = saved(tmp_path, name, data)
    with pytest.raises(MMProcError, match=f"{name}: .*{cause}"):
        {"image": load_image, "video": load_video}[kind](path)
    for call in (processor(), processor().count_tokens):
        with pytest.raises(MMProcError, match=f"{name}: .*{cause}"):
            call(ask(path, kind=kind))
