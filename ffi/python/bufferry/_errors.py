"""The exceptions. They have the names of the C API's codes, or narrow one that does. Each is also the built-in that fits."""


class Error(Exception):
    """What bufferry refused, or what failed."""


class InvalidArgumentError(Error, ValueError):
    """An argument makes no sense."""


class BadTicketError(InvalidArgumentError):
    """The bytes are not a whole ticket, or it is for another machine and the endpoint has no interface."""


class UnsupportedError(Error, BufferError):
    """The request is sound, but cannot be done for this array or device, or with a peer of that version."""


class UnavailableError(Error, RuntimeError):
    """The device cannot be opened, or NIXL is missing."""


class OutOfMemoryError(Error, MemoryError):
    """A pool is full, or an endpoint holds back too much for silent peers."""


class InvalidStateError(Error, RuntimeError):
    """The array, launch or stream cannot be used in this way now."""


class TimedOutError(Error, TimeoutError):
    """A wait passed its timeout. The work goes on."""


class DeadlineError(TimedOutError):
    """A pull passed its timeout. Unlike after a wait's, the work has failed for good."""


class ClosedError(Error, EOFError):
    """The feed has been closed, or the endpoint shut down."""


class CancelledError(Error, RuntimeError):
    """The transfer that was to write the array was cancelled or interrupted."""


class ProducerFailedError(Error, RuntimeError):
    """The launch that was to write the array raised an exception, or the offered array has failed."""


class DeviceFailedError(Error, RuntimeError):
    """The driver refused a call. The device still works."""


class DeviceLostError(Error, RuntimeError):
    """The device does not work any more. Restart the process."""


class ForkedError(Error, RuntimeError):
    """The array or the manager belongs to the process that this one was forked from."""


class NotFoundError(Error, FileNotFoundError):
    """A file, a tensor or the name of a feed is missing."""


class IOFailedError(Error, OSError):
    """The system refused to read or write a file, or to open an endpoint."""


class BadFileError(Error, ValueError):
    """A checkpoint is cut off or corrupt."""


class ExpiredError(Error, RuntimeError):
    """The offer has expired, was withdrawn, has had all its pulls, or was never made."""


class PeerFailedError(Error, ConnectionError):
    """The sender cannot be reached, has gone, or broke the protocol."""


class InternalError(Error, RuntimeError):
    """A bug in bufferry."""
