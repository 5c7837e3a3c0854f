"""What the tests share."""
import gc
import time
import unittest

import numpy as np


def numbers(shape, dtype=np.float32):
    """Small values that every type can hold, in no simple order."""
    return np.random.default_rng(0).integers(0, 7, shape).astype(dtype)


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
