"""The exceptions. They have the names of the C API's codes, and each is also the built-in one that fits."""


class Error(Exception):
    """What bufferry refused, or what failed."""


class InvalidArgumentError(Error, ValueError):
    """An argument makes no sense."""


class UnsupportedError(Error, BufferError):
    """The request is sound, but cannot be done for this array or device."""


class UnavailableError(Error, RuntimeError):
    """The device cannot be opened."""


class OutOfMemoryError(Error, MemoryError):
    """A pool is full."""


class InvalidStateError(Error, RuntimeError):
    """The array, launch or stream cannot be used in this way now."""


class TimedOutError(Error, TimeoutError):
    """A wait passed its timeout. The work goes on."""


class ClosedError(Error, EOFError):
    """The feed has been closed."""


class CancelledError(Error, RuntimeError):
    """The transfer that was to write the array was interrupted."""


class ProducerFailedError(Error, RuntimeError):
    """The launch that was to write the array raised an exception."""


class DeviceFailedError(Error, RuntimeError):
    """The driver refused a call. The device still works."""


class DeviceLostError(Error, RuntimeError):
    """The device does not work any more. Restart the process."""


class ForkedError(Error, RuntimeError):
    """The array or the manager belongs to the process that this one was forked from."""


class NotFoundError(Error, FileNotFoundError):
    """A file, a tensor or the name of a feed is missing."""


class IOFailedError(Error, OSError):
    """The system refused to read or write a file."""


class BadFileError(Error, ValueError):
    """A checkpoint is cut off or corrupt."""


class InternalError(Error, RuntimeError):
    """A bug in bufferry."""
