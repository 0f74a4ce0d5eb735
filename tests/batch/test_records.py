"""A dataset's record gives the same conversation however it is held, in a job as in `Collator`."""

import copy
import json
from datetime import timedelta

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mmproc.batch import Shards, preprocess
from mmproc.batch.rows.requests import parse_row
from mmproc.batch.rows.tables.records import row_of_record
from mmproc.errors import MMProcError, OptionError, RequestError
from mmproc.processing.examples import read_example
from mmproc.processing.messages import UNLEARNT_ROLE
from mmproc.protocols.openai.responses import Failure
from tests.batch.helpers import read, read_as_released, value, write_rows


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def text(words):
    return {"type": "text", "text": words}


def outline(messages):
    """A line for each message, with its media in brackets."""

    def spelt(part):
        kind, rest = part["type"], {name: item for name, item in part.items() if name != "type"}
        return part["text"] if kind == "text" else f"[{kind} {' '.join(map(str, rest.values()))}]"

    contents = [message["content"] for message in messages]
    lines = [content if isinstance(content, str) else "".join(map(spelt, content)) for content in contents]
    return [f"{message['role']}: {line}" for message, line in zip(messages, lines, strict=True)]


def asked(rows, **options):
    """Each row's outline, or the cause of its failure."""
    outcomes = []
    for row in map(value, read(rows, **options)):
        try:
            failure = row.message if isinstance(row, Failure) else None
            outcomes.append(failure or outline(parse_row(row, with_completion=True).messages))
        except MMProcError as error:
            outcomes.append(str(error))
    return outcomes


def holders(record, folder):
    pq.write_table(pa.Table.from_pylist([record]), folder / "t.parquet")
    pd.DataFrame([record]).to_csv(folder / "t.csv", index=False)
    files = [write_rows(folder / "t.jsonl", [record]), folder / "t.parquet", folder / "t.csv"]
    return [*files, [record], pd.read_parquet(folder / "t.parquet"), datasets.Dataset.from_list([record])]


BARE, TWO = {"type": "image"}, ["a.png", "b.png"]
SHARED = [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": "An <image> tag."}]
RECORDS = [
    ({"messages": [say("user", "Both?")], "images": TWO}, ["user: [image a.png][image b.png]Both?"]),
    (
        {"messages": [say("user", [BARE, text("or"), BARE])], "images": TWO, "system": "Pick."},
        ["system: Pick.", "user: [image a.png]or[image b.png]"],
    ),
    (
        {"messages": [say("user", "<image>?"), say("assistant", "A"), say("user", "<image>")], "images": TWO},
        ["user: [image a.png]?", "assistant: A", "user: [image b.png]"],
    ),
    (
        {"messages": [say("user", "<video> has <image>?")], "images": ["a.png"], "videos": ["c.mp4"]},
        ["user: [video c.mp4] has [image a.png]?"],
    ),
    ({"messages": [say("user", "Hi")], "images": []}, ["user: Hi"]),
    ({"messages": [say("user", "What is <image>?")]}, ["user: What is <image>?"]),
    (
        {"conversations": SHARED, "image": "a.png"},
        ["user: [image a.png]\nWhat?", "assistant: An <image> tag."],
    ),
    ({"prompt": [say("user", "What?")], "images": ["a.png"]}, ["user: [image a.png]What?"]),
    (
        {"prompt": "What?", "completion": "Cat", "image": "a.png"},
        ["user: [image a.png]What?", "assistant: Cat"],
    ),
    (
        {"prompt": [say("user", "What?")], "completion": [say("assistant", "Cat")], "images": ["a.png"]},
        ["user: [image a.png]What?", "assistant: Cat"],
    ),
    ({"prompt": "[1, 2]", "image": None, "video": "c.mp4"}, ["user: [video c.mp4][1, 2]"]),
    (
        {"prompt": "?", "video": "c.mp4", "start_time": 1.5, "end_time": "1:05"},
        ["user: [video c.mp4 1.5 65.0]?"],
    ),
]


@pytest.mark.parametrize(("record", "expected"), RECORDS)
def test_a_record_reads_the_same_wherever_it_is_held(tmp_path, record, expected):
    before = copy.deepcopy(record)
    assert outline(read_example(record).messages) == expected
    on_ray = row_of_record(pa.Table.from_pylist([record]).to_pylist()[0] | {"label": 3})
    assert outline(parse_row(on_ray, with_completion=True).messages) == expected
    for rows in holders(record, tmp_path):
        assert asked(rows) == [expected], rows
    assert asked([record | {"shop": "x"}], keep="shop") == [expected]
    assert record == before


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"messages": [say("user", "<image><image>")], "images": ["a.png"]}, "2 <image> tag.* has 1"),
        ({"messages": [say("user", "<image>?")], "images": []}, "1 <image> tag.* has 0"),
        ({"messages": [say("user", [BARE])], "images": TWO}, "1 image part.* has 2"),
        ({"messages": [say("user", [BARE | {"index": 0}] * 2)], "images": TWO}, "has the index 1"),
        ({"conversations": SHARED, "video": "c.mp4"}, "1 <image> tag.* has 0"),
        ({"messages": [say("system", "A"), say("user", "?")], "system": "B"}, "'system' differs"),
        ({"messages": [say("user", "?"), say("assistant", "A", weight=0.5)]}, "weight must be 0 or 1"),
        ({"prompt": "?", "images": ["a.png", None]}, "empty"),
        ({"prompt": "?", "video": "c.mp4", "start_time": "1,5"}, "start_time"),
    ],
)
def test_a_record_that_does_not_add_up_is_refused_wherever_it_is_held(tmp_path, record, words):
    with pytest.raises(MMProcError, match=words):
        read_example(record)
    for rows in holders(record, tmp_path):
        with pytest.raises(MMProcError, match=words):
            raise RequestError(*asked(rows))


@pytest.mark.parametrize("prompt", ["Total?", [say("user", "Total?")]])
@pytest.mark.parametrize("media", [{"image": None}, {"image": " "}, {"images": [], "video": None}])
def test_a_prompt_whose_media_are_all_empty_needs_consent(tmp_path, prompt, media):
    record = {"prompt": prompt, **media}
    for reader in (read_example, row_of_record, lambda row: parse_row({"body": row})):
        with pytest.raises(RequestError, match="--allow-text-only"):
            reader(record)
    assert outline(read_example(record, allow_text_only=True).messages) == ["user: Total?"]
    assert outline(parse_row(row_of_record(record, allow_text_only=True)).messages) == ["user: Total?"]
    for rows in [*holders(record, tmp_path), [{"body": record}]]:
        assert "--allow-text-only" in asked(rows)[0], rows
        assert asked(rows, allow_text_only=True) == [["user: Total?"]], rows


def test_a_table_whose_pictures_are_not_found_is_refused():
    cells = {"title": "Mug", "thumbnail": "https://example.com/p/1"}
    for rows, options in [
        (pa.Table.from_pylist([cells]), {"prompt_template": "{title}"}),
        (pa.Table.from_pylist([cells | {"prompt": "Mug"}]), {}),
        ([cells | {"prompt": "Mug"}], {"keep": "title"}),
    ]:
        with pytest.raises(OptionError, match=r"'thumbnail'.*--allow-text-only"):
            read(rows, **options)
        assert asked(rows, **options, allow_text_only=True) == [["user: Mug"]]
        assert asked(rows, **options, image_column="thumbnail") == [
            [f"user: [image {cells['thumbnail']}]Mug"]
        ]
    with pytest.raises(RequestError, match="'thumbnail' may hold the media"):
        row_of_record(cells | {"prompt": "Mug"})
    assert asked(pa.table({"id": ["a"], "prompt": ["Hi"], "n": [2], "shop": ["x"]}), keep="shop") == [
        ["user: Hi"]
    ]
    for cell in ("IMG_0001", {"src": "a.png"}):
        with pytest.raises(OptionError, match="'shot'"):
            read(pa.table({"prompt": ["Hi"], "shot": [cell]}))


def test_another_column_of_pictures_beside_messages_must_be_named_unless_they_have_their_own():
    own = [say("user", [{"type": "image", "image": "b.png"}])]
    frame = pd.DataFrame({"messages": [[say("user", "?")], own], "photo": TWO})
    refused, whole = asked(frame)
    assert "'photo' with --image-column" in refused and whole == ["user: [image b.png]"]
    assert asked(frame, image_column="photo")[0] == ["user: [image a.png]?"]


def test_a_second_picture_column_that_starts_empty_is_not_left_out():
    first = {"bytes": None, "path": "a.png"}
    with pytest.raises(OptionError, match="'image_1', 'image_2'"):
        read(pa.table({"image_1": [first] * 31, "image_2": [None] * 30 + [first]}), prompt="?")


def test_the_jobs_prompt_and_system_fill_only_the_rows_of_a_table_that_have_none():
    table = pa.table({"image": TWO, "Prompt": ["Own?", ""], "system": [None, "Own."]})
    assert asked(table, prompt="Job's?", system="Job's.") == [
        ["system: Job's.", "user: [image a.png]Own?"],
        ["system: Own.", "user: [image b.png]Job's?"],
    ]
    assert asked(table, prompt_template="All?") == [[f"user: [image {name}]All?"] for name in TWO]
    own = [{"from": "system", "value": "Own."}, {"from": "human", "value": "Hi"}]
    rows = [{"conversations": own}, {"messages": [say("user", "Hi")], "system": "Own."}]
    assert asked(rows, prompt="Job's?", system="Job's.") == [["system: Own.", "user: Hi"]] * 2


@pytest.mark.parametrize(
    "spell", [str, json.dumps, lambda paths: str(np.array(paths)), lambda p: str(tuple(p))]
)
def test_a_list_of_paths_in_a_cell_starts_beside_its_table(tmp_path, spell):
    (tmp_path / "in").mkdir()
    pd.DataFrame({"views": [spell(["a, b.png", "it's.png"])]}).to_csv(tmp_path / "in/t.csv", index=False)
    assert asked(f"{tmp_path}/*/t.csv", prompt="?") == [["user: [image in/a, b.png][image in/it's.png]?"]]


def test_times_are_a_tables_own_columns_beside_a_picture():
    frame = pd.DataFrame({"file": ["a.png", "c.mp4"], "Start Time": [timedelta(seconds=2)] * 2})
    assert asked(frame, prompt="?") == [["user: [image a.png]?"], ["user: [video c.mp4 2.0]?"]]
    assert "applies to a 'video'" in asked([{"prompt": "?", "image": "a.png", "start_time": 2}])[0]


def test_sharegpts_calls_and_results_become_openais():
    call = {"name": "zoom", "arguments": {"by": 2}}
    turns = [{"from": "function_call", "value": json.dumps(call)}, {"from": "observation", "value": "Done"}]
    assert read_example({"conversations": turns}).messages == [
        {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]},
        say("tool", "Done"),
    ]


def test_a_job_that_answers_does_not_show_the_model_the_completion():
    request = parse_row({"prompt": "What?", "completion": "Cat"})
    assert outline(request.messages) == ["user: What?"] and not request.processor_options


@pytest.mark.parametrize(
    "prompt", ["What?", " a\n", "", " ", "a <image>", "<video>", json.dumps([say("user", "a")])]
)
@pytest.mark.parametrize(
    "image", ["a.jpg", " a.jpg", "[a].jpg", "", " ", "['a.jpg', 'b.jpg']", "[]", b"a", None]
)
def test_a_question_about_a_picture_reads_the_same_bare_as_in_an_envelope(prompt, image):
    def outcome(row):
        try:
            return parse_row(row, with_completion=True)
        except RequestError as error:
            return str(error)

    for fields in ({}, {"custom_id": "a"}, {"id": ""}, {"max_tokens": 3}, {"system": "Be brief."}):
        row = {"prompt": prompt, "image": image, **fields}
        assert outcome(row) == outcome({"body": row})


def test_stored_turns_say_which_answers_are_only_context(model, tmp_path):
    def turns(**mark):
        return [say("user", "a"), say("assistant", "Wrong", **mark), say("user", "b")]

    right = say("assistant", "Right", weight=1)
    rows = [
        {"messages": [*turns(loss=False), right], "system": "Hi"},
        {"messages": [*turns(weight=0), right]},
        {"prompt": turns(), "completion": [right]},
    ]
    preprocess(model, rows, tmp_path / "shards", workers=1)
    roles = [[turn.role for turn in inputs.turns][-4:] for inputs in Shards(tmp_path / "shards")]
    assert roles == [["user", UNLEARNT_ROLE, "user", "assistant"]] * 3


@pytest.mark.parametrize(
    ("cells", "options", "digest"),
    [
        ({"messages": [say("user", "Hi")], "images": ["a.png"], "system": "S"}, {}, "39bd8ee3e179e389"),
        ({"prompt": [say("user", "Hi")], "images": ["a.png"]}, {}, "2c63848321a503c9"),
        (
            {"prompt": "p", "video": "a.mp4", "start_time": 2},
            {"keep": "k", "system": "Y"},
            "5e2448a312684eda",
        ),
        ({"messages": [say("user", "Hi")], "photo": "a.png"}, {"prompt": "J"}, "e58bb40995205dbd"),
    ],
)
def test_a_row_that_is_now_read_better_is_known_by_the_digest_that_ae4778e_gave(
    tmp_path, cells, options, digest
):
    (tmp_path / "s").mkdir()
    pq.write_table(pa.Table.from_pylist([{"id": "x", "k": 1, **cells}]), tmp_path / "s/t.parquet")
    [row] = read(f"{tmp_path}/*/t.parquet", **options)
    assert read_as_released(f"{tmp_path}/*/t.parquet", **options) == [("x", digest)] and digest != row.digest


@pytest.mark.parametrize(
    ("template", "cell", "content"),
    [
        ("Is {x} here?", "an <image> tag", ["image", "Is an <image> tag here?"]),
        ("See <image>, <video>: {x}", "<image>", ["See ", "image", ", <video>: <image>"]),
        ("See <image>: {x}", "it", ["See ", "image", ": it"]),
        ("{x}", '[{"role": "user", "content": "Hi"}]', ["image", '[{"role": "user", "content": "Hi"}]']),
    ],
)
def test_a_cell_that_fills_a_template_stays_text(template, cell, content):
    [row] = read([{"image": "a.png", "x": cell}], prompt_template=template)
    [message] = parse_row(value(row)).messages
    assert [part.get("text", part["type"]) for part in message["content"]] == content
