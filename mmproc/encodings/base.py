"""What a family says about tokens."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, final

import numpy as np
from numpy.typing import NDArray

from mmproc import registry
from mmproc.checkpoint.files import Checkpoint
from mmproc.checkpoint.tokenizer import Tokenizer
from mmproc.encodings.expansion import Expansion, Pieces
from mmproc.encodings.vllm import Field, Fields, VllmItem
from mmproc.errors import PluginError, located
from mmproc.grounding import BoxFormat
from mmproc.image_processors import ItemPlan
from mmproc.inputs import Ints, MediaItem, Modality, ModelInputs, Span
from mmproc.kernel.operations import patchify_joined
from mmproc.protocols.formats.calls import ToolCallParser
from mmproc.protocols.formats.thoughts import ReasoningParser

Arrays = dict[str, NDArray[Any]]
"""A model's arguments by name."""

_PACKABLE_LAYERS = {"full_attention", "sliding_attention"}


class Encoding(ABC):
    """Lays out a family's tokens from item plans.

    The chat template writes a *marker* for each item. `expand` replaces it with text and with *runs* of the
    modality's *placeholder* token, whose embeddings the item's features replace.
    Instances are shared between threads and pickled, so they hold plain data and do not change.
    """

    placeholders: Mapping[Modality, str]
    """The token that fills each modality's runs. Two modalities may share one."""
    openers: Sequence[str] = ()
    closers: Sequence[str] = ()
    """Tokens that the template puts just before and after a marker. Truncation keeps them with the item."""
    grounding_tokens: ClassVar[Sequence[str]] = ()
    """Tokens that mark boxes and objects. They open no turn and stand for no item, so users may type them."""
    control_pattern: ClassVar[str] = ""
    """A regular expression for the special tokens that an answer's text leaves out, such as a tile's label.

    It need not match EOS, the tokens above, or those of the template and the parsers. Others are content.
    """
    box_formats: Sequence[BoxFormat] = ()
    """How the model writes boxes and points, for `MediaItem.parse_boxes`. The first that matches counts."""
    default_context_length: ClassVar[int | None] = None
    """transformers' `max_position_embeddings`, for a family whose configs leave it out."""
    thinks: ClassVar[bool] = False
    """The default for `enable_thinking`."""
    reasoning_share: ClassVar[float | None] = None
    """The default for `reasoning_max_tokens`, as a share of `max_tokens`."""
    reasoning_parser: ClassVar[ReasoningParser | None] = ReasoningParser()
    tool_parser: ClassVar[ToolCallParser | None] = ToolCallParser()
    """How the model writes its thoughts and its tool calls."""
    tool_result_frame: ClassVar[tuple[str, str] | None] = None
    """The text around a tool's result, given as a user turn when the template has no tool role."""
    list_arguments: ClassVar[Sequence[str]] = ()
    """Those of `media_arrays` that the model takes as lists, and not as tensors."""
    model_facts: ClassVar[Sequence[str]] = ()
    """Those of an item's `facts` that transformers' model must be given too, as keywords."""
    packable: ClassVar[bool] = False
    """Whether transformers' model keeps training examples in one row apart, given `packed_positions`."""
    needs_positions: ClassVar[bool] = False
    """Whether a training batch must bring `position_ids`, since the model cannot always work them out."""
    takes_packed_bounds: ClassVar[bool] = True
    """Whether the model may also be given those examples' bounds, which flash attention reads."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    def markers(self, modality: Modality) -> Sequence[str]:
        """Every way that a template or a raw prompt may mark an item. The longest match wins."""
        return (self.placeholders[modality],)

    def template_part(self, modality: Modality) -> dict[str, Any]:
        """The content part that makes the template write a marker."""
        return {"type": modality}

    def expand(self, plan: ItemPlan, number: int = 0) -> Pieces:
        """What replaces an item's marker: a list of strings and `Run`s that add up to `plan.num_tokens`.

        `number` is how many items of the same modality come before this one.
        Where all runs are equal, a string will do, with one placeholder for each run. These are the same:

            ["<img>", Run(64), "\\n", Run(64), "</img>"]
            "<img><pad>\\n<pad></img>"
        """
        return self.placeholders[plan.modality]

    @final
    def expansion(self, plan: ItemPlan, number: int) -> Expansion:
        """What `expand` returns, checked against the plan."""
        with located(f"{type(self).__name__}.expand"):
            pieces = self.expand(plan, number)
            return Expansion.of(pieces, self.placeholders[plan.modality], plan.num_tokens)

    def expansions_with_sound(
        self, video: ItemPlan, sound: ItemPlan, number: int
    ) -> tuple[Expansion, Expansion]:
        """For a video and for its sound. The first has the text of both. By default the sound follows."""
        frames, heard = self.expansion(video, number), self.expansion(sound, 0)
        return replace(frames, text=frames.text + heard.text), replace(heard, text="")

    def lead_in(self, plan: ItemPlan, number: int = 0) -> str:
        """The text just before an item's first run. It tells apart modalities that share a placeholder."""
        return self.expansion(plan, number).text.partition(self.placeholders[plan.modality])[0]

    def positions(self, plan: ItemPlan, length: int) -> Ints:
        """(3, length): the positions of one run of placeholders, from 0."""
        return np.broadcast_to(np.arange(length), (3, length))

    def prompt_positions(self, input_ids: Ints, items: Sequence[tuple[ItemPlan, Sequence[Span]]]) -> Ints:
        """(3, N), from each item's plan and runs. Text resumes after the largest position so far."""
        positions = np.empty((3, len(input_ids)), np.int64)
        text_start = next_position = 0
        for plan, spans in items:
            run_positions = {length: self.positions(plan, length) for length in {run.length for run in spans}}
            advance = {length: int(run.max()) + 1 for length, run in run_positions.items()}
            for offset, length in spans:
                text_length = offset - text_start
                positions[:, text_start:offset] = np.arange(next_position, next_position + text_length)
                next_position += text_length
                text_start = offset + length
                np.add(run_positions[length], next_position, out=positions[:, offset:text_start])
                next_position += advance[length]
        positions[:, text_start:] = np.arange(next_position, next_position + len(input_ids) - text_start)
        return positions

    def token_extras(self, input_ids: Ints, token_type_ids: Ints) -> dict[str, Ints]:
        """See `ModelInputs.token_extras`."""
        return {}

    @classmethod
    def pixel_values(cls, items: Sequence[MediaItem]) -> NDArray[Any]:
        """Every view of the items, normalised and joined as their layouts say.

        bfloat16, for which NumPy has no type, comes as its bits in uint16. `ModelInputs.to_transformers`
        gives it its type.
        """
        return patchify_joined([(view.pixels, view.layout) for item in items for view in item.views])

    @classmethod
    @abstractmethod
    def media_arrays(cls, inputs: ModelInputs) -> Arrays:
        """What transformers' processor returns besides ids and the attention mask."""

    @classmethod
    def vllm_fields(cls, source: VllmItem) -> Fields:
        """The same for one item, as vLLM's model takes it. Only a built-in row with `vllm` needs it."""
        raise NotImplementedError

    @classmethod
    def to_transformers(cls, inputs: ModelInputs) -> Arrays:
        """All that transformers' processor returns, as a batch of one."""
        return {
            "input_ids": np.array([inputs.input_ids]),
            "attention_mask": np.ones((1, len(inputs)), np.int64),
            **cls.media_arrays(inputs),
            **{name: np.array([values]) for name, values in inputs.token_extras.items()},
        }

    @classmethod
    def batch_media_arrays(cls, examples: Sequence[ModelInputs]) -> Arrays:
        """`media_arrays` for the items of several prompts. Any with a value for each token are not read."""
        items = tuple(item for inputs in examples for item in inputs.items)
        return cls.media_arrays(replace(examples[0], items=items))

    def padded_positions(self, inputs: ModelInputs) -> Ints:
        """(axes, N). One example's share of a padded batch's `position_ids`, under `needs_positions`."""
        return inputs.position_ids

    @classmethod
    def packed_positions(cls, inputs: ModelInputs) -> Ints:
        """One example's share of a packed row's `position_ids`, with its tokens on the last axis."""
        return inputs.position_ids[:1]

    @classmethod
    def packing_obstacle(cls, checkpoint: Checkpoint) -> str | None:
        """Why training examples cannot share a row, if they cannot."""
        if others := set(checkpoint.model_setting("layer_types") or ()) - _PACKABLE_LAYERS:
            return f"its {min(others)} layers do not know where one example ends and the next begins"
        if not cls.packable:
            return "its decoder does not keep the examples of one row apart"
        return None

    def end_of_answer(self, eos_token_ids: Sequence[int]) -> int:
        """The token that ends a training example whose template closes no answer."""
        return eos_token_ids[0]


EncodingRegistry: registry.Registry[type[Encoding]] = registry.ENCODINGS


_PIXEL_KEYS = {"image": "pixel_values", "video": "pixel_values_videos"}


class GridEncoding(Encoding):
    """Each run covers whole frames of the plan's token grid, row by row, as M-RoPE models expect."""

    def positions(self, plan: ItemPlan, length: int) -> Ints:
        _, rows, columns = plan.token_grid
        if length % (rows * columns):
            raise PluginError(
                f"{type(self).__name__}: a run of {length} tokens is not whole frames of {rows}×{columns}; "
                "override positions, or derive from Encoding for 1-D positions"
            )
        return np.indices((length // (rows * columns), rows, columns), np.int64).reshape(3, length)

    @classmethod
    def packed_positions(cls, inputs: ModelInputs) -> Ints:
        """(4, 1, N). The first row counts tokens: the model finds an example's bounds in that row alone."""
        return np.vstack([np.arange(len(inputs)), inputs.position_ids])[:, None]

    @classmethod
    def media_arrays(cls, inputs: ModelInputs) -> Arrays:
        arrays: Arrays = {"mm_token_type_ids": np.array([inputs.token_type_ids])}
        for modality, key in _PIXEL_KEYS.items():
            if items := [item for item in inputs.items if item.modality == modality]:
                arrays[key] = cls.pixel_values(items)
                arrays[f"{modality}_grid_thw"] = np.array([item.grid_thw for item in items], np.int64)
        return arrays

    @classmethod
    def vllm_fields(cls, source: VllmItem) -> Fields:
        grid_name = f"{source.item.modality}_grid_thw"
        fields = {
            source.pixel_name: Field(source.tensors[source.pixel_name], "concatenate"),
            grid_name: Field(source.tensors[grid_name][0], on_cpu=True),
        }
        if "second_per_grid_ts" in source.tensors:
            fields["second_per_grid_ts"] = Field(source.tensors["second_per_grid_ts"][0], on_cpu=True)
        return fields
