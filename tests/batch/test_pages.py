"""PDFs and multi-page TIFFs in a job: a row for each page."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

from mmproc.batch import Shards, dry_run, preprocess
from mmproc.batch.job_options import JobOptions
from mmproc.batch.output.ledger import Ledger
from mmproc.batch.output.records import Stamp
from mmproc.batch.prepare import Preparer
from mmproc.batch.rows.row import Row, digest_of
from mmproc.errors import OptionError
from tests.batch.helpers import chat, read, read_as_released, value, write_archive
from tests.media.pdfs import greys


def write_tiff(path, shades):
    first, *others = [Image.new("L", (56, 56), shade) for shade in shades]
    first.save(path, save_all=True, append_images=others)


def shades(shards):
    return {name: int(inputs.items[0].pixels.mean()) for name, inputs in zip(shards.ids, shards, strict=True)}


@pytest.fixture
def scans(tmp_path):
    folder = tmp_path / "scans"
    folder.mkdir()
    (folder / "a.pdf").write_bytes(greys(11))
    (folder / "cut.pdf").write_bytes(greys(3)[:-200])
    write_tiff(folder / "one.tif", [50])
    write_tiff(folder / "three.tif", [60, 70, 80])
    return folder


def test_each_page_is_a_row_and_a_damaged_file_is_one_error(model, scans, tmp_path):
    preprocess(model, scans, tmp_path / "out", prompt="Read.", workers=1)
    shards = Shards(tmp_path / "out")
    assert list(shades(shards).items()) == [
        *((f"a.pdf#page={page + 1}", page) for page in range(11)),
        ("one.tif", 50),
        *((f"three.tif#page={page}", 50 + 10 * page) for page in (1, 2, 3)),
    ]
    assert list(shards.errors) == ["cut.pdf"] and "truncated" in shards.errors["cut.pdf"]
    assert tuple(shards[0].items[0].source_size) == (600, 400)


def test_a_document_may_be_the_input_itself_with_chosen_pages_and_resolution(model, scans, tmp_path):
    preprocess(model, scans / "a.pdf", tmp_path / "out", prompt="Read.", pages="3,10-20", dpi=72, workers=1)
    shards = Shards(tmp_path / "out")
    assert shades(shards) == {"a.pdf#page=3": 2, "a.pdf#page=10": 9, "a.pdf#page=11": 10}
    assert tuple(shards[0].items[0].source_size) == (216, 144)


def test_a_tables_document_gives_each_page_its_cells(scans):
    (scans / "t.csv").write_text("id,file,shop\nx,three.tif,007\ny,a.pdf,008\n")
    rows = read(scans / "t.csv", prompt="Read.", keep="shop", pages="4-5")
    assert [(row.id, row.carried["kept"]["shop"]) for row in rows] == [
        ("x", "007"),
        ("y#page=4", "008"),
        ("y#page=5", "008"),
    ]
    assert "3 page(s)" in value(rows[0]).message


def test_a_rows_document_stays_in_that_row(model, scans):
    preparer = Preparer(model, JobOptions(workers=1), scans)
    assert len(preparer({"prompt": "Read.", "document": "three.tif", "pages": "2-"}).inputs.items) == 2


def test_a_json_rows_image_gives_every_page_however_it_is_named_or_spelt(scans):
    (scans / "photo.jpg").write_bytes(pdf := greys(2))
    data_url = "data:image/png;base64," + base64.b64encode(pdf).decode()
    fields = [{"image": source} for source in (str(scans / "photo.jpg"), pdf, data_url, {"bytes": pdf})]
    rows = [*fields, {"images": [scans / "photo.jpg"]}, {"image": greys(1)}]
    paged = [f"{row}#page={page}" for row in range(1, 6) for page in (1, 2)]
    assert [row.id for row in read(rows, prompt="Read.")] == [*paged, "6"]


@pytest.mark.slow
def test_a_long_document_in_an_archive_is_not_copied_for_each_page(model, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (3, 400, 400), np.uint8)
    first, *others = map(Image.fromarray, noise)
    first.save(tiff := io.BytesIO(), "TIFF", save_all=True, append_images=others)
    archive = write_archive(tmp_path / "a.zip", {"long.tif": tiff.getvalue()})
    rows = read(archive, prompt="Read.")
    assert all(len(row.payload) < 1000 for row in rows)
    whole = [{**value(row), "document": row.document} for row in rows]
    assert [row.digest for row in rows] == list(map(digest_of, whole))

    (tmp_path / "long.tif").write_bytes(tiff.getvalue())
    for source, name in ((archive, "zipped"), (tmp_path / "long.tif", "loose")):
        preprocess(model, source, tmp_path / name, prompt="Read.", workers=1)
    zipped, loose = Shards(tmp_path / "zipped"), Shards(tmp_path / "loose")
    assert zipped.ids == loose.ids and len(loose) == 3
    assert all(
        np.array_equal(a.items[0].pixels, b.items[0].pixels) for a, b in zip(zipped, loose, strict=True)
    )


def test_documents_of_one_name_in_two_archives_keep_their_pages_apart(tmp_path):
    for name, pages in (("a.zip", 1), ("b.zip", 2)):
        write_archive(tmp_path / name, {"r.pdf": greys(pages)})
    rows = read(tmp_path, prompt="Read.")
    assert [row.id for row in rows] == ["r.pdf#page=1", "b.zip#r.pdf#page=1", "b.zip#r.pdf#page=2"]
    assert [name for name, _ in read_as_released(tmp_path, prompt="Read.")[1:]] == [
        "r.pdf#page=1#1",
        "r.pdf#page=2",
    ]


def test_a_document_that_is_gone_keeps_its_finished_pages_and_fails_the_others(model, scans, tmp_path):
    (scans / "t.csv").write_text("id,image\nx,three.tif\n")
    preprocess(model, scans / "t.csv", tmp_path / "out", prompt="Read.", pages="1-2", workers=1)
    (scans / "three.tif").unlink()
    summary = preprocess(model, scans / "t.csv", tmp_path / "out", prompt="Read.", workers=1)
    assert summary.resumed == 2 and list(Shards(tmp_path / "out").errors) == ["x#page=3"]


def test_pages_with_no_document_are_refused(model, folder):
    with pytest.raises(OptionError, match="--pages has nothing to apply to"):
        dry_run(model, folder, prompt="?", pages="1")


def test_the_first_releases_line_for_a_tiff_stands_for_its_first_page(scans, tmp_path):
    released = {"custom_id": "three.tif", "image": "./three.tif", "prompt": "Read."}
    stamp = Stamp("batch_req", "aa", "bb")
    with Ledger(tmp_path / "out", stamp, retry_failed=False) as ledger:
        ledger.begin()
        ledger.append(Row("three.tif", 2, digest_of(released)), {})
    with Ledger(tmp_path / "out", stamp, retry_failed=False) as ledger:
        pending = [row.id for row in ledger.pending(read(scans, prompt="Read."))]
    assert pending[-3:] == ["one.tif", "three.tif#page=2", "three.tif#page=3"]


def test_several_pages_where_one_picture_belongs_fail_their_row(model, scans):
    pdf, tiff = str(scans / "a.pdf"), str(scans / "three.tif")
    rows = [
        {"id": "message", "messages": chat("Read.", pdf)},
        {"id": "images", "prompt": "Read.", "images": [str(scans / "one.tif"), tiff]},
        {
            "id": "chosen",
            "messages": [{"role": "user", "content": [{"type": "image", "image": tiff, "page": 1}]}],
        },
    ]
    preprocess(model, rows, scans / "out", workers=1)
    shards = Shards(scans / "out")
    assert shades(shards) == {"chosen": 70}
    assert "11 pages" in shards.errors["message"] and "3 pages" in shards.errors["images"]


def test_a_url_that_mentions_pdf_is_looked_at_for_pages(folder, gate):
    (folder / "0.png").write_bytes(greys(2))
    gate.open.set()
    rows = [{"image": gate.url.replace("0.png", name)} for name in ("pdf/2409.12191", "get?format=PDF", "7")]
    paged = [f"{row}#page={page}" for row in (1, 2) for page in (1, 2)]
    assert [row.id for row in read(rows, prompt="Read.")] == [*paged, "3"]
