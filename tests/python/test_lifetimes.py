"""The C library under a binding of one's own. Its deleters and callbacks need Python's lock."""
from support import Case

# Like most extension modules, this binding keeps the lock during its calls, and does nothing at exit.
BINDING = """
import ctypes, weakref
from ctypes import byref, c_char_p, c_int64, c_size_t, c_void_p, py_object, pythonapi
import bufferry, numpy as np

library, unlocked = ctypes.PyDLL(bufferry.library_path()), ctypes.CDLL(bufferry.library_path())
capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", pythonapi))
USED = b"used_dltensor"

def make(name, *arguments):
    function, made = getattr(library, f"bufferry_{name}"), c_void_p()
    function.restype = c_void_p
    assert function(*arguments, byref(made)) is None
    return made

device = make("device_open", b"host", c_size_t(0), None)
manager = make("manager_new", device, None)

def import_and_free(array):
    capsule = array.__dlpack__()
    tensor = c_void_p(capsule_pointer(capsule, b"dltensor"))
    pythonapi.PyCapsule_SetName(py_object(capsule), USED)
    library.bufferry_buffer_free(make("dlpack_import_legacy", manager, tensor, 0, None))
"""

LENDER = """
memory, shape = np.ones(8), make("shape_parse", b"f64[8]")
address = ctypes.c_uint64(memory.ctypes.data)

def lend(release):
    library.bufferry_buffer_free(make("import", manager, shape, byref(address), c_size_t(1), None, release, None))

def stop_callbacks():
    assert unlocked.bufferry_stop_callbacks(c_int64(10**10)) == 0

Release = ctypes.CFUNCTYPE(None, c_void_p, ctypes.c_bool)
"""


class Lifetimes(Case):
    def output_of(self, program):
        return super().output_of(BINDING + program)

    def test_a_loop_that_keeps_the_lock_deletes_its_own_arrays(self):
        left = self.output_of("""
import sys, time
sys.setswitchinterval(1000)  # No other thread gets the lock.
arrays = []

def pause():
    end = time.monotonic() + 0.001
    while time.monotonic() < end:
        pass

def step():
    array = np.ones(8)
    import_and_free(array)
    arrays[:] = [old for old in arrays if old() is not None] + [weakref.ref(array)]

for _ in range(1000):
    step()
for _ in range(5000):  # On a busy machine the callback thread may be late.
    if len(arrays) > 5:
        pause()
        step()
print(len(arrays))
""")
        self.assertLessEqual(int(left), 5)

    def test_a_deleter_that_waits_for_the_lock_at_exit_does_not_abort(self):
        for make in "np.ones(8)", "jax.numpy.ones(8)":
            with self.subTest(make):
                self.output_of(f"import jax\nfor _ in range(2000): import_and_free({make})")

    def test_nor_does_a_release_callback(self):
        self.output_of(LENDER + """
import threading
started = threading.Event()

@Release
def release(*_):
    started.set()
    while True:
        pass

lend(release)
started.wait()
""")

    def test_no_callback_starts_once_they_are_stopped(self):
        output = self.output_of(LENDER + """
release = Release(lambda *_: print("released"))
stop_callbacks()
lend(release)
unlocked.bufferry_reclaim(device, address, c_size_t(1), c_int64(-1))
stop_callbacks()
""")
        self.assertEqual(output, "")
