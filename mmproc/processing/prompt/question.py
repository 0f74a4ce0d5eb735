"""Notices when truncation has removed what the model was asked."""

from __future__ import annotations

from mmproc.processing.messages import FILLER
from mmproc.processing.parts import MediaPart
from mmproc.processing.prompt.forms import ChatPrompt
from mmproc.processing.prompt.overflow import PlannedPrompt


def lost_question(planned: PlannedPrompt) -> str | None:
    """A sentence if the cut reached the last user message's text, or its media where it has no text."""
    prompt, draft, uncut = planned
    if draft is uncut:
        return None
    if not isinstance(prompt, ChatPrompt):
        return "truncation removed the end of the prompt, where its question is likely to be"
    users = [at for at, each in enumerate(prompt.messages) if each.role == "user" and each.index != FILLER]
    if not users:
        return None
    question = prompt.messages[users[-1]]
    if any(isinstance(part, str) and part.strip() for part in question.parts):
        is_lost = _is_text_cut(planned, prompt, users[-1])
    else:
        kept = [placed.part for placed in draft.placements]
        is_lost = any(isinstance(part, MediaPart) and part not in kept for part in question.parts)
    return f"truncation removed some or all of the question in {question.where}" if is_lost else None


def _is_text_cut(planned: PlannedPrompt, prompt: ChatPrompt, index: int) -> bool:
    through_question = prompt.renderer.render_through(prompt.messages, prompt.variables, index)
    if through_question is None:
        return False
    if len(through_question) > len(prompt.text):
        return True
    plans = {placed.part: placed.plan for placed in planned.uncut.placements}
    return len(prompt.packer.draft(through_question, prompt.parts, plans).ids) > len(planned.draft.ids)
