"""A pretend GPU: the CPU's arithmetic under a GPU's rules, with any build of torch.

A tensor is "on the device" if its storage carries a mark. The pretend GPU

- refuses what a real one refuses: mixed devices, `.numpy()`, and float64 on MPS;
- knows what makes the host wait for the device, and warns or raises as `set_sync_debug_mode` says;
- records a CUDA graph as the calls that were made, and replays those with no Python of the model's.

Triton's attention and torch's flash attention are stood in for by functions that check their arguments. So it
says nothing of speed, of memory, or of what a real kernel computes. It holds only in its own thread.
"""

import warnings
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.attention import varlen
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from transformers.integrations import moe

from mmproc.generation.device import accelerate
from mmproc.generation.device.attention import portable_kernel

# torch's functions, by name.
GIVE_VALUES = {
    "item",
    "tolist",
    "equal",
    "allclose",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
    "__contains__",
}
SIZED_BY_VALUES = {"nonzero", "argwhere", "unique", "unique_consecutive", "masked_select", "bincount"}
INDEXING = {"__getitem__", "__setitem__", "index_put_"}
FROM_HOST = {"tensor", "as_tensor", "new_tensor", "asarray"}
MOVES = {"to", "cpu", "cuda", "type_as"}
TAKE_ANY_DEVICE = {"expand_as", "view_as", "reshape_as", "tensor_split"}
BOOKKEEPING = {"_parse_to", "device", "_has_compatible_shallow_copy_type", "__set__", "untyped_storage"}
METADATA = {"size", "dim", "numel", "stride", "data_ptr", "element_size", "__len__", "is_floating_point"}

UPLOAD = "blocking upload"


def on_device(tensor):
    return tensor.layout == torch.strided and getattr(tensor.untyped_storage(), "on_device", False)


def tensors_in(*values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(*value)
    return found


class Graph:
    """Stands in for `torch.cuda.CUDAGraph`. Each call reads, and fills again, the tensors that it had."""

    def __init__(self, gpu):
        self.gpu, self.calls = gpu, []

    def replay(self):
        self.gpu.replays += 1
        self.gpu.is_busy = True
        with torch._C.DisableTorchFunction():
            for function, args, kwargs, recorded in self.calls:
                for old, new in zip(recorded, tensors_in(function(*args, **kwargs)), strict=True):
                    if old.untyped_storage() is not new.untyped_storage():
                        old.copy_(new)


class PretendGpu(TorchFunctionMode):
    """Sees every call of torch's. `replays` counts the graphs that have been replayed."""

    def __init__(self, kind, capability):
        super().__init__()
        self.device, self.capability = torch.device(kind, 0), capability
        self.replays = 0
        self.is_busy = False  # whether it has been given work since the host last waited
        self.sync_mode = "default"
        self.graph = None  # the one that is being captured

    def wait(self, cause):
        message = f"called a synchronizing CUDA operation: {cause}"
        if self.sync_mode == "error" or self.graph:
            raise RuntimeError(message)
        if self.sync_mode == "warn" and self.is_busy:
            warnings.warn(message, stacklevel=1)
        self.is_busy = False

    def mark(self, result):
        for tensor in tensors_in(result):
            if self.device.type == "mps" and tensor.dtype == torch.float64:
                raise TypeError("MPS has no float64")
            tensor.untyped_storage().on_device = self.is_busy = True
        return result

    def launch(self, function, args=(), kwargs=None):
        """Compute on the device."""
        result = self.mark(function(*args, **kwargs or {}))
        if self.graph:
            self.graph.calls.append((function, args, kwargs or {}, tensors_in(result)))
        return result

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            return self.attribute(function, *args)
        if name in BOOKKEEPING or name in METADATA:
            return function(*args, **kwargs)
        if name in MOVES:
            return self.move(name, args, kwargs)
        is_pinned = kwargs.pop("pin_memory", False)
        tensors = tensors_in(*args, *kwargs.values())
        has_device_input = any(map(on_device, tensors))
        if kwargs.get("device") is None:
            if has_device_input:
                return self.compute(name, function, args, kwargs, tensors)
        elif torch.device(kwargs["device"]).type == self.device.type:
            kwargs["device"] = "cpu"
            if name not in FROM_HOST or has_device_input:
                return self.launch(function, args, kwargs)
            self.wait(UPLOAD)
            return self.mark(function(*args, **kwargs).clone())
        result = function(*args, **kwargs)
        if is_pinned:
            result.untyped_storage().is_page_locked = True
        return result

    def attribute(self, getter, tensor, *_):
        name = getattr(getter.__self__, "__name__", "")
        if name in ("device", "is_cuda", "is_cpu") and on_device(tensor):
            return {"device": self.device, "is_cuda": self.device.type == "cuda", "is_cpu": False}[name]
        return getter(tensor)

    def move(self, name, args, kwargs):
        """A copy to or from the device waits, unless it is non-blocking and the host's side is pinned."""
        tensor, dtype, non_blocking, copy = args[0], None, False, kwargs.pop("copy", False)
        if name in ("cpu", "cuda"):
            to_device = name == "cuda"
        elif len(args) > 1 and isinstance(args[1], Tensor):
            to_device, dtype = on_device(args[1]), args[1].dtype
        else:
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args[1:], **kwargs)
            if device is not None and device.type == "meta":
                return tensor.to(*args[1:], **kwargs)
            to_device = on_device(tensor) if device is None else device.type != "cpu"
        crosses = to_device != on_device(tensor)
        is_pinned = not to_device or getattr(tensor.untyped_storage(), "is_page_locked", False)
        if crosses and not (non_blocking and is_pinned):
            self.wait(UPLOAD if to_device else "blocking download")
        options = {"dtype": dtype or tensor.dtype, "copy": copy or crosses}
        return self.launch(Tensor.to, (tensor,), options) if to_device else tensor.to(**options)

    def compute(self, name, function, args, kwargs, tensors):
        """A call in which some tensor is on the device."""
        from_host = [each for each in tensors if not on_device(each) and each.ndim > 0]  # scalars may mix
        if name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {self.device} device type tensor to numpy")
        if name in INDEXING:
            return self.index(name, function, args, kwargs, from_host)
        makes_host_tensor = name in FROM_HOST and name != "new_tensor" and not isinstance(args[0], Tensor)
        if makes_host_tensor or (name == "copy_" and from_host):
            self.wait(name)
            return function(*args, **kwargs)
        if from_host and name not in FROM_HOST | TAKE_ANY_DEVICE:
            raise RuntimeError(f"Expected all tensors to be on the same device, but found cpu ({name})")
        if self.reads_values(name, args, kwargs, tensors):
            self.wait(name)
        if name == "histc":  # which a CPU has only for floats
            return self.launch(lambda: function(args[0].float(), *args[1:], **kwargs).to(args[0].dtype))
        return self.launch(function, args, kwargs)

    def reads_values(self, name, args, kwargs, tensors):
        if (
            "grouped_mm" in name
        ):  # without a kernel for it, torch reads the offsets and loops over the experts
            return self.capability[0] not in (9, 10) or args[0].dtype != torch.bfloat16
        if name == "repeat_interleave":
            return len(tensors) > 1 and "output_size" not in kwargs
        if name == "where":
            return len(args) == 1
        return name in GIVE_VALUES or name in SIZED_BY_VALUES or name == "new_tensor"

    def index(self, name, function, args, kwargs, from_host):
        indices = args[1] if isinstance(args[1], tuple) else (args[1],)
        tensors = tensors_in(indices)
        if not on_device(args[0]):
            if any(map(on_device, tensors)) and any(each.ndim for each in tensors):
                raise RuntimeError("indices should be either on cpu or on the same device as the tensor")
            self.wait("copy to the host")
            return function(*args, **kwargs)
        only_fills = name != "__getitem__" and not isinstance(args[2], Tensor)
        if from_host or any(isinstance(each, list) for each in indices):
            self.wait("index from the host")
        elif any(each.dtype == torch.bool or each.ndim == 0 for each in tensors) and not only_fills:
            self.wait("index by a mask or a scalar tensor")
        return self.launch(function, args, kwargs)

    @contextmanager
    def capture(self, graph, *_, **__):
        self.graph = graph
        try:
            yield
        finally:
            self.graph = None

    def triton_attention(self, query, keys, values, step, scale):
        with torch._C.DisableTorchFunction():
            tables = step.starts, step.lengths, step.pages
            assert all(map(on_device, (query, keys, values, *tables)))
            assert all(table.dtype == torch.int32 and table.stride(-1) == 1 for table in tables)
            assert keys.is_contiguous() and values.is_contiguous() and query.dtype == keys.dtype
            assert step.window is None and step.reach is None
            # A new batch each time, so that a replay reads the tables as they are then.
            return self.launch(
                lambda: portable_kernel(query, keys, values, replace(step, on_host=None), scale)
            )

    def flash_attention(self, query, key, value, bounds, _, longest, __, *, scale, enable_gqa=False):
        goes_to_cudnn = varlen._can_use_cudnn(query, key, value, longest, [-1, -1], enable_gqa)
        with torch._C.DisableTorchFunction():
            assert not goes_to_cudnn, "cuDNN would plan anew for each shape"
            assert self.capability >= (8, 0), "flash attention needs Ampere"
            assert all(map(on_device, (query, key, value, bounds)))
            assert query.dtype == key.dtype == value.dtype != torch.float32 and bounds.dtype == torch.int32
            assert query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
            assert longest >= bounds.diff().max() and bounds[-1] == len(query)
            heads_first = torch.stack([query, key, value]).transpose(1, 2)
            parts = [
                scaled_dot_product_attention(*heads_first[:, :, start:stop], scale=scale)
                for start, stop in pairwise(bounds.tolist())
            ]
            return self.mark(torch.cat(parts, 1).transpose(0, 1).contiguous())


@contextmanager
def pretend_gpu(kind="cuda", capability=(9, 0), bandwidth=2e7):
    """Within this, `kind` names a device.

    The bandwidth, in bytes a second, is as tiny as the tests' weights. So transformers chooses between its
    ways to run experts as it does for real ones.
    """
    gpu, free_bytes = PretendGpu(kind, capability), 2**28
    stream = SimpleNamespace(synchronize=lambda *_: gpu.wait("synchronize"))
    card = SimpleNamespace(name="a pretend GPU", memory_clock_rate=bandwidth / 2e3, memory_bus_width=8)
    cuda = patch.multiple(
        torch.cuda,
        CUDAGraph=lambda: Graph(gpu),
        Stream=lambda: stream,
        current_stream=lambda *_: stream,
        device=lambda _: nullcontext(),
        empty_cache=lambda: None,
        get_device_capability=lambda *_: capability,
        get_device_properties=lambda *_: card,
        get_sync_debug_mode=lambda: gpu.sync_mode,
        graph=gpu.capture,
        graph_pool_handle=lambda: None,
        is_current_stream_capturing=lambda: gpu.graph is not None,
        mem_get_info=lambda *_: (free_bytes, free_bytes),
        set_sync_debug_mode=lambda mode: setattr(gpu, "sync_mode", mode),
        synchronize=stream.synchronize,
    )
    flash = patch.multiple(
        varlen, varlen_attn=gpu.flash_attention, _should_use_cudnn=lambda _: capability[0] in (9, 10)
    )
    triton = patch.object(
        accelerate, "CANDIDATES", (accelerate.CANDIDATES[0]._replace(kernel=gpu.triton_attention),)
    )
    moe._cuda_strategy.cache_clear()  # transformers remembers the card
    try:
        with cuda, flash, triton, gpu:
            yield gpu
    finally:
        moe._cuda_strategy.cache_clear()
