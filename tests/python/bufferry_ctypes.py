"""Enough of bufferry's C API, through ctypes, for DLPack exchange and feeds. BUFFERRY_LIBRARY names the library."""
import ctypes
import os
import re
from ctypes import (POINTER, Structure, byref, c_char_p, c_int64, c_size_t, c_ssize_t, c_uint64, c_void_p, py_object,
                    sizeof)

import jax
import ml_dtypes
import numpy as np

library = ctypes.CDLL(os.environ["BUFFERRY_LIBRARY"])
library.bufferry_error_message.restype = c_char_p

MUST_SHARE, MUST_COPY, ON_DEVICE, ON_CPU = 1, 2, 4, 8
CPU = (1, 0)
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


class Leaf(Structure):
    _fields_ = [("struct_size", c_size_t), ("data", c_void_p), ("size", c_size_t),
                ("byte_strides", POINTER(c_ssize_t)), ("origin", c_size_t), ("dynamic_sizes", c_void_p)]


class Literal(Structure):
    _fields_ = [("struct_size", c_size_t), ("shape", c_void_p), ("leaves", POINTER(Leaf)), ("leaf_count", c_size_t)]


def call(name, *arguments):
    function = getattr(library, f"bufferry_{name}")
    function.restype = c_void_p
    if error := function(*arguments):
        message = library.bufferry_error_message(c_void_p(error)).decode()
        library.bufferry_error_free(c_void_p(error))
        raise Error(message)


class Handle:
    """What a function makes through its last argument."""

    def __init__(self, kind, function, *arguments):
        self._as_parameter_, self.free = c_void_p(), getattr(library, f"bufferry_{kind}_free")
        call(function, *arguments, byref(self._as_parameter_))

    def __del__(self):
        self.free(self._as_parameter_)


def nanoseconds(seconds):
    return c_int64(int(seconds * 1e9))


class Manager(Handle):
    def __init__(self, backend=None):
        device = Handle("device", "device_open", backend and backend.encode(), c_size_t(0), None)
        super().__init__("manager", "manager_new", device, None)

    def from_dlpack(self, array, flags=0, legacy=False):
        capsule = array.__dlpack__() if legacy else array.__dlpack__(max_version=(1, 1))
        name = capsule_name(capsule)
        tensor = c_void_p(capsule_pointer(capsule, name))
        rename_capsule(capsule, USED[name])
        return Buffer(self, "dlpack_import" if name == VERSIONED else "dlpack_import_legacy", self, tensor, flags, None)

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
        literal, text = Literal(sizeof(Literal)), ctypes.create_string_buffer(1 << 16)
        call("owned_literal_view", owned, byref(literal))
        call("shape_print", c_void_p(literal.shape), text, c_size_t(len(text)), None)
        shapes = re.findall(r"(\w+)\[([\d,]*)\]", text.value.decode())
        return [np.frombuffer(ctypes.string_at(leaf.data, leaf.size), TYPES[name])
                .reshape([int(size) for size in sizes.split(",") if size])
                for (name, sizes), leaf in zip(shapes, literal.leaves[:literal.leaf_count], strict=True)]

    def close_infeed(self):
        call("infeed_close", self)


class Buffer(Handle):
    """One array. It offers itself to DLPack consumers as host memory, and copies itself there only if it must."""

    def __init__(self, manager, function, *arguments):
        self.manager = manager
        super().__init__("buffer", function, *arguments)

    def address(self):
        address = c_uint64()
        Handle("export", "export", self, None, byref(address), c_size_t(1))
        return address.value

    def __dlpack_device__(self):
        return CPU

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        """The capsule has no destructor, so one that nobody consumes leaks its tensor."""
        is_versioned, tensor = max_version is not None and max_version[0] >= 1, c_void_p()
        flags = ON_CPU | {None: 0, False: MUST_SHARE, True: MUST_COPY}[copy]
        function = "dlpack_export" if is_versioned else "dlpack_export_legacy"
        call(function, self.manager, self, None, flags, None, byref(tensor))
        return new_capsule(tensor, VERSIONED if is_versioned else LEGACY, None)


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
