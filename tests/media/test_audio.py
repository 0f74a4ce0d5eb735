"""`load_audio`, against the formula of the sound that was encoded."""

import base64
import io
from functools import cache

import numpy as np
import pytest

from mmproc import Limits, MediaPolicy, load_audio, load_video
from mmproc.errors import DecodeError, LimitError, MediaWarning, MMProcError, OptionError
from mmproc.media.sources import files
from tests.support.sounds import RATE, encoded, film, sweep, wav

SECONDS = 4
# The rate, format, codec and channels, and how far a sample may be from the formula's.
FILES = {
    "wav": (44_100, "wav", "pcm_s16le", "stereo", 0.001),
    "wav-24-bit": (RATE, "wav", "pcm_s24le", "mono", 0.001),
    "wav-8-bit": (8000, "wav", "pcm_u8", "mono", 0.02),
    "wav-24-bit-5.1": (48_000, "wav", "pcm_s24le", "5.1", 0.001),
    "wav-float-7.1": (22_050, "wav", "pcm_f32le", "7.1", 0.001),
    "aiff": (RATE, "aiff", "pcm_s16be", "mono", 0.001),
    "flac": (96_000, "flac", "flac", "stereo", 0.001),
    "flac-7.1": (RATE, "flac", "flac", "7.1", 0.001),
    "mp3": (44_100, "mp3", "libmp3lame", "stereo", 0.05),
    "m4a": (44_100, "ipod", "aac", "stereo", 0.1),
    "opus": (48_000, "ogg", "libopus", "stereo", 0.05),
    "webm": (48_000, "webm", "libopus", "mono", 0.05),
}
INNER = slice(800, -800)  # codecs and filters ring where the sound starts and stops


@cache
def sound_file(name):
    rate, *form, _ = FILES[name]
    as_a_browser_writes = {"live": "1", "cluster_time_limit": "500"} if name == "webm" else {}
    return encoded(sweep(SECONDS, rate), rate, *form, **as_a_browser_writes)


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_its_sound_with_no_delay_and_a_window_gives_its_share(name):
    whole, tolerance = load_audio(sound_file(name)), FILES[name][-1]
    assert whole.dtype == np.float32 and whole.ndim == 1
    assert abs(len(whole) - SECONDS * RATE) <= (16 if name == "webm" else 0)  # it counts milliseconds
    expected = sweep(len(whole) / RATE)
    np.testing.assert_allclose(whole[INNER], expected[INNER], atol=tolerance)
    window = load_audio(sound_file(name), start_time=2.75, end_time=3.5)
    if name == "webm":  # its times are rounded, so a window may be up to a millisecond off
        assert min(abs(window - np.roll(whole, lag)[44_000:56_000]).max() for lag in range(-16, 17)) < 0.05
    else:
        np.testing.assert_allclose(window, expected[44_000:56_000], atol=tolerance)


def test_raw_aac_states_no_delay_but_its_windows_agree():
    data = encoded(sweep(SECONDS, 44_100), 44_100, "adts", "aac")
    np.testing.assert_allclose(
        load_audio(data, start_time=3)[:8000], load_audio(data)[48_000:56_000], atol=0.01
    )


def test_every_source_gives_the_same(tmp_path):
    data, path = wav(sweep(1)), tmp_path / "a.wav"
    path.write_bytes(data)
    text = base64.b64encode(data).decode()
    whole = (sweep(1) * 32768).round().astype(np.int16)
    sources = [path, str(path), path.as_uri(), io.BytesIO(data), text, f"data:audio/wav;base64,{text}"]
    sources += [(whole, RATE), (RATE, np.column_stack([whole, whole])), whole / 32768]
    sources += [{"array": (whole / 32768).tolist(), "sampling_rate": RATE, "path": "a.wav"}]
    for source in [data, *sources]:
        assert np.array_equal(load_audio(source), whole / 32768)
    with pytest.raises(MMProcError, match="file"):
        load_audio(path, media_policy=MediaPolicy(allow_files=False))


def test_an_array_is_resampled_and_cut():
    window = load_audio((sweep(3, 44_100), 44_100), 24_000, start_time=1.01, end_time=2)
    np.testing.assert_allclose(window, sweep(0.99, 24_000, start=1.01), atol=0.001)


def test_sound_that_starts_late_keeps_its_time_in_the_video():
    sound = load_audio(film(2, sweep(1), delay=0.5))
    assert np.array_equal(sound, np.concatenate([np.zeros(8000), sweep(1)]))


@pytest.mark.parametrize(("form", "codec"), [("mp4", "aac"), ("mov", "pcm_s16le"), ("mp4", "libmp3lame")])
def test_a_videos_track_is_in_step_with_its_frames(form, codec):
    data = film(4, sweep(4), form=form, codec=codec)
    assert 0 <= len(load_audio(data)) - 4 * RATE <= (576 if codec == "libmp3lame" else 0)  # unstated padding
    np.testing.assert_allclose(load_audio(data, start_time=2.5, end_time=3), sweep(0.5, start=2.5), atol=0.1)


def test_an_mp3_that_changes_its_rate_and_channels_midway_keeps_its_pitch():
    bare = {"write_xing": "0", "id3v2_version": "0"}
    tones = [
        np.sin(np.arange(2 * rate, dtype=np.float32) * 2 * np.pi * 500 / rate) for rate in (44_100, 32_000)
    ]
    first = encoded(tones[0], 44_100, "mp3", "libmp3lame", "stereo", **bare)
    joined = load_audio(first + encoded(tones[1], 32_000, "mp3", "libmp3lame", "mono", **bare))
    assert len(joined) == pytest.approx(4 * RATE, abs=3000)
    assert np.abs(np.fft.rfft(joined[-20_000:-4000])).argmax() == 500


@pytest.mark.parametrize("form", [("adts", "aac"), ("ogg", "libopus")])
def test_files_that_were_joined_are_read_to_the_end(form):
    joined = load_audio(b"".join(encoded(sweep(2, 48_000), 48_000, *form) for _ in range(2)))
    assert len(joined) == pytest.approx(4 * RATE, abs=1600)
    assert np.abs(joined[56_000:60_000]).max() > 0.4


@pytest.mark.parametrize("name", ["wav", "flac", "mp3", "opus", "webm"])
def test_a_truncated_file_is_refused_unless_damage_is_allowed(name):
    half = sound_file(name)[: len(sound_file(name)) * 2 // 3 + 1]
    with pytest.raises(DecodeError, match=r"data of .* the audio is truncated"):
        load_audio(half)
    with pytest.warns(MediaWarning, match="truncated"):
        kept = load_audio(half, allow_damaged=True)
    np.testing.assert_allclose(kept[800:16_000], sweep(1)[800:], atol=0.05)


def test_damage_in_the_middle_leaves_the_rest_in_its_time():
    data = bytearray(sound_file("flac"))
    data[len(data) // 2 : len(data) // 2 + 40] = bytes(40)
    with pytest.raises(DecodeError, match="damaged at 2 s"):
        load_audio(data)
    with pytest.warns(MediaWarning):
        kept = load_audio(data, allow_damaged=True)
    np.testing.assert_allclose(kept[48_000:60_000], sweep(0.75, start=3), atol=0.001)


def test_a_wav_from_a_pipe_states_no_length():
    data = bytearray(wav(sweep(1)))
    data[4:8] = data[40:44] = b"\xff" * 4
    assert len(load_audio(data)) == RATE


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        (b"", {}, DecodeError, "empty"),
        (b"<html>not found", {}, DecodeError, "not audio in a supported format: it is a web page"),
        (film(1), {}, DecodeError, "no sound"),
        (wav(sweep(0)), {}, DecodeError, "no sound"),
        (wav(sweep(1)), {"start_time": 2}, OptionError, "the audio ends at 1 s"),
        (wav(sweep(1)), {"start_time": 0.5, "end_time": 0.2}, OptionError, "must be after"),
        (wav(sweep(1)), {"sample_rate": 0}, OptionError, "sample_rate"),
        (wav(sweep(1)), {"limits": Limits(max_decoded_bytes=1000)}, LimitError, "max_decoded_bytes"),
        (np.full(9, np.nan), {}, DecodeError, "NaN"),
        (np.zeros((99, 99, 3)), {}, DecodeError, "an array of audio is"),
        (np.arange(9), {}, DecodeError, "int64"),
    ],
    ids=range(11),
)
def test_refusals(source, options, error, message):
    with pytest.raises(error, match=message):
        load_audio(source, **options)


class Counting(io.FileIO):
    bytes_read = 0

    def read(self, size=-1):
        data = super().read(size)
        Counting.bytes_read += len(data)
        return data


LONG = {
    "wav": lambda: wav(sweep(150)),
    "mp3": lambda: encoded(sweep(5), RATE, "mp3", "libmp3lame", write_xing="0", id3v2_version="0") * 90,
    "live": lambda: encoded(sweep(150), RATE, "matroska", "pcm_s16le", "mono", live="1"),
    "film": lambda: film(150, sweep(150), fps=1),
}


@pytest.mark.parametrize("name", LONG)
def test_a_later_window_of_a_long_file_reads_only_its_own_part(name, tmp_path, monkeypatch):
    path = tmp_path / "long"
    path.write_bytes(LONG[name]())
    monkeypatch.setattr(files, "_COARSEST_TICK", -1)  # or the file is too new to be remembered
    monkeypatch.setattr(files.FileSource, "open", lambda source: Counting(source.path))
    load = (lambda *given, **times: load_video(*given, **times).frames) if name == "film" else load_audio
    whole, per_second = load(path), 1 if name == "film" else RATE

    Counting.bytes_read = 0
    window = load(path, start_time=140, end_time=142)
    np.testing.assert_allclose(window, whole[140 * per_second : 142 * per_second], atol=1e-6)
    assert Counting.bytes_read < path.stat().st_size / 4
