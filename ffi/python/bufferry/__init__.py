"""Moves trees of arrays between the host and a device, for JAX, PyTorch and your own kernels."""

import atexit as _atexit
from pathlib import Path as _Path

from . import _native
from ._errors import (
    BadFileError,
    BadTicketError,
    CancelledError,
    ClosedError,
    DeadlineError,
    DeviceFailedError,
    DeviceLostError,
    Error,
    ExpiredError,
    ForkedError,
    InternalError,
    InvalidArgumentError,
    InvalidStateError,
    IOFailedError,
    NotFoundError,
    OutOfMemoryError,
    PeerFailedError,
    ProducerFailedError,
    TimedOutError,
    UnavailableError,
    UnsupportedError,
)
from ._native import (
    Array,
    BoundDownload,
    BoundUpload,
    Endpoint,
    Infeed,
    Launch,
    Manager,
    Offer,
    Operand,
    Outfeed,
    Ticket,
    __version__,
    bind_download,
    bind_upload,
    block_until_ready,
    cancel,
    default_manager,
    detach,
    from_device,
    from_dlpack,
    launch,
    load,
    pinned_array,
    save,
    set_default_manager,
    stats,
    to_device,
    trim,
    zeros,
)
from ._prefetch import Prefetcher, prefetch

__all__ = [
    "Array",
    "BadFileError",
    "BadTicketError",
    "BoundDownload",
    "BoundUpload",
    "CancelledError",
    "ClosedError",
    "DeadlineError",
    "DeviceFailedError",
    "DeviceLostError",
    "Endpoint",
    "Error",
    "ExpiredError",
    "ForkedError",
    "IOFailedError",
    "Infeed",
    "InternalError",
    "InvalidArgumentError",
    "InvalidStateError",
    "Launch",
    "Manager",
    "NotFoundError",
    "Offer",
    "Operand",
    "OutOfMemoryError",
    "Outfeed",
    "PeerFailedError",
    "Prefetcher",
    "ProducerFailedError",
    "Ticket",
    "TimedOutError",
    "UnavailableError",
    "UnsupportedError",
    "__version__",
    "bind_download",
    "bind_upload",
    "block_until_ready",
    "cancel",
    "default_manager",
    "detach",
    "from_device",
    "from_dlpack",
    "include_path",
    "launch",
    "library_path",
    "load",
    "pinned_array",
    "prefetch",
    "save",
    "set_default_manager",
    "stats",
    "to_device",
    "trim",
    "zeros",
]


def library_path() -> str:
    """The C library, which is also the PJRT plugin. It shares no device or pool with this module."""
    return str(_Path(__file__).parent / "lib" / "libbufferry_ffi.so")


def include_path() -> str:
    """The folder that has `bufferry.h`."""
    return str(_Path(__file__).parent / "include")


_atexit.register(_native.stop_callbacks)
