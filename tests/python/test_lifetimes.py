"""Deleters and release callbacks need Python's lock, so each program here runs in a process of its own."""
import os
import subprocess
import sys
from pathlib import Path

from support import Case

# Like most extension modules, this binding keeps the lock during its calls, and does nothing at exit.
BINDING = """
import atexit, ctypes, weakref
import numpy as np
import bufferry_ctypes as bufferry

atexit.unregister(bufferry.stop_callbacks)
bufferry.library = ctypes.PyDLL(bufferry.library._name)
manager = bufferry.Manager("host")
"""

LENDER = """
memory, shape = np.ones(8), bufferry.Handle("shape", "shape_parse", b"f64[8]")
address = ctypes.c_uint64(memory.ctypes.data)

def lend(release):
    bufferry.Buffer(manager, "import", manager, shape, ctypes.byref(address), ctypes.c_size_t(1), None, release, None)

Release = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_bool)
"""


class Lifetimes(Case):
    def output_of(self, program):
        done = subprocess.run([sys.executable, "-c", BINDING + program], cwd=Path(__file__).parent,
                              env={**os.environ, "JAX_PLATFORMS": "cpu"},
                              capture_output=True, text=True, timeout=120, check=False)
        self.assertEqual((done.returncode, done.stderr), (0, ""))
        return done.stdout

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
    manager.from_dlpack(array)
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
        for make in "np.ones(8)", "bufferry.jax.numpy.ones(8)":
            with self.subTest(make):
                self.output_of(f"for _ in range(2000): manager.from_dlpack({make})")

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
bufferry.stop_callbacks()
lend(release)
ctypes.CDLL(bufferry.library._name).bufferry_reclaim(manager.device, address, ctypes.c_size_t(1), ctypes.c_int64(-1))
bufferry.stop_callbacks()
""")
        self.assertEqual(output, "")
