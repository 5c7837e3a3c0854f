"""What the tests share."""
import contextlib
import ctypes
import gc
import importlib
import os
import signal
import subprocess
import sys
import threading
import time
import unittest
from pathlib import Path

import bufferry
import numpy as np

# NIXL must touch no other interface, here or in a process that a test starts.
os.environ["UCX_NET_DEVICES"] = "lo"
ON_CUDA = bufferry.default_manager().platform == "cuda"
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi))


def numbers(shape, dtype=np.float32):
    """Small values that every type can hold, in no simple order."""
    return np.random.default_rng(0).integers(0, 7, shape).astype(dtype)


def needs(name):
    """A package that a test is skipped without."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        raise unittest.SkipTest(f"it needs {name}") from None


def needs_nixl():
    """Its folder. Where that is named, a test fails without NIXL instead of being skipped."""
    if not os.environ.get("BUFFERRY_NIXL"):
        raise unittest.SkipTest("it needs BUFFERRY_NIXL")
    return os.environ["BUFFERRY_NIXL"]


def endpoint_for(add_cleanup, manager=None):
    needs_nixl()
    endpoint = bufferry.Endpoint(manager)
    add_cleanup(endpoint.shutdown, 60)
    return endpoint


def environment_with(**variables):
    """For a process that a test starts, which can then import these files."""
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    return {**os.environ, "JAX_PLATFORMS": "cpu", "PYTHONPATH": path, **variables}


def manager_for(like):
    """A new manager of a device that the framework can use: no framework runs on a stand-in driver."""
    has_gpu = {"numpy": lambda: False, "torch": lambda: needs("torch").cuda.is_available(),
               "jax": lambda: needs("jax").default_backend() == "gpu"}[like]()
    return bufferry.Manager(None if has_gpu else "host")


@contextlib.contextmanager
def held(array):
    """Keeps the array from being ready, with a launch that is open on another thread."""
    is_open, may_end = threading.Event(), threading.Event()

    def hold():
        with bufferry.launch(manager=array.manager) as launch:
            launch.update(array)
            is_open.set()
            may_end.wait()

    thread = threading.Thread(target=hold, daemon=True)
    thread.start()
    assert is_open.wait(60)
    try:
        yield
    finally:
        may_end.set()
        thread.join()


class Case(unittest.TestCase):
    def assertSame(self, got, want):
        got, want = np.asarray(got), np.asarray(want)
        self.assertEqual((got.dtype, got.shape), (want.dtype, want.shape))
        np.testing.assert_array_equal(got, want)

    def assertEventually(self, holds):
        deadline = time.monotonic() + 30
        while not holds():
            self.assertLess(time.monotonic(), deadline, "it never happened")
            gc.collect()
            time.sleep(0.001)

    def assertInterrupted(self, call, *arguments, **options):
        """The timer's thread can send the signal only because the call has released Python's lock."""
        self.addCleanup(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
        timer = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))
        timer.start()
        try:
            self.assertRaises(KeyboardInterrupt, call, *arguments, **options)
        finally:
            timer.cancel()

    def output_of(self, program, **environment):
        """What a program prints in a process of its own, which must end well and in silence."""
        environment = environment_with(**environment)
        done = subprocess.run([sys.executable, "-W", "ignore::DeprecationWarning", "-c", program], env=environment,
                              capture_output=True, text=True, timeout=120, check=False)
        self.assertEqual((done.returncode, done.stderr), (0, ""))
        return done.stdout
