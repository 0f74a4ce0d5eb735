"""`mmproc report`: what the page holds, and how a real browser shows it."""

import json
import os
import shutil
import subprocess
from html.parser import HTMLParser
from urllib.parse import unquote

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from mmproc import load_image
from mmproc.batch import write_report
from mmproc.batch.report.page import differences
from mmproc.cli.app import app
from mmproc.errors import OptionError
from tests.batch.helpers import write_archive
from tests.batch.scripted import completion, run_scripted, write_output
from tests.support.media import SAMPLES
from tests.support.waiting import wait_until

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
HOSTILE = "</pre><script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\">&amp;"


class Rows(HTMLParser):
    """`by_id` has each row's texts by tag, and the paths of its pictures, in the page's order."""

    def __init__(self, path):
        super().__init__()
        self.folder, self.tag, self.rows = path.parent, None, [{}]
        self.feed(path.read_text())
        self.by_id = {row["h3"][0].strip(): row for row in self.rows[1:]}

    def handle_starttag(self, tag, attributes):
        self.tag = tag
        if tag == "article":
            self.rows.append({"img": []})
        elif tag == "img":
            self.rows[-1]["img"].append(self.folder / unquote(dict(attributes)["src"]))

    def handle_endtag(self, tag):
        self.tag = None

    def handle_data(self, text):
        self.rows[-1].setdefault(self.tag, []).append(text)


def shows(path, pixels):
    shown = Image.open(path)
    return np.abs(np.asarray(shown, int) - np.asarray(Image.fromarray(pixels).resize(shown.size))).mean() < 8


@pytest.mark.slow
def test_each_row_is_beside_its_picture_and_the_suspect_come_first(model, tmp_path):
    (scans := tmp_path / "scans").mkdir()
    for path in ("media/cat.jpg", "media/clip.mp4", "documents/report.pdf"):
        shutil.copy(SAMPLES.parent / path, scans)
    (scans / "torn.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    output, report = tmp_path / "out.jsonl", tmp_path / "my report.html"
    run_scripted(
        model, scans, output, prompt="Read it.", dpi=30, texts=["A cat.", "A film.", "One.", "again " * 200]
    )

    done = CliRunner().invoke(app, ["report", str(output), str(report)])
    assert done.exit_code == 0 and "5 rows, 2 suspect" in done.stdout
    rows = Rows(report).by_id
    assert list(rows) == ["report.pdf#page=2", "torn.png", "cat.jpg", "clip.mp4", "report.pdf#page=1"]
    assert [len(row["img"]) for row in rows.values()] == [1, 0, 1, 4, 1]
    assert shows(rows["cat.jpg"]["img"][0], load_image(scans / "cat.jpg"))
    assert rows["cat.jpg"]["p"] == ["Read it."] and rows["cat.jpg"]["pre"] == ["A cat."]
    assert rows["report.pdf#page=1"]["img"] != rows["report.pdf#page=2"]["img"]
    assert rows["report.pdf#page=2"]["li"][0].startswith("answer_looped")

    shutil.copy(SAMPLES / "rocket.jpg", scans / "cat.jpg")  # which the model never saw
    assert write_report(output, report).without_pictures == 1
    assert not Rows(report).by_id["cat.jpg"]["img"] and not rows["cat.jpg"]["img"][0].exists()


@pytest.mark.slow
def test_pictures_come_from_an_archive_that_has_moved_and_from_rows_in_memory(model, tmp_path):
    output, report, cat = tmp_path / "out.jsonl", tmp_path / "report.html", SAMPLES / "cat.jpg"
    archive = write_archive(tmp_path / "a.zip", {"cat.jpg": cat.read_bytes()})
    run_scripted(model, archive, output, prompt="What?")
    moved = archive.rename(tmp_path / "b.zip")
    assert write_report(output, report) == (1, 0, 1)
    assert write_report(output, report, moved) == (1, 0, 0)
    assert shows(Rows(report).by_id["cat.jpg"]["img"][0], load_image(cat))

    run_scripted(model, [{"prompt": "What?", "image": cat}], tmp_path / "list.jsonl")
    write_report(tmp_path / "list.jsonl", report)
    assert shows(Rows(report).by_id["1"]["img"][0], load_image(cat))


@pytest.mark.slow
def test_a_report_inside_the_input_adds_no_rows_to_the_job(model, folder):
    run_scripted(model, folder, folder / "out.jsonl", prompt="What?")
    assert write_report(folder / "out.jsonl", folder / "report.html") == (4, 0, 0)
    with pytest.warns(UserWarning):  # of the files that are no media
        assert run_scripted(model, folder, folder / "out.jsonl", prompt="What?").rows == 4


def test_the_recorded_prompt_has_no_secret_and_still_finds_pictures(model, folder, tmp_path, monkeypatch):
    for name in ("MMPROC_PDF_PASSWORD", "OPENAI_API_KEY", "HF_TOKEN"):
        monkeypatch.setenv(name, f"hush-{name}")
    output, report = tmp_path / "out.jsonl", tmp_path / "report.html"
    prompt = "Is it (https://me:hush@example.com/a.png?X-Amz-Signature=hush ) or hush-MMPROC_PDF_PASSWORD?"
    system = "Use hush-OPENAI_API_KEY, hush-HF_TOKEN and s3://id:hu/sh@bucket/a#token=hush"
    run_scripted(model, folder / "0.png", output, prompt=prompt, system=system)
    assert "hush" not in output.read_text()
    assert json.loads(output.read_text())["provenance"]["input"]["options"] == {
        "prompt": "Is it (https://example.com/a.png ) or ***?",
        "system": "Use ***, *** and s3://bucket/a",
    }
    assert write_report(output, report).without_pictures == 0 and "hush" not in report.read_text()


def test_a_report_never_replaces_an_output(tmp_path):
    output = write_output(tmp_path / "out.html", {"a": "b"})
    for path in (output, tmp_path / "rows.jsonl"):
        with pytest.raises(OptionError):
            write_report(output, path)


def test_sound_that_a_model_cannot_hear_is_a_remark_and_no_doubt(tmp_path):
    deaf = "left out the sound of the video at messages[0].content[0], since this model cannot hear"
    changes = {"deaf": [deaf], "cut": [deaf, "cut the prompt"]}
    answers = {name: completion("A film.") | {"changes": each} for name, each in changes.items()}
    assert write_report(write_output(tmp_path / "out.jsonl", answers), tmp_path / "report.html").suspect == 1
    rows = Rows(tmp_path / "report.html").by_id
    assert rows["cut"]["li"] == ["cut the prompt"] and "li" not in rows["deaf"] and deaf in rows["deaf"]["p"]


def test_differences_are_marked_where_they_are():
    text = "# The ﬁrst crop\n\n<td>the</td><td>14.8</td> ![a figure](figure.png) of the the year"
    reference = "the first crop the 148 of the long year"
    added, left_out = differences(text, reference)
    assert [text[start:end] for start, end in added] == ["14.8", "the"] and added[1][0] > text.index(" of")
    assert [reference[start:end] for start, end in left_out] == ["148", "long"]


def in_chromium(report, script):
    """The value of a script, once the page and its first picture have loaded.

    This speaks the DevTools protocol on a pipe, since `--dump-dom` turns lazy loading off.
    """
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    flags += "--disable-component-update --disable-sync --window-size=1400,900 --remote-debugging-pipe"
    flags += " --no-sandbox" if os.geteuid() == 0 else ""
    command = [CHROMIUM, *flags.split(), f"--user-data-dir={report.parent / 'profile'}", "about:blank"]
    piped = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", *command]
    with subprocess.Popen(piped, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as browser:
        session = {}

        def call(method, **params):
            browser.stdin.write(
                json.dumps({"id": 1, "method": method, "params": params, **session}).encode() + b"\0"
            )
            browser.stdin.flush()
            reply = {}
            while "id" not in reply:  # events have none
                reply = json.loads(bytes(iter(lambda: ord(browser.stdout.read(1)), 0)))
            return reply.get("result", {})

        def value(script):
            expression = f"(all => ({script}))(selector => [...document.querySelectorAll(selector)])"
            return (
                call("Runtime.evaluate", expression=expression, returnByValue=True)
                .get("result", {})
                .get("value")
            )

        try:
            target = call("Target.createTarget", url=report.as_uri())
            session |= call("Target.attachToTarget", **target, flatten=True)
            wait_until(lambda: value('document.readyState == "complete" && all("img")[0]?.naturalWidth'))
            return value(script)
        finally:
            browser.terminate()


@pytest.mark.slow
@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")
def test_chromium_shows_10000_rows_lays_out_only_those_in_view_and_runs_nothing(tmp_path):
    review = {
        "text": f"A {HOSTILE} cat",
        "reference": f"A dog {HOSTILE}",
        "doubts": [HOSTILE],
        "note": HOSTILE,
    }
    answers = {f"row {number}": f"Answer {number}. {HOSTILE}" for number in range(9_999)}
    output = write_output(tmp_path / "out.jsonl", answers | {HOSTILE: ""}, kept={HOSTILE: HOSTILE})
    *others, last = output.read_text().splitlines()
    output.write_text("\n".join([*others, json.dumps(json.loads(last) | {"review": review}), ""]))
    first_and_last = {HOSTILE: "cat.jpg", "row 9998": "rocket.jpg"}
    rows = [{"id": row, "prompt": HOSTILE, "image": SAMPLES / name} for row, name in first_and_last.items()]
    write_report(output, tmp_path / "report.html", rows)

    seen = in_chromium(
        tmp_path / "report.html",
        """{
            title: document.title,
            rows: all("article").length,
            injected: all("script, [onerror]").length,
            loaded: all("img").map(e => e.naturalWidth != 0),
            beside: all("img")[0].getBoundingClientRect().right - all("pre")[0].getBoundingClientRect().left,
            marked: all("pre ins, pre del").map(e => e.textContent),
            laidOut: all("article").filter(e => e.checkVisibility({contentVisibilityAuto: true})).length,
        }""",
    )
    assert seen.pop("beside") < 0 and 0 < seen.pop("laidOut") < 200
    assert seen == {
        "title": "out.jsonl",
        "rows": 10_000,
        "injected": 0,
        "loaded": [True, False],
        "marked": ["cat", "dog"],
    }
