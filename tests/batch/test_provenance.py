"""A line records its files, weights and back end, and a job resumes only on the same files and weights."""

import json
import os
import shutil
import time

import pytest
from PIL import Image

from mmproc.batch import Shards, preprocess, run_batch
from mmproc.batch.rows import fingerprints
from mmproc.batch.rows.pages import Pager
from mmproc.errors import BatchError
from tests.batch.helpers import SHORT, chat, read_output, write_rows
from tests.support.waiting import wait_until


def write_picture(path, colour):
    """All have the same size and the same time of writing, as after `unzip`."""
    path.parent.mkdir(exist_ok=True)
    Image.new("RGB", (56, 56), colour).save(path, "BMP")
    os.utime(path, (10**9, 10**9))


def prepare(model, rows, out, **options):
    return preprocess(model, rows, out, prompt="?", workers=1, **options)


def test_another_folder_with_the_same_names_is_refused_and_a_copy_resumes(model, tmp_path):
    write_picture(tmp_path / "january" / "1.bmp", "red")
    write_picture(tmp_path / "february" / "1.bmp", "blue")
    out = tmp_path / "out.jsonl"
    run_batch(model, tmp_path / "january", out, SHORT, prompt="?", workers=1)
    before = out.read_bytes()

    with pytest.raises(BatchError, match=r"february/1\.bmp is not the file that row '1\.bmp'"):
        run_batch(model, tmp_path / "february", out, SHORT, prompt="?", retry_failed=True)
    copy = shutil.copytree(tmp_path / "january", tmp_path / "copy")
    assert run_batch(model, copy, out, SHORT, prompt="?").resumed == 1
    assert out.read_bytes() == before


SPELLINGS = {
    "relative": lambda path: {"image": path.name},
    "path object": lambda path: {"images": [path]},
    "frames": lambda path: {"video": [str(path)] * 2},
    "file URL": lambda path: {
        "body": {
            "messages": [
                {"role": "user", "content": [{"type": "image_url", "image_url": {"url": path.as_uri()}}]}
            ]
        }
    },
    "home": lambda path: {"messages": chat("?", f"~/{path.name}")},
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_file_that_is_rewritten_is_refused_and_a_deleted_one_is_not(model, tmp_path, monkeypatch, spelling):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    picture, out = tmp_path / "a b.bmp", tmp_path / "shards"
    write_picture(picture, "red")
    rows = [SPELLINGS[spelling](picture)]
    assert prepare(model, rows, out).succeeded == 1

    write_picture(picture, "blue")
    with pytest.raises(BatchError, match=r"a b\.bmp is not the file"):
        prepare(model, rows, out)
    picture.unlink()
    assert prepare(model, rows, out).resumed == 1


def test_a_finished_file_may_leave_its_folder_but_not_all_of_them(model, tmp_path):
    inbox, out = tmp_path / "inbox", tmp_path / "shards"
    for name in "ab":
        write_picture(inbox / f"{name}.bmp", "red")
    prepare(model, inbox, out)

    (inbox / "a.bmp").unlink()
    write_picture(inbox / "c.bmp", "red")
    assert prepare(model, inbox, out).succeeded == 3
    assert Shards(out).ids == ["a.bmp", "b.bmp", "c.bmp"]

    with pytest.raises(BatchError, match=r"no longer has row 'b\.bmp'"):  # it is only left out
        prepare(model, inbox / "c.*", out)
    write_picture(tmp_path / "other" / "d.bmp", "red")
    with pytest.raises(BatchError, match="no longer has row"):
        prepare(model, tmp_path / "other", out)


def test_one_changed_byte_of_the_weights_is_another_model(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "model")
    with (copy / "model.safetensors").open("ab") as file:
        file.write(bytes(2**23))  # so large that the id's digest only samples it
    prepare(copy, [{}], tmp_path / "shards")
    assert prepare(shutil.copytree(copy, tmp_path / "same"), [{}], tmp_path / "shards").resumed == 1

    with (copy / "model.safetensors").open("r+b") as file:
        file.seek(20_000)
        byte = file.peek(1)[0]
        file.write(bytes([byte ^ 1]))
    with pytest.raises(BatchError, match="another model"):
        prepare(copy, [{}], tmp_path / "shards")


def test_unchanged_files_and_weights_are_not_read_again(model, folder, monkeypatch):
    rows = write_rows(folder / "in.jsonl", [{"image": "0.png"}, {"image": "1.png"}])
    wait_until(lambda: time.time() > rows.stat().st_ctime + 0.05 and fingerprints.settled_stat(rows.stat()))
    prepare(model, rows, folder / "shards")
    fingerprints._remembered_hash.cache_clear()
    read, real = [], fingerprints._hash
    monkeypatch.setattr(fingerprints, "_hash", lambda path: read.append(os.path.basename(path)) or real(path))
    sniffed = []
    monkeypatch.setattr(Pager, "_may_have_pages", lambda _, source: sniffed.append(source))

    (folder / "1.png").touch()
    write_rows(rows, [{"image": "0.png"}, {"image": "1.png"}, {"image": "2.png"}])
    assert prepare(model, rows, folder / "shards").succeeded == 3
    assert (read, sniffed) == (["1.png"], ["2.png"])


@pytest.mark.slow
def test_each_line_says_what_answered_it(model, tmp_path):
    out, rows = tmp_path / "out.jsonl", [{"prompt": "Hi"}]
    run_batch(model, rows, out, SHORT, device="cpu", workers=1, engine_options={"quantization": "int8"})
    run_batch(model, rows * 2, out, SHORT, device="cpu", workers=1, dtype="bfloat16")

    lines = read_output(out).values()
    names = ("backend", "dtype", "quantization")
    assert [[line["provenance"][name] for name in names] for line in lines] == [
        ["paged", "float32", "int8"],
        ["paged", "bfloat16", None],
    ]
    assert "provenance" not in json.dumps([line["response"] for line in lines])
