"""Tables and archives as people have them, and the rows that they give."""

import gzip
import io
import json

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from PIL import Image

from mmproc.errors import BatchError, MMProcError, OptionError
from tests.batch.helpers import read, value, write_archive, write_rows, write_xlsx

ASK = {"id_column": "sku", "prompt_template": "Is it {title}?", "keep": "title"}
GRID = [["sku", "image", "title"], ["007", "in/0.png", "thé, noir"], ["1e3", "in/1.png", 'a "cat"']]
EXPECTED = [
    {"custom_id": "007", "prompt": "Is it thé, noir?", "image": "in/0.png"},
    {"custom_id": "1e3", "prompt": 'Is it a "cat"?', "image": "in/1.png"},
]
CLEAN = 'sku,image,title\n007,in/0.png,"thé, noir"\n1e3,in/1.png,"a ""cat"""\n'
SEMICOLONS = 'sku;image;title\n007;in/0.png;thé, noir\n1e3;in/1.png;"a ""cat"""\n'
SAVED = {
    "clean.csv": CLEAN.encode(),
    "bom.csv": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "semicolons.csv": SEMICOLONS.encode(),
    "hint.csv": f"sep=;\n{SEMICOLONS}".encode(),
    "tabs.tsv": SEMICOLONS.replace(";", "\t").encode(),
    "unicode.txt": SEMICOLONS.replace(";", "\t").encode("utf-16"),
    "title.csv": f"Stock, May 2024,,\n,,\n{CLEAN}".encode(),
    "empty rows.csv": CLEAN.replace("\n", "\n,,\n\n").encode(),
    "empty columns.csv": "".join(f",{line},,\n" for line in CLEAN.splitlines()).encode(),
    "CASE.CSV": CLEAN.replace("sku,image,title", "SKU,Image,TITLE").encode(),
    "spaces.csv": SEMICOLONS.replace(";", " ; ").replace("007", "\xa0007").encode(),
    "windows paths.csv": CLEAN.replace("in/", "in\\").encode(),
    "forced text.csv": CLEAN.replace("007", '="007"').encode(),
    "joined.csv": CLEAN.replace("1e3", "\ufeffsku,image,title\n1e3").encode(),
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
}


def values(rows, **options):
    return [value(row) for row in read(rows, **options)]


@pytest.fixture
def png(folder):
    return (folder / "0.png").read_bytes()


@pytest.mark.parametrize("name", SAVED)
def test_a_sheet_saved_another_way_gives_the_same_rows(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    rows = read(tmp_path / name, **ASK)
    assert [value(row) for row in rows] == EXPECTED
    assert [row.carried for row in rows] == [{"kept": {"title": cells[2]}} for cells in GRID[1:]]


def test_a_title_that_is_named_like_a_column_is_not_the_header(tmp_path):
    (tmp_path / "t.csv").write_text("Photos\nfile,caption\na.png,A cat\n")
    assert values(tmp_path / "t.csv", prompt="?") == [{"prompt": "?", "image": "a.png"}]


def test_every_kind_of_table_gives_the_same_rows(tmp_path):
    frame = pd.DataFrame(GRID[1:], columns=GRID[0]).assign(unused=[1, 2])
    table = pa.Table.from_pandas(frame)
    pq.write_table(table, tmp_path / "t.parquet", row_group_size=1)
    pyarrow.feather.write_feather(table, tmp_path / "t.arrow")
    dataset = datasets.Dataset.from_pandas(frame)
    dataset.save_to_disk(tmp_path / "saved")
    write_xlsx(tmp_path / "t.xlsx", [["Notes"], ["None yet"]], [["Stock"], [], *GRID, []])
    write_rows(tmp_path / "t.jsonl", frame.to_dict("records"))

    files = [tmp_path / name for name in ("t.parquet", "t.arrow", "saved", "t.xlsx", "t.jsonl")]
    reversed_twice = dataset.select([1, 0]).select([1, 0])
    for rows in (
        *files,
        frame,
        frame.set_index("sku"),
        table,
        reversed_twice,
        iter(frame.to_dict("records")),
    ):
        assert values(rows, **ASK) == EXPECTED, rows


def test_a_number_that_excel_shows_with_zeros_keeps_them(tmp_path):
    import openpyxl

    workbook = openpyxl.load_workbook(
        write_xlsx(tmp_path / "t.xlsx", [["id", "image"], [7, "a.png"], [8.0, "b.png"]])
    )
    workbook.active["A2"].number_format = "000"
    workbook.save(tmp_path / "t.xlsx")
    assert [row.id for row in read(tmp_path / "t.xlsx", prompt="?")] == ["007", "8"]


def test_each_spelling_of_a_media_cell_is_found_without_being_named(png):
    url = "https://example.com/get?id=1"
    for column, cell, expected in [
        ("x", {"bytes": png, "path": "cat.png"}, {"image": png}),
        ("x", {"bytes": None, "path": "cat.png"}, {"image": "cat.png"}),
        ("x", png, {"image": png}),
        ("x", [png, png], {"image": [png, png]}),
        ("x", "clip.MP4", {"video": "clip.MP4"}),
        ("Image URL", url, {"image": url}),
        ("url", url, {"image": url}),
        ("video", url, {"video": url}),
    ]:
        table = pa.table({"text": ["A cat."], column: [cell], "width": [3]})
        assert values(table, prompt="{text}") == [{"prompt": "{text}", **expected}]


def test_a_datasets_images_are_left_encoded_and_a_frames_stay_objects(png):
    picture = Image.open(io.BytesIO(png))
    dataset = datasets.Dataset.from_dict({"image": [{"bytes": png, "path": None}], "label": [3]})
    assert values(dataset.cast_column("image", datasets.Image()), prompt="?")[0]["image"] == png
    assert values(pd.DataFrame({"photo": [picture]}), prompt="?")[0]["image"].tobytes() == picture.tobytes()


def test_a_cell_is_put_in_the_template_once_and_as_text():
    table = pa.table({"image": ["a.png"], "a": ["{b} \\1"], "b": [None], "n.x": [2]})
    assert values(table, prompt_template="{{{a}}} [{b}] {n.x}")[0]["prompt"] == "{{b} \\1} [] 2"


def test_a_bad_row_of_a_sheet_fails_alone(tmp_path):
    lines = ["id,image", "a,", "b,b.png", "c,c,d.png", "b,e.png", r"d,C:\scans\f.png", ",g.png"]
    (tmp_path / "t.csv").write_text("\n".join(lines))
    rows = read(tmp_path / "t.csv", prompt="?")
    assert [(row.id, row.line) for row in rows] == [
        ("a", 2),
        ("b", 3),
        ("c", 4),
        ("b#5", 5),
        ("d", 6),
        ("row-6", 7),
    ]
    causes = {0: "'image' is empty", 2: "3 cells under 2 names", 3: "already on line 3", 4: "Windows machine"}
    assert all(words in rows[index].payload.message for index, words in causes.items())
    assert [value(rows[index])["image"] for index in (1, 5)] == ["b.png", "g.png"]


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        (b"front,back\na.png,b.png\n", {"prompt": "?"}, "several columns .*'front', 'back'"),
        (b"name,age\nAl,3\n", {"prompt": "?"}, "no column plainly holds media"),
        (b"a.png,cat\nb.png,dog\n", {"prompt": "?"}, "has no header"),
        (b"image\na.png\n", {}, "give --prompt"),
        (b"image,title\na.png,x\n", {"prompt": "?", "keep": "titel"}, "did you mean 'title'"),
        (b"image\na.png\n", {"prompt_template": 'As {"a": 1}'}, "brace is written twice"),
        (b"image,x,x\na.png,1,2\n", {"prompt": "?", "keep": "x"}, "2 columns are called 'x'"),
        (b'image,x\na.png,"open\nb.png,y\n', {"prompt": "?"}, "line 2: a quoted cell is not closed"),
        ("image\ncafé.png\n".encode("cp1252"), {"prompt": "?"}, "line 2: byte 0xE9 is not UTF-8"),
        (b"image\na.png\n", {"prompt": "?", "prompt_template": "?"}, "not both"),
    ],
)
def test_an_unclear_sheet_is_refused_with_its_cause(tmp_path, content, options, words):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(MMProcError, match=words):
        read(tmp_path / "t.csv", **options)


def test_several_tables_make_one_input_and_paths_start_beside_each(tmp_path):
    for name in ("b", "a"):
        (tmp_path / name).mkdir()
        pq.write_table(pa.table({"image": ["x.png", "/y.png"]}), tmp_path / name / "t.parquet")
    for rows in (tmp_path, f"{tmp_path}/*/*.parquet"):
        assert [(row.id, value(row)["image"]) for row in read(rows, prompt="?")] == [
            ("a/t.parquet#row=1", "a/x.png"),
            ("a/t.parquet#row=2", "/y.png"),
            ("b/t.parquet#row=1", "b/x.png"),
            ("b/t.parquet#row=2", "/y.png"),
        ]


def test_columns_are_refused_for_a_folder_of_pictures(folder):
    with pytest.raises(OptionError, match="no column 'title'"):
        read(folder, prompt="?", keep="title")


@pytest.mark.parametrize("name", ["t.tar", "t.tar.gz"])
def test_a_webdataset_gives_a_row_for_each_sample(tmp_path, png, name):
    files = {"s/01.json": b'{"width": 3}', "s/01.png": png, "s/01.txt": "thé\n".encode(), "s/02.txt": b"lost"}
    good, bad = read(write_archive(tmp_path / name, files), prompt_template="{txt}", keep="width")
    assert (good.id, value(good), good.carried) == (
        "s/01",
        {"prompt": "thé", "image": png},
        {"kept": {"width": 3}},
    )
    assert bad.id == "s/02" and "is empty" in bad.payload.message


def test_zips_give_a_row_for_each_picture_even_where_names_repeat(tmp_path, png):
    files = {"b.png": png, "a.v1.png": png, "a.v2.png": png, "__MACOSX/._b.png": b"", "README.md": b""}
    write_archive(tmp_path / "1.zip", files)
    write_archive(tmp_path / "2.zip", {"b.png": png})
    with pytest.warns(UserWarning, match=r"README\.md"):
        rows = read(tmp_path / "*.zip", prompt="?")
    assert [row.id for row in rows] == ["a.v1.png", "a.v2.png", "b.png", "2.zip#b.png"]
    assert all(value(row)["image"] == png for row in rows)


def test_a_tar_whose_samples_are_scattered_is_refused(tmp_path, png):
    write_archive(tmp_path / "t.tar", {"a.png": png, "b.png": png, "a.txt": b"A"})
    with pytest.raises(BatchError, match="--sort=name"):
        read(tmp_path / "t.tar", prompt="?")


def test_a_cut_file_is_refused(tmp_path, png):
    pq.write_table(pa.table({"image": [png]}), tmp_path / "t.parquet")
    write_xlsx(tmp_path / "t.xlsx", GRID)
    for name in ("t.tar", "t.zip"):
        write_archive(tmp_path / name, {"a.png": bytes(512), "b.png": bytes(512)})
    for name, size in [("t.parquet", 900), ("t.xlsx", 900), ("t.zip", 900), ("t.tar", 900), ("t.tar", 1024)]:
        (cut := tmp_path / f"cut-{name}").write_bytes((tmp_path / name).read_bytes()[:size])
        with pytest.raises(BatchError, match=f"cannot read .*{name}"):
            read(cut, prompt="?")


def test_json_rows_with_named_columns_keep_their_request_fields(tmp_path):
    row = {"id": "a", "scan": "a.png", "prompt": "Own?", "max_tokens": 3, "pages": 12, "shop": "x"}
    (tmp_path / "t.json").write_text(json.dumps([row]))
    assert values(tmp_path / "t.json", keep="shop", prompt="?") == [
        {"custom_id": "a", "prompt": "Own?", "max_tokens": 3, "image": "a.png"}
    ]
