"""GLM's thoughts, tool calls and tokens. A video is a series of images, each followed by its time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mmproc.encodings import (
    Arrays,
    Checkpoint,
    Encoding,
    GridEncoding,
    Ints,
    ItemPlan,
    Modality,
    ModelInputs,
    Tokenizer,
)
from mmproc.errors import RequestError
from mmproc.grounding import BARE_LISTS, BARE_POINTS, JsonFormat, PatternFormat
from mmproc.protocols.formats.calls import Cursor, ToolCallParser, typed
from mmproc.protocols.formats.functions import Function, Functions, ToolCall
from mmproc.protocols.formats.rules import Member, Rules
from mmproc.protocols.formats.thoughts import ReasoningParser


@dataclass(frozen=True)
class GlmReasoningParser(ReasoningParser):
    """GLM-4.1V also wraps what follows its thought."""

    answer_tags = ("<answer>", "</answer>")


@dataclass(frozen=True)
class GlmCallParser(ToolCallParser):
    """`<tool_call>zoom<arg_key>by</arg_key><arg_value>2</arg_value></tool_call>`, a part to a line."""

    inner_markers = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")

    def read(self, cursor: Cursor, functions: Functions) -> list[ToolCall]:
        name = cursor.name()
        arguments = {}
        while cursor.skip("<arg_key>"):
            key = cursor.until("</arg_key>").strip()
            cursor.expect("<arg_value>")
            arguments[key] = typed(cursor.until("</arg_value>"), functions.get(name), key)
        cursor.expect(self.end)
        return [ToolCall.of(name, arguments)]

    def grammar(self, rules: Rules, function: Function) -> str:
        members = []
        for key, (schema, required) in function.members(function.parameters).items():
            opening = rules.text(f"\n<arg_key>{key}</arg_key>\n<arg_value>")
            members.append(
                Member(f"{opening} {rules.bare_value(function, schema, '</arg_value>')}", required)
            )
        return " ".join([rules.text(function.name), rules.members(members), rules.text("\n" + self.end)])


_IN_ANGLE_BRACKETS = r"<(?P<numbers>\s*\d+(?:\s*,\s*\d+){3}\s*)>"


class Glm41Encoding(GridEncoding):
    """GLM-4.1V and 4.5V. The image token fills videos too, with one run for each pair of frames."""

    reasoning_parser = GlmReasoningParser()
    tool_parser = GlmCallParser()
    openers = ("<|begin_of_image|>", "<|begin_of_video|>")
    closers = ("<|end_of_image|>", "<|end_of_video|>")
    grounding_tokens = ("<|begin_of_box|>", "<|end_of_box|>")
    control_pattern = r"<\|(begin|end)_of_(audio|transcription)\|>|<\|observation\|>|\[[gs]?MASK\]|<[se]op>"
    # Its box tokens go around any final answer, so they are no sign of a box.
    box_formats = (JsonFormat(), BARE_LISTS, BARE_POINTS, PatternFormat(_IN_ANGLE_BRACKETS))
    thinks = True
    packable = True

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        super().__init__(checkpoint, tokenizer)
        image = tokenizer.named_tokens.get("image_token", "<|image|>")
        self.placeholders = {"image": image, "video": image}
        self._video_marker = tokenizer.named_tokens.get("video_token", "<|video|>")
        self._frames_per_group: int = checkpoint.media_config("video").get("temporal_patch_size", 2)

    def markers(self, modality: Modality) -> Sequence[str]:
        return (self._video_marker,) if modality == "video" else super().markers(modality)

    def expand(self, plan: ItemPlan, number: int = 0) -> str:
        if plan.frames is None:
            return self.placeholders["image"]
        pair = self.openers[0] + self.placeholders["video"] + self.closers[0]
        return "".join(pair + self.time_text(time) for time in plan.frames.times[:: self._frames_per_group])

    def lead_in(self, plan: ItemPlan, number: int = 0) -> str:
        image_start, video_start = self.openers
        return image_start if plan.frames is None else video_start + image_start

    @classmethod
    def batch_media_arrays(cls, examples: Sequence[ModelInputs]) -> Arrays:
        if len({item.modality for inputs in examples for item in inputs.items}) > 1:
            raise RequestError("transformers' GLM takes images or videos in a batch, but not both")
        return super().batch_media_arrays(examples)

    def end_of_answer(self, eos_token_ids: Sequence[int]) -> int:
        """The model stops by opening the user's next turn."""
        return self.tokenizer.token_id("<|user|>") or super().end_of_answer(eos_token_ids)

    def time_text(self, seconds: float) -> str:
        """How the model expects the time of a pair's first frame."""
        return str(int(seconds))


class Glm46Encoding(Glm41Encoding):
    """GLM-4.6V and GLM-OCR, which spell times out."""

    def time_text(self, seconds: float) -> str:
        return f"{seconds:.1f} seconds"


class Glm5Encoding(Glm46Encoding):
    """GLM-5, whose decoder has no RoPE, so that positions only count the tokens."""

    packable = False

    def positions(self, plan: ItemPlan, length: int) -> Ints:
        return Encoding.positions(self, plan, length)
