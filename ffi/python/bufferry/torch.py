"""Calls from PyTorch, eager or under `torch.compile`, on the CPU and on CUDA's current stream.

Importing this registers the operators `torch.ops.bufferry.*`. They have an ordered effect, so the compiler keeps each
one, and keeps their order. `feed` is a name from `Manager.attach`. `timeout_ms` bounds a wait for a value, for room or
for memory; negative means for ever. No gradient passes through a call.
"""

from collections.abc import Sequence
from typing import Literal

import torch

from ._calls import call, discard_offloaded, offloaded
from ._errors import InvalidArgumentError, UnsupportedError

__all__ = ["discard_offloaded", "infeed", "offload", "offloaded", "outfeed", "reload"]

_TIMEOUT_MS = 60_000
_Shape = tuple[Sequence[int], torch.dtype]
_Device = torch.device | str

if not hasattr(torch.library, "EffectType"):
    raise ImportError(f"bufferry.torch needs operators with effects, which PyTorch {torch.__version__} lacks")


def infeed(feed: str, *shapes: _Shape, device: _Device = "cpu", timeout_ms: int = _TIMEOUT_MS) -> list[torch.Tensor]:
    """Takes the infeed's oldest value, which must have an array for each `(shape, dtype)`."""
    return list(_infeed(feed, *_flatten(shapes), torch.device(device), timeout_ms))


def outfeed(feed: str, *tensors: torch.Tensor, timeout_ms: int = _TIMEOUT_MS) -> None:
    """Gives tensors of one device to the outfeed, as one value."""
    _outfeed(feed, [tensor.detach() for tensor in tensors], timeout_ms)


def offload(feed: str, *tensors: torch.Tensor, key: str = "", timeout_ms: int = _TIMEOUT_MS) -> None:
    """Copies tensors of one device to pinned host memory, as one value on top of that device's stack for `key`."""
    _offload(feed, key, [tensor.detach() for tensor in tensors], timeout_ms)


def reload(feed: str, *shapes: _Shape, device: _Device = "cpu", key: str = "") -> list[torch.Tensor]:
    """Takes the newest value off that stack. It must have an array for each `(shape, dtype)`."""
    return list(_reload(feed, key, *_flatten(shapes), torch.device(device)))


def _flatten(shapes: Sequence[_Shape]) -> tuple[list[int], list[int], list[torch.dtype]]:
    """An operator's schema has no lists of lists."""
    sizes = [size for shape, _ in shapes for size in shape]
    return sizes, [len(shape) for shape, _ in shapes], [dtype for _, dtype in shapes]


def _empty(
    sizes: Sequence[int], ranks: Sequence[int], dtypes: Sequence[torch.dtype], device: torch.device
) -> list[torch.Tensor]:
    tensors, start = [], 0
    for rank, dtype in zip(ranks, dtypes, strict=True):
        tensors.append(torch.empty(sizes[start : start + rank], dtype=dtype, device=device))
        start += rank
    return tensors


def _dense(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Tensors whose memory holds their values, row-major. A view may leave a sign to be applied."""
    if any(tensor.layout != torch.strided for tensor in tensors):
        raise UnsupportedError("a call takes only dense tensors")
    # FSDP frees a parameter's storage and keeps its shape.
    if any(tensor.numel() and not tensor.untyped_storage().nbytes() for tensor in tensors):
        raise InvalidArgumentError("a tensor's storage has been freed")
    return [tensor.resolve_conj().resolve_neg().contiguous() for tensor in tensors]


def _call(
    operation: Literal["infeed", "outfeed", "offload", "reload"],
    feed: str,
    key: str,
    tensors: list[torch.Tensor],
    timeout_ms: int,
) -> list[torch.Tensor]:
    devices = {tensor.device for tensor in tensors}
    if len(devices) != 1:
        found = ", ".join(sorted(map(str, devices))) or "none"
        raise InvalidArgumentError(f"the {operation} needs tensors of one device, and has those of {found}")
    device = devices.pop()
    # A ROCm build calls its GPUs "cuda" too.
    if device.type == "cuda" and torch.version.cuda:
        gpu = device.index, torch.cuda.current_stream(device).cuda_stream
    elif device.type == "cpu":
        gpu = None
    else:
        raise UnsupportedError(f"the {operation} serves the CPU and CUDA, and not {device}")
    arrays = [(tensor.dtype, tensor.shape, tensor.data_ptr()) for tensor in tensors]
    call(operation, feed, key, arrays, gpu, timeout_ms)
    return tensors


# A replay of a CUDA graph would not make the call again. And the tracer runs any operator whose operands are constants,
# unless it has the tag of the random ones.
_TAGS = (torch.Tag.cudagraph_unsafe, torch.Tag.nondeterministic_seeded)
# PyTorch infers no schema for a list of dtypes.
_RESULTS = "SymInt[] sizes, int[] ranks, ScalarType[] dtypes, Device device"


@torch.library.custom_op(
    "bufferry::infeed", mutates_args=(), tags=_TAGS, schema=f"(str feed, {_RESULTS}, int timeout_ms) -> Tensor[]"
)
def _infeed(
    feed: str, sizes: list[int], ranks: list[int], dtypes: list[torch.dtype], device: torch.device, timeout_ms: int
) -> list[torch.Tensor]:
    return _call("infeed", feed, "", _empty(sizes, ranks, dtypes, device), timeout_ms)


@torch.library.custom_op("bufferry::outfeed", mutates_args=(), tags=_TAGS)
def _outfeed(feed: str, tensors: list[torch.Tensor], timeout_ms: int) -> None:
    _call("outfeed", feed, "", _dense(tensors), timeout_ms)


@torch.library.custom_op("bufferry::offload", mutates_args=(), tags=_TAGS)
def _offload(feed: str, key: str, tensors: list[torch.Tensor], timeout_ms: int) -> None:
    _call("offload", feed, key, _dense(tensors), timeout_ms)


@torch.library.custom_op(
    "bufferry::reload", mutates_args=(), tags=_TAGS, schema=f"(str feed, str key, {_RESULTS}) -> Tensor[]"
)
def _reload(
    feed: str, key: str, sizes: list[int], ranks: list[int], dtypes: list[torch.dtype], device: torch.device
) -> list[torch.Tensor]:
    return _call("reload", feed, key, _empty(sizes, ranks, dtypes, device), _TIMEOUT_MS)


_infeed.register_fake(lambda feed, sizes, ranks, dtypes, device, timeout_ms: _empty(sizes, ranks, dtypes, device))
_outfeed.register_fake(lambda feed, tensors, timeout_ms: None)
_offload.register_fake(lambda feed, key, tensors, timeout_ms: None)
_reload.register_fake(lambda feed, key, sizes, ranks, dtypes, device: _empty(sizes, ranks, dtypes, device))
for _operator in _infeed, _outfeed, _offload, _reload:
    _operator.register_effect(torch.library.EffectType.ORDERED)
