import numpy as np
import pytest

from mmproc import load_image, load_video
from mmproc.errors import DecodeError, MediaError, OptionError
from tests.media.clips import PLAIN, numbered, read_numbers
from tests.media.pictures import card, cutout, difference, encode, on
from tests.support.media import photo

RGB = photo(30, 20)
CLIP = np.stack([numbered(number, 32, 16) for number in range(6)])


@pytest.mark.parametrize(
    "array",
    [
        RGB,
        RGB.transpose(2, 0, 1),
        RGB.transpose(2, 0, 1).copy(),
        np.asfortranarray(RGB),
        RGB[::-1, ::-1].copy()[::-1, ::-1],
        RGB / 255,
        (RGB / 255).astype(np.float16),
        RGB.astype(np.float32),
        RGB.astype(np.int64),
        RGB.astype(np.uint16) * 257,
        (RGB.astype(np.uint16) * 257).astype(">u2"),
        np.dstack([RGB, RGB[..., 0] | 255]),
    ],
)
def test_layouts_and_types(array):
    pixels = load_image(array)
    assert np.array_equal(pixels, RGB)
    assert pixels.flags.c_contiguous
    assert not np.shares_memory(pixels, array)


def test_a_torch_tensor():
    import torch

    tensor = (torch.from_numpy(RGB).permute(2, 0, 1) / 255).requires_grad_()
    assert np.array_equal(load_image(tensor), RGB)
    assert np.abs(load_image(tensor.bfloat16()).astype(int) - RGB).max() <= 1


def test_grey_masks_and_alpha():
    grey = RGB[..., 0]
    for array in (grey, grey[..., None], grey[None]):
        assert np.array_equal(load_image(array), np.dstack([grey] * 3))
    assert np.array_equal(load_image(grey > 99)[..., 1], 255 * (grey > 99))
    assert difference(load_image(np.asarray(cutout()), background="blue"), on("blue", cutout())) < 0.01


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        ([-1.0, 0.5, 1.0], [0, 191, 255]),
        ([0.0, 1.0, 4.0], [0, 64, 255]),
        ([0.0, 250.0, 1000.0], [0, 64, 255]),
        ([-0.02, 0.2, 1.03], [0, 51, 255]),
        ([np.nan, 0.2, np.inf], [0, 51, 255]),
        ([-1000, 0, 3000], [0, 64, 255]),
    ],
)
def test_samples_outside_the_usual_ranges_are_stretched(samples, expected):
    assert load_image(np.array([samples]))[0, :, 0].tolist() == expected


@pytest.mark.parametrize("shape", [(3, 20, 3), (3, 20, 4), (4, 20, 1), (1, 20, 4)])
def test_an_ambiguous_layout_is_refused(shape):
    with pytest.raises(DecodeError, match="ambiguous"):
        load_image(np.zeros(shape, np.uint8))


@pytest.mark.parametrize(
    "value",
    [*map(np.zeros, [(), (9,), (0, 5, 3), (20, 30, 5), (2, 20, 30, 3)]), np.array([["a"]]), [RGB], 7, None],
)
def test_what_is_no_image_is_refused(value):
    with pytest.raises(MediaError):
        load_image(value)


@pytest.mark.parametrize("frames", [CLIP, CLIP.transpose(0, 3, 1, 2), CLIP / 255, list(CLIP), tuple(CLIP)])
def test_frames_with_a_rate_are_all_kept(frames):
    video = load_video(frames, fps=4)
    assert np.array_equal(video.frames, CLIP)
    assert (video.timestamps.tolist(), video.duration) == ([0, 0.25, 0.5, 0.75, 1, 1.25], 1.5)
    assert read_numbers(load_video(frames, fps=4, num_frames=3).frames) == [0, 2, 4]


def test_frames_with_timestamps_are_sampled_by_time():
    times = [0, 0.1, 0.2, 0.3, 2, 3]
    assert load_video(CLIP, timestamps=times).timestamps.tolist() == times
    video = load_video(list(CLIP), fps=1, timestamps=times)
    assert (read_numbers(video.frames), video.timestamps.tolist()) == ([0, 3, 4], [0, 0.3, 2])


def test_a_dark_frame_is_scaled_like_its_clip():
    frames = np.stack([np.full((8, 8, 3), 1.0), np.full((8, 8, 3), 200.0)])
    assert load_video(frames, fps=1).frames[:, 0, 0, 0].tolist() == [1, 200]


def test_a_list_mixes_sources_and_takes_its_first_size(tmp_path):
    card().save(tmp_path / "frame.png")
    video = load_video(
        [card(), tmp_path / "frame.png", encode(card(336, 224), "PNG"), np.array(card())], fps=1
    )
    assert max(difference(frame, card()) for frame in video.frames) < 1


@pytest.mark.parametrize("times", [[0, 1], [0, 2, 1, 3, 4, 5], [-1, 0, 1, 2, 3, 4], [np.nan] * 6, "soon"])
def test_bad_timestamps_are_refused(times):
    with pytest.raises(OptionError, match="timestamps"):
        load_video(CLIP, timestamps=times)


def test_what_is_no_video_is_refused():
    for value in (RGB, card(), [], [[RGB]]):
        with pytest.raises(MediaError):
            load_video(value)
    with pytest.raises(DecodeError, match=r"frame 1: .*empty"):
        load_video([RGB, b""])
    with pytest.raises(OptionError, match="its own times"):
        load_video(PLAIN.data, timestamps=range(40))
