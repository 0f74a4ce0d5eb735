"""Input files as people save them, and the ids that rows get."""

import gzip
import json
import os
import random

import numpy as np
import pytest
from PIL import Image

from mmproc.batch.rows import json_rows
from mmproc.batch.rows.inputs import open_rows
from mmproc.batch.rows.requests import parse_row
from mmproc.errors import BatchError, OptionError
from tests.batch.helpers import chat, questions, read, value, write_rows

ROWS = [
    {"custom_id": "a", "prompt": "Café 猫 🙂\u2028next", "image": "my scan.png"},
    {"custom_id": "b", "body": {"messages": [{"role": "user", "content": 'say "]}," \\'}], "seed": 1e3}},
    {"custom_id": "c", "prompt": "long " * 40_000},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SAVED = {
    "bom": LINES.encode("utf-8-sig"),
    "crlf": LINES.replace("\n", "\r\n").encode(),
    "cr": LINES.replace("\n", "\r").encode(),
    **{name: LINES.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    "blank lines": ("\n" + LINES.replace("\n", "\n \t\n\n")).encode(),
    "no final newline": LINES.rstrip().encode(),
    "trailing commas": LINES.replace("\n", ",\n").encode(),
    "joined files": b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES.split("\n")),
    "comments": f"# scans\n// of May\n{LINES}".encode(),
    "fenced array": f"```json\n{json.dumps(ROWS, indent=2)}\n```".encode(),
    "comment after the bracket": f"[\n// of May\n{json.dumps(ROWS, indent=2)[1:]}".encode(),
    "array with a trailing comma": f"{json.dumps(ROWS)[:-1]},]".encode(),
    "gzip": gzip.compress(LINES.encode()),
    "gzip of utf-16": gzip.compress(LINES.replace("\n", "\r\n").encode("utf-16")),
    "array": json.dumps(ROWS).encode(),
    "sorted, indented array": json.dumps(ROWS, indent=2, sort_keys=True).encode("utf-16"),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_saved_another_way_has_the_same_rows_and_digests(tmp_path, name):
    (tmp_path / "in").write_bytes(SAVED[name])
    rows = read(tmp_path / "in")
    assert [value(row) for row in rows] == ROWS
    assert [(row.id, row.digest) for row in rows] == [(row.id, row.digest) for row in read(ROWS)]


@pytest.mark.parametrize("indent", [None, 1])
def test_an_array_is_read_alike_wherever_its_chunks_end(tmp_path, monkeypatch, indent):
    dice = random.Random(0)
    rows = [{"prompt": "é🙂\\" * dice.randrange(30), "n": [True, None, -1.5e-7, {}]} for _ in range(60)]
    (tmp_path / "in").write_text(json.dumps(rows, indent=indent))
    for chunk in range(8, 80, 3):
        monkeypatch.setattr(json_rows, "_CHUNK", chunk)
        found = read(tmp_path / "in")
        assert [value(row) for row in found] == rows
        assert [row.id for row in found] == [str(n) for n in range(1, 61)]


@pytest.mark.parametrize("damage", ['"x": tru', '"x": "open', '"x": [{', '"x": }}'])
def test_a_broken_array_is_refused_where_json_finds_the_fault(tmp_path, damage):
    rows = [{"custom_id": str(n), "body": {"x": n}} for n in range(3000)]
    for indent in (None, 1):
        text = json.dumps(rows, indent=indent).replace('"x": 2900', damage)
        (tmp_path / "in").write_text(text)
        with pytest.raises(json.JSONDecodeError) as fault:
            json.loads(text, strict=False)
        with pytest.raises(BatchError, match=f"line {fault.value.lineno}, column {fault.value.colno}: "):
            read(tmp_path / "in")


def test_an_array_that_is_cut_anywhere_is_refused(tmp_path):
    text = json.dumps([{"prompt": "a"}, {"prompt": "b", "n": 10}], indent=1)
    for size in range(text.index("{") + 1, len(text)):
        (tmp_path / "in").write_text(text[:size])
        with pytest.raises(BatchError, match=r"line \d+, column \d+"):
            read(tmp_path / "in")


def test_repeated_ids_on_one_line_stay_short(tmp_path):
    (tmp_path / "in").write_text(json.dumps([{"id": "a"}] * 3000))
    ids = [row.id for row in read(tmp_path / "in")]
    assert ids == ["a", "a#1", *(f"a#1-{n}" for n in range(2, 3000))]


@pytest.mark.parametrize("first", ["{", "[1, 2", "[" * 100_000, "not json", '{"a": 1} x'])
def test_a_broken_first_line_does_not_change_how_the_rest_is_read(tmp_path, first):
    broken, good = read(write_rows(tmp_path / "in", [first, {"prompt": "hi"}]))
    assert (broken.payload.code, good.id, value(good)) == ("invalid_json", "2", {"prompt": "hi"})


def test_text_that_is_not_utf8_is_an_error_and_not_a_guess(tmp_path):
    (tmp_path / "in").write_bytes('{"prompt": "tea"}\n{"prompt": "café"}\n'.encode("cp1252"))
    good, bad = read(tmp_path / "in")
    assert value(good) == {"prompt": "tea"} and "0xE9 is not UTF-8" in bad.payload.message


def test_ids_default_to_the_line_and_never_repeat(tmp_path):
    lines = [
        {"prompt": "x"},
        "",
        "{oops",
        {"id": 7},
        {"custom_id": "7"},
        '{"custom_id": "cut", "bo',
        "?",
        {"id": 8.0},
    ]
    rows = read(write_rows(tmp_path / "in", lines))
    assert [row.id for row in rows] == ["1", "3", "7", "7#5", "cut", "line-7", "8"]
    assert rows[3].payload[:2] == ("duplicate_id", "the id '7' is already on line 4")


def test_digests_of_objects_follow_their_content():
    def rows(level):
        pixels = np.full((4, 4, 3), level, np.uint8)
        return [{"image": image} for image in (pixels, Image.fromarray(pixels), pixels.tobytes())]

    first, again, other = ([row.digest for row in read(rows(level))] for level in (1, 1, 2))
    assert first == again and not set(first) & set(other)
    assert "generator" in read([{"image": (n for n in ())}])[0].payload.message


def test_a_folder_gives_its_media_in_order(folder):
    (folder / "sub").mkdir()
    for name in ("sub/B.JPG", "._0.png", "notes.txt", "out.jsonl"):
        (folder / name).touch()
    with pytest.warns(UserWarning, match=r"skipping 1 file.*notes\.txt"):
        rows = read(folder, prompt="What?")
    assert [row.id for row in rows] == ["0.png", "1.png", "2.png", "clip.mp4", "sub/B.JPG"]
    assert value(rows[3]) == {"custom_id": "clip.mp4", "prompt": "What?", "video": "./clip.mp4"}


def test_the_jobs_prompt_fills_only_rows_that_ask_nothing():
    rows = read([{"image": "a.png"}, *ROWS], prompt="What?")
    assert [value(row) for row in rows] == [{"image": "a.png", "prompt": "What?"}, *ROWS]


def test_an_input_that_cannot_be_read_is_refused(folder, tmp_path):
    (tmp_path / "cut.gz").write_bytes(SAVED["gzip"][:-20])
    (tmp_path / "empty").mkdir()
    for rows, prompt, error, words in [
        (tmp_path / "cut.gz", None, BatchError, "cannot read .*cut.gz"),
        (tmp_path / "absent", None, BatchError, "no such file"),
        (folder / "0.png", None, OptionError, "--prompt"),
        ((folder / "1.png").rename(tmp_path / "1.bin"), None, BatchError, "binary file"),
        (tmp_path / "empty", "What?", BatchError, "no images or videos"),
        (folder, None, OptionError, "--prompt"),
        (ROWS[0], None, OptionError, "got dict"),
    ]:
        with pytest.raises(error, match=words):
            read(rows, prompt=prompt)


def test_the_jobs_system_message_fills_only_rows_that_have_none():
    own = [{"role": "developer", "content": "Own."}, *chat("Hi")]
    rows = [
        {"prompt": "Hi"},
        {"prompt": "Hi", "system": "Own."},
        {"body": {"messages": chat("Hi")}},
        {"messages": own},
    ]
    firsts = [parse_row(value(row)).messages[0]["content"] for row in read(rows, system="Job's.")]
    assert firsts == ["Job's.", "Own.", "Job's.", "Own."]


@pytest.mark.parametrize("rewrite", [lambda text: text[:99], lambda text: text.replace("q", "id"), str.upper])
def test_a_file_that_is_rewritten_while_it_is_read_is_refused(tmp_path, rewrite):
    path = write_rows(tmp_path / "in.jsonl", questions(2000))
    os.utime(path, (0, 0))
    with open_rows(path) as source:
        rows = iter(source)
        next(rows)
        path.write_text(rewrite(path.read_text()))
        with pytest.raises(BatchError, match="changed while the job was running"):
            next(rows)
