import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import TracebackType
from typing import Any, Literal, SupportsIndex, TypeAlias, TypeVar, final, overload

import numpy as np
from numpy.typing import NDArray

__version__: str

_Tree = TypeVar("_Tree")
_Like: TypeAlias = Literal["torch", "jax", "numpy"]
_Sizes: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
_Path: TypeAlias = str | os.PathLike[str]
# A dtype of NumPy, JAX or PyTorch, or its name.
_DType: TypeAlias = Any

@final
class Manager:
    """Moves arrays to and from one device, whose memory pools it has. Any thread may use it."""

    def __new__(
        cls,
        platform: Literal["host", "cuda"] | None = None,
        ordinal: int | None = None,
        *,
        memory_limit: int | None = None,
        pinned_limit: int | None = None,
        cache_limit: int | None = None,
        staging_bytes: int | None = None,
        threads: int | None = None,
        feed_capacity: int | None = None,
        trace: _Path | None = None,
    ) -> Manager: ...
    @property
    def platform(self) -> Literal["host", "cuda"]: ...
    @property
    def ordinal(self) -> int: ...
    @property
    def infeed(self) -> Infeed: ...
    @property
    def outfeed(self) -> Outfeed: ...
    def attach(self, name: str) -> None:
        """Makes `name` stand for this manager in compiled programs, and keeps it until `detach`."""

@final
class Array:
    """An array on a device, or a part of one. Whatever uses it waits for its data."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def ndim(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def nbytes(self) -> int:
        """The bytes that it would take in NumPy."""
    @property
    def manager(self) -> Manager: ...
    @property
    def address(self) -> int:
        """Where it starts. This is for telling memory apart: a kernel gets its addresses from a `launch`."""
    def is_ready(self) -> bool:
        """Whether the data is there. It raises the error of a write that has failed."""
    def block_until_ready(self, timeout: float | None = None) -> Array: ...
    def reshape(self, *shape: _Sizes) -> Array:
        """The same memory with other dimensions. The array must have no gaps."""
    def view(self, dtype: _DType) -> Array:
        """The same bytes as another type. The last dimension changes to fit."""
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Array]: ...
    def __getitem__(self, key: Any, /) -> Array:
        """A view of the same memory, also for a list of indices."""
    def __setitem__(self, key: Any, value: Any, /) -> None: ...
    def __array__(self, dtype: _DType = None, copy: bool | None = None) -> NDArray[Any]: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...

@final
class Infeed:
    """A bounded queue of values from the host to compiled programs."""

    def push(self, tree: Any, timeout: float | None = None) -> None:
        """Waits for room, and uploads the tree's host arrays as one value."""
    def pop(self, timeout: float | None = None) -> list[Array]: ...
    def close(self) -> None: ...

@final
class Outfeed:
    """A bounded queue of values from compiled programs to the host."""

    def push(self, tree: Any, timeout: float | None = None) -> None: ...
    def pop(self, timeout: float | None = None) -> list[NDArray[Any]]:
        """Waits for the oldest value, and gives its arrays in order."""
    def close(self) -> None: ...

@final
class Launch:
    """The bracket around a kernel. If its block raises, whatever it was to write fails."""

    @property
    def stream(self) -> int | None:
        """The `CUstream` on which the kernel must go. `None` on the host."""
    def read(self, array: Array) -> Operand: ...
    def update(self, array: Array) -> Operand:
        """An array that the kernel reads and writes where it lies."""
    def overwrite(self, array: Array) -> Operand:
        """An array of which the kernel writes every element."""
    def output(self, shape: _Sizes, dtype: _DType) -> Operand:
        """A new array, of which the kernel writes every element."""
    def replay_upload(self, upload: BoundUpload) -> None:
        """Says that the work includes this upload, in a graph or enqueued directly. To use its array too, name that first."""
    def replay_download(self, download: BoundDownload) -> None:
        """The same for a download."""
    def __enter__(self) -> Launch: ...
    def __exit__(
        self, kind: type[BaseException] | None, exception: BaseException | None, traceback: TracebackType | None, /
    ) -> None: ...

@final
class Operand:
    """An argument for a Triton kernel, for `cupy.asarray`, or on the host for `numpy.asarray`."""

    @property
    def array(self) -> Array: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes."""
    def data_ptr(self) -> int: ...
    @property
    def __array_interface__(self) -> dict[str, Any]: ...
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...

@final
class BoundUpload:
    """An upload from pinned memory of its own to one array, which a CUDA graph can capture."""

    @property
    def array(self) -> Array: ...
    def enqueue(self, stream: Any = None) -> None:
        """Puts its copies on a stream, and nothing else. They may run only in a launch that names it.

        On the host it makes them at once.
        """
    def fill(self, value: Any) -> None:
        """Sets what later replays upload, once the earlier ones are done."""

@final
class BoundDownload:
    """A download from one array to pinned memory of its own, which a CUDA graph can capture."""

    @property
    def array(self) -> Array: ...
    def enqueue(self, stream: Any = None) -> None:
        """Puts its copies on a stream, and nothing else. They may run only in a launch that names it.

        On the host it makes them at once.
        """
    def read(self) -> NDArray[Any]:
        """Waits for the latest replay, and gives a copy of its value."""

@final
class Endpoint:
    """Offers one manager's arrays to other processes, and pulls theirs. It needs NIXL, and trusts whoever reaches it."""

    def __new__(
        cls,
        manager: Manager | None = None,
        *,
        interface: str | None = None,
        nixl: _Path | None = None,
        staging_bytes: int | None = None,
        held_back_limit: int | None = None,
        stage_device_memory: bool = False,
    ) -> Endpoint:
        """It listens on this machine only, unless `interface` names a network interface."""
    @property
    def manager(self) -> Manager: ...
    @property
    def address(self) -> tuple[str, int]: ...
    def offer(self, tree: Any, *, pulls: int | None = 1, lifetime: float = 60.0) -> Offer:
        """Lets that many pulls, or with `None` any number, read a tree of arrays within `lifetime` seconds.

        The data need not exist yet. `Array`s cannot be written until the offer has ended, and other arrays are copied.
        """
    def pull(
        self, ticket: Ticket, *, timeout: float | None = 60.0, like: _Like | None = None, non_blocking: bool = False
    ) -> Any:
        """Waits for the offered tree, or with `non_blocking` gives `Array`s that each become ready as they land."""
    def pull_into(self, ticket: Ticket, out: _Tree, *, timeout: float | None = 60.0, non_blocking: bool = False) -> _Tree:
        """Overwrites a tree of `Array`s, slices or another library's arrays, which have the offered shapes and types."""
    def stats(self) -> dict[str, int]:
        """Its standing offers and pulls, what it has moved, and the memory that it holds."""
    def shutdown(self, timeout: float | None = None) -> None:
        """Fails its offers and pulls, stops listening, and waits for NIXL's last reads. It may be called again."""
    def __enter__(self) -> Endpoint: ...
    def __exit__(
        self, kind: type[BaseException] | None, exception: BaseException | None, traceback: TracebackType | None, /
    ) -> None:
        """Shuts it down, but waits at most two seconds for a stalled read."""

@final
class Offer:
    """Arrays that others may pull. Dropping it leaves the offer standing."""

    @property
    def ticket(self) -> Ticket: ...
    def withdraw(self) -> None:
        """Refuses new pulls. Those under way go on, and writes to its `Array`s follow them."""
    def wait(self, timeout: float | None = None) -> None:
        """Waits until nobody reads its arrays any more. It raises `ExpiredError` if its lifetime ended it."""
    def has_ended(self) -> bool:
        """Whether `wait` would return at once. It raises what that would."""

@final
class Ticket:
    """Whoever has it may pull its offer. Carry it as `bytes(ticket)`, or pickled."""

    @classmethod
    def from_bytes(cls, data: bytes | bytearray | memoryview, /) -> Ticket:
        """Reads a ticket of Python, Rust or C. It runs no code, whoever made the bytes."""
    def __bytes__(self) -> bytes: ...
    def plain(self) -> Ticket:
        """The same ticket without Python's containers, whose bytes Rust and C can read. A tree is a tuple of its arrays."""
    @property
    def shape(self) -> Any:
        """The offered tree, with each array's shape in its place."""
    @property
    def dtype(self) -> Any:
        """The offered tree, with each array's dtype in its place."""
    @property
    def address(self) -> tuple[str, int]:
        """That of the sender's endpoint."""
    def __eq__(self, other: object, /) -> bool: ...
    def __hash__(self) -> int: ...

def bind_upload(array: Array) -> BoundUpload: ...
def bind_download(array: Array) -> BoundDownload: ...
def to_device(
    tree: Any,
    *,
    like: _Like | None = None,
    cast: _DType = None,
    out: Any = None,
    non_blocking: bool = False,
    manager: Manager | None = None,
) -> Any:
    """Copies nested dicts, lists and tuples of arrays to the device, and gives the same tree of `Array`s.

    The sources may be changed once it returns, or with `non_blocking` once the results are ready.
    """

@overload
def from_device(tree: Array, *, out: NDArray[Any] | None = None) -> NDArray[Any]:
    """Waits for a tree of `Array`s, and gives the same tree of NumPy arrays."""

@overload
def from_device(tree: object, *, out: Any = None) -> Any: ...
def from_dlpack(array: Any, /, *, copy: bool | None = None, manager: Manager | None = None) -> Array:
    """An `Array` over another library's memory, on the device where that is."""

def zeros(shape: _Sizes, dtype: _DType, *, manager: Manager | None = None) -> Array: ...
def pinned_array(shape: _Sizes, dtype: _DType, *, manager: Manager | None = None) -> NDArray[Any]:
    """A NumPy array of zeros in pinned memory, which the device can read and write with no staging."""

def block_until_ready(tree: _Tree, timeout: float | None = None) -> _Tree: ...
def cancel(tree: Any) -> None:
    """Stops the transfers of `non_blocking` calls that write any of these `Array`s or slices, and returns at once.

    Unless it is too late, each array of such a transfer keeps its old values or raises `CancelledError` when it is read.
    """

def load(
    path: _Path,
    *,
    names: Iterable[str] | None = None,
    regions: Mapping[str, Any] | None = None,
    like: _Like | None = None,
    cast: _DType = None,
    non_blocking: bool = False,
    manager: Manager | None = None,
) -> dict[str, Any]:
    """Reads a safetensors file, an index of shards or a folder with either onto the device.

    `regions` has a subscript, such as `numpy.s_[:64]`, for each tensor of which only that part is to be read.
    """

def save(tree: Any, path: _Path, *, metadata: Mapping[str, str] | None = None, shard_bytes: int | None = None) -> None:
    """Writes a dict of any arrays as a safetensors file, or with `shard_bytes` as a folder. It replaces the path whole."""

def launch(stream: Any = None, *, manager: Manager | None = None) -> Launch:
    """A context manager that orders a kernel with the arrays' other work. By default on the current stream."""

def stats(manager: Manager | None = None) -> dict[str, Any]:
    """What the manager has moved, and what its pools hold."""

def trim(manager: Manager | None = None) -> int:
    """Gives idle memory back to the system, and says how many bytes."""

def default_manager() -> Manager: ...
def set_default_manager(manager: Manager) -> None: ...
def detach(name: str) -> None:
    """Undoes `Manager.attach`."""

def hand_over(tree: Any, like: str | None) -> Any: ...
def manager_for(like: str | None, manager: Manager | None) -> Manager: ...
def stop_callbacks() -> None: ...
