"""Sound through the families that can hear, against transformers' processors and `generate`."""

import base64
import pickle
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
import safetensors.numpy
import torch

from mmproc import Collator, Engine, GenerationConfig, load_audio, load_video
from mmproc.backends.base import Prepared
from mmproc.batch.output import codec
from mmproc.cache import MemoryCache
from mmproc.errors import ContextLengthError, DecodeError, LimitError, OptionError, RequestError
from mmproc.limits import Limits
from mmproc.media import MediaPolicy, open_source
from tests.support.hearing import NAMES, hearer, question
from tests.support.media import photo
from tests.support.sounds import RATE, encoded, film, noisy, wav

pytestmark = pytest.mark.filterwarnings(
    "ignore:At least one mel filter", "ignore::DeprecationWarning:transformers"
)
each_family = pytest.mark.parametrize("name", NAMES)
SMALL = {"min_pixels": 56**2, "max_pixels": 56**2 * 2}
SOUND = noisy(5.3)


def audio(source, **fields):
    return {"type": "audio", "audio": source, **fields}


@cache
def talkie():
    return film(5, SOUND)


def video(model, source=None, frames=6, **fields):
    small = SMALL if model.is_omni else {}
    return {"type": "video", "video": source or talkie(), "num_frames": frames, **small, **fields}


def video_reference(model, item, sound):
    """transformers' tensors for the frames that mmproc chose, and these samples."""
    indices = [round(seconds * 10) for seconds in item.timestamps]
    given = {"videos": [load_video(talkie()).frames[indices]], "audio": [sound], "do_sample_frames": False}
    if not model.is_omni:
        metadata = [{"fps": 10, "frames_indices": indices, "total_num_frames": 50}]
        return model.reference(["video", "audio"], video_metadata=metadata, **given)
    size = {"shortest_edge": SMALL["min_pixels"], "longest_edge": SMALL["max_pixels"]}
    given |= {"load_audio_from_video": True, "audio_from_video_indices": [0]}
    return model.reference(["video"], fps=item.fps, size=size, **given)


def assert_agrees(model, inputs, expected):
    tensors = inputs.to_transformers()
    torch.testing.assert_close(tensors, expected, rtol=0, atol=1e-4)
    if model.is_omni:
        positions, _ = model.model.get_rope_index(
            expected["input_ids"],
            expected.get("image_grid_thw"),
            expected.get("video_grid_thw"),
            expected["attention_mask"],
            has_soundtrack(inputs),
            expected["feature_attention_mask"].sum(-1),
            expected.get("video_second_per_grid"),
        )
        np.testing.assert_allclose(inputs.position_ids, positions[:, 0], atol=1e-4)
    is_sound = inputs.input_ids == model.theirs.audio_token_id
    assert np.array_equal(inputs.token_type_ids == 3, is_sound)


def has_soundtrack(inputs):
    return any(item.facts.get("of_video") for item in inputs.items)


@each_family
def test_sounds_of_any_length_are_transformers(name):
    model = hearer(name)
    for lengths in ([500], [16_000], [16_001], [20_799], [17_283, 33_000, 32_990]):
        sounds = [noisy(3, seed)[:length] for seed, length in enumerate(lengths)]
        messages = question({"type": "image", "image": photo(60, 40)}, *map(audio, sounds))
        inputs = model.ours(messages)
        expected = model.reference(["image"] + ["audio"] * len(sounds), images=[photo(60, 40)], audio=sounds)
        assert_agrees(model, inputs, expected)
        assert model.ours.count_tokens(messages) == len(inputs)
    assert model.ours(question(audio(SOUND[:1]))).items[0].num_tokens == 1


@each_family
@pytest.mark.parametrize(("frames", "times"), [(6, {}), (2, {}), (10, {"start_time": 1, "end_time": 3.5})])
def test_a_video_has_its_sound_where_transformers_puts_it(name, frames, times):
    model = hearer(name)
    inputs = model.ours(question(video(model, frames=frames, **times)))
    sound = SOUND[RATE:56_000] if times else SOUND
    assert [item.modality for item in inputs.items] == ["video", "audio"] and not inputs.changes
    assert_agrees(model, inputs, video_reference(model, inputs.items[0], sound))


@each_family
def test_a_long_sound_is_heard_to_its_end(name):
    model, sound = hearer(name), noisy(31.5)
    inputs = model.ours(question(audio(sound)))
    if name == "gemma4":
        expected = model.reference(["audio"] * 2, audio=[sound[:480_000], sound[480_000:]])
    else:
        whole = {"max_length": len(sound)} if name == "qwen2_5_omni" else {}
        expected = model.reference(["audio"], audio=[sound], audio_kwargs=whole)
    assert_agrees(model, inputs, expected)
    assert inputs.items[0].num_tokens == pytest.approx(31.5 * (13 if "qwen3" in name else 25), abs=1)


@each_family
def test_the_paged_engine_gives_the_tokens_of_generate(name):
    model = hearer(name)
    chats = [question(audio(noisy(1, 1))), question(audio(noisy(1, 2)), audio(SOUND)), question(video(model))]
    chats += [question(video(model, frames=4, end_time=1.7), {"type": "image", "image": photo(60, 40)})]
    expected = []
    for inputs in map(model.ours, chats):
        more = {"use_audio_in_video": True} if model.is_omni and has_soundtrack(inputs) else {}
        output = model.model.generate(
            **inputs.to_transformers(),
            **more,
            max_new_tokens=5,
            output_logits=True,
            return_dict_in_generate=True,
        )
        logprobs = [logits[0].log_softmax(-1).max().item() for logits in output.logits]
        expected.append((output.sequences[0, len(inputs) :].tolist(), pytest.approx(logprobs, abs=1e-3)))
    with Engine.from_pretrained(model.ours, "cpu", max_step_tokens=100) as engine:
        results = engine.generate(chats, GenerationConfig(max_new_tokens=5, temperature=0, logprobs=1))
        assert engine.info.backend == "paged"
    assert [(each.token_ids, [token.logprob for token in each.logprobs]) for each in results] == expected


def test_every_spelling_gives_the_same_item(tmp_path):
    processor, data = hearer("gemma4").ours, wav(noisy(1))
    (tmp_path / "a.wav").write_bytes(data)
    text, samples = base64.b64encode(data).decode(), load_audio(data)
    parts = [
        {"type": "input_audio", "input_audio": {"data": text, "format": "wav"}},
        {"type": "input_audio", "input_audio": {"data": open_source(data, MediaPolicy(), Limits())}},
        {"type": "audio_url", "audio_url": {"url": f"data:audio/wav;base64,{text}"}},
        {"type": "audio", "path": tmp_path / "a.wav"},
        {"audio": {"bytes": data, "path": "a.wav"}},
        audio((samples, RATE)),
        audio({"array": samples, "sampling_rate": RATE}),
        audio(np.concatenate([SOUND[:RATE], samples]), sampling_rate=RATE, start_time=1),
    ]
    expected = processor(question(audio(samples))).items[0].values
    for item in processor(question(*parts)).items:
        assert np.array_equal(item.values, expected)


def test_an_mp3_is_counted_exactly_and_an_array_by_its_rate():
    processor = hearer("gemma4_unified").processor(cache=MemoryCache())
    messages = question(audio(encoded(SOUND[:44_100], 44_100, "mp3", "libmp3lame")))
    assert processor.count_tokens(messages) == len(processor(messages))
    assert processor(messages).items[0].num_tokens == 25
    slow, fast = (processor(question(audio((SOUND, rate), end_time=1))).items[0] for rate in (8000, RATE))
    assert not np.array_equal(slow.values, fast.values)


def test_refusals_name_the_part():
    model = hearer("gemma4")
    with pytest.raises(DecodeError, match=r"content\[0\]: data of 4 bytes: not audio"):
        model.ours(question(audio(b"nope")))
    with pytest.raises(OptionError, match=r"content\[0\].* the audio ends at 5.3 s"):
        model.ours(question(audio(SOUND, start_time=9)))
    with pytest.raises(LimitError, match="too many audio items: got 2, limit is 1"):
        model.processor(limit_mm_per_prompt={"audio": 1})(question(audio(SOUND), audio(SOUND)))
    with pytest.raises(RequestError, match='"audio": false leaves it out'):
        model.ours.with_pictures(question(video(model)))


def test_sound_is_left_out_only_on_request_or_with_a_word(checkpoint):
    from mmproc import MultiModalProcessor

    model = hearer("qwen2_5_omni")
    silent = model.ours(question(video(model, film(5))))
    for inputs in (
        model.ours(question(video(model, audio=False))),
        model.ours(question(video(model)), mm_processor_kwargs={"use_audio_in_video": False}),
    ):
        assert np.array_equal(inputs.input_ids, silent.input_ids) and not inputs.changes
    assert len(model.ours(question(video(model, film(5, SOUND[:RATE]), start_time=2))).items) == 1

    deaf = MultiModalProcessor.from_pretrained(checkpoint("qwen2_vl"), cache=MemoryCache())
    said = ("left out the sound of the video at messages[0].content[0], since this model cannot hear",)
    assert deaf.plan(question(video(model))).changes == said
    assert deaf(question(video(model, uuid="a"))).changes == said
    assert deaf(question(video(model, uuid="a", video=None))).changes == said
    assert deaf(question(video(model, audio=False))).changes == ()
    with pytest.raises(OptionError, match="its sound is asked for, but this model cannot hear"):
        deaf(question(video(model, audio=True)))
    (change,) = model.processor(limit_mm_per_prompt={"audio": 0})(question(video(model))).changes
    assert change.endswith("allows no audio")


def test_sound_that_starts_late_is_in_step_with_the_frames():
    model = hearer("gemma4_unified")
    _, sound = model.ours(question(video(model, film(2, SOUND[:RATE], delay=1), start_time=0.6))).items
    assert np.array_equal(sound.values.ravel(), np.concatenate([np.zeros(6400), SOUND[:RATE]]))


@pytest.mark.parametrize("name", ["gemma4", "qwen3_omni_moe"])
def test_uuids_and_shards_give_it_back(name):
    model = hearer(name)
    processor = pickle.loads(pickle.dumps(model.processor(cache=MemoryCache())))
    parts = [audio(SOUND, uuid="a"), video(model, uuid="b"), video(model, film(1), uuid="c")]
    sent = processor(question(*parts))
    served = processor(question(*({**part, part["type"]: None} for part in parts)))
    shard = codec.encode([Prepared(len(sent), GenerationConfig(), sent)])
    stored = codec.decode(safetensors.numpy.load(shard).get, 0).inputs
    assert b'"version":"3"' in shard
    for inputs in (served, stored):
        torch.testing.assert_close(inputs.to_transformers(), sent.to_transformers(), rtol=0, atol=0)
        assert np.array_equal(inputs.position_ids, sent.position_ids)


@pytest.mark.parametrize("name", ["gemma4", "qwen2_5_omni"])
def test_overflow_keeps_a_video_and_its_sound_together_and_whole(name):
    model = hearer(name)
    messages = question(video(model))
    whole = model.ours(messages)
    shrunk = model.ours(messages, max_model_len=len(whole) - 4, overflow="shrink")
    assert len(shrunk) < len(whole) - 4 and shrunk.items[1].key == whole.items[1].key
    with pytest.raises(ContextLengthError, match=r"for the audio at messages\[0\].content\[0\], its sound"):
        model.ours(messages, max_model_len=100, overflow="shrink")

    twice = question(video(model), video(model))
    with pytest.warns(UserWarning, match="truncation"):
        cut = model.ours(twice, max_model_len=model.ours.count_tokens(twice) - 40, overflow="truncate")
    assert [item.spans for item in cut.items] == [item.spans for item in whole.items]
    assert np.count_nonzero(cut.token_type_ids) == np.count_nonzero(whole.token_type_ids)
    answered = [*messages, {"role": "assistant", "content": "Hello."}]
    dropped = model.ours([*answered, *messages], max_model_len=len(whole) + 1, overflow="drop_turns")
    assert np.array_equal(dropped.input_ids, whole.input_ids)


@each_family
def test_a_training_batch_has_the_loss_of_its_examples_alone(name):
    model = hearer(name)
    records = [
        {"prompt": "What is said?", "audio": (SOUND[:9000], RATE), "completion": "Nothing."},
        {"prompt": question(video(model, frames=4)), "completion": "Nothing."},
    ]
    collate = Collator(model.ours)
    batch, alone = collate(records), [collate([record]) for record in records]
    assert model.ours.tokenizer.decode(batch["labels"][1][batch["labels"][1] >= 0].tolist()).startswith(
        "Nothing."
    )
    losses = [model.model(**each).loss for each in alone]
    assert model.model(**batch).loss.item() == pytest.approx(sum(losses).item() / 2, abs=1e-2)
    if model.is_omni:
        del alone[1]["position_ids"]
        assert model.model(**alone[1], use_audio_in_video=True).loss.item() == pytest.approx(losses[1].item())


@pytest.mark.slow
def test_no_torch_is_imported():
    program = f"""
import sys, mmproc
for folder in {[str(hearer(name).folder) for name in NAMES]}:
    part = {{"type": "audio", "audio": {wav(SOUND[:999])}}}
    processor = mmproc.MultiModalProcessor.from_pretrained(folder)
    processor([{{"role": "user", "content": [part]}}]).to_transformers("np")
assert not {{"torch", "transformers"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
