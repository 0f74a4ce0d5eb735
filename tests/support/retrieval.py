"""Tiny checkpoints in sentence-transformers' layout, shaped as the published embedder and reranker are."""

import json
import shutil

from tokenizers import Tokenizer, processors

from tests.support.checkpoints import tiny_checkpoint

INSTRUCTION = "Represent the input."
PAIR_TEMPLATE = """\
{%- macro show(role) %}
{%- for part in (messages | selectattr("role", "eq", role) | first).content %}
{%- if part.type == "text" %}{{ part.text }}
{%- else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif %}
{%- endfor %}
{%- endmacro %}
<|im_start|>user
Task: {{ show("system") if messages[0].role == "system" else "Search." }}
Query: {{ show("query") }}
Document: {{ show("document") }}<|im_end|>
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def _copy(folder, name, steps, settings, task, output, **processing):
    shutil.copytree(tiny_checkpoint(name), folder)
    types = ["base.modules.transformer.Transformer", *steps]
    paths = ["", *(f"{number}_{step.rpartition('.')[2]}" for number, step in enumerate(steps, 1))]
    modules = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.{kind}"}
        for number, (path, kind) in enumerate(zip(paths, types, strict=True))
    ]
    write_json(folder / "modules.json", modules)
    write_json(folder / "config_sentence_transformers.json", settings)
    method = {"method": "forward", "method_output_name": output}
    config = {
        "transformer_task": task,
        "modality_config": dict.fromkeys(["text", "image", "video"], method)
        | {"message": method | {"format": "structured"}},
        "module_output_name": "causal_logits" if output == "logits" else "token_embeddings",
        "processing_kwargs": processing,
    }
    write_json(folder / "sentence_bert_config.json", config)


def write_embedder(folder, name="qwen3_vl", pooling="lasttoken", **processing):
    steps = ["sentence_transformer.modules.pooling.Pooling", "base.modules.normalize.Normalize"]
    settings = {
        "model_type": "SentenceTransformer",
        "prompts": {"default": INSTRUCTION, "query": "Find a picture."},
        "default_prompt_name": "default",
    }
    _copy(folder, name, steps, settings, "feature-extraction", "last_hidden_state", **processing)
    write_json(folder / "1_Pooling" / "config.json", {"embedding_dimension": 1, "pooling_mode": pooling})
    return folder


def append_to_every_text(folder, token):
    """As the published embedder's tokenizer does with the token whose output is pooled."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    special = [(token, tokenizer.token_to_id(token))]
    tokenizer.post_processor = processors.TemplateProcessing(single=f"$A {token}", special_tokens=special)
    tokenizer.save(str(folder / "tokenizer.json"))


def write_reranker(folder):
    template = {"chat_template": "reranker", "add_generation_prompt": True}
    steps = ["cross_encoder.modules.logit_score.LogitScore"]
    settings = {"model_type": "CrossEncoder"}
    _copy(folder, "qwen3_vl", steps, settings, "any-to-any", "logits", chat_template=template)
    write_json(folder / "1_LogitScore" / "config.json", {"true_token_id": 70, "false_token_id": 71})
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "reranker.jinja").write_text(PAIR_TEMPLATE)
    return folder
