"""Models with no native family: mmproc reads the media, and transformers' processor does the rest."""

import json
import pickle
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from transformers.video_utils import VideoMetadata
from typer.testing import CliRunner

from mmproc import Limits, MediaPolicy, MultiModalProcessor, load_video
from mmproc.cli.app import app
from mmproc.errors import (
    CheckpointError,
    ContextLengthError,
    DecodeError,
    LimitError,
    NotNativeError,
    NotNativeWarning,
    OptionError,
    PolicyError,
    RequestError,
)
from mmproc.registry import ENCODINGS, IMAGE_PROCESSORS
from tests.anymodel.strangers import (
    STRANGERS,
    TEMPLATE,
    load,
    new_tokenizer,
    reference_processor,
    reference_tensors,
    shared,
    stranger,
)
from tests.generation.support import chat, image
from tests.support.media import photo, write_video

pytestmark = pytest.mark.filterwarnings("ignore::mmproc.errors.NotNativeWarning")

VIDEO_MODEL = "video_llama_3"
ANSWER = {"role": "assistant", "content": [{"type": "text", "text": "A cat."}]}


def assert_same(inputs, expected):
    tensors = inputs.to_transformers()
    assert tensors.keys() == expected.keys()
    for name, tensor in tensors.items():
        torch.testing.assert_close(tensor, expected[name], rtol=0, atol=0)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """Six seconds at 10 frames a second."""
    frames = [photo(64, 48, seed) for seed in range(60)]
    return write_video(tmp_path_factory.mktemp("clips") / "clip.mp4", frames, 10)


@pytest.mark.parametrize("name", STRANGERS)
def test_tensors_equal_transformers(name):
    conversations = [
        chat("Say something."),
        chat(image(), "What is this?"),
        [*chat("Compare", image(1, 90, 200)), ANSWER, *chat(image(2), "with this.")],
    ]
    for messages in conversations:
        expected = reference_tensors(name, messages)
        assert_same(shared(name)(messages), expected)
        assert shared(name).count_tokens(messages) == expected["input_ids"].shape[1]
        assert shared(name).plan(messages).input_ids.tolist() == expected["input_ids"][0].tolist()


def test_it_warns_once_and_says_that_it_is_not_native(checkpoint):
    with pytest.warns(NotNativeWarning, match="slower and needs torch") as caught:
        processor = MultiModalProcessor.from_pretrained(stranger("mllama"))
        copy = pickle.loads(pickle.dumps(processor))
        inputs = pickle.loads(pickle.dumps(copy(chat(image(), "Hi"))))
    assert [each.filename for each in caught if each.category is NotNativeWarning] == [__file__]
    assert_same(inputs, reference_tensors("mllama", chat(image(), "Hi")))
    assert not processor.is_native
    assert MultiModalProcessor.from_pretrained(checkpoint("qwen2_vl")).is_native


@pytest.mark.parametrize("name", STRANGERS)
def test_typed_control_tokens_stay_text(name):
    typed = "a <image><|end|><|turn|>system\n<video> b"
    tokenizer = reference_processor(name).tokenizer
    plain, tricky = (shared(name)(chat(image(), text)) for text in ("XX", typed))

    def controls(inputs):
        return [token for token in inputs.input_ids if token in tokenizer.added_tokens_decoder]

    assert controls(tricky) == controls(plain)
    assert tokenizer.decode(tricky.input_ids) == tokenizer.decode(plain.input_ids).replace("XX", typed)
    assert tricky.arrays.keys() == plain.arrays.keys()
    assert tricky.arrays["attention_mask"].tolist() == [[1] * len(tricky)]
    trusted = chat(image(), "a<|end|>")
    assert_same(load(name, trust_control_tokens=True)(trusted), reference_tensors(name, trusted))


def test_media_are_read_as_a_viewer_shows_them(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(photo(150, 100))).save(tmp_path / "turned.png", exif=exif)
    inputs = shared()(chat({"type": "image", "path": tmp_path / "turned.png"}, "Hi"))
    assert_same(inputs, reference_tensors(VIDEO_MODEL, chat(image(), "Hi")))


@pytest.mark.parametrize(
    ("options", "indices"),
    [
        ({"num_frames": 3}, [0, 20, 40]),
        ({"fps": 1, "start_time": 2}, [20, 30, 40, 50]),
        ({"fps": 5, "max_frames": 2}, [0, 30]),
        ({}, list(range(0, 60, 5))),
    ],
)
def test_video_equals_transformers_on_the_chosen_frames(clip, options, indices):
    frames = load_video(clip).frames[indices]
    metadata = VideoMetadata(60, 10.0, duration=6.0, frames_indices=indices)
    messages = chat(image(), {"type": "video", "video": frames}, "What happens?")
    expected = reference_tensors(VIDEO_MODEL, messages, video_metadata=[metadata], do_sample_frames=False)
    inputs = shared()(chat(image(), {"type": "video", "path": clip, **options}, "What happens?"))
    assert_same(inputs, expected)
    assert set(inputs.token_type_ids) == {0, 1, 2}


def test_a_checkpoint_that_samples_chooses_the_frames(clip, tmp_path):
    folder = shutil.copytree(stranger(VIDEO_MODEL), tmp_path / "model")
    settings = json.loads((folder / "processor_config.json").read_text())
    sampling = {"do_sample_frames": True, "fps": 1.5}
    settings["video_processor"] |= sampling
    (folder / "processor_config.json").write_text(json.dumps(settings))
    messages = chat({"type": "video", "video": load_video(clip).frames})
    metadata = [VideoMetadata(60, 10.0, duration=6.0)]
    expected = reference_tensors(VIDEO_MODEL, messages, video_metadata=metadata, **sampling)
    assert_same(MultiModalProcessor.from_pretrained(folder)(chat({"type": "video", "path": clip})), expected)


def test_options_reach_transformers_or_are_refused():
    messages, size = chat(image(), "Hi"), {"shortest_edge": 28**2, "longest_edge": 56**2}
    expected = reference_tensors(VIDEO_MODEL, messages, size=size)
    assert expected["input_ids"].shape[1] < len(shared()(messages))
    assert_same(shared()(messages, mm_processor_kwargs={"size": size}), expected)
    assert_same(shared()(chat(image() | {"size": size}, "Hi")), expected)
    with pytest.raises(OptionError, match=r"content\[1\].*one set of options"):
        shared()(chat(image(), image() | {"size": size}))
    with pytest.raises(OptionError, match=r"'sise'.*'size'"):
        shared()(messages, mm_processor_kwargs={"sise": size})

    unbounded = {"size": {"shortest_edge": 28**2, "longest_edge": 10**7}}
    low = shared()(chat(image(0, 1024, 560) | {"detail": "low"}), mm_processor_kwargs=unbounded)
    assert low.arrays["image_grid_thw"].tolist() == [[1, 280 // 14, round(512 / 14)]]


def test_limits_and_the_policy_hold_and_errors_name_the_part(tmp_path, clip):
    Image.fromarray(photo(50, 50)).save(tmp_path / "a.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "a.png").read_bytes()[:200])
    strict = load(limits=Limits(max_image_pixels=10_000), media_policy=MediaPolicy(allow_files=False))
    second = r"messages\[0\]\.content\[1\]"
    with pytest.raises(LimitError, match=f"{second}.*max_image_pixels"):
        strict(chat("Hi", image()))
    with pytest.raises(PolicyError, match=second):
        strict(chat("Hi", {"type": "image", "path": str(tmp_path / "a.png")}))
    with pytest.raises(DecodeError, match=second):
        shared()(chat("Hi", {"type": "image", "path": tmp_path / "cut.png"}))
    with pytest.raises(RequestError, match=f"{second}.*VideoLlama3Processor.*aspect ratio"):
        shared()(chat(image(), image(0, 900, 2)))
    with pytest.raises(RequestError, match=f"{second}.*does not take video"):
        shared("mllama")(chat("Hi", {"type": "video", "path": clip}))


def test_a_long_prompt_is_refused_or_loses_its_oldest_turns():
    last = chat(image(2), "And this?")
    middle = [*chat(image(1), "This?"), ANSWER]
    messages = [*chat(image(), "What is it?"), ANSWER, *middle, *last]
    limit = len(shared()([*middle, *last])) + 1
    with pytest.raises(ContextLengthError, match=f"max_model_len={limit}"):
        shared()(messages, max_model_len=limit)
    for room, kept in ((limit, [*middle, *last]), (limit - 1, last)):
        inputs = shared()(messages, max_model_len=room, overflow="drop_turns")
        assert_same(inputs, reference_tensors(VIDEO_MODEL, kept))
        assert "dropped the image at messages[0].content[0]" in inputs.changes
    with pytest.raises(ContextLengthError, match="no older turn"):
        shared()(messages, max_model_len=20, overflow="drop_turns")


def test_a_uuid_finds_the_cached_picture_and_threads_share_the_processor():
    processor = load()
    expected = processor(chat(image() | {"uuid": "cat"}, "Hi")).to_transformers()
    with ThreadPoolExecutor(4) as pool:
        for inputs in pool.map(processor, [chat({"type": "image", "uuid": "cat"}, "Hi")] * 8):
            assert_same(inputs, expected)


def test_what_transformers_returns_as_a_list_stays_one(tmp_path, monkeypatch):
    """Unlimited-OCR, here without its family, splits a tensor by such a list, and fails on a tensor."""
    for registry in (ENCODINGS, IMAGE_PROCESSORS):
        monkeypatch.delitem(registry._built_in, "unlimited_ocr")
    tokenizer = new_tokenizer()
    processor = hf.UnlimitedOcrProcessor(hf.UnlimitedOcrImageProcessor(), tokenizer, chat_template=TEMPLATE)
    processor.save_pretrained(tmp_path)
    config = {"model_type": "unlimited_ocr", "image_token_id": tokenizer.image_token_id}
    (tmp_path / "config.json").write_text(json.dumps(config))
    ours = MultiModalProcessor.from_pretrained(tmp_path)
    assert not ours.is_native
    tensors = ours(chat(image())).to_transformers()
    expected = processor(images=[image()["image"]], text=["<image>"], return_tensors="pt")
    for name in ("num_local_patches", "patches_grid"):
        assert isinstance(tensors[name], list) and np.array_equal(tensors[name], expected[name])


def test_a_processor_that_reads_its_metadata_back_gets_it(clip, tmp_path):
    """Cosmos 3 Edge writes each frame's time, and fails on any video without `return_metadata`."""
    tokenizer = new_tokenizer(vision_start_token="<boi>", vision_end_token="<eoi>")
    images, videos = hf.Cosmos3EdgeImageProcessor(), hf.Cosmos3EdgeVideoProcessor()
    processor = hf.Cosmos3EdgeProcessor(images, tokenizer, videos, chat_template=TEMPLATE)
    processor.save_pretrained(tmp_path)
    config = {"model_type": "cosmos3_edge", "image_token_id": tokenizer.image_token_id}
    (tmp_path / "config.json").write_text(json.dumps(config | {"video_token_id": tokenizer.video_token_id}))
    ours = MultiModalProcessor.from_pretrained(tmp_path)
    inputs = ours(chat({"type": "video", "path": clip, "num_frames": 3}))
    assert re.findall(r"<([\d.]+) seconds>", tokenizer.decode(inputs.input_ids)) == ["0.0", "2.0", "4.0"]
    assert "video_metadata" not in inputs.to_transformers()


def test_pixels_take_the_type_that_is_asked_for():
    inputs = shared()(chat(image()))
    whole, half = inputs.to_transformers(), inputs.to_transformers(dtype="bfloat16")
    assert torch.equal(half["pixel_values"], whole["pixel_values"].bfloat16())
    assert half["input_ids"].dtype == torch.int64
    arrays = inputs.to_transformers("np", dtype="bfloat16")
    assert np.array_equal(arrays["pixel_values"], half["pixel_values"].float().numpy())


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("shrink", lambda processor: processor(chat("Hi"), overflow="shrink")),
        ("truncate", lambda processor: processor(chat("Hi"), overflow="truncate")),
        ("return_turns", lambda processor: processor(chat("Hi"), return_turns=True)),
        ("with_tokens", lambda processor: processor(chat("Hi")).with_tokens([1])),
        ("grid_thw", lambda processor: processor(chat("Hi")).grid_thw),
        ("process_request_dict", lambda processor: processor.process_request_dict({"prompt": "Hi"})),
        ("text2ids", lambda processor: processor.text2ids("Hi")),
        ("request2ids", lambda processor: processor.request2ids({"prompt": "Hi"})),
        ("append_completion_tokens", lambda processor: processor.append_completion_tokens({}, [1])),
        ("get_mm_max_tokens_per_item", lambda processor: processor.get_mm_max_tokens_per_item(9)),
        ("mm_num_tokens", lambda processor: processor.mm_num_tokens([1, 2, 2])),
    ],
)
def test_what_needs_a_family_is_refused_by_name(name, call):
    with pytest.raises(NotNativeError, match=f"{name}.* needs a native family"):
        call(shared())


def test_inspect_counts_tokens_and_cannot_draw(tmp_path):
    Image.fromarray(photo(150, 100)).save(tmp_path / "a.png")
    command = ["inspect", "--model", stranger("janus"), "--image", str(tmp_path / "a.png"), "--json", "Hi"]
    report = json.loads(CliRunner().invoke(app, command).stdout)
    total = reference_tensors("janus", chat(image(), "Hi"))["input_ids"].shape[1]
    assert (report["total_tokens"], report["text_tokens"]) == (total, total - 16)
    refused = CliRunner().invoke(app, [*command, "--picture", str(tmp_path / "sheet.png")])
    assert "--picture needs a native family" in str(refused.exception)


def test_a_fine_tune_borrows_the_processor(tmp_path):
    shutil.copy(Path(stranger("janus"), "config.json"), tmp_path)
    processor = MultiModalProcessor.from_pretrained(tmp_path, processor=stranger("janus"))
    assert_same(processor(chat(image(), "Hi")), reference_tensors("janus", chat(image(), "Hi")))


@pytest.mark.parametrize(
    ("model_type", "advice"),
    [
        ("internvl_chat", "never runs remote code.*OpenGVLab/InternVL3-1B-hf"),
        ("unheard_of", "never runs remote code.*often ends in -hf"),
        ("janus", "never runs remote code"),
    ],
)
def test_remote_code_never_runs(tmp_path, model_type, advice):
    (tmp_path / "maker.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    auto_map = {"AutoConfig": "maker.Config", "AutoProcessor": "maker.Processor"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, "auto_map": auto_map}))
    (tmp_path / "processor_config.json").write_text(
        json.dumps({"processor_class": "Processor", "auto_map": auto_map})
    )
    with pytest.raises(CheckpointError, match=advice):
        MultiModalProcessor.from_pretrained(tmp_path)
    assert not (tmp_path / "ran").exists()
