"""What scripts do with a processor, whatever its family: sources, settings, copies and other models."""

import base64
import copy
import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import av
import numpy as np
import pytest
import torch
from PIL import Image

from mmproc.errors import DecodeError, NotNativeWarning, SourceError
from tests.anymodel.strangers import stranger
from tests.interop.pairs import Pair, assert_same, chat, conversation, transformers_forbidden_pixels
from tests.support.media import SAMPLES, photo

CAT = SAMPLES / "cat.jpg"


def ask_about(image, processor):
    return chat(processor, conversation({"type": "image", "image": image}))


@pytest.fixture(scope="module")
def samples_url():
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=SAMPLES)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_urls_and_base64(qwen, samples_url):
    text = base64.b64encode(CAT.read_bytes()).decode()
    messages = conversation(
        {"type": "image", "url": f"{samples_url}/cat.jpg"},
        {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{text}"}},
        {"type": "image", "base64": text},
        {"type": "video", "url": f"{samples_url}/clip.mp4"},
    )
    qwen.check_native(lambda processor: chat(processor, copy.deepcopy(messages), fps=1))


def test_a_video_as_a_list_of_files(qwen):
    qwen.check_native(
        lambda processor: chat(processor, conversation({"type": "video", "path": [str(CAT)] * 2}))
    )


def test_video_metadata(qwen, clip):
    qwen.check_native(
        lambda processor: processor.video_processor(
            clip, return_metadata=True, num_frames=4, do_sample_frames=True
        )
    )


@pytest.mark.parametrize("mode", ["L", "P", "1", "CMYK", "RGBA", "LA"])
def test_pil_modes(qwen, mode):
    image = Image.fromarray(photo(99, 77)).convert(mode)
    if mode.endswith("A"):
        image.putalpha(Image.linear_gradient("L").resize(image.size))
    qwen.check_native(partial(ask_about, image))


def test_arrays_of_every_layout(qwen):
    pixels = photo(99, 77)
    read_only = np.asarray(Image.fromarray(pixels))
    planar = pixels.transpose(2, 0, 1).copy()
    for array in (read_only, pixels[::2, 5:], planar, torch.from_numpy(pixels), pixels[..., 0], pixels / 255):
        qwen.check(partial(ask_about, array))


def test_a_file_is_read_as_a_viewer_shows_it(qwen, tmp_path):
    """transformers shows what lies under the transparency, and clips 16 bits."""
    Image.new("RGBA", (56, 56), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    white = np.full((56, 56, 3), 255, np.uint8)
    assert_same(ask_about(str(tmp_path / "clear.png"), qwen.ours), ask_about(white, qwen.theirs))
    deep = Image.fromarray(np.full((56, 56), 100 * 257, np.uint16))
    assert_same(ask_about(deep, qwen.ours), ask_about(np.full_like(white, 100), qwen.theirs))


def test_a_pil_image_is_not_turned_by_its_exif(qwen):
    pixels, exif, file = photo(112, 56), Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.fromarray(pixels).save(file, "PNG", exif=exif)
    for image in (Image.open(file), Image.open(file).rotate(270, expand=True)):
        assert_same(ask_about(image, qwen.ours), ask_about(image, qwen.theirs))


def test_uneven_frames_are_sampled_by_time(qwen, tmp_path):
    """A dark frame stays for three seconds, and then nine light ones take one second."""
    with av.open(str(tmp_path / "uneven.mp4"), "w") as container:
        stream = container.add_stream("libx264", rate=10, width=56, height=56, options={"bf": "0"})
        for tenths in (0, *range(31, 40)):
            frame = av.VideoFrame.from_ndarray(np.full((56, 56, 3), 200 if tenths else 0, np.uint8), "rgb24")
            frame.pts, frame.time_base = tenths, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    frames, _ = qwen.ours.video_processor.fetch_videos(
        str(tmp_path / "uneven.mp4"), lambda metadata: [0, 3, 6, 9]
    )
    assert [frame.max() > 100 for frame in frames] == [False, False, False, True]


def test_a_bad_file_is_named(qwen, tmp_path):
    with pytest.raises(SourceError, match=r"absent\.jpg"):
        ask_about(str(tmp_path / "absent.jpg"), qwen.ours)
    (tmp_path / "cut.jpg").write_bytes(CAT.read_bytes()[:5000])
    with pytest.raises(DecodeError, match=r"cut\.jpg.*truncated"):
        ask_about(str(tmp_path / "cut.jpg"), qwen.ours)


def test_keywords_and_changed_attributes_take_effect(qwen):
    pair = Pair(qwen.folder, min_pixels=784, max_pixels=4 * 784, padding_side="left", local_files_only=True)
    script = partial(ask_about, str(CAT))
    assert len(pair.check_native(script).pixel_values) <= 16
    pair = Pair(qwen.folder)
    for processor in (pair.ours, pair.theirs):
        processor.image_processor.size = {"shortest_edge": 50 * 784, "longest_edge": 60 * 784}
        processor.image_processor.image_mean = [0.1, 0.2, 0.3]
    assert len(pair.check_native(script).pixel_values) > 100


def test_pillows_back_end_is_left_to_transformers(checkpoint):
    with pytest.warns(NotNativeWarning, match="torchvision"):
        pair = Pair(checkpoint("llava"), backend="pil")
    assert not pair.ours.is_native
    pair.check(partial(ask_about, str(CAT)))


def test_another_family_is_left_to_transformers():
    with pytest.warns(NotNativeWarning, match="MllamaProcessor"):
        pair = Pair(stranger("mllama"))
    assert not pair.ours.is_native
    assert type(pair.ours.image_processor) is type(pair.theirs.image_processor)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_is_as_fast(qwen, duplicate):
    twin = duplicate(qwen.ours)
    with transformers_forbidden_pixels():
        got = ask_about(str(CAT), twin)
    assert twin.is_native
    assert_same(got, ask_about(str(CAT), qwen.theirs))


def test_threads_share_a_processor(qwen):
    images = [photo(60 + 30 * seed, 90, seed) for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(partial(qwen.ours.image_processor, return_tensors="pt"), images))
    assert_same(got, [qwen.theirs.image_processor(image, return_tensors="pt") for image in images])
