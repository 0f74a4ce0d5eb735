"""Sound in jobs, commands and the server."""

import base64
import json
import tarfile

import pytest
from typer.testing import CliRunner

from mmproc import Engine, GenerationConfig
from mmproc.batch import Shards, preprocess, run_batch
from mmproc.cli.app import app
from tests.server.servers import Server
from tests.support.hearing import hearer, question
from tests.support.media import photo
from tests.support.sounds import RATE, encoded, film, noisy, wav

pytestmark = pytest.mark.slow


@pytest.fixture
def recordings(tmp_path):
    from PIL import Image

    folder = tmp_path / "in"
    folder.mkdir()
    (folder / "a.wav").write_bytes(wav(noisy(2)))
    (folder / "b.mp3").write_bytes(encoded(noisy(1), RATE, "mp3", "libmp3lame"))
    (folder / "c.mkv").write_bytes(film(1, noisy(1)))
    Image.fromarray(photo(40, 30)).save(tmp_path / "cat.png")
    return folder


def heard(out):
    """For each row, its items' modalities, or for a sound the seconds that it covers."""
    return [[item.facts.get("seconds", item.modality) for item in row.items] for row in Shards(out)]


def test_folders_tables_and_archives_give_their_sound(recordings, tmp_path):
    model = hearer("gemma4_unified").folder
    with tarfile.open(tmp_path / "set.tar", "w") as archive:
        archive.add(recordings / "a.wav", "0001.wav")
    (tmp_path / "late.mkv").write_bytes(film(2, noisy(2.5)))
    (tmp_path / "browser").mkdir()
    (tmp_path / "browser/memo.webm").write_bytes(encoded(noisy(1), RATE, "webm", "libopus", live="1"))
    (tmp_path / "clips.csv").write_text("recording,start_time\nin/a.wav,0:00.5\n")
    (tmp_path / "both.csv").write_text("image,audio\ncat.png,in/b.mp3\n")
    (tmp_path / "two.csv").write_text("first,second\nin/a.wav,in/b.mp3\n")
    rows = [{"video": "in/c.mkv", "audio": False}, {"audios": ["in/a.wav", "in/b.mp3"], "end_time": 0.5}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for name, options, expected in [
        ("in", {}, [[(0, 2)], [(0, 1)], ["video", (0, 1)]]),
        ("late.mkv", {"every": 1}, [["video", (0, 1)], ["video", (1, 2.5)]]),
        ("in/a.wav", {"every": 1.5}, [[(0, 1.5)], [(1.5, 2)]]),
        ("browser", {}, [[(0, pytest.approx(1, abs=0.002))]]),
        ("set.tar", {}, [[(0, 2)]]),
        ("clips.csv", {}, [[(0.5, 2)]]),
        ("both.csv", {}, [["image", (0, 1)]]),
        ("two.csv", {"audio_column": "second"}, [[(0, 1)]]),
        ("rows.jsonl", {}, [["video"], [(0, 0.5), (0, 0.5)]]),
    ]:
        out = tmp_path / f"out-{name.replace('/', '-')}"
        summary = preprocess(model, tmp_path / name, out, prompt="What is said?", workers=1, **options)
        assert not summary.failed and not summary.without_sound and heard(out) == expected, name


def test_a_job_answers_as_the_engine_does(recordings, tmp_path):
    model = hearer("qwen3_omni_moe")
    config = GenerationConfig(max_new_tokens=4, temperature=0)
    parts = [
        {"audio": recordings / "a.wav"},
        {"audio": recordings / "b.mp3"},
        {"video": recordings / "c.mkv"},
    ]
    with Engine(model.model, model.ours) as engine:
        expected = [result.text for result in engine.generate(list(map(question, parts)), config)]
    run_batch(
        model.folder, recordings, tmp_path / "out.jsonl", prompt="What is said?", config=config, workers=1
    )
    lines = sorted(
        map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()), key=lambda line: line["custom_id"]
    )
    assert [line["response"]["body"]["choices"][0]["message"]["content"] for line in lines] == expected


def test_a_model_that_cannot_hear_says_so(checkpoint, recordings, tmp_path):
    model, rows = str(checkpoint("qwen2_vl")), [{"video": str(recordings / "c.mkv"), "prompt": "Said?"}]
    summary = run_batch(
        model, rows, tmp_path / "out.jsonl", config=GenerationConfig(max_new_tokens=1), workers=1
    )
    assert "sound was left out of 1 of the rows" in str(summary)
    shown = CliRunner().invoke(app, ["inspect", "--model", model, "--video", rows[0]["video"]])
    assert "left out the sound of the video" in shown.output


def test_inspect_shows_what_is_heard(recordings):
    model = str(hearer("gemma4").folder)
    shown = CliRunner().invoke(app, ["inspect", "--model", model, "--audio", str(recordings / "a.wav")])
    assert "a.wav\n  heard   from 0.00 s to 2.00 s\n  tokens  50\n" in shown.output


def test_the_server_takes_openais_spelling(recordings):
    model = hearer("gemma4_unified")
    data = base64.b64encode((recordings / "b.mp3").read_bytes()).decode()
    messages = question({"type": "input_audio", "input_audio": {"data": data, "format": "mp3"}})
    with Engine(model.model, model.ours) as engine:
        (expected,) = engine.generate([messages], GenerationConfig(max_new_tokens=4, temperature=0))
    with Server(model.folder, "--dtype", "float32") as server:
        answer = server.create(messages, max_tokens=4, temperature=0)
    assert answer.choices[0].message.content == expected.content
    assert answer.usage.prompt_tokens == expected.usage.prompt_tokens
