"""Rows that are a whole document, a window of a recording or a sample of the job, and their exports."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import av
import numpy as np
import pytest
from openpyxl import load_workbook
from openpyxl.utils.escape import unescape
from PIL import Image

from mmproc import MultiModalProcessor, load_audio
from mmproc.batch import Shards, preprocess, read_results
from mmproc.batch.output.export import export_results
from mmproc.errors import BatchError, OptionError
from tests.batch.helpers import questions, read, read_output, value, write_archive, write_rows
from tests.batch.scripted import run_scripted, write_output
from tests.support.media import photo
from tests.support.sounds import RATE, encoded, film, noisy

pytestmark = pytest.mark.filterwarnings("ignore::mmproc.errors.OptionWarning")


def write_pdf(path, pages):
    first, *others = (Image.fromarray(photo(84, 56, seed)) for seed in range(pages))
    first.save(path, save_all=True, append_images=others)
    return path


def write_clock(path, seconds, rate=4):
    """A video whose frame n has the grey level 2n."""
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate, {"g": "8", "qp": "0"})
        stream.width = stream.height = 64
        for number in range(round(seconds * rate)):
            frame = av.VideoFrame.from_ndarray(np.full((64, 64, 3), 2 * number % 256, np.uint8))
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def test_per_file_makes_one_row_of_a_document_and_resumes(model, tmp_path):
    (scans := tmp_path / "scans").mkdir()
    write_pdf(scans / "a.pdf", 3), write_pdf(scans / "b.pdf", 1)
    options = {"prompt": "Total?", "per": "file", "pages": "1,3", "workers": 1}
    assert preprocess(model, scans, tmp_path / "shards", **options).succeeded == 2
    shards = Shards(tmp_path / "shards")
    assert {name: len(row.items) for name, row in zip(shards.ids, shards, strict=True)} == {
        "a.pdf": 2,
        "b.pdf": 1,
    }
    assert preprocess(model, scans, tmp_path / "shards", **options).resumed == 2
    with pytest.raises(BatchError, match="has changed"):
        preprocess(model, scans, tmp_path / "shards", **options | {"pages": "1"})


def test_per_page_also_splits_a_rows_own_document(tmp_path):
    row = {"prompt": "Read.", "document": str(write_pdf(tmp_path / "a.pdf", 3))}
    rows = read([row | {"id": "a", "pages": "2-3"}, row | {"id": "b", "pages": "4"}], per="page")
    assert [row.id for row in rows] == ["a#page=2", "a#page=3", "b"]
    assert value(rows[1])["pages"] == "3" and "no page 4" in value(rows[2]).message


@pytest.mark.parametrize("name", ["clip.mp4", pytest.param("clip.mkv", marks=pytest.mark.slow)])
def test_each_window_has_its_own_frames_and_their_true_times(checkpoint, tmp_path, name):
    (videos := tmp_path / "videos").mkdir()
    write_clock(videos / name, 25)
    write_clock(videos / "short.mp4", 10.25)
    model, options = checkpoint("qwen3_vl"), {"prompt": "What?", "every": 10, "workers": 1}
    preprocess(model, videos, tmp_path / "shards", **options)

    shards, processor = Shards(tmp_path / "shards"), MultiModalProcessor.from_pretrained(model)
    assert shards.ids == [f"{name}#t=0,10", f"{name}#t=10,20", f"{name}#t=20,25", "short.mp4#t=0,10.25"]
    for index, (start, end) in enumerate([(0, 10), (10, 20), (20, 25)]):
        (item,) = shards[index].items
        seconds = item.pixels.mean(axis=(1, 2, 3)) / 8
        assert seconds[0] == pytest.approx(start, abs=0.2) and end - 1 < seconds[-1] < end
        assert f"<{start}.2 seconds>" in processor.tokenizer.decode(shards[index].input_ids.tolist())

    (videos / name).unlink()
    assert preprocess(model, videos, tmp_path / "shards", **options).resumed == 4


def test_windows_lie_within_a_rows_own_times_and_a_bad_recording_is_one_row(tmp_path):
    clip = str(write_clock(tmp_path / "clip.mp4", 25))
    rows = {
        "part": {"video": clip, "start_time": "0:05", "end_time": 12},
        "gone": {"video": "gone.mp4"},
        "two": {"videos": [clip, clip]},
        "late": {"video": clip, "start_time": 30},
        "text": {},
    }
    made = read([{"id": name, "prompt": "What?", **row} for name, row in rows.items()], every=2.5)
    assert [row.id for row in made] == ["part#t=5,7.5", "part#t=7.5,10", "part#t=10,12", *list(rows)[1:]]
    assert [value(row).code for row in made[3:6]] == ["media_unavailable", *["invalid_request"] * 2]
    with pytest.raises(OptionError, match="nothing to apply to"):
        read(questions(2), every=60)


@pytest.mark.slow
def test_the_windows_of_an_archived_recording_share_its_bytes(model, tmp_path):
    content = write_clock(tmp_path / "clip.mkv", 6).read_bytes() + b"\xec\x10\x04\x00\x00" + bytes(2**18)
    archive = write_archive(tmp_path / "clips.zip", {"clip.mkv": content})
    assert [len(row.payload) < 1000 for row in read(archive, prompt="What?", every=2)] == [True] * 3
    assert preprocess(model, archive, tmp_path / "shards", prompt="What?", every=2, workers=1).succeeded == 3


@pytest.mark.slow
def test_windows_of_sound_and_of_a_film_whose_sound_ends_early_have_their_own_samples(tmp_path):
    from tests.support.hearing import hearer

    (tmp_path / "talk.mp3").write_bytes(encoded(noisy(5), RATE, "mp3", "libmp3lame"))
    (tmp_path / "film.mkv").write_bytes(film(6, noisy(3)))
    rows = [{"id": "talk", "prompt": "What?", "audio": tmp_path / "talk.mp3"}]
    rows += [{"id": "film", "prompt": "What?", "video": tmp_path / "film.mkv"}]
    processor = hearer("gemma4").ours
    preprocess(processor.checkpoint.name, rows, tmp_path / "shards", every=2, workers=1)

    shards = Shards(tmp_path / "shards")
    assert not shards.errors
    assert shards.ids == [f"talk#t={span}" for span in ("0,2", "2,4", "4,5")] + [
        f"film#t={span}" for span in ("0,2", "2,4", "4,6")
    ]
    part = {"type": "audio", "audio": load_audio(tmp_path / "talk.mp3")[2 * RATE : 4 * RATE]}
    (expected,) = processor([{"role": "user", "content": [part, "What?"]}]).items
    np.testing.assert_allclose(shards[1].items[0].pixels, expected.pixels, atol=1e-3)


@pytest.mark.slow
def test_a_remote_recording_is_not_downloaded_for_each_window(model, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    write_clock(tmp_path / "clip.mp4", 10)
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        rows = [{"prompt": "What?", "video": f"http://127.0.0.1:{server.server_port}/clip.mp4"}]
        summary = preprocess(model, rows, tmp_path / "shards", every=2, workers=1)
        server.shutdown()
    assert summary.succeeded == 5 and len(asked) == 2  # to time it, and for the worker


def test_a_sample_is_spread_kept_and_projected(model, folder, tmp_path):
    rows, output = write_rows(folder / "rows.jsonl", questions(40)), tmp_path / "out.jsonl"
    sampled = run_scripted(model, rows, output, sample=4)
    assert sorted(int(name[1:]) // 10 for name in read_output(output)) == [0, 1, 2, 3]
    assert sampled.unsampled == 36 and "Projected for all 40 rows" in str(sampled)
    assert run_scripted(model, rows, output, sample=4).rows == 4

    rest = run_scripted(model, rows, output)
    assert rest.resumed == 4 and read_results(output)["custom_id"].to_pylist() == [f"q{n}" for n in range(40)]
    assert sampled.projection.prompt_tokens == pytest.approx(
        sampled.prompt_tokens + rest.prompt_tokens, rel=0.05
    )
    with pytest.raises(OptionError, match="not an iterator"):
        run_scripted(model, iter(questions(3)), output, sample=1)


def test_xlsx_holds_text_as_text_and_all_of_it(tmp_path):
    texts = ["=1+1", "007", "#N/A", " 2024-03-04 ", "a\x01b\r\n_x0041_", "😀\x02" * 20_000]
    answers = {f"a.pdf#page={number}": text for number, text in enumerate(texts, 1)}
    output = write_output(tmp_path / "out.jsonl", answers, kept={"code": 10**17 + 1, "price": 2.5})
    export_results(output, tmp_path / "out.xlsx")

    header, *rows = load_workbook(tmp_path / "out.xlsx").active.rows
    for number, (text, cells) in enumerate(zip(texts, rows, strict=True), 1):
        row = {name.value: cell for name, cell in zip(header, cells, strict=True)}
        pieces = [cell for name, cell in row.items() if name.startswith("text") and cell.value]
        assert "".join(unescape(cell.value) for cell in pieces) == text
        assert {cell.data_type for cell in pieces} == {"s"}
        assert [row[name].value for name in ("file", "page", "code", "price")] == [
            "a.pdf",
            number,
            str(10**17 + 1),
            2.5,
        ]


@pytest.mark.parametrize("suffix", [".srt", ".vtt"])
def test_ffmpeg_reads_the_subtitles_as_they_were_answered(tmp_path, suffix):
    hostile = "1 < 2 & <b>so</b>\n\n7\n00:00:01,000 --> 00:00:02,000"
    answers = {"a.mp4#t=0,60": "Héllo", "a.mp4#t=60,120": " ", "a.mp4#t=3600,3601.25": hostile}
    output = write_output(tmp_path / "out.jsonl", answers)
    export_results(output, tmp_path / f"out{suffix}")

    with av.open(tmp_path / f"out{suffix}") as container:
        packets = [packet for packet in container.demux() if packet.size]
        times = [(packet.pts * packet.time_base, packet.duration * packet.time_base) for packet in packets]
        shown = [packet.decode()[0].dialogue.decode().replace("\u2060", "") for packet in packets]
    assert times == [(0, 60), (3600, 1.25)] and shown == ["Héllo", hostile.replace("\n\n", "\n")]
    assert read_results(output).select(["file", "start", "end"]).to_pylist()[2] == {
        "file": "a.mp4",
        "start": 3600,
        "end": 3601.25,
    }


def test_subtitles_of_several_recordings_or_none_are_refused_before_the_job(model, tmp_path):
    for ids, message in [(["a#t=0,1", "b#t=0,1"], "one recording"), (["a"], "--every")]:
        rows = [{"id": name, "prompt": "Hi"} for name in ids]
        with pytest.raises(OptionError, match=message):
            run_scripted(model, rows, tmp_path / "out.jsonl", export=tmp_path / "out.srt")
    assert not any(tmp_path.iterdir())
