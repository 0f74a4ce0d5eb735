"""Fine-tunes run: adapters and merged folders, against what PEFT itself computes."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from typer.testing import CliRunner

from mmproc import Engine, GenerationConfig, MultiModalProcessor
from mmproc.batch import Shards, read_results, run_batch
from mmproc.batch.output.digests import model_digest
from mmproc.checkpoint.files import Checkpoint
from mmproc.cli.app import app
from mmproc.errors import BatchError, CheckpointError, OptionError
from tests.processor.reference import image, user
from tests.support.checkpoints import tiny_checkpoint
from tests.support.media import SAMPLES

CAT = str(SAMPLES / "cat.jpg")
QUESTION = [user(image(CAT), "What?")]
GREEDY = GenerationConfig(max_new_tokens=8, do_sample=False, repetition_penalty=1.0)
GREEDY_FLAGS = ["--device", "cpu", "--max-tokens", "8", "--temperature", "0", "--repetition-penalty", "1"]


@pytest.fixture(scope="module")
def base():
    return tiny_checkpoint("qwen2_5_vl")


def load(folder):
    return AutoModelForImageTextToText.from_pretrained(folder)


def with_lora(model, seed=0, **options):
    """Its weights are random, and reach into the vision tower too."""
    torch.manual_seed(seed)
    options = {"target_modules": ["q_proj", "down_proj"], **options}
    return get_peft_model(model, LoraConfig(r=4, init_lora_weights=False, **options)).eval()


def tokens_by_peft(model, processor_folder):
    inputs = MultiModalProcessor.from_pretrained(processor_folder)(QUESTION).to_transformers()
    output = model.generate(**inputs, max_new_tokens=8, do_sample=False, repetition_penalty=1.0)
    return output[0, inputs["input_ids"].shape[1] :].tolist()


def tokens_by_engine(model, **options):
    with Engine.from_pretrained(model, "cpu", **options) as engine:
        return engine.generate([QUESTION], GREEDY)[0].token_ids


@pytest.fixture(scope="module")
def tuned(base, tmp_path_factory):
    """A folder with `adapter` and `merged` in it, and the answer that both must give."""
    folder = tmp_path_factory.mktemp("tuned")
    model = with_lora(load(base))
    model.save_pretrained(folder / "adapter")
    expected = tokens_by_peft(model, base)
    assert expected != tokens_by_peft(load(base), base)
    model.merge_and_unload().save_pretrained(folder / "merged")
    return folder, expected


def edited(adapter, destination, **settings):
    shutil.copytree(adapter, destination)
    path = destination / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return destination


def mmproc(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def test_every_way_to_name_a_fine_tune(base, tuned):
    folder, expected = tuned
    assert tokens_by_engine(folder / "adapter") == expected
    assert tokens_by_engine(base, adapter=folder / "adapter") == expected
    assert tokens_by_engine(folder / "merged", processor=base) == expected
    with pytest.raises(CheckpointError, match="--processor BASE"):
        tokens_by_engine(folder / "merged")


def test_an_adapter_with_the_module_names_of_transformers_4_49(tuned, tmp_path):
    folder, expected = tuned
    path = edited(folder / "adapter", tmp_path / "old") / "adapter_model.safetensors"
    renamed = {
        key.replace("model.language_model.", "model.").replace("model.model.visual", "model.visual"): weight
        for key, weight in load_file(path).items()
    }
    assert renamed.keys().isdisjoint(load_file(path))
    save_file(renamed, path)
    assert tokens_by_engine(path.parent) == expected


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target_modules": r"model\.layers\.0\..*down_proj", "modules_to_save": ["lm_head", "embed_tokens"]},
    ],
)
def test_an_adapter_that_was_trained_on_the_text_model_alone(options, tmp_path):
    base = tiny_checkpoint("qwen3_5")
    text_model = AutoModelForCausalLM.from_pretrained(base)
    text_model.lm_head = load(base).lm_head  # only the whole model's config says that it is tied
    model = with_lora(text_model, task_type="CAUSAL_LM", **options)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data.add_(torch.randn_like(weight), alpha=0.1)
    model.save_pretrained(tmp_path)
    with Engine.from_pretrained(tmp_path, "cpu") as engine:
        inputs = engine.processor([user("Hello")])
        text, picture = engine.generate([inputs, QUESTION], GREEDY)
    ids = torch.tensor(inputs.input_ids)[None]
    expected = model.generate(input_ids=ids, max_new_tokens=8, do_sample=False, repetition_penalty=1.0)
    assert text.token_ids == expected[0, len(inputs) :].tolist() and picture.error is None


def test_the_commands(base, tuned, tmp_path):
    folder, expected = tuned
    processor = MultiModalProcessor.from_pretrained(base)
    text = processor.tokenizer.decode(expected, skip_special_tokens=True)
    with_adapter = ["--model", base, "--adapter", folder / "adapter"]
    merged = ["--model", folder / "merged", "--processor", base]
    for model in (with_adapter, merged):
        assert mmproc("generate", *model, *GREEDY_FLAGS, "--image", CAT, "What?") == text + "\n"
    report = json.loads(mmproc("inspect", *merged, "--json", "--image", CAT, "What?"))
    assert report["total_tokens"] == processor.count_tokens(QUESTION)

    rows = tmp_path / "rows.jsonl"
    rows.write_text(json.dumps({"messages": QUESTION}))
    mmproc("batch", *with_adapter, *GREEDY_FLAGS, "--workers", 1, rows, tmp_path / "out.jsonl")
    assert read_results(tmp_path / "out.jsonl")["text"].to_pylist() == [text]
    mmproc("preprocess", *merged, "--workers", 1, rows, tmp_path / "shards")
    assert len(Shards(tmp_path / "shards")[0]) == report["total_tokens"]

    with_lora(load(base), seed=1).save_pretrained(tmp_path / "other")
    with pytest.raises(BatchError, match="model"):
        run_batch(base, rows, tmp_path / "out.jsonl", GREEDY, adapter=tmp_path / "other")


def test_a_jobs_digest_follows_the_files_and_not_their_names(base, tuned, tmp_path):
    adapter = tuned[0] / "adapter"
    moved = shutil.copytree(adapter, tmp_path / "moved")
    digest = model_digest(Checkpoint.open(adapter))
    assert model_digest(Checkpoint.open(base, adapter=moved)) == digest
    assert model_digest(Checkpoint.open(base)) != digest
    assert model_digest(Checkpoint.open(edited(adapter, tmp_path / "scaled", lora_alpha=1))) != digest


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["lm_head", "q_proj"]},
        {"target_modules": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens"]},
        {"use_dora": True, "use_rslora": True},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_other_adapters_on_tied_embeddings(base, tmp_path, options):
    model = load(base)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    model = with_lora(model, **options)
    for name, weight in model.named_parameters():
        if "modules_to_save" in name:
            weight.data += torch.randn_like(weight)
    model.save_pretrained(tmp_path)
    assert tokens_by_engine(tmp_path) == tokens_by_peft(model, base)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_with_added_tokens_and_its_own_tokenizer(base, tmp_path):
    tokenizer, model = AutoTokenizer.from_pretrained(base), load(base)
    tokenizer.add_tokens([f"<tag{number}>" for number in range(200)] + ["What?"])
    assert len(tokenizer) > model.config.get_text_config().vocab_size
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = with_lora(model, modules_to_save=["embed_tokens", "lm_head"])
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert len(tokenizer) - 1 in MultiModalProcessor.from_pretrained(tmp_path)(QUESTION).input_ids
    assert tokens_by_engine(tmp_path) == tokens_by_peft(model, tmp_path)


def test_a_lender_fills_gaps_or_replaces_a_whole_processor(base, tuned, tmp_path):
    def prompt(model, lender):
        processor = MultiModalProcessor.from_pretrained(model, processor=lender)
        return processor.tokenizer.decode(processor([user("Hi")]).input_ids.tolist())

    partial, whole = (
        shutil.copytree(tuned[0] / "merged", tmp_path / "a"),
        shutil.copytree(base, tmp_path / "b"),
    )
    for folder in (partial, whole):
        (folder / "chat_template.jinja").write_text(
            "Own{{ messages[0].content if messages[0].content is string else messages[0].content[0].text }}"
        )
    assert prompt(partial, base) == "OwnHi"
    assert prompt(whole, base) == prompt(base, None)
    assert prompt(base, whole) == "OwnHi"


def test_an_adapter_and_its_base_in_the_hubs_cache(base, tuned, tmp_path):
    def snapshot(repository, commit, branch):
        (tmp_path / repository / "refs").mkdir(parents=True)
        (tmp_path / repository / "refs" / branch).write_text(commit)
        return tmp_path / repository / "snapshots" / commit

    folder, expected = tuned
    shutil.copytree(base, snapshot("models--acme--vl", "a" * 40, "v2"))
    place = snapshot("models--acme--lora", "b" * 40, "main") / "step-9"
    edited(folder / "adapter", place, base_model_name_or_path="acme/vl", revision="v2")
    hub = {"cache_dir": tmp_path, "local_files_only": True, "subfolder": "step-9"}
    assert tokens_by_engine("acme/lora", **hub) == expected


def test_what_cannot_run_is_refused(base, tuned, tmp_path):
    adapter = tuned[0] / "adapter"

    def refused(message, model, kind=CheckpointError, **options):
        with pytest.raises(kind, match=message):
            tokens_by_engine(model, **options)

    refused("names no base model.*--adapter", edited(adapter, tmp_path / "a", base_model_name_or_path=None))
    refused("cannot find the base.*/gone", edited(adapter, tmp_path / "b", base_model_name_or_path="/gone"))
    refused("is not a PEFT adapter", base, adapter=tuned[0] / "merged")
    refused("is itself an adapter", adapter, OptionError, adapter=adapter)
    refused("no processor files", base, processor=adapter)
    refused("cannot merge", tiny_checkpoint("smolvlm"), adapter=adapter)

    weights = edited(adapter, tmp_path / "c") / "adapter_model.safetensors"
    save_file(dict(list(load_file(weights).items())[1:]), weights)
    refused("missing adapter keys", weights.parent)
    weights.unlink()
    refused("has no adapter_model.safetensors", weights.parent)

    PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2).save_pretrained(tmp_path / "d")
    save_file({"prompt_embeddings": torch.zeros(2, 64)}, tmp_path / "d" / "adapter_model.safetensors")
    refused("learns a prompt", base, adapter=tmp_path / "d")
