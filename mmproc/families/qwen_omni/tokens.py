"""The Omni models' tokens. A video's sound is interleaved with its frames, and shares their positions."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from mmproc.encodings import Arrays, Checkpoint, ItemPlan, Modality, ModelInputs, Tokenizer
from mmproc.encodings.expansion import Expansion
from mmproc.families.qwen2.tokens import Qwen2Encoding
from mmproc.families.qwen_omni.sound import padded_features
from mmproc.media_item import Ints, Span

Runs = list[tuple[Modality, int]]
"""Each run's modality and length, in prompt order."""


class Omni25Encoding(Qwen2Encoding):
    """Two seconds of frames alternate with two seconds of sound. A token of sound is one time position."""

    packable = False
    needs_positions = True
    control_pattern = Qwen2Encoding.control_pattern + r"|<\|(AUDIO|IMAGE|VIDEO)\|>"
    default_context_length = 32_768
    sound_tokens_per_second: ClassVar[int] = 25
    rounds_time: ClassVar[bool] = True
    """Whether a frame's time position is rounded down."""
    pairs_boundaries: ClassVar[bool] = True
    """Whether the two tokens that open a video with sound share a position, as do the two that close it."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        super().__init__(checkpoint, tokenizer)
        named, thinker = tokenizer.named_tokens, checkpoint.config["thinker_config"]
        self.placeholders = {**self.placeholders, "audio": named["audio_token"]}
        self._sound_start, self._sound_end = named["audio_bos_token"], named["audio_eos_token"]
        self.openers = named["vision_bos_token"], self._sound_start
        self.closers = named["vision_eos_token"], self._sound_end
        self._per_second = thinker.get("position_id_per_seconds", 25)
        self._chunk = int(self.sound_tokens_per_second * thinker.get("seconds_per_chunk", 2))

    def markers(self, modality: Modality) -> Sequence[str]:
        return (self.placeholders[modality],)

    def expansions_with_sound(
        self, video: ItemPlan, sound: ItemPlan, number: int
    ) -> tuple[Expansion, Expansion]:
        groups, rows, columns = video.token_grid
        ticks = np.arange(groups) * self._seconds_per_group(video) * self.sound_tokens_per_second
        runs = self.interleaved(ticks.repeat(rows * columns), sound.num_tokens)
        text = "".join(self.placeholders[modality] for modality, _ in runs)
        return (
            Expansion(self._sound_start + text + self._sound_end, _lengths(runs, "video")),
            Expansion("", _lengths(runs, "audio")),
        )

    def interleaved(self, ticks: NDArray[np.float64], sound_tokens: int) -> Runs:
        """The runs of a video whose tokens have these time positions, and of its sound."""
        pairs = zip_longest(self._chunks(ticks), self._chunks(np.arange(sound_tokens)), fillvalue=0)
        return [run for pair in pairs for run in zip(("video", "audio"), pair, strict=True) if run[1]]

    def _chunks(self, ticks: NDArray[Any]) -> list[int]:
        """Their lengths. As in transformers, a chunk in which no frame begins still takes one token."""
        starts = [0]
        while (end := max(int(ticks.searchsorted(len(starts) * self._chunk)), starts[-1] + 1)) < len(ticks):
            starts.append(end)
        return [int(length) for length in np.diff([*starts, len(ticks)])]

    def prompt_positions(
        self, input_ids: Ints, items: Sequence[tuple[ItemPlan, Sequence[Span]]]
    ) -> NDArray[Any]:
        """In float32, as the model does it. Text resumes after the last run, whatever came before it."""
        blocks: list[list[tuple[ItemPlan, Sequence[Span]]]] = []  # an item, or a video and its sound
        for plan, spans in items:
            if not plan.facts.get("of_video"):
                blocks.append([])
            blocks[-1].append((plan, spans))
        length = len(input_ids)
        positions = np.empty((3, length), np.float32)
        text_start, following = 0, np.float32(0)
        for block in blocks:
            start = block[0][1][0].offset
            last = max(spans[-1] for _, spans in block)
            is_paired = len(block) > 1 and self.pairs_boundaries
            positions[:, text_start:start] = following + np.arange(start - text_start, dtype=np.float32)
            following += start - text_start - is_paired
            positions[:, start - 1 : start] -= is_paired
            for plan, spans in block:
                columns = np.concatenate([np.arange(span.offset, sum(span)) for span in spans])
                positions[:, columns] = following + self._own_positions(plan)
            end = sum(last)
            following, text_start = positions[:, last.offset : end].max() + 1, end + is_paired
            positions[:, end:text_start] = following
        positions[:, text_start:] = following + np.arange(length - text_start, dtype=np.float32)
        whole = positions.astype(np.int64)
        return whole if np.array_equal(whole, positions) else positions

    def _own_positions(self, plan: ItemPlan) -> NDArray[np.float32]:
        """(3, tokens), from 0."""
        if plan.modality == "audio":
            return np.tile(np.arange(plan.num_tokens, dtype=np.float32), (3, 1))
        positions = np.indices(plan.token_grid, np.float32).reshape(3, -1)
        if plan.frames is not None:
            ticks = positions[0] * np.float32(self._seconds_per_group(plan)) * np.float32(self._per_second)
            positions[0] = np.floor(ticks) if self.rounds_time else ticks
        return positions

    def _seconds_per_group(self, video: ItemPlan) -> float:
        assert video.frames is not None
        return self.frames_per_group / video.frames.fps

    @classmethod
    def media_arrays(cls, inputs: ModelInputs) -> Arrays:
        arrays = super().media_arrays(inputs)
        del arrays["mm_token_type_ids"]
        if seconds := [item.layout.temporal_size / item.fps for item in inputs.items if item.fps]:
            arrays["video_second_per_grid"] = np.array(seconds, np.float32)
        if sounds := [item for item in inputs.items if item.modality == "audio"]:
            arrays["input_features"], arrays["feature_attention_mask"] = padded_features(sounds)
        return arrays


class Omni3Encoding(Omni25Encoding):
    """Frames and sound are merged token by token in order of time, with frames first on a tie."""

    sound_tokens_per_second = 13
    rounds_time = False
    pairs_boundaries = False

    def interleaved(self, ticks: NDArray[np.float64], sound_tokens: int) -> Runs:
        order = np.concatenate([ticks, np.arange(sound_tokens)]).argsort(kind="stable")
        is_sound = order >= len(ticks)
        starts = np.flatnonzero(np.diff(is_sound, prepend=not is_sound[0]))
        lengths = np.diff(starts, append=len(order)).tolist()
        return [("audio" if is_sound[at] else "video", n) for at, n in zip(starts, lengths, strict=True)]


def _lengths(runs: Runs, modality: Modality) -> tuple[int, ...]:
    return tuple(length for name, length in runs if name == modality)
