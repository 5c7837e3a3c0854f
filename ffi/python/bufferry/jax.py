"""Calls from programs under `jax.jit`, on the CPU and on CUDA. Importing this registers their handlers.

Each call takes a token and gives a new one, and the tokens order the calls. The first is any `int32` scalar. A loop
must carry its token, or JAX may take the call out of it. `feed` is a name from `Manager.attach`. The attribute
`timeout_ms` bounds a wait for a value, for room or for memory: it is 60,000 by default, and negative for ever.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jax.typing import ArrayLike

from ._calls import discard_offloaded, offloaded, xla_handlers

__all__ = ["discard_offloaded", "infeed", "offload", "offloaded", "outfeed", "reload"]

_TOKEN = jax.ShapeDtypeStruct((), np.int32)

# JAX keeps the handlers of a platform that is not there, and gives them to it if it comes.
for _target, _platform, _handler in xla_handlers():
    jax.ffi.register_ffi_target(_target, _handler, platform=_platform)


class _Shaped(Protocol):
    """A `jax.ShapeDtypeStruct`, or an array that stands for one."""

    @property
    def shape(self) -> Sequence[int]: ...
    @property
    def dtype(self) -> Any: ...


def infeed(token: ArrayLike, feed: str, *shapes: _Shaped, **attributes: Any) -> tuple[jax.Array, list[jax.Array]]:
    """Takes the infeed's oldest value, which must have an array for each of `shapes`."""
    return _take("BufferryInfeed", token, shapes, feed=feed, **attributes)


def outfeed(token: ArrayLike, feed: str, *arrays: ArrayLike, **attributes: Any) -> jax.Array:
    """Gives the arrays to the outfeed, as one value."""
    return _give("BufferryOutfeed", token, arrays, feed=feed, **attributes)


def offload(token: ArrayLike, feed: str, *arrays: ArrayLike, key: str = "", **attributes: Any) -> jax.Array:
    """Copies the arrays to pinned host memory, as one value on top of this device's stack for `key`."""
    return _give("BufferryOffload", token, arrays, feed=feed, key=key, **attributes)


def reload(
    token: ArrayLike, feed: str, *shapes: _Shaped, key: str = "", **attributes: Any
) -> tuple[jax.Array, list[jax.Array]]:
    """Takes the newest value off that stack. It must have an array for each of `shapes`."""
    return _take("BufferryReload", token, shapes, feed=feed, key=key, **attributes)


def _take(
    target: str, token: ArrayLike, shapes: Sequence[_Shaped], /, **attributes: Any
) -> tuple[jax.Array, list[jax.Array]]:
    results = [*(jax.ShapeDtypeStruct(like.shape, like.dtype) for like in shapes), _TOKEN]
    take = jax.ffi.ffi_call(target, results, has_side_effect=True, input_output_aliases={0: len(shapes)})
    *arrays, token = take(token, **attributes)
    # Under `shard_map` each device gets its own value. JAX would take them all for equal, and leave out a gradient's sum.
    if axes := tuple(jax.sharding.get_abstract_mesh().manual_axes):
        arrays = [jax.lax.pcast(array, axes, to="varying") for array in arrays]
    return token, arrays


def _give(target: str, token: ArrayLike, arrays: Sequence[ArrayLike], /, **attributes: Any) -> jax.Array:
    give = jax.ffi.ffi_call(target, _TOKEN, has_side_effect=True, input_output_aliases={len(arrays): 0})
    # The call has no derivative, and JAX would ask for one of any operand that has.
    return give(*jax.lax.stop_gradient(arrays), token, **attributes)
