"""A dataset's folder or archive gives the rows that its own tool would."""

import gzip
import io
import json
import shutil

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from mmproc.errors import BatchError
from tests.batch.helpers import read, read_as_released, run, value, write_archive, write_rows


def picture(shade=0, form="PNG"):
    Image.new("L", (28, 28), shade).save(file := io.BytesIO(), form)
    return file.getvalue()


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def parquet(**columns):
    pq.write_table(pa.table(columns), file := io.BytesIO())
    return file.getvalue()


def ids(rows, **options):
    return [row.id for row in read(rows, prompt="?", **options)]


def prompts(rows, template):
    return [value(row)["prompt"] for row in read(rows, prompt_template=template)]


def test_a_saved_dataset_has_the_rows_that_datasets_loads(tmp_path):
    def split(*names):
        return datasets.Dataset.from_dict({"image": [picture()] * len(names), "name": names})

    datasets.DatasetDict(old=split("dropped")).save_to_disk(tmp_path)
    datasets.DatasetDict(test=split("a"), train=split("b", "c")).save_to_disk(tmp_path)
    loaded = datasets.load_from_disk(tmp_path)
    loaded.map(lambda _: {"name": "mapped"})
    assert list(tmp_path.glob("train/cache-*.arrow"))
    assert prompts(tmp_path, "{name}") == [name for part in loaded.values() for name in part["name"]]
    assert prompts(tmp_path / "train/*.arrow", "{name}") == list(loaded["train"]["name"])
    assert len(ids(tmp_path / "train", plain_files=True)) == 4

    next(tmp_path.glob("train/data-*")).unlink()
    with pytest.raises(BatchError, match="lacks train/data-00000"):
        ids(tmp_path)


@pytest.mark.parametrize("form", ["csv", "jsonl", "parquet"])
def test_an_imagefolder_has_the_rows_that_datasets_loads(tmp_path, form):
    root = write_files(tmp_path / "set", {f"train/{name}.png": picture() for name in "ab"})
    records = [{"file_name": "b.png", "text": "a bee"}, {"file_name": "a.png", "text": "an ant"}]
    if form == "jsonl":
        write_rows(root / "train/metadata.jsonl", records)
    else:
        frame = pa.Table.from_pylist(records).to_pandas()
        getattr(frame, f"to_{form}")(root / f"train/metadata.{form}", index=False)
    loaded = datasets.load_dataset("imagefolder", data_dir=str(root), cache_dir=tmp_path / "cache")["train"]
    expected = [(row["image"].filename, row["text"]) for row in loaded]
    rows = read(root, prompt_template="{text}")
    assert [(str(root / value(row)["image"]), value(row)["prompt"]) for row in rows] == expected
    assert rows[0].id == f"train/metadata.{form}#row=1"


def test_a_pictures_folder_is_its_label_and_the_text_beside_it_its_caption(tmp_path):
    files = {"cat/1.png": picture(), "cat/1.txt": b"asleep", "dog/1.png": picture(), "dog/1.txt": b"wet"}
    assert prompts(write_files(tmp_path, files), "{label}, {txt}") == ["cat, asleep", "dog, wet"]


def test_img2dataset_gives_its_downloads_and_not_their_urls(tmp_path):
    sample = {"000.png": picture(), "000.json": b'{"caption": "a door"}'}
    logs = {"00000.parquet": parquet(url=["gone.png"], caption=["a door"]), "00000_stats.json": b"{}"}
    write_archive(write_files(tmp_path / "tars", logs) / "00000.tar", sample)
    write_files(write_files(tmp_path / "files", logs) / "00000", sample)
    for name, image in (("tars", picture()), ("files", "./00000/000.png")):
        (row,) = read(tmp_path / name, prompt_template="{caption}")
        assert value(row) == {"prompt": "a door", "image": image}


def test_hive_partitions_are_the_columns_that_arrow_reads(tmp_path):
    table = pa.table({"image": [picture()] * 3, "kind": ["a/b c", "cat", None], "year": [2024, 2025, 2025]})
    pq.write_to_dataset(table, tmp_path, partition_cols=["kind", "year"])
    write_files(tmp_path, {"_SUCCESS": b"", "_temporary/0/part.parquet": parquet(image=[picture()])})
    kept = [row.carried["kept"] for row in read(tmp_path, prompt="?", keep="kind,year")]
    assert sorted(kept, key=str) == sorted(table.select(["kind", "year"]).to_pylist(), key=str)


@pytest.mark.parametrize(
    ("log", "name"),
    [("_delta_log/0.json", "Delta"), (".hoodie/0.commit", "Hudi"), ("metadata/v1.metadata.json", "Iceberg")],
)
def test_a_table_with_a_log_is_refused_by_name(tmp_path, log, name):
    write_files(tmp_path / "t", {log: b"{}", "data/k=1/0.parquet": parquet(image=[picture()])})
    for rows in (".", "t", "t/data", "t/data/k=1", "t/**/*.parquet"):
        with pytest.raises(BatchError, match=f"{name} table.*--plain-files"):
            ids(tmp_path / rows)
    assert len(ids(tmp_path, plain_files=True)) == 1


def test_a_logo_is_not_taken_for_the_dataset_beside_it(tmp_path):
    write_files(tmp_path, {"logo.png": picture(), "data/0.parquet": parquet(image=[{"bytes": picture()}])})
    with pytest.raises(BatchError, match=r"data/0\.parquet.*--plain-files"):
        ids(tmp_path)


def test_no_picture_is_left_out_for_its_name_a_link_or_an_archive(tmp_path):
    files = {"a.jpg": picture(), "c.jpg_large": picture(form="JPEG"), "IMG_2": picture()}
    root = write_files(tmp_path / "in", files)
    (root / "linked").symlink_to(write_files(tmp_path / "elsewhere", {"d.png": picture()}))
    (root / "linked/back").symlink_to(root)
    write_archive(root / "more.zip", {"e": picture(), "inner.tar": b""})
    assert ids(root) == ["IMG_2", "a.jpg", "c.jpg_large", "linked/d.png", "e", "inner.tar"]
    assert "unpack it" in read(root, prompt="?")[-1].payload.message
    assert ids(root / "IMG_2") == ["IMG_2"]

    shutil.rmtree(tmp_path / "elsewhere")
    with pytest.raises(BatchError, match=r"cannot read .*linked"):
        ids(root)


def test_a_webdatasets_metadata_is_no_sample(tmp_path):
    files = {"__meta__/index.json": b"{}", "__index__": b"", "1.png": picture()}
    assert ids(write_archive(tmp_path / "t.tar", files)) == ["1"]


def test_a_tar_that_has_lost_files_is_refused(tmp_path):
    whole = write_archive(tmp_path / "t.tar", {f"{n:02}.png": picture(n) for n in range(40)}).read_bytes()
    zipped = gzip.compress(whole, compresslevel=0)
    at = zipped.index(picture(5)) + 50
    damaged = {
        "zeroed.tar": whole[:20480] + bytes(4096) + whole[24576:],
        "first.tar": bytes(512) + whole[512:],
        "unfinished.tar": whole[:10240].ljust(len(whole), b"\0"),
        "joined.tar": whole + whole,
        "flipped.tar.gz": zipped[:at] + bytes([zipped[at] ^ 1]) + zipped[at + 1 :],
    }
    for name in damaged:
        with pytest.raises(BatchError, match=f"cannot read .*{name}"):
            ids(write_files(tmp_path, damaged) / name)
    assert len(ids(write_files(tmp_path, {"b128.tar": whole.ljust(2**16, b"\0")}) / "b128.tar")) == 40


@pytest.mark.parametrize("name", ["t.zip", "t.tar"])
def test_a_caption_is_its_files_text_or_its_row_fails(tmp_path, name):
    captions = {"a.v1": b"one", "a.v2": b"two", "b": "thé".encode("utf-16"), "c": "thé".encode("latin-1")}
    files = {}
    for stem, caption in captions.items():
        files |= {f"{stem}.png": picture(), f"{stem}.txt": caption}
    *good, bad = read(write_archive(tmp_path / name, files), prompt_template="{txt}")
    assert [value(row)["prompt"] for row in good] == ["one", "two", "thé"]
    assert "c.txt is not UTF-8" in bad.payload.message
    uncaptioned = write_archive(tmp_path / f"bare-{name}", {"a.v1.png": picture(), "a.txt": b""})
    [(_, digest), *_] = read_as_released(tmp_path / name, prompt_template="{txt}")
    assert digest == read(uncaptioned, prompt_template="{txt}")[0].digest
    assert all(isinstance(row.payload, bytes) for row in read(tmp_path / name, prompt="?"))


def test_a_broken_json_file_does_not_leave_its_fields_empty(tmp_path):
    files = {"1.json": json.dumps({"text": "a"}).encode(), "1.png": picture()}
    files |= {"2.json": b'{"text": "b', "2.png": picture()}
    good, bad = read(write_archive(tmp_path / "t.tar", files), prompt_template="{text}")
    assert value(good)["prompt"] == "a" and "2.json is not a JSON object" in bad.payload.message


def test_a_files_name_cannot_write_to_the_terminal(model, tmp_path):
    name = "a\x1b[2J\n9 rows\u202e"
    write_files(tmp_path, {"0.png": picture(), f"{name}.doc": b"x", f"{name}.zip": b"cut"})
    done = run("batch", "--model", model, tmp_path, "--dry-run", "--prompt", "?")
    *_, warning, error = done.stderr.splitlines()
    assert repr(name)[1:-1] in warning and repr(name)[1:-1] in error


@pytest.mark.parametrize("pattern", ["**/*.png", "**", "*/**/**/*.png"])
def test_a_pattern_follows_links_but_not_round_a_cycle(tmp_path, pattern):
    write_files(tmp_path, {"in/a/b/0.png": picture(), "elsewhere/1.png": picture()})
    for name, target in {"up": "in", "again": "in/a", "out": "elsewhere"}.items():
        (tmp_path / "in/a/b" / name).symlink_to(tmp_path / target)
    assert [row.id for row in read(f"{tmp_path}/in/{pattern}", prompt="?")] == ["a/b/0.png", "a/b/out/1.png"]
