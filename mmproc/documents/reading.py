"""The program that reads one page: it follows the recipe, asks again after a loop, and checks the result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from mmproc.backends.base import Outcome, Prepared
from mmproc.batch.prepare import Preparer
from mmproc.batch.programs import Ask, Program, Result
from mmproc.batch.rows.requests import parse_row
from mmproc.documents import stored
from mmproc.documents.markdown import page_markdown
from mmproc.documents.sheet import PAGE_FIELDS, Sheet, open_sheet
from mmproc.documents.stored import Page
from mmproc.documents.verdict import judge
from mmproc.errors import RequestError
from mmproc.media import DecodeOptions
from mmproc.protocols.config.generation_config import GenerationConfig
from mmproc.protocols.loops import find_loop
from mmproc.protocols.openai.responses import ANSWER_LOOPED, Failure
from mmproc.recipes import Block, Question, Recipe, Region, RegionRecipe
from mmproc.recipes.base import Reading

# The ways in which a question is put again after a loop. Every back end takes these, and the seeds make a
# job repeatable. The picture stays the same, so that the engine's caches spare it the vision tower.
_RETRIES = (
    GenerationConfig(do_sample=True, temperature=0.3, top_p=0.95, seed=1),
    GenerationConfig(do_sample=True, temperature=0.7, top_p=0.95, frequency_penalty=0.05, seed=2),
)
_LOOPS = f"The model repeated itself without end in all {len(_RETRIES) + 1} tries, so text may be missing."
_CUT = "A limit of tokens cut the answer, so text may be missing."


@dataclass
class _Answer:
    """The best so far to one of the recipe's questions."""

    choice: dict[str, Any] = field(default_factory=dict)
    text: str = ""
    tries: int = 0
    loops: bool = False

    @property
    def is_due(self) -> bool:
        return not self.tries or (self.loops and self.tries <= len(_RETRIES))


@dataclass
class _State:
    layout: Sequence[Region] = ()
    rounds: list[list[_Answer]] = field(default_factory=list)
    """For each time that the recipe has yielded questions."""
    changes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class PageReader(Program):
    recipe: Recipe
    predicts: bool
    """Whether the back end can draft its answers from the text layer."""

    @property
    def digested(self) -> Any:
        """By name, so that a job still resumes once a recipe has been improved."""
        layout = [self.recipe.layout_model] if self.recipe.layout_model else []
        return ["convert", self.recipe.name, *layout]

    def turn(
        self, preparer: Preparer, row: Mapping[str, Any], state: _State | None, answers: Sequence[Outcome]
    ) -> Ask | Result | Failure:
        recipe, job = self._recipe_for(row), preparer.options
        given = {
            each.name: job.processor[each.name]
            for each in fields(DecodeOptions)
            if each.name in job.processor
        }
        with open_sheet(row, preparer.media_policy, DecodeOptions(**given), job.limits) as sheet:
            if state is None:
                if sheet.is_blank():
                    return _result(Page(version=stored.VERSION, blank=True), _State(), sheet)
                state = _State(_layout(sheet, recipe))
            elif failure := _record(answers, state):
                return failure

            reading = recipe.read(state.layout)
            try:
                due = _next_questions(reading, state)
            except StopIteration as finished:
                return _result(_page(finished.value, state, sheet), state, sheet)
            return Ask([self._prepare(preparer, row, sheet, *each) for each in due], state)

    def _recipe_for(self, row: Mapping[str, Any]) -> Recipe:
        """With the row's prompt and system message, which may be the job's."""
        if row.get("prompt") and isinstance(self.recipe, RegionRecipe):
            raise RequestError(f"the recipe {self.recipe.name} has a prompt for each region, and takes none")
        return replace(self.recipe, **{name: row[name] for name in ("prompt", "system") if row.get(name)})

    def _prepare(
        self, preparer: Preparer, row: Mapping[str, Any], sheet: Sheet, question: Question, tries: int
    ) -> Prepared:
        recipe = self._recipe_for(row)
        content: list[dict[str, Any]] = [{"type": "image", "image": sheet.picture(question, recipe)}]
        if question.prompt:
            content.insert(0 if recipe.prompt_first else 1, {"type": "text", "text": question.prompt})
        messages = [{"role": "system", "content": recipe.system}] if recipe.system else []
        others = {
            name: value for name, value in row.items() if name not in (*PAGE_FIELDS, "prompt", "system")
        }
        request = parse_row({**others, "messages": [*messages, {"role": "user", "content": content}]})

        defaults = {"max_new_tokens": recipe.max_tokens, **recipe.options, **question.options}
        if self.predicts and (text := sheet.text(question.box)):
            defaults["prediction"] = text
        config = request.config.with_defaults(preparer.options.config)
        if tries:
            config = _RETRIES[tries - 1].with_defaults(config)
        config = config.with_defaults(GenerationConfig(**defaults))
        if config.temperature is None:  # a checkpoint's default is often to sample, which copies less exactly
            config = config.with_defaults(GenerationConfig(do_sample=False))
        return preparer.prepare(replace(request, config=config))


def _layout(sheet: Sheet, recipe: Recipe) -> list[Region]:
    if recipe.layout_model is None:
        return []
    from mmproc.models.layout import layout_model  # imports torch

    return layout_model(recipe.layout_model).regions(sheet.picture(Question(""), recipe))


def _next_questions(reading: Reading, state: _State) -> list[tuple[Question, int]]:
    """Replay the recipe as far as it has been answered. Gives what is due, with how often each was tried."""
    questions, number = next(reading), 0
    while True:
        if number == len(state.rounds):
            state.rounds.append([_Answer() for _ in questions])
        asked = list(zip(questions, state.rounds[number], strict=True))
        if due := [(question, answer.tries) for question, answer in asked if answer.is_due]:
            return due
        questions, number = reading.send([answer.text for _, answer in asked]), number + 1


def _record(outcomes: Sequence[Outcome], state: _State) -> Failure | None:
    """Take in the answers that were due. Returns the failure of one that has no text at all."""
    due = [answer for answer in state.rounds[-1] if answer.is_due]
    for answer, outcome in zip(due, outcomes, strict=True):
        if isinstance(outcome, Failure) and outcome.completion is None:
            return outcome
        completion = outcome.completion if isinstance(outcome, Failure) else outcome
        assert completion is not None
        state.changes += completion.get("changes", ())
        choice = completion["choices"][0]
        text = choice["message"]["content"] or ""
        answer.tries += 1
        answer.loops = isinstance(outcome, Failure) and outcome.code == ANSWER_LOOPED
        if answer.loops and (loop := find_loop(text)):
            text = text[: loop.start]
        if not answer.loops or len(text) >= len(answer.text):  # of several loops, the one that got furthest
            answer.choice, answer.text = choice, text
    return None


def _page(found: Sequence[Block], state: _State, sheet: Sheet) -> Page:
    answers, verdict = [answer for each in state.rounds for answer in each], judge(found, sheet)
    is_cut = any(each.choice["finish_reason"] == "length" and not each.loops for each in answers)
    doubts = [
        _LOOPS if any(answer.loops for answer in answers) else None,
        _CUT if is_cut else None,
        *verdict.doubts,
        *(f"The file is damaged: {loss}." for loss in sheet.losses),
    ]
    return Page(
        version=stored.VERSION,
        blocks=verdict.blocks,
        doubts=tuple(filter(None, doubts)),
        check=verdict.check,
        retries=sum(answer.tries - 1 for answer in answers),
    )


def _result(page: Page, state: _State, sheet: Sheet) -> Result:
    """`review` is what the job's report shows."""
    review: dict[str, Any] = {"text": page_markdown(page), "doubts": list(page.doubts)}
    if page.check:
        review["reference"] = sheet.text()
    elif page.blank:
        review["note"] = "The page is blank, so it was not sent to the model."
    else:
        review["note"] = "The page has no usable text layer to check the answer against."
    choices = [answer.choice for each in state.rounds for answer in each]
    changes = list(dict.fromkeys([*sheet.losses, *state.changes]))
    return Result(choices, {"page": stored.to_json(page), "review": review}, changes)
