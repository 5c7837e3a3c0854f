"""What `bufferry.jax` and `bufferry.torch` are built on. Importing `_native` makes this module."""

from collections.abc import Sequence
from typing import Literal

def xla_handlers() -> list[tuple[str, str, object]]:
    """Each handler's target, its platform, and its address in a capsule."""

def call(
    operation: Literal["infeed", "outfeed", "offload", "reload"],
    feed: str,
    key: str,
    arrays: Sequence[tuple[object, Sequence[int], int]],
    gpu: tuple[int, int] | None,
    timeout_ms: int,
) -> None:
    """Takes each row-major array's dtype, shape and address, and a GPU's ordinal and stream."""

def offloaded(feed: str, key: str | None = None) -> int:
    """How many values are offloaded under `key`, or with `None` under any key."""

def discard_offloaded(feed: str, key: str | None = None) -> int:
    """Frees the values that `offloaded` counts, such as those that a failed program left, and gives their number."""
