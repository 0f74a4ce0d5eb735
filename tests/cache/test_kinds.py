"""A third kind of media, which shared code has never heard of: a hum is a file of float32 samples."""

import json
import shutil
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest
import safetensors.numpy

from mmproc import (
    EncodingRegistry,
    GenerationConfig,
    ImageProcessorRegistry,
    MultiModalProcessor,
    checks,
    registry,
)
from mmproc.backends.base import Prepared
from mmproc.batch.output import codec
from mmproc.cache import MemoryCache
from mmproc.errors import LimitError, OptionError, RequestError
from mmproc.image_processors import ItemPlan
from mmproc.processing.kinds import MEDIA_KINDS, MediaKind, Spelling
from mmproc.processing.kinds.base import SourceHeader
from tests.cache.chats import CAT, chat, fingerprint, image
from tests.cache.servers import assert_unchangeable

FAMILY = "qwen2_vl:HumProcessor"
PAD = "<|vision_pad|>"
SAMPLES_PER_TOKEN = 4
SAMPLES = np.linspace(-1, 1, 20, dtype=np.float32)
Pixels, Tokens = ImageProcessorRegistry.get("qwen2_vl"), EncodingRegistry.get("qwen2_vl")


@dataclass(frozen=True, kw_only=True)
class HumHeader(SourceHeader):
    length: int


class HumReader:
    def __init__(self, source):
        self.source, self.losses = source, []


class HumKind(MediaKind):
    name = "hum"
    token_type = 7
    max_items = 2
    spellings = (Spelling("hum", ("hum", "hums"), ("hum_url",)),)
    kwargs_group = "hum_kwargs"

    def open(self, source, value, options, decoding, limits):
        return HumHeader("raw", length=source.size // 4), HumReader(source)

    def plan(self, family, header, options, limits):
        tokens, facts = header.length // SAMPLES_PER_TOKEN, {"gain": options.get("gain", 1)}
        return ItemPlan.of_values("hum", (header.length,), np.float32, tokens, facts=facts)

    def load(self, family, reader, plan, out, threads):
        with reader.source.open() as file:
            out[:] = np.frombuffer(file.read(), np.float32) * plan.facts["gain"]

    def store_header(self, header):
        return [header.length], b""

    def restore_header(self, stored):
        (length,), _ = stored
        return HumHeader("raw", length=length)


class HumPixels(Pixels):
    options: ClassVar = {**Pixels.options, "hum": {"gain": checks.positive}}

    def read(self, checkpoint, modality):
        return {} if modality == "hum" else super().read(checkpoint, modality)

    def settle(self, modality, options):
        return options if modality == "hum" else super().settle(modality, options)


class HumTokens(Tokens):
    def __init__(self, checkpoint, tokenizer):
        super().__init__(checkpoint, tokenizer)
        self.placeholders = {**self.placeholders, "hum": PAD}

    def template_part(self, modality):
        return {"type": "text", "text": PAD} if modality == "hum" else super().template_part(modality)


@pytest.fixture
def hearing(checkpoint, tmp_path, monkeypatch):
    """`hearing(cache)` is a Qwen2-VL that also takes hums."""
    monkeypatch.setitem(MEDIA_KINDS, "hum", HumKind())
    for table, cls in ((registry.IMAGE_PROCESSORS, HumPixels), (registry.ENCODINGS, HumTokens)):
        monkeypatch.setattr(table, "_classes", dict(table._classes))
        table.register(FAMILY)(cls)
    folder = shutil.copytree(checkpoint("qwen2_vl"), tmp_path / "hearing")
    settings = folder / "preprocessor_config.json"
    settings.write_text(json.dumps({**json.loads(settings.read_text()), "processor_class": "HumProcessor"}))
    return lambda cache=False: MultiModalProcessor.from_pretrained(folder, cache=cache)


def hum(samples=SAMPLES, **fields):
    return {"type": "hum", "hum": None if samples is None else samples.tobytes(), **fields}


def test_the_processor_packs_it_beside_an_image(hearing):
    processor, messages = hearing(), chat(hum(gain=2), image(CAT))
    inputs = processor(messages)
    sound, picture = inputs.items

    assert sound.values.dtype == np.float32 and np.array_equal(sound.values, 2 * SAMPLES)
    (span,) = sound.spans
    is_hum = inputs.input_ids == processor.tokenizer.token_id(PAD)
    assert np.flatnonzero(is_hum).tolist() == list(range(span.offset, span.offset + 5))
    assert np.array_equal(inputs.token_type_ids == 7, is_hum)
    assert processor.count_tokens(messages) == len(inputs)
    assert [item.spans for item in processor.plan(messages).items] == [sound.spans, picture.spans]
    tensors, alone = inputs.to_transformers("np"), processor(chat(image(CAT))).to_transformers("np")
    assert np.array_equal(tensors["pixel_values"], alone["pixel_values"])
    assert "pixel_values_videos" not in tensors


def test_it_has_its_own_spellings_options_and_limit(hearing):
    processor = hearing()
    (item,) = processor(
        chat({"hum_url": SAMPLES.tobytes()}), mm_processor_kwargs={"hum_kwargs": {"gain": 3}}
    ).items
    assert np.array_equal(item.values, 3 * SAMPLES)
    with pytest.raises(OptionError, match="hum option for this model 'fps'"):
        processor(chat(hum(fps=2)))
    with pytest.raises(LimitError, match="too many hum items: got 3, limit is 2"):
        processor(chat(hum(), hum(), hum()))


def test_overflow_shrinks_the_image_and_keeps_it_whole(hearing):
    processor, messages = hearing(), chat(hum(), image(CAT))
    inputs = processor(messages, max_model_len=len(processor(messages)) - 20, overflow="shrink")
    assert np.array_equal(inputs.items[0].values, SAMPLES)
    assert len(inputs.changes) == 1


def test_what_cannot_take_it_refuses_it_by_name(hearing, load):
    with pytest.raises(RequestError, match="this model does not take hum"):
        load(False)(chat(hum()))
    with pytest.raises(RequestError, match="no fields for hum"):
        hearing().request2ids({"messages": chat(hum())})
    with pytest.raises(OptionError, match="hum is not a picture"):
        hearing()(chat(hum())).items[0].to_source([0, 0])


def test_a_kind_that_the_table_lacks_is_refused_by_name(hearing, monkeypatch):
    monkeypatch.delitem(MEDIA_KINDS, "hum")
    with pytest.raises(RequestError, match="unknown modality 'hum'"):
        hearing()


def test_its_uuid_is_served_from_memory(hearing):
    processor = hearing(MemoryCache())
    sent = processor(chat(hum(uuid="a")))
    served = processor(chat(hum(None, uuid="a")))
    assert fingerprint(served) == fingerprint(sent)
    assert served.items[0].values.dtype == np.float32
    assert_unchangeable(served.items[0].values)


def test_its_uuid_is_served_from_the_disk_of_a_restarted_server(hearing, serve, folder):
    server = serve("--dir", folder / "disk")
    sent = hearing(server.client())(chat(hum(uuid="a")))
    server.stop()
    served = hearing(server.start().client())(chat(hum(None, uuid="a")))
    assert fingerprint(served) == fingerprint(sent)
    assert np.array_equal(served.items[0].values, SAMPLES) and served.items[0].values.flags.aligned
    assert server.stats()["disk_hits"] == 2


def test_it_comes_back_from_a_shard(hearing):
    inputs = hearing()(chat(hum(), image(CAT)))
    shard = codec.encode([Prepared(len(inputs), GenerationConfig(), inputs)])
    stored = codec.decode(safetensors.numpy.load(shard).get, 0).inputs
    assert fingerprint(stored) == fingerprint(inputs)
    assert stored.items[0].values.dtype == np.float32


def test_the_engine_encodes_it_once_and_answers_as_its_embeddings_say(hearing, monkeypatch):
    import torch
    from transformers import AutoModelForImageTextToText

    from mmproc import Engine
    from mmproc.models import ModelRegistry

    processor, encoded = hearing(), []
    model = AutoModelForImageTextToText.from_pretrained(processor.checkpoint.folder, dtype=torch.float32)
    embeddings = model.get_input_embeddings()

    def tower(values):
        rows = torch.tensor(values).view(-1, SAMPLES_PER_TOKEN)
        return rows.repeat(1, embeddings.embedding_dim // SAMPLES_PER_TOKEN)

    class HumAdapter(ModelRegistry.get("qwen2_vl")):
        def encode(self, items):
            encoded.append([item.modality for item in items])
            if items[0].modality != "hum":
                return super().encode(items)
            return torch.cat([tower(item.values) for item in items])

    monkeypatch.setattr(ModelRegistry, "_classes", dict(ModelRegistry._classes))
    ModelRegistry.register(FAMILY)(HumAdapter)
    inputs = processor(chat(hum()))
    with torch.no_grad():
        embedded = embeddings(torch.tensor(inputs.input_ids))
        embedded[torch.tensor(inputs.token_type_ids == 7)] = tower(SAMPLES)
        positions = torch.tensor(inputs.position_ids)[:, None]
        logits = model(inputs_embeds=embedded[None], position_ids=positions).logits[0, -1]

    config = GenerationConfig(temperature=0, max_new_tokens=1, logprobs=1)
    with Engine(model, processor) as engine:
        (result,) = engine.generate([chat(hum())], config)
        engine.generate([chat(image(CAT), hum())], config)
    assert list(result.token_ids) == [logits.argmax()]
    assert result.logprobs[0].logprob == pytest.approx(logits.log_softmax(-1).max().item(), abs=1e-4)
    assert encoded == [["hum"], ["image"]]
