"""A cell means what its sheet or dataset shows, and no sheet, picture or row is left out."""

import gzip
import io
import json
import zipfile
from datetime import date, datetime, time, timedelta

import datasets
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openpyxl.drawing.image import Image as Placed
from openpyxl.drawing.spreadsheet_drawing import AnchorMarker, TwoCellAnchor

from mmproc.batch.rows.tables.arrow import python_rows
from mmproc.batch.rows.tables.number_formats import shown_text
from mmproc.errors import BatchError, MMProcError
from tests.batch.helpers import read, read_as_released, value

MOMENT = datetime(2024, 3, 4, 15, 6, 7)


def workbook(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book, book.active


def add_sheet(book, title, *rows):
    sheet = book.create_sheet(title)
    for row in rows:
        sheet.append(row)
    return sheet


def fields(name, rows, **options):
    return [value(row)[name] for row in read(rows, **options)]


@pytest.fixture
def saved(tmp_path):
    def save(book, *replacements):
        """`replacements` change its XML, for what openpyxl cannot write."""
        book.save(plain := io.BytesIO())
        with zipfile.ZipFile(plain) as source, zipfile.ZipFile(tmp_path / "t.xlsx", "w") as changed:
            for name in source.namelist():
                data = source.read(name)
                for old, new in replacements:
                    data = data.replace(old, new)
                changed.writestr(name, data)
        return tmp_path / "t.xlsx"

    return save


@pytest.mark.parametrize(
    ("cell", "code", "text"),
    [
        (0.1 + 0.2, "General", "0.3"),
        (8.0, "General", "8"),
        (True, "General", "TRUE"),
        (0.256, "0%", "26%"),
        (0.075, "0.00%", "7.50%"),
        (2.675, "0.00", "2.68"),
        (-0.001, "0.00", "0.00"),
        (0.5, "#.##", ".5"),
        (1234567.5, "#,##0", "1,234,568"),
        (-1234.5, '"$"#,##0.00', "-$1,234.50"),
        (-1234.5, r"#,##0.00_);[Red]\(#,##0.00\)", "(1,234.50)"),
        (19.9, r"#,##0.00\ [$€-407]", "19.90 €"),
        (0, r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)', "$-"),
        (12_200_000, '0.0,," M"', "12.2 M"),
        (3, 'General" kg"', "3 kg"),
        (42, '"SKU-"0000', "SKU-0042"),
        (12345678, r"000\-00\-0000", "012-34-5678"),
        (5551234, r"[<=9999999]###\-####;\(###\)\ ###\-####", "555-1234"),
        (2125551234, r"[<=9999999]###\-####;\(###\)\ ###\-####", "(212) 555-1234"),
        (12_200_000, "0.00E+00", "1.22E+07"),
        (12_200_000, "##0.0E+0", "12.2E+6"),
        (5.25, "# ?/?", "5 1/4"),
        (0.5, "# ?/8", "4/8"),
        (7, "@", "7"),
        ("cat", '"a "@', "a cat"),
        (MOMENT, "mm-dd-yy", "2024-03-04"),
        (MOMENT, "dd/mm/yyyy", "04/03/2024"),
        (MOMENT, r"[$-409]dddd\,\ mmmm\ d\,\ yyyy;@", "Monday, March 4, 2024"),
        (MOMENT, "mmm-yy", "Mar-24"),
        (MOMENT, "yyyy-mm-dd hh:mm:ss", "2024-03-04 15:06:07"),
        (datetime(2024, 3, 4), r"[$-407]d\.\ mmmm\ yyyy", "2024-03-04"),
        (time(15, 6), "h:mm AM/PM", "3:06 PM"),
        (time(0, 6, 7, 500_000), "mm:ss.0", "06:07.5"),
        (timedelta(hours=26, minutes=5), "[h]:mm:ss", "26:05:00"),
    ],
)
def test_a_format_code_gives_the_text_that_excel_shows(cell, code, text):
    assert shown_text(cell, code) == text


def test_a_prompt_has_what_is_shown_and_a_kept_cell_its_value(saved):
    book, sheet = workbook(["id", "image", "taken", "off"], [7, "a.png", date(2024, 3, 4), 0.25])
    sheet["A2"].number_format, sheet["D2"].number_format = '"P-"000', "0%"
    (row,) = read(saved(book), prompt_template="{taken}, {off}", keep="taken,off")
    assert (row.id, value(row)["prompt"]) == ("P-007", "2024-03-04, 25%")
    assert row.carried["kept"] == {"taken": "2024-03-04", "off": 0.25}


@pytest.mark.parametrize(
    ("options", "digests"),
    [
        ({}, "f88008aebb642055 1ad227e01ac3e85c cd88d20cff4c72b4 b28db9aa9d3896fa 0f794deec1c6c3ea"),
        (
            {"keep": "x"},
            "bb66f068ccd9577f 6cafde1666c71697 9f141e1a977b3b0c 0ca847f805465aa6 002f8be9df7547d6",
        ),
        (
            {"prompt_template": "{x}"},
            "707c53e15e47db33 6aa1d9f21a28a265 ed353ad725a133d6 bd3b2b91ba2abce1 66549ecaf49c94a7",
        ),
    ],
)
def test_a_sheets_rows_are_still_known_by_the_ids_and_digests_that_ae4778e_gave(saved, options, digests):
    book, sheet = workbook(
        ["id", "image", "prompt", "x"],
        [1, "a.png", "One?", date(2024, 3, 4)],
        [2, None, "Two?", 0.25],
        [3, "b.png", None, "#N/A"],
        [4, "View", "Four", "=1+1"],
        [5, "c.png", True, 7],
    )
    sheet.merge_cells("B2:B3")
    sheet.merge_cells("C3:C4")
    sheet["B5"].hyperlink = "d.png"
    sheet["D3"].number_format, sheet["A6"].number_format, sheet["D6"].number_format = "0%", '"P-"000', "000"
    known = read_as_released(saved(book), **options)
    assert known == list(zip("12345", digests.split(), strict=True))


def test_a_link_gives_the_media_and_its_text_the_prompt(saved):
    book, sheet = workbook(
        ["name", "photo"],
        ["a", "View"],
        ["b", '=HYPERLINK("https://cdn.test/b.png","View")'],
        ["c", '=HYPERLINK("in/"&A4&".png")'],
        ["d", "d.png"],
        ["e", "e.png"],
    )
    sheet["B2"].hyperlink, sheet["B5"].hyperlink, sheet["B6"].hyperlink = "my%20a.png", "in/d.png", "old.png"
    path = saved(book)
    assert fields("image", path, prompt="?") == [
        "my a.png",
        "https://cdn.test/b.png",
        "in/c.png",
        "in/d.png",
        "e.png",
    ]
    assert fields("prompt", path, prompt_template="{photo}")[:2] == ["View", "View"]


def test_a_merged_cell_is_in_each_of_its_rows(saved):
    book, sheet = workbook(
        ["Stock"], ["image", "prompt"], ["a.png", "One?"], [None, "Two?"], ["b.png", "Three?"]
    )
    sheet.merge_cells("A1:B1")
    sheet.merge_cells("A3:A4")
    assert fields("image", saved(book)) == ["a.png", "a.png", "b.png"]


def test_an_error_or_an_unsaved_formula_fails_the_row_that_uses_it(saved):
    book, _ = workbook(["image", "x", "y"], ["a.png", "#N/A"], ["b.png", "=1+1"], ["c.png", "=1+2", "#REF!"])
    error, unsaved, good = read(
        saved(
            book, (b"<f>1+2</f><v />", b"<f>1+2</f><v>3</v>"), (b"<f>1+2</f><v></v>", b"<f>1+2</f><v>3</v>")
        ),
        prompt_template="{x}",
    )
    assert "B2" in error.payload.message and "#N/A" in error.payload.message
    assert "B3" in unsaved.payload.message and "no saved value" in unsaved.payload.message
    assert value(good)["prompt"] == "3"


@pytest.mark.parametrize("hide_a_sheet", [False, True])
def test_what_is_hidden_is_read_or_skipped_as_the_user_says(saved, hide_a_sheet):
    book, sheet = workbook(["image"], ["a.png"])
    if hide_a_sheet:
        add_sheet(book, "Old", ["image"], ["b.png"]).sheet_state = "hidden"
    else:
        sheet.append(["b.png"])
        sheet.row_dimensions[3].hidden = True
    sheet.row_dimensions[9].hidden = True
    path = saved(book)
    with pytest.raises(MMProcError, match=r"(3|'Old') is hidden.*--hidden"):
        read(path, prompt="?")
    assert fields("image", path, prompt="?", hidden="read") == ["a.png", "b.png"]
    assert fields("image", path, prompt="?", hidden="skip") == ["a.png"]


def test_every_sheet_of_the_table_is_read_and_another_table_is_refused(saved):
    book, _ = workbook(["image", "n"], ["a.png", 1])
    add_sheet(book, "Prices", ["code", "price"], [1, 2])
    add_sheet(book, "February", ["N", "Image"], [2, "b.png"])
    rows = read(saved(book), prompt_template="{n}")
    assert [(row.id, value(row)["image"]) for row in rows] == [("1", "a.png"), ("February#row=1", "b.png")]

    add_sheet(book, "March", ["scan of it"], ["c.png"])
    with pytest.raises(MMProcError, match="'March' have different columns; choose one with --sheet"):
        read(saved(book), prompt="?")
    assert fields("image", saved(book), prompt="?", sheet="march") == ["c.png"]
    with pytest.raises(MMProcError, match="no sheet 'May'"):
        read(saved(book), prompt="?", sheet="May")


def test_pictures_on_a_sheet_belong_to_their_rows(saved, folder):
    logo, first, second = ((folder / f"{index}.png").read_bytes() for index in range(3))
    book, sheet = workbook(["Stock"], ["prompt"], ["One?"], ["Two?"])
    for picture, cell in [(logo, "A1"), (second, "B4"), (first, "B3")]:
        sheet.add_image(Placed(io.BytesIO(picture)), cell)
    assert fields("image", saved(book)) == [first, second]


def test_what_cannot_be_read_is_refused_by_name(saved, folder):
    book, sheet = workbook(["prompt", "shot"], ["One?"], ["Two?"])
    astride = TwoCellAnchor(_from=AnchorMarker(1, 0, 1, 180_000), to=AnchorMarker(2, 0, 2, 180_000))
    sheet.add_image(Placed(folder / "0.png"), astride)
    with pytest.raises(BatchError, match="B2 lies across two rows"):
        read(saved(book))

    book, _ = workbook(["prompt", "shot"], ["One?", "#VALUE!"])
    with pytest.raises(BatchError, match="B2 is a picture placed in the cell"):
        read(saved(book, (b't="e"', b't="e" vm="1"')))
    strict = (
        b"schemas.openxmlformats.org/spreadsheetml/2006/main",
        b"purl.oclc.org/ooxml/spreadsheetml/main",
    )
    with pytest.raises(BatchError, match="Strict Open XML"):
        read(saved(book, strict))


@pytest.mark.parametrize(
    ("cells", "captions"),
    [
        (['"Best" day', 'a 27" screen'], ['"Best" day', 'a 27" screen']),
        (['"Best day', "a lake"], ['"Best day', "a lake"]),
        (['"two\nlines"', '"a ""cat"""'], ["two\nlines", 'a "cat"']),
    ],
)
def test_a_tsv_is_read_with_quoting_or_without(tmp_path, cells, captions):
    (tmp_path / "t.tsv").write_text("image\tcaption\n" + "".join(f"a.png\t{cell}\n" for cell in cells))
    assert fields("prompt", tmp_path / "t.tsv", prompt_template="{caption}") == captions


@pytest.mark.parametrize(("name", "separator"), [("t.tsv", "\t"), ("t.csv", ",")])
def test_quotes_that_may_swallow_rows_are_refused_until_the_user_says(tmp_path, name, separator):
    (path := tmp_path / name).write_text(
        'image,x\na.png,"Best\nb.png,lake\nc.png,27"\n'.replace(",", separator)
    )
    with pytest.raises(BatchError, match=r"line 2: .*--quotes"):
        read(path, prompt_template="{x}")
    assert fields("prompt", path, prompt_template="{x}", quotes="text") == ['"Best', "lake", '27"']
    assert fields("image", path, prompt_template="{x}", quotes="csv") == ["a.png"]


def test_class_labels_are_named_at_any_depth_in_every_kind_of_dataset(tmp_path):
    label = datasets.ClassLabel(names=["tabby", "beagle"])
    features = {"image": datasets.Value("string"), "label": label, "objects": {"kind": datasets.List(label)}}
    columns = {"image": ["a.png", "b.png"], "label": [1, -1], "objects": [{"kind": [0, 1]}, {"kind": []}]}
    dataset = datasets.Dataset.from_dict(columns, datasets.Features(features))
    dataset.to_parquet(tmp_path / "t.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    for rows in (dataset, dataset.to_iterable_dataset(), tmp_path / "t.parquet", tmp_path / "saved"):
        first, second = read(rows, prompt_template="{label} {objects}", keep="label")
        assert value(first)["prompt"] == 'beagle {"kind": ["tabby", "beagle"]}'
        assert [row.carried["kept"]["label"] for row in (first, second)] == ["beagle", None]


def test_json_typed_cells_are_decoded_and_a_broken_one_fails_alone():
    content = [{"type": "image", "image": "a.png"}, {"type": "text", "text": "?"}]
    cells = pa.array([json.dumps(content), "{"], pa.json_())
    turns = pa.StructArray.from_arrays([pa.array(["user"] * 2), cells], ["role", "content"])
    good, bad = read(pa.table({"messages": pa.ListArray.from_arrays([0, 1, 2], turns)}))
    assert value(good)["messages"] == [{"role": "user", "content": content}]
    assert "'messages' cannot be read" in bad.payload.message


def test_a_frames_days_and_a_float32_are_shown_short():
    frame = pd.DataFrame({"image": ["a.png"], "x": pd.to_datetime(["2024-03-04"])})
    table = pa.table({"image": ["a.png"], "x": pa.array([0.1], pa.float32())})
    assert [fields("prompt", rows, prompt_template="{x}") for rows in (frame, table)] == [
        ["2024-03-04"],
        ["0.1"],
    ]


@pytest.mark.parametrize("store_schema", [False, True])
def test_a_value_that_parquet_stores_once_is_not_copied_for_a_whole_batch(
    tmp_path, monkeypatch, store_schema
):
    from mmproc.batch.rows.tables import arrow

    column = pa.DictionaryArray.from_arrays([0] * 40, [b"\x89PNG\r\n\x1a\n" + bytes(100_000)])
    pq.write_table(pa.table({"image": column}), tmp_path / "t.parquet", store_schema=store_schema)
    sizes = []
    monkeypatch.setattr(arrow, "_WORST_BATCH_BYTES", 500_000)
    monkeypatch.setattr(arrow, "python_rows", lambda batch: sizes.append(len(batch)) or python_rows(batch))
    assert len(read(tmp_path / "t.parquet", prompt="?")) == 40 and max(sizes) <= 10


@pytest.mark.parametrize(
    ("name", "start", "repeated"),
    [
        ("t.csv.gz", "prompt\n", "a"),
        ("t.csv.gz", 'prompt\n"', "a" * 99 + "\n"),
        ("t.jsonl.gz", '{"prompt": "', "a"),
        ("t.json.gz", '[{"prompt": "', "a"),
    ],
)
def test_an_endless_row_is_refused(tmp_path, monkeypatch, name, start, repeated):
    for module in ("files", "json_rows", "tables.csv_file"):
        monkeypatch.setattr(f"mmproc.batch.rows.{module}.LONGEST_ROW", 100_000)
    (tmp_path / name).write_bytes(gzip.compress((start + repeated * (300_000 // len(repeated))).encode()))
    with pytest.raises(BatchError, match="a row is over the limit"):
        read(tmp_path / name)
