"""`convert`: a batch job whose program reads pages, and then the files that are made from its output."""

from __future__ import annotations

import dataclasses
import importlib.util
import os
import pickle
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mmproc import checks
from mmproc.batch import Summary, run_batch, write_report
from mmproc.batch.rows.inputs import Rows
from mmproc.batch.rows.row_options import ROW_OPTIONS
from mmproc.batch.scratch import writing
from mmproc.checkpoint.files import FINE_TUNE_OPTIONS
from mmproc.checkpoint.hub import HUB_OPTIONS
from mmproc.documents.folder import write_documents
from mmproc.documents.reading import PageReader
from mmproc.errors import MissingDependencyError, OptionError, one_line
from mmproc.processor import MultiModalProcessor
from mmproc.protocols.config.generation_config import GenerationConfig
from mmproc.recipes import Recipe, RegionRecipe, find_recipe
from mmproc.recipes.lookup import recipe_for
from mmproc.registry import default_document_model

PAGES, REPORT = "pages.jsonl", "report.html"
_MOST_LISTED = 20
_SINGLE_ANSWER_OPTIONS = ("response_format", "tools", "num_return_sequences")


@dataclass
class ConversionSummary(Summary):
    """A job's totals, in which a row is a page. These include earlier runs."""

    documents: int = 0
    blank: int = 0
    unchecked: int = 0
    """Pages with no usable text layer to hold the answer against."""
    suspect: dict[str, str] = field(default_factory=dict)
    """For each page that was read and is not to be trusted, by id: why."""

    def __str__(self) -> str:
        lines = [
            super().__str__(),
            f"{self.documents:,} document(s): {len(self.suspect):,} page(s) suspect, {self.blank:,} blank, "
            f"{self.unchecked:,} with no text layer to check",
            *(one_line(f"  {name}: {why}") for name, why in list(self.suspect.items())[:_MOST_LISTED]),
        ]
        if len(self.suspect) > _MOST_LISTED:
            lines.append(f"  and {len(self.suspect) - _MOST_LISTED:,} more")
        return "\n".join(lines)


def convert(
    source: Rows,
    folder: str | os.PathLike[str],
    model: str | os.PathLike[str] | None = None,
    config: GenerationConfig | None = None,
    *,
    recipe: str | Recipe | None = None,
    layout_model: str | os.PathLike[str] | None = None,
    prompt: str | None = None,
    **options: Any,
) -> ConversionSummary:
    """Write a Markdown file for each document in `source`, with pages.jsonl and report.html, into `folder`.

    `source` and `options` are those of `run_batch`, and calling again resumes. `recipe` is by default that of
    the model's family. `config` and `prompt` take the place of what the recipe says.
    """
    if importlib.util.find_spec("docling_core") is None:
        raise MissingDependencyError(
            "convert needs mmproc's 'documents' extra: pip install 'mmproc[documents]'"
        )
    folder = _output_folder(folder, source)
    config = checks.instance_or_default("config", config, GenerationConfig)
    refused = [name for name in _SINGLE_ANSWER_OPTIONS if getattr(config, name)]
    refused += [name for name in ("labels", "embedding") if options.get(name) is not None]
    if refused:
        raise OptionError(f"{refused[0]} cannot apply to convert, whose recipe says what the model writes")
    if options.get("per") not in ("page", None) or options.get("every") is not None:
        raise OptionError("convert reads page by page, so per and every cannot apply")
    options["per"] = "page"
    model = model or default_document_model()
    recipe = _choose_recipe(recipe, model, options)
    if prompt and isinstance(recipe, RegionRecipe):
        raise OptionError(f"the recipe {recipe.name} has a prompt for each region, and takes none")
    recipe = _with_layout_model(recipe, layout_model)

    is_own_engine = options.get("base_url") is None and options.get("backend") in (None, "mmproc")
    is_new = not folder.exists()
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    try:
        program = PageReader(recipe, predicts=is_own_engine)
        summary = run_batch(
            model, source, folder / PAGES, config, prompt=prompt or "", program=program, **options
        )
    finally:
        with suppress(OSError):  # a job that was refused leaves nothing
            if is_new:
                folder.rmdir()
    tally = write_documents(folder / PAGES)
    if isinstance(source, str | os.PathLike | Iterator):  # pages.jsonl records a path, and how it was read
        write_report(folder / PAGES, folder / REPORT)
    else:
        row_options = {name: options[name] for name in ROW_OPTIONS if name in options}
        write_report(folder / PAGES, folder / REPORT, source, **row_options)
    totals = {each.name: getattr(summary, each.name) for each in dataclasses.fields(summary) if each.init}
    return ConversionSummary(**totals, **vars(tally))


def _output_folder(folder: Any, source: Rows) -> Path:
    if not isinstance(folder, str | os.PathLike) or os.fspath(folder) in ("", "-") or "://" in str(folder):
        raise checks.refusal("the output", "a local folder", folder)
    path = Path(folder).expanduser()
    if isinstance(source, str | os.PathLike) and path.resolve().is_relative_to(
        Path(source).expanduser().resolve()
    ):
        raise OptionError(
            f"{folder} lies in the input, so the next run would convert its figures; choose one outside"
        )
    return path


def _choose_recipe(recipe: str | Recipe | None, model: Any, options: dict[str, Any]) -> Recipe:
    if recipe is None:
        loading = {name: options[name] for name in (*HUB_OPTIONS, *FINE_TUNE_OPTIONS) if options.get(name)}
        loading |= {"chat_template": options["chat_template"]} if options.get("chat_template") else {}
        processor = MultiModalProcessor.from_pretrained(model, **loading)
        return recipe_for(processor.checkpoint, processor.tokenizer)
    chosen = recipe if isinstance(recipe, Recipe) else find_recipe(recipe)
    GenerationConfig(**{"max_new_tokens": chosen.max_tokens, **chosen.options})  # or every page would fail
    with suppress(pickle.PicklingError, AttributeError):
        if b"__main__" not in pickle.dumps(chosen):
            return chosen
    raise OptionError(
        f"the job's workers cannot load the recipe {chosen.name}; define its functions and classes at the "
        "top of a module that can be imported, not in the script that is run"
    )


def _with_layout_model(recipe: Recipe, name: str | os.PathLike[str] | None) -> Recipe:
    """It is loaded once here, so that a wrong name refuses the job and the workers find it downloaded."""
    if recipe.layout_model is None:
        if name is not None:
            raise OptionError(f"layout_model cannot apply: the recipe {recipe.name} uses none")
        return recipe
    from mmproc.models.layout import LayoutModel

    name = os.path.expanduser(name or recipe.layout_model)
    LayoutModel(name)
    return replace(recipe, layout_model=os.path.abspath(name) if os.path.isdir(name) else name)
