"""Media on servers and in object storage, all on loopback."""

import io
import json
import threading
import time
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mmproc import MediaPolicy
from mmproc.batch import Shards, dry_run, preprocess
from mmproc.batch.job_options import JobOptions
from mmproc.batch.pool import WorkerPool
from mmproc.batch.prepare import Preparer
from mmproc.batch.rows.inputs import open_rows
from mmproc.errors import OptionError, PolicyError, SourceError
from tests.batch.helpers import read, value
from tests.media.pdfs import greys
from tests.support.waiting import wait_until


class Site(ThreadingHTTPServer):
    """Serves a folder's files once `open` is set, and counts the requests."""

    request_queue_size = 128

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.asked, self.open = folder, [], threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        self.server.open.wait()
        path = self.server.folder / self.path[1:].partition("?")[0]
        with suppress(OSError):  # the client may have left
            self.send_response(200 if path.exists() else 404)
            self.end_headers()
            self.wfile.write(path.read_bytes())

    def log_message(self, *_):
        pass


@pytest.fixture
def sites(folder):
    with Site(folder) as first, Site(folder) as second:
        for site in (first, second):
            threading.Thread(target=site.serve_forever, args=[0.02], daemon=True).start()
        yield first, second
        for site in (first, second):
            site.open.set()
            site.shutdown()


def rows_for(site, count):
    return [{"prompt": "?", "image": f"{site.url}/{n % 3}.png?{n}"} for n in range(count)]


def test_many_rows_download_at_once_up_to_a_limit_for_each_host(model, folder, sites):
    slow, quick = sites
    quick.open.set()
    preparer = Preparer(model, JobOptions(workers=1, downloads_per_host=5), folder)
    with (
        open_rows(rows_for(slow, 30) + rows_for(quick, 30)) as source,
        WorkerPool(preparer, iter(source)) as pool,
    ):
        first = [pool.take() for _ in range(30)]
        wait_until(lambda: len(slow.asked) >= 5)
        assert len(slow.asked) == 5 and all(row.line > 30 for row, _ in first)
        slow.open.set()
        done = first + list(pool)

    local = [preparer({"prompt": "?", "image": f"{n}.png"}).inputs.items[0].key for n in range(3)]
    assert {row.line: prepared.inputs.items[0].key for row, prepared in done} == {
        n + 1: local[n % 3] for n in range(60)
    }
    assert len(slow.asked) == len(quick.asked) == 30


def test_downloads_stay_within_the_queues_bytes(model, folder, sites):
    site, _ = sites
    site.open.set()
    smallest = min((folder / f"{n}.png").stat().st_size for n in range(3))
    preparer = Preparer(model, JobOptions(workers=1, queue_bytes=6 * smallest), folder)
    with open_rows(rows_for(site, 20)) as source, WorkerPool(preparer, iter(source)) as pool:
        for taken, _ in enumerate(pool, 1):
            time.sleep(0.02)  # long enough for unbounded downloads to overshoot
            assert len(site.asked) <= taken + 6 + 1
    assert taken == 20


def test_what_is_fetched_ahead_fails_as_it_does_in_a_worker(model, folder, sites, monkeypatch):
    monkeypatch.setattr("mmproc.batch.pool._LARGEST_FILE_BYTES", 20_000)
    allowed, forbidden = sites
    allowed.open.set()
    rows = [
        {"prompt": "?", "image": f"{allowed.url}/absent.png?key=secret"},
        {"prompt": "?", "image": f"{forbidden.url}/0.png"},
        {"prompt": "?", "video": f"{allowed.url}/clip.mp4"},  # too large to fetch ahead
    ]
    options = {"media_policy": MediaPolicy(allowed_hosts=allowed.url.removeprefix("http://"))}
    summary = dry_run(model, rows, workers=1, **options)
    assert (summary.succeeded, summary.errors) == (1, {"media_unavailable": 1, "media_forbidden": 1})
    assert Counter(allowed.asked) == {"/absent.png?key=secret": 1, "/clip.mp4": 2} and not forbidden.asked

    preparer = Preparer(model, JobOptions(workers=1, processor=options), folder)
    for line in (1, 2):
        with pytest.raises(SourceError) as error:
            preparer(rows[line - 1])
        assert summary.failures[str(line)] == f"line {line}: {error.value}"


def test_a_document_is_not_downloaded_for_each_page(model, folder, sites):
    site, _ = sites
    site.open.set()
    (folder / "a.pdf").write_bytes(greys(20))
    summary = dry_run(model, pa.table({"url": [f"{site.url}/a.pdf"]}), prompt="Read.", workers=1)
    assert (summary.succeeded, len(site.asked)) == (20, 2)  # once to count its pages


@pytest.fixture
def s3(monkeypatch):
    """An empty bucket on a real S3 server."""
    import s3fs
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    for name, setting in settings.items():
        monkeypatch.setenv(name, setting)
    s3fs.S3FileSystem.clear_instance_cache()
    store = s3fs.S3FileSystem()
    store.mkdir("bucket")
    yield store
    for bucket in store.ls("", refresh=True):  # moto keeps them for the next server
        store.rm(bucket, recursive=True)
    s3fs.S3FileSystem.clear_instance_cache()
    server.stop()


@pytest.mark.slow
def test_inputs_and_media_lie_in_object_storage(model, folder, s3):
    pq.write_table(pa.table({"image": ["../scans/0.png", "gone.png"]}), table := io.BytesIO())
    s3.pipe({
        "bucket/scans/0.png": (folder / "0.png").read_bytes(),
        "bucket/scans/a.pdf": greys(2),
        "bucket/tables/t.parquet": table.getvalue(),
        "bucket/tables/t.csv": b"image\n../scans/0.png\ngone.png\n",
        "bucket/rows.jsonl": json.dumps({"prompt": "?", "image": "scans/0.png"}).encode(),
    })  # fmt: skip
    for rows in ("s3://bucket/tables/t.csv", "s3://bucket/tables/*.parquet"):
        sources = [value(row)["image"] for row in read(rows, prompt="?")]
        assert sources == ["s3://bucket/scans/0.png", "s3://bucket/tables/gone.png"]
    assert value(read("s3://bucket/rows.jsonl")[0])["image"] == "s3://bucket/scans/0.png"

    preprocess(model, "s3://bucket/scans", folder / "out", prompt="?", workers=1)
    shards = Shards(folder / "out")
    assert shards.ids == ["0.png", "a.pdf#page=1", "a.pdf#page=2"]
    local = Preparer(model, JobOptions(workers=1), folder)({"prompt": "?", "image": "0.png"})
    assert shards[0].items[0].pixels.tobytes() == local.inputs.items[0].pixels.tobytes()

    with pytest.raises(PolicyError, match="allowed_buckets"):
        dry_run(
            model, "s3://bucket/rows.jsonl", media_policy=MediaPolicy(allowed_buckets="s3://bucket/scans")
        )


@pytest.mark.slow
def test_rows_from_object_storage_name_only_their_bucket_unless_flags_allow_more(model, folder, sites, s3):
    site, _ = sites
    site.open.set()
    s3.mkdir("other")
    sources = {
        "own": "0.png",
        "file": folder / "0.png",
        "host": f"{site.url}/0.png",
        "other": "s3://other/0.png",
    }
    table = "id,image\n" + "".join(f"{name},{source}\n" for name, source in sources.items())
    png = (folder / "0.png").read_bytes()
    s3.pipe({"bucket/0.png": png, "other/0.png": png, "bucket/t.csv": table.encode()})
    summary = dry_run(model, "s3://bucket/t.csv", prompt="?", workers=1)
    assert list(summary.failures) == ["file", "host", "other"] and summary.errors == {"media_forbidden": 3}
    assert not site.asked

    allowed = {"allow_dir": folder, "allow_private_addresses": True, "allow_bucket": "s3://other"}
    assert dry_run(model, "s3://bucket/t.csv", prompt="?", workers=1, **allowed).succeeded == 4
    with pytest.raises(OptionError, match="--allow-dir applies to an input in object storage"):
        dry_run(model, folder, prompt="?", allow_dir=folder)


def test_a_url_that_turns_out_to_be_a_document_keeps_all_its_pages(model, folder, sites):
    site, _ = sites
    site.open.set()
    (folder / "paper").write_bytes(greys(3))
    preprocess(model, [{"prompt": "Read.", "image": f"{site.url}/paper"}], folder / "out", workers=1)
    assert len(Shards(folder / "out")[0].items) == 3
