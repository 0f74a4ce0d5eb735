"""Documents as one image for each page."""

import base64
import io
import json
import warnings

import pytest
from PIL import Image

from mmproc import MMProcError
from mmproc.errors import LimitError, OptionError, UuidMissError
from tests.processor.reference import image, user, video
from tests.processor.test_inspect import inspect
from tests.processor.test_messages import CAT, same
from tests.support.media import SAMPLES

COLOURS = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
INCHES = [(2, 3), (3, 2), (1, 1)]


def pages(form):
    first, *rest = (Image.new("RGB", (72 * w, 72 * h), c) for (w, h), c in zip(INCHES, COLOURS, strict=True))
    first.save(out := io.BytesIO(), form, save_all=True, append_images=rest)
    return out.getvalue()


PDF = pages("PDF")


def document(source=PDF, **options):
    return {"type": "document", "document": source, **options}


def colours(inputs):
    """Which of `COLOURS` each item has."""
    return [int(item.pixels.reshape(-1, 3).mean(0).argmax()) for item in inputs.items]


@pytest.mark.parametrize("form", ["PDF", "TIFF"])
@pytest.mark.parametrize("name", ["qwen3_vl", "smolvlm"])
def test_a_document_is_its_pages(load, name, form):
    processor, data = load(name), pages(form)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        inputs = processor([user("Read", document(data), "this")])
        assert colours(processor([user(document(data, pages="3,1"))])) == [2, 0]
    assert colours(inputs) == [0, 1, 2]
    assert same(inputs, processor([user("Read", *(image(data, page=page) for page in range(3)), "this")]))
    with pytest.raises(OptionError, match="it has 3 pages"):
        processor([user(image(data))])


def test_pages_are_planned_at_their_dpi_and_not_drawn(load, monkeypatch):
    processor = load()
    inputs = processor([user(document(), document(pages=[2], dpi=100))])
    assert [item.source_size for item in inputs.items] == [(400, 600), (600, 400), (200, 200), (300, 200)]
    monkeypatch.delattr("mmproc.media.ImageReader.decode")
    assert processor.count_tokens([user(document(), document(pages=[2], dpi=100))]) == len(inputs)


def test_every_spelling_of_a_document(load, tmp_path):
    processor, encoded = load(), base64.b64encode(PDF).decode()
    (path := tmp_path / "a.pdf").write_bytes(PDF)
    expected = processor([user(document())])
    for part in [
        {
            "type": "file",
            "file": {"file_data": f"data:application/pdf;base64,{encoded}", "filename": "a.pdf"},
        },
        {"type": "file", "file": {"file_data": encoded}},
        {"type": "input_file", "file_url": path.as_uri()},
        {"document": path},
        document({"bytes": PDF, "path": None}),
    ]:
        assert same(processor([user(part)]), expected)
    request = {"prompt_token_ids": expected.input_ids, "messages": [user(document())]}
    assert processor.request2ids(request)["mm_hashes"] == [item.key for item in expected.items]
    assert same(processor([user(document(Image.open(CAT)))]), processor([user(image(CAT))]))


def test_pages_count_toward_the_limit_and_the_budget(load):
    with pytest.raises(LimitError, match="got 4, limit is 3; each page of a document is one"):
        load(limit_mm_per_prompt={"image": 3})([user(image(CAT), document())])
    processor = load()
    limit = processor.count_tokens([user(document())]) - 5
    fitted = processor([user(document())], max_model_len=limit, overflow="shrink")
    assert len(fitted) < limit and colours(fitted) == [0, 1, 2]
    assert fitted.changes[0].startswith("shrank messages[0].content[0], page ")


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (document(pages="2-9"), "there is no page 9"),
        (document(pages=0), "pages must be"),
        (document(page=1), "takes pages, counted from 1"),
        (document(dpi=0), "dpi must be"),
        (document(PDF[:200]), "PDF"),
        ({"type": "document"}, "needs one of"),
    ],
)
def test_a_bad_document_is_named(load, part, cause):
    with pytest.raises(MMProcError, match=rf"messages\[0\].content\[1\].*{cause}"):
        load()([user("Read", part)])


def test_a_uuid_stands_for_a_page_at_one_dpi(load):
    processor = load()
    sent = processor([user(image(PDF, page=1, dpi=90, uuid="u"))])
    assert same(processor([user(image(None, page=1, dpi=90, uuid="u"))]), sent)
    with pytest.raises(UuidMissError):
        processor([user(image(None, page=1, dpi=91, uuid="u"))])


def test_inspect_names_each_page(checkpoint, tmp_path):
    (path := tmp_path / "a.pdf").write_bytes(PDF)
    run = inspect("-m", checkpoint("qwen2_vl"), "--document", path, "--pages", "2-", "--dpi", 50, "--json")
    listed = [(item["source"][-12:], item["source_size"]) for item in json.loads(run.stdout)["items"]]
    assert listed == [("a.pdf#page=2", [150, 100]), ("a.pdf#page=3", [50, 50])]


def test_a_file_part_that_holds_a_video_is_a_video(load):
    processor, path = load(limit_mm_per_prompt={"image": 0}), SAMPLES / "clip.mp4"
    expected = processor([user(video(str(path), fps=1), "What?")])
    data = base64.b64encode(path.read_bytes()).decode()
    for part in [
        {"type": "file", "file": {"file_data": f"data:video/mp4;base64,{data}"}},
        {"type": "file", "file": {"filename": "misnamed.pdf", "file_data": data}},
        {"type": "input_file", "file_url": path.as_uri()},
    ]:
        assert same(processor([user(part | {"fps": 1}, "What?")]), expected)
    with pytest.raises(MMProcError, match="is a video, so it has no pages"):
        processor([user(document(path, pages="1"))])
    with pytest.raises(LimitError, match="too many video items"):
        load(limit_mm_per_prompt={"video": 0})([user(document(path))])
    with pytest.raises(MMProcError, match="does not take video"):
        load("paddleocr_vl")([user(document(path))])
