"""Enough of bufferry's C API, through ctypes, for DLPack exchange and feeds. BUFFERRY_LIBRARY names the library."""
import atexit
import ctypes
import os
import re
from ctypes import (
    POINTER,
    Structure,
    byref,
    c_char_p,
    c_int64,
    c_size_t,
    c_ssize_t,
    c_uint64,
    c_void_p,
    py_object,
    sizeof,
)

import jax
import ml_dtypes
import numpy as np

library = ctypes.CDLL(os.environ["BUFFERRY_LIBRARY"])

MUST_SHARE, MUST_COPY, ON_DEVICE, ON_CPU, WRITABLE, READ_ONLY = 1, 2, 4, 8, 16, 32
UNSUPPORTED = 2
# DLPack's devices, and the array API's special streams.
CUDA, CUDA_MANAGED = 2, 13
CPU, CUDA_HOST = (1, 0), (3, 0)
NO_SYNCHRONIZATION, PER_THREAD_STREAM = -1, 2
FAMILIES = [("s", "i", (1, 2, 4, 8)), ("u", "u", (1, 2, 4, 8)), ("f", "f", (2, 4, 8)), ("c", "c", (8, 16))]
TYPES = {"pred": np.dtype(bool), "bf16": np.dtype(ml_dtypes.bfloat16)} | {
    f"{xla}{8 * size}": np.dtype(f"{kind}{size}") for xla, kind, sizes in FAMILIES for size in sizes}

new_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
capsule_name = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
rename_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, py_object, c_char_p)(("PyCapsule_SetName", ctypes.pythonapi))
# A capsule keeps only a pointer to its name.
LEGACY, VERSIONED = b"dltensor", b"dltensor_versioned"
USED = {LEGACY: b"used_dltensor", VERSIONED: b"used_dltensor_versioned"}


class Error(Exception):
    """What the library refused, or what failed."""


class Unsupported(Error, BufferError):
    """What cannot be expressed. The array API asks for a BufferError."""


class DeviceInfo(Structure):
    _fields_ = [("struct_size", c_size_t), ("platform", c_char_p), ("name", c_char_p), ("ordinal", c_size_t),
                ("memory_bytes", c_size_t), ("alignment", c_size_t), ("host_addressable", c_size_t)]


class Leaf(Structure):
    _fields_ = [("struct_size", c_size_t), ("data", c_void_p), ("size", c_size_t),
                ("byte_strides", POINTER(c_ssize_t)), ("origin", c_size_t), ("dynamic_sizes", c_void_p)]


class Literal(Structure):
    _fields_ = [("struct_size", c_size_t), ("shape", c_void_p), ("leaves", POINTER(Leaf)), ("leaf_count", c_size_t)]


def call(name, *arguments):
    function = getattr(library, f"bufferry_{name}")
    function.restype = c_void_p
    if error := function(*arguments):
        library.bufferry_error_message.restype = c_char_p
        message = library.bufferry_error_message(c_void_p(error)).decode()
        code = library.bufferry_error_code(c_void_p(error))
        library.bufferry_error_free(c_void_p(error))
        raise (Unsupported if code == UNSUPPORTED else Error)(message)


class Handle:
    """What a function makes through its last argument."""

    def __init__(self, kind, function, *arguments):
        self._as_parameter_, self.free = c_void_p(), getattr(library, f"bufferry_{kind}_free")
        call(function, *arguments, byref(self._as_parameter_))

    def __del__(self):
        self.free(self._as_parameter_)


def nanoseconds(seconds):
    return c_int64(int(seconds * 1e9))


def text_of(shape):
    text = ctypes.create_string_buffer(1 << 16)
    call("shape_print", shape, text, c_size_t(len(text)), None)
    return text.value.decode()


@atexit.register
def stop_callbacks():
    """A callback made by ctypes would crash if it ran after the interpreter had gone."""
    call("stop_callbacks", nanoseconds(10))


class Manager(Handle):
    def __init__(self, backend=None):
        self.device = Handle("device", "device_open", backend and backend.encode(), c_size_t(0), None)
        super().__init__("manager", "manager_new", self.device, None)
        info = DeviceInfo(sizeof(DeviceInfo))
        call("device_info", self.device, byref(info))
        self.dl_device = (CUDA, info.ordinal) if info.platform == b"cuda" else CPU

    def new_stream(self):
        """A stream, and its number. Each exchange has its own, so that none waits for another's producer."""
        stream, number = Handle("stream", "stream_new", self.device, 0), c_uint64()
        call("stream_raw", stream, byref(number))
        return stream, number.value

    def from_dlpack(self, array, flags=0, legacy=False):
        stream, options = None, {} if legacy else {"max_version": (1, 1)}
        if self.dl_device != CPU and array.__dlpack_device__()[0] in (CUDA, CUDA_MANAGED):
            stream, options["stream"] = self.new_stream()
        capsule = array.__dlpack__(**options)
        name = capsule_name(capsule)
        tensor = c_void_p(capsule_pointer(capsule, name))
        rename_capsule(capsule, USED[name])
        function = "dlpack_import" if name == VERSIONED else "dlpack_import_legacy"
        return Buffer(self, function, self, tensor, flags, stream)

    def attach(self, name):
        call("feeds_attach", name.encode(), self)

    def push(self, *arrays, timeout=60):
        """Gives the infeed a tuple of these arrays."""
        arrays = [np.asarray(array, order="C") for array in arrays]
        names = {dtype: name for name, dtype in TYPES.items()}
        text = ",".join(f"{names[array.dtype]}{list(array.shape)}" for array in arrays)
        shape = Handle("shape", "shape_parse", f"({text})".encode())
        leaves = (Leaf * len(arrays))(*(Leaf(sizeof(Leaf), array.ctypes.data, array.nbytes) for array in arrays))
        literal = Literal(sizeof(Literal), shape._as_parameter_, leaves, len(arrays))
        call("infeed_push", self, byref(literal), None, None, nanoseconds(timeout))

    def pop(self, timeout=60):
        """The arrays of the outfeed's oldest value, which must be row-major."""
        owned = Handle("owned_literal", "outfeed_pop", self, nanoseconds(timeout))
        literal = Literal(sizeof(Literal))
        call("owned_literal_view", owned, byref(literal))
        shapes = re.findall(r"(\w+)\[([\d,]*)\]", text_of(c_void_p(literal.shape)))
        # A later library's leaves may be longer than ours.
        first = ctypes.cast(literal.leaves, c_void_p).value
        leaves = [Leaf.from_address(first + at * literal.leaves[0].struct_size) for at in range(literal.leaf_count)]
        return [np.frombuffer(ctypes.string_at(leaf.data, leaf.size), TYPES[name])
                .reshape([int(size) for size in sizes.split(",") if size])
                for (name, sizes), leaf in zip(shapes, leaves, strict=True)]

    def close_infeed(self):
        call("infeed_close", self)


class Buffer(Handle):
    """One array."""

    def __init__(self, manager, function, *arguments):
        self.manager = manager
        super().__init__("buffer", function, *arguments)

    def address(self):
        address = c_uint64()
        Handle("export", "export", self, None, byref(address), c_size_t(1))
        return address.value

    def wait(self):
        call("event_wait", Handle("event", "buffer_event", self, None), c_int64(-1))

    def __dlpack_device__(self):
        shape = text_of(Handle("shape", "buffer_shape", self, None))
        if self.manager.dl_device == CPU or "S(6)" in shape:
            return CPU
        return CUDA_HOST if "S(5)" in shape else self.manager.dl_device

    def __dlpack__(self, **options):
        return self.export(0, **options)

    def export(self, flags, *, stream=None, max_version=None, dl_device=None, copy=None):
        manager, here = self.manager, self.__dlpack_device__()
        places, place = {manager.dl_device: ON_DEVICE, CPU: ON_CPU, here: 0}, tuple(dl_device or here)
        if place not in places:
            raise Unsupported(f"an array on DLPack device {here} cannot go to {place}")
        if stream is not None and (place == CPU or stream == 0 or stream < NO_SYNCHRONIZATION):
            raise ValueError(f"{stream} is not a stream of DLPack device {place}")
        if stream == NO_SYNCHRONIZATION:
            # A stream that nobody uses does the waiting.
            _unused, stream = manager.new_stream()
        # With no stream the export blocks, and its deleter follows the legacy stream and so every per-thread one.
        is_named = stream not in (None, PER_THREAD_STREAM)
        consumer = Handle("stream", "stream_adopt", manager.device, c_uint64(stream)) if is_named else None

        is_versioned, tensor = max_version is not None and max_version[0] >= 1, c_void_p()
        flags |= places[place] | {None: 0, False: MUST_SHARE, True: MUST_COPY}[copy]
        function = "dlpack_export" if is_versioned else "dlpack_export_legacy"
        call(function, manager, self, None, flags, consumer, byref(tensor))
        return new_capsule(tensor, VERSIONED if is_versioned else LEGACY, library.bufferry_dlpack_delete_capsule)


class ReadOnly:
    """A buffer for a consumer that never writes. One that asks for a legacy tensor, as JAX does, then gets no copy."""

    def __init__(self, buffer):
        self.buffer = buffer

    def __dlpack_device__(self):
        return self.buffer.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.buffer.export(READ_ONLY, **options)


for handler in ("BufferryInfeed", "BufferryOutfeed"):
    jax.ffi.register_ffi_target(handler, jax.ffi.pycapsule(getattr(library, handler)), platform="cpu")


def infeed(token, feed, *shapes, **attributes):
    """In a jitted program: a new token, and an array for each of `shapes`. The first token is any int32 scalar."""
    results = [*shapes, jax.ShapeDtypeStruct((), np.int32)]
    take = jax.ffi.ffi_call("BufferryInfeed", results, has_side_effect=True, input_output_aliases={0: len(shapes)})
    *arrays, token = take(token, feed=feed, **attributes)
    return token, arrays


def outfeed(token, feed, *arrays, **attributes):
    """In a jitted program: a new token."""
    result = jax.ShapeDtypeStruct((), np.int32)
    give = jax.ffi.ffi_call("BufferryOutfeed", result, has_side_effect=True, input_output_aliases={len(arrays): 0})
    return give(*arrays, token, feed=feed, **attributes)
