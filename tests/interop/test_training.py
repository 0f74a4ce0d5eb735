"""DataLoaders, Trainer and TRL's SFTTrainer take the processor, and get what transformers' gives."""

from functools import partial

import pytest
import transformers
from PIL import Image
from torch.utils.data import DataLoader

from tests.interop.pairs import Pair, assert_same, chat, conversation
from tests.support.media import SAMPLES, photo

PATHS = [str(SAMPLES / f"{name}.jpg") for name in ("cat", "astronaut", "coffee", "rocket")]
ONE_STEP = {
    "max_steps": 1,
    "per_device_train_batch_size": 2,
    "learning_rate": 0.01,
    "use_cpu": True,
    "report_to": "none",
    "bf16": False,
    "disable_tqdm": True,
}


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "name"), [("fork", "qwen2_5_vl"), ("fork", "smolvlm"), ("spawn", "qwen2_5_vl")]
)
def test_dataloader_workers(checkpoint, method, name):
    """The batches are large enough to travel in a worker's reused memory, and of several sizes."""
    pair = Pair(checkpoint(name))
    size = {"longest_edge": 384} if name == "smolvlm" else {"shortest_edge": 200_000, "longest_edge": 300_000}
    examples = [conversation({"type": "image", "path": path}) for path in PATHS * 3]
    options = {"padding": True, "size": size}
    collate = partial(chat, pair.ours, **options)
    loader = DataLoader(examples, 3, num_workers=1, collate_fn=collate, multiprocessing_context=method)
    for index, batch in enumerate(loader):
        assert batch.pixel_values.nbytes > 1 << 20
        assert_same(batch, chat(pair.theirs, examples[3 * index : 3 * index + 3], **options))
    assert index == 3


def check_one_step(qwen, make_trainer, folder):
    """A step changes the weights in the same way under both imports, and the checkpoint has the processor."""

    def train(processor):
        model = transformers.AutoModelForImageTextToText.from_pretrained(qwen.folder)
        trainer = make_trainer(model, processor)
        loss = trainer.train().training_loss
        return loss, model.model.visual.patch_embed.proj.weight.data

    _, weight = Pair(qwen.folder).check_native(train)
    untrained = transformers.AutoModelForImageTextToText.from_pretrained(qwen.folder)
    assert not weight.equal(untrained.model.visual.patch_embed.proj.weight)
    saved = transformers.AutoProcessor.from_pretrained(folder / "checkpoint-1")
    assert type(saved.image_processor) is type(qwen.theirs.image_processor)


@pytest.mark.slow
def test_trainer(qwen, tmp_path):
    examples = [conversation({"type": "image", "path": path}) for path in PATHS[:2]]

    def make_trainer(model, processor):
        def collate(conversations):
            batch = chat(processor, conversations, padding=True)
            return {**batch, "labels": batch.input_ids.masked_fill(batch.attention_mask == 0, -100)}

        args = transformers.TrainingArguments(tmp_path, remove_unused_columns=False, **ONE_STEP)
        return transformers.Trainer(model, args, collate, examples, processing_class=processor)

    check_one_step(qwen, make_trainer, tmp_path)


@pytest.mark.slow
def test_sft_trainer(qwen, tmp_path):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    messages = [{"role": "user", "content": "What is this?"}, {"role": "assistant", "content": "A photo."}]
    dataset = Dataset.from_list(
        [{"messages": messages, "images": [Image.fromarray(photo(99, 77, seed))]} for seed in range(2)]
    )

    def make_trainer(model, processor):
        args = SFTConfig(tmp_path, max_length=None, gradient_checkpointing=False, **ONE_STEP)
        return SFTTrainer(model, args, train_dataset=dataset, processing_class=processor)

    check_one_step(qwen, make_trainer, tmp_path)
