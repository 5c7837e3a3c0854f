"""The CUDA streams of other libraries."""

import sys
from contextlib import nullcontext
from typing import Any

from ._errors import InvalidArgumentError

_LEGACY = 1


def handle(stream: Any, ordinal: int) -> int:
    """The `CUstream` that an argument names. `None` names the one on which this thread's kernels now go."""
    if stream is None:
        return _current(ordinal)
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    # Older streams of PyTorch and CuPy lack that protocol.
    number = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(number, int) or isinstance(number, bool) or number < 0:
        raise TypeError(f"a stream is one of PyTorch or CuPy, or its handle, and not {stream!r}")
    return number or _LEGACY


def _current(ordinal: int) -> int:
    """Triton launches on PyTorch's current stream, and CuPy on its own. Neither library is imported for this."""
    torch, cupy, handles = sys.modules.get("torch"), sys.modules.get("cupy"), set[int]()
    if torch and torch.cuda.is_initialized():
        handles.add(torch.cuda.current_stream(ordinal).cuda_stream)
    if cupy:
        handles.add(cupy.cuda.get_current_stream(ordinal).ptr)
    chosen = handles - {0, _LEGACY}
    if len(chosen) > 1:
        raise InvalidArgumentError("PyTorch and CuPy have different current streams; pass the one of your kernel")
    return chosen.pop() if chosen else _LEGACY


def export(producer: Any, ordinal: int, **options: Any) -> Any:
    """`__dlpack__` of an array on this GPU. PyTorch refuses that unless the GPU is its current one."""
    torch = sys.modules.get("torch")
    with torch.cuda.device(ordinal) if torch and isinstance(producer, torch.Tensor) else nullcontext():
        return producer.__dlpack__(**options)
