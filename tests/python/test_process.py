"""The package as a guest in a process: signals, forks and the exit."""
import os
import tempfile
import threading
from pathlib import Path

import bufferry
import numpy as np
from support import Case, held, numbers

START = """
import ctypes, itertools, os, sys, threading, time
import bufferry, numpy as np
from support import held
"""


class Interrupts(Case):
    def test_every_wait_for_an_array_answers_ctrl_c_and_leaves_no_work(self):
        manager, path = bufferry.Manager(), Path(self.enterContext(tempfile.TemporaryDirectory()), "saved")
        array, out = bufferry.zeros(5 << 20, np.float32, manager=manager), np.ones(5 << 20, np.float32)

        def launch_on(role):
            with bufferry.launch(manager=manager) as launch:
                getattr(launch, role)(array)

        with held(array):
            self.assertInterrupted(array.block_until_ready)
            self.assertInterrupted(bufferry.from_device, array, out=out)
            self.assertInterrupted(array.__setitem__, ..., out)
            self.assertInterrupted(array.__dlpack__)
            self.assertInterrupted(bufferry.save, {"a": array}, path)
            self.assertInterrupted(launch_on, "read")
            self.assertInterrupted(launch_on, "overwrite")
            self.assertEventually(lambda: bufferry.stats(manager)["running"] == 0)
        self.assertFalse(np.asarray(array).any())
        self.assertTrue(out.all())
        self.assertEqual(os.listdir(path.parent), [])

    def test_so_do_the_waits_for_feeds_and_batches(self):
        manager, never = bufferry.Manager(feed_capacity=1), threading.Event()
        self.assertInterrupted(manager.outfeed.pop)
        self.assertInterrupted(manager.infeed.pop)
        manager.infeed.push(numbers(3))
        self.assertInterrupted(manager.infeed.push, numbers(4))
        self.assertSame(*manager.infeed.pop(), numbers(3))

        with bufferry.prefetch(iter(never.wait, True)) as batches:
            self.assertInterrupted(next, batches)
            never.set()


class Cancelling(Case):
    def test_only_the_writes_that_meet_the_slice_stop(self):
        cache, ones = bufferry.zeros((4, 8), np.float32).block_until_ready(), np.ones((2, 8), np.float32)
        with held(cache):
            bufferry.to_device(ones, out=cache[[0, 2]], non_blocking=True)
            bufferry.to_device(bufferry.to_device(ones[0]), out=cache[1], non_blocking=True)
            for step in range(20):
                bufferry.to_device(ones[0] * step, out=cache[3], non_blocking=True)
            bufferry.cancel({"pages": cache[1:3, :1]})
        self.assertEqual(np.asarray(cache)[:, 0].tolist(), [0, 0, 0, 19])

    def test_a_new_array_raises_and_a_finished_one_stays(self):
        source = bufferry.to_device(np.ones(4), non_blocking=True).block_until_ready()
        with held(source):
            copy, blocking = bufferry.to_device(source, non_blocking=True), bufferry.to_device(source)
            bufferry.cancel([copy, blocking, source])
            self.assertRaises(bufferry.CancelledError, copy.block_until_ready)
        self.assertSame(blocking, np.ones(4))
        self.assertRaisesRegex(TypeError, r"at \[0\]: expected a bufferry.Array", bufferry.cancel, [np.ones(4)])


class Forks(Case):
    def test_a_child_gets_errors_for_what_it_inherited_and_a_host_device_of_its_own(self):
        self.output_of(START + """
arrays = bufferry.to_device([np.ones(1 << 20), 1, 2])
result, batches = bufferry.from_device(arrays[0]), bufferry.prefetch(itertools.repeat(arrays))

def churn():
    while True:
        bufferry.from_device(bufferry.to_device([arrays, result]))
        arrays[1][...] = 3

threading.Thread(target=churn, daemon=True).start()
for _ in range(20):
    next(batches)
    if os.fork() == 0:
        for use in arrays[1].is_ready, lambda: bufferry.from_device(arrays), lambda: next(batches):
            try:
                use()
                sys.exit("it should have been refused")
            except bufferry.ForkedError:
                pass
        was_cuda = arrays[0].manager.platform == "cuda"
        del arrays[:], batches
        assert bufferry.to_device(result, like="numpy").all()
        if not was_cuda:
            assert bufferry.from_device(bufferry.to_device(result)).all()
        sys.exit()
    assert os.wait()[1] == 0
""")


class Exits(Case):
    def test_work_may_be_pending(self):
        self.output_of(START + """
array, source = bufferry.zeros(1 << 23, np.float32), np.ones(1 << 23, np.float32)
never = held(array)
never.__enter__()
bufferry.to_device(source, out=array, non_blocking=True)
threading.Thread(target=bufferry.from_device, args=[array], daemon=True).start()
threading.Thread(target=array.manager.outfeed.pop, daemon=True).start()
batches = bufferry.prefetch(itertools.repeat(source))
stuck = bufferry.prefetch(iter(threading.Event().wait, True))
running = [bufferry.to_device(np.ones(1 << 22), non_blocking=True) for _ in range(8)]
lent = np.from_dlpack(bufferry.from_dlpack(source))
ctypes.pythonapi.Py_IncRef(ctypes.py_object(never))  # Its end would wait for a thread that the exit has stopped.
""")

    def test_a_deleter_that_waits_for_the_lock_at_exit_does_not_abort(self):
        for make in "np.ones(8)", "jax.numpy.ones(8)":
            with self.subTest(make):
                self.output_of(START + f"import jax\nfor _ in range(2000): bufferry.from_dlpack({make})")

    def test_importing_it_opens_no_device_and_no_framework(self):
        program = "import bufferry, sys; print([name for name in ('jax', 'torch', 'ml_dtypes') if name in sys.modules])"
        self.assertEqual(self.output_of(program, BUFFERRY_BACKEND="no such backend"), "[]\n")
