"""The manual's settings for `Trainer` and `SFTTrainer`: a step's loss is that of the whole batch."""

import re

import pytest
from datasets import Dataset
from PIL import Image
from transformers import AutoModelForImageTextToText, Trainer, TrainingArguments

from mmproc import AutoProcessor, Collator, MultiModalProcessor
from tests.processor.reference import image, user
from tests.support.checkpoints import tiny_checkpoint
from tests.support.media import SAMPLES, photo
from tests.training.helpers import assistant

QWEN = "qwen2_5_vl"
MANUAL = SAMPLES.parents[1] / "docs" / "training.md"
ONE_STEP = {"max_steps": 1, "per_device_train_batch_size": 2, "use_cpu": True, "bf16": False}
QUIET = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


def settings(name):
    names = {}
    exec(re.search(r"```python\n(trainer_settings.*?)```", MANUAL.read_text(), re.DOTALL)[1], names)
    return names[name] | ONE_STEP | QUIET


def records(layout, folder):
    rows = []
    for text, pixels in [("A cat.", photo(100, 80)), ("An astronaut, smiling.", photo(60, 90, 1))]:
        Image.fromarray(pixels).save(path := str(folder / f"{len(rows)}.png"))
        if layout == "images":
            rows.append({"messages": [user("What?"), assistant(text)], "images": [Image.open(path)]})
        else:
            media = [image(path)] if layout == "parts" else []
            rows.append({"messages": [user(*media, "What?"), assistant(text)]})
    return rows


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "layout", "streamed", "packing"),
    [
        ("Trainer", "images", True, False),
        ("Trainer", "parts", True, True),
        ("SFTTrainer", "images", False, False),
        ("SFTTrainer", "images", False, True),
        ("SFTTrainer", "parts", False, False),
        ("SFTTrainer", "parts", True, True),
        ("SFTTrainer", "text", False, False),
    ],
)
def test_a_step_has_the_batchs_loss(tmp_path, trainer, layout, streamed, packing):
    from trl import SFTConfig, SFTTrainer

    rows = records(layout, tmp_path)
    dataset = Dataset.from_list(rows)
    processor = MultiModalProcessor.from_pretrained(tiny_checkpoint(QWEN))
    model = AutoModelForImageTextToText.from_pretrained(tiny_checkpoint(QWEN))
    expected = model(**Collator(processor)(rows)).loss.item()
    data = {
        "data_collator": Collator(processor, packing=packing),
        "train_dataset": dataset.to_iterable_dataset() if streamed else dataset,
    }
    if trainer == "Trainer":
        run = Trainer(model, TrainingArguments(tmp_path, **settings("trainer_settings")), **data)
    else:
        auto = AutoProcessor.from_pretrained(tiny_checkpoint(QWEN))
        run = SFTTrainer(
            model, SFTConfig(tmp_path, **settings("sft_settings")), processing_class=auto, **data
        )
    assert run.train().training_loss == pytest.approx(expected, rel=1e-4)
