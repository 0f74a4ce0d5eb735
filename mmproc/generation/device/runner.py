"""Carries out a plan on the device: packs its tokens, runs the model and chooses the next tokens."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from mmproc.errors import GenerationError
from mmproc.generation.decoding.sequence import Choice, TokenSequence
from mmproc.generation.device.accelerate import install_fast_paths
from mmproc.generation.device.cpu.products import FEW_ROWS
from mmproc.generation.device.devices import free_memory, is_out_of_memory
from mmproc.generation.device.graphs import DecodeGraphs
from mmproc.generation.device.memory import CPU_DEFAULTS, GPU_DEFAULTS, DecoderMemory, MemoryLayout, PoolSizer
from mmproc.generation.device.packing import PackedStep, PackedTokens, one_token, pack
from mmproc.generation.device.quantization import requantize
from mmproc.generation.device.reading import Readings, read
from mmproc.generation.device.sampling import choose
from mmproc.generation.device.startup_checks import PORTABLE, passes
from mmproc.generation.device.step import patch_decoder
from mmproc.generation.device.threads import ThreadBudget
from mmproc.generation.device.vision import VisionCache
from mmproc.generation.device.weights import WeightWatch
from mmproc.generation.engine_options import EngineOptions
from mmproc.generation.scheduling.capacity import Capacity
from mmproc.generation.scheduling.plan import StepPlan
from mmproc.models import CannotPageError, Media, ModelAdapter
from mmproc.models.tensors import upload

# Not cuDNN's, which plans anew for each shape, and every step has another.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_GRAPH_PATHS = ("cuda_graphs", "overlapped_steps")
_VISION_ITEMS = 1024  # or small items that never come again would grow the cache all through a long job
# What a step costs before its first row, mostly to read the weights, as a number of rows.
_CPU_ROWS_PER_WEIGHT_BYTE = 2
_GPU_ROWS = 64
_SPARSE_SHARE = 0.25  # of that, in a mixture of experts, where each row brings weights of its own


class RunResult(NamedTuple):
    """What a step has computed."""

    choices: list[list[Choice]]
    """For each live sequence of `plan.ready`, in order, but for those of requests that read."""
    readings: Readings
    draft_logits: Tensor | None = None
    """(tokens, vocabulary): what follows each token of `plan.drafts`, in order."""
    draft_choices: list[list[Choice]] | None = None
    """In their place, on a GPU: the choices that follow each, should it and those before it be accepted."""


class Runner:
    """Computes planned steps. It owns all that the engine keeps on the device: state and vision features."""

    def __init__(
        self, adapter: ModelAdapter, options: EngineOptions, context_length: int, may_change: bool
    ) -> None:
        """`may_change` says that the caller holds the model, and may change it between steps."""
        self.adapter = adapter
        self._context_length = context_length
        self._form, self._is_misfit = _form(adapter), False
        on_gpu = adapter.device.type == "cuda"
        defaults = GPU_DEFAULTS if on_gpu else CPU_DEFAULTS
        self.max_seqs = options.max_num_seqs or defaults.max_seqs
        self.max_tokens = options.max_step_tokens or defaults.max_step_tokens
        self.graphs: DecodeGraphs | None = None
        self._hidden_ahead: Tensor | None = None  # of the step that was last launched ahead
        self._threads = ThreadBudget()

        with ExitStack() as undo, self._inference():
            patch_decoder(adapter, undo)
            layout = MemoryLayout(adapter)
            _try_one_token(adapter, layout)
            self.attention, self.accelerations = install_fast_paths(adapter, options, undo, may_change)
            free = free_memory(adapter.device)
            if options.vision_cache_bytes is None:
                self.vision = VisionCache(adapter, min(free // 16, defaults.max_vision_bytes), _VISION_ITEMS)
            else:
                self.vision = VisionCache(adapter, options.vision_cache_bytes)
            budget = int(free * defaults.kv_share)
            sizer = PoolSizer(layout, self.attention.page_size, self.max_seqs, self.max_tokens, budget)
            if options.kv_cache_tokens:
                self.capacity = sizer.exactly(options.kv_cache_tokens)
            else:
                self.capacity = sizer.at_most(max(defaults.max_kv_tokens, context_length))
            self.memory = self._allocate(layout)
            if on_gpu and self.attention is not PORTABLE:
                self._capture()
            self.fixed_cost = _fixed_cost(adapter, options)
            self.watch = WeightWatch(adapter.model) if may_change else None
            self._undo = undo.pop_all()

    @property
    def most_decode_rows(self) -> int:
        """A step of more tokens would leave the fast paths for decoding."""
        if self.graphs or "batched_experts" in self.accelerations:
            return self.max_seqs
        return FEW_ROWS if self.adapter.device.type == "cpu" else GPU_DEFAULTS.max_seqs

    def take_new_weights(self) -> None:
        """Make anew what was derived from the model's weights, but for the caches."""
        if self.watch is None:
            return
        self._is_misfit = _form(self.adapter) != self._form
        if not self._is_misfit:
            with self._inference():
                requantize(self.adapter.model)
                if self.graphs and self.watch.has_new_layout():  # a graph holds addresses and kernels
                    self.graphs = None
                    self.accelerations = [name for name in self.accelerations if name not in _GRAPH_PATHS]
                    with WeightWatch(self.adapter.model).in_eval_mode():
                        self._capture()
        self.watch = WeightWatch(self.adapter.model)

    def close(self) -> None:
        """Free the device's memory, and give the model back as it was."""
        self.graphs = self.watch = self._hidden_ahead = None
        self.memory.free()
        self._undo.close()

    def _allocate(self, layout: MemoryLayout) -> DecoderMemory:
        try:
            return DecoderMemory(self.adapter, layout, self.capacity, self.attention)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            tokens = self.capacity.num_pages * self.capacity.page_size
            raise GenerationError(
                f"{self.adapter.device} has no room for the KV of {tokens} tokens; "
                "give a smaller kv_cache_tokens"
            ) from None

    def _capture(self) -> None:
        """The portable attention needs the host in every step, so no layer may be left to it."""
        if not all(self.attention.serves(spec) for spec, _, _ in self.memory.layout.attention.values()):
            return
        graphs = DecodeGraphs(self.adapter, self.memory, self.max_seqs, self._context_length)
        if passes("CUDA graph capture", graphs.capture):
            self.graphs = graphs
            self.accelerations += _GRAPH_PATHS

    @contextmanager
    def _inference(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode())
            if self.adapter.device.type == "cuda":
                # Triton and CUDA graphs use the thread's current GPU, whichever one the tensors are on.
                stack.enter_context(torch.cuda.device(self.adapter.device))
                stack.enter_context(sdpa_kernel(_ATTENTION_BACKENDS))
            elif self.adapter.device.type == "cpu":
                stack.enter_context(self._threads.limit())
            yield

    def run(self, plan: StepPlan, ahead: StepPlan | None = None) -> RunResult:
        """Compute the plan's tokens, and choose the next one for each sequence that is ready.

        `ahead` is the next step, from `Scheduler.plan_ahead`. It needs graphs, and is left running.
        """
        if self._is_misfit:
            raise GenerationError(
                "the model's device, type, vocabulary or decoder has changed; "
                "close the engine and make another"
            )
        with self._inference(), self.watch.in_eval_mode() if self.watch else nullcontext():
            hidden, sequences, readings = self._last_hidden(plan)
            if not sequences:
                return RunResult([], readings)
            logits = self.adapter.logits(hidden)
            if ahead:
                return RunResult(self._choose_and_launch(logits, sequences, ahead), readings)
            count = len(sequences)
            if self.adapter.device.type == "cpu":  # where a choice that may not be needed costs too much
                return RunResult(choose(logits[:count], sequences), readings, logits[count:])
            for request, draft in plan.drafts.items():  # on a GPU, another wait would cost more
                sequences += request.live[0].if_accepted(draft)
            choices = choose(logits, sequences)
            return RunResult(choices[:count], readings, draft_choices=choices[count:])

    def _last_hidden(self, plan: StepPlan) -> tuple[Tensor, list[TokenSequence], Readings]:
        """The decoder's output for drafts and for the sequences that choose now, those, and any readings."""
        last_chunks = [
            index
            for index, (request, sequence, _, stop) in enumerate(plan.chunks)
            if stop == sequence.length and request.chooses_tokens
        ]
        readings: Readings = {}
        if plan.rows_ahead is None:
            self.memory.copy_pages(plan)
            packed = pack(plan, self.capacity.page_size, self.capacity.window)
            hidden = self._forward(packed, self.vision.media(plan.chunks))
            readings = read(self.adapter, hidden, plan.chunks, packed.starts)
            rows = packed.starts[1:][[*last_chunks, *range(len(plan.chunks), len(packed.lengths))]] - 1
        else:
            assert self._hidden_ahead is not None
            hidden, rows = self._hidden_ahead, np.array(plan.rows_ahead)
        if 0 < len(rows) < len(hidden):
            hidden = hidden[upload(rows, self.adapter.device)]
        return hidden, [plan.chunks[index].sequence for index in last_chunks], readings

    def _choose_and_launch(
        self, logits: Tensor, sequences: list[TokenSequence], ahead: StepPlan
    ) -> list[list[Choice]]:
        """The next step is packed and uploaded before the wait for this one, and launched right after it."""
        assert self.graphs
        self.graphs.load(pack(ahead, self.capacity.page_size, self.capacity.window))
        choices = choose(logits, sequences)
        # A sequence with no choice is about to end, and nobody will read its row.
        chosen = {each: own[0].token_id if own else 0 for each, own in zip(sequences, choices, strict=True)}
        token_ids = [chosen[request.live[0]] for request in ahead.drafts]
        self._hidden_ahead = self.graphs.replay(len(token_ids), token_ids)
        return choices

    def choose_after_drafts(
        self, result: RunResult, rows: list[int], sequences: list[TokenSequence]
    ) -> list[list[Choice]]:
        """The choices of sequences whose last tokens are those at these rows of the step's drafts."""
        if result.draft_choices is not None:
            return [result.draft_choices[row] for row in rows]
        assert result.draft_logits is not None
        with self._inference():
            return choose(result.draft_logits[upload(rows, self.adapter.device)], sequences)

    def _forward(self, packed: PackedStep, media: Media | None) -> Tensor:
        """(T, hidden): the decoder's output for each token of the step."""
        if self.graphs and media is None and self.graphs.can_run(packed):
            self.graphs.load(packed)
            return self.graphs.replay(len(packed.lengths))
        adapter, device = self.adapter, self.adapter.device
        arguments: dict[str, Any] = {
            name: upload(values[None], device)
            for name, values in zip(adapter.token_extras, packed.extras, strict=True)
            if values.any()
        }
        tokens = PackedTokens(upload(packed.tokens.array, device))
        arguments["step"] = step = self.memory.step(packed, tokens)
        hidden = adapter.decode(tokens.ids, tokens.positions, media, arguments)
        if len(step.layers_run) < adapter.num_layers:  # the step's requests have attended to each other
            raise GenerationError(
                "the decoder's attention has been replaced, as by set_attn_implementation; "
                "close this engine and make another"
            )
        return hidden


def _fixed_cost(adapter: ModelAdapter, options: EngineOptions) -> float:
    """In rows. It is not timed, since in half precision the shapes of the steps can change an answer."""
    weight_bytes = 1 if options.quantization else adapter.dtype.itemsize
    rows = _CPU_ROWS_PER_WEIGHT_BYTE * weight_bytes if adapter.device.type == "cpu" else _GPU_ROWS
    has_experts = any("experts" in name for name, _ in adapter.decoder.named_parameters())
    return rows * _SPARSE_SHARE if has_experts else rows


def _form(adapter: ModelAdapter) -> tuple[Any, ...]:
    """What an engine's memory and settings are made for, and so cannot follow."""
    model = adapter.model
    embeddings = model.get_input_embeddings().weight
    return model.device, embeddings.dtype, embeddings.shape, model.get_decoder()


def _try_one_token(adapter: ModelAdapter, layout: MemoryLayout) -> None:
    """Find out now whether every layer takes its state from the engine, and asks nothing that it lacks."""
    capacity = Capacity(page_size=1, num_pages=1, num_window_pages=1, num_states=1)
    packed = one_token()
    tokens = PackedTokens(upload(packed.tokens.array, adapter.device))
    step = DecoderMemory(adapter, layout, capacity, PORTABLE).step(packed, tokens)
    try:
        adapter.decode(tokens.ids, tokens.positions, None, {"step": step})
    except (TypeError, LookupError) as error:  # such as from layers that do not hand `step` on
        raise CannotPageError(f"the decoder cannot run on pages: {type(error).__name__}: {error}") from error
    if others := sorted(set(range(adapter.num_layers)) - step.layers_run):
        raise CannotPageError(
            f"the decoder's layer {others[0]} does not call transformers' attention interface"
        )
