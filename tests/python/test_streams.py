"""CUDA's stream rules and graphs, with the driver's own calls in the place of a framework's.

A copy stands in for a kernel, so these run on the stand-in drivers too.
"""
import ctypes
import threading
import time
import unittest
import unittest.mock
from ctypes import byref, c_size_t, c_uint64, c_void_p

import bufferry
import numpy as np
from support import ON_CUDA, Case, capsule_pointer, numbers

NOT_READY, NOT_SUPPORTED = 600, 801
SIZE = 4096
libc = ctypes.CDLL(None)


def cuda(name, *arguments):
    assert (code := getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments)) == 0, f"{name} gave {code}"


def made_by(name, *arguments):
    cuda(name, byref(handle := c_void_p()), *arguments)
    return handle


def setUpModule():
    if not ON_CUDA:
        raise unittest.SkipTest("it needs CUDA")
    cuda("cuCtxSetCurrent", made_by("cuDevicePrimaryCtxRetain", bufferry.default_manager().ordinal))


class Stream:
    def __init__(self, test, handle=None):
        self.test, self.handle = test, c_void_p(handle) if handle else made_by("cuStreamCreate", 1)

    def __cuda_stream__(self):
        return 0, self.handle.value

    def hold(self):
        """Blocks the stream until the result is called. A host function in Python would need its lock."""
        semaphore = ctypes.create_string_buffer(64)
        libc.sem_init(semaphore, 0, 0)
        cuda("cuLaunchHostFunc", self.handle, libc.sem_wait, semaphore)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(semaphore))
        self.test.addCleanup(libc.sem_post, semaphore)
        return lambda: libc.sem_post(semaphore)

    def copy(self, to, source, size=SIZE):
        cuda("cuMemcpyDtoDAsync_v2", c_uint64(to), c_uint64(source), c_size_t(size), self.handle)

    def record(self):
        cuda("cuEventRecord", event := made_by("cuEventCreate", 2), self.handle)
        return event

    def is_idle(self):
        event = self.record()
        time.sleep(0.05)
        return ctypes.CDLL("libcuda.so.1").cuEventQuery(event) != NOT_READY

    def wait(self):
        cuda("cuStreamSynchronize", self.handle)


def data_of(capsule):
    """The first field of a legacy tensor."""
    return c_uint64.from_address(capsule_pointer(capsule, b"dltensor")).value


class Streams(Case):
    def setUp(self):
        self.manager, self.values = bufferry.Manager(), numbers(SIZE, np.uint8)
        # The first use of the kernel, and of each pool, may wait for the whole device.
        self.source = bufferry.to_device(self.values, manager=self.manager)
        self.assertSame(self.source, self.values)

    def zeros(self):
        return bufferry.zeros(SIZE, np.uint8, manager=self.manager).block_until_ready()

    def in_use(self):
        memory = bufferry.stats(self.manager)["memory"]
        return memory["in_use"] + memory["busy"]

    def late_copy(self):
        """An array that gets the values only once the second result is called."""
        producer, array = Stream(self), self.zeros()
        release = producer.hold()
        with bufferry.launch(producer, manager=self.manager) as launch:
            producer.copy(launch.overwrite(array).data_ptr(), launch.read(self.source).data_ptr())
        return array, release

    def test_an_export_holds_back_the_consumers_stream_and_not_the_host(self):
        for name, handle, number in ("own", None, None), ("legacy", 1, 1), ("default", 1, None), ("per thread", 1, 2):
            with self.subTest(name):
                consumer, result, (array, release) = Stream(self, handle), self.zeros(), self.late_copy()
                capsule = array.__dlpack__(stream=number if handle else consumer.handle.value)
                self.assertEqual(data_of(capsule), array.address)
                consumer.copy(result.address, data_of(capsule))
                self.assertFalse(array.is_ready() or consumer.is_idle())
                release()
                consumer.wait()
                self.assertSame(result, self.values)

    def test_minus_one_waits_for_nothing_and_zero_is_no_stream(self):
        array, _ = self.late_copy()
        self.assertEqual(array.__dlpack_device__(), (2, self.manager.ordinal))
        self.assertEqual(data_of(array.__dlpack__(stream=-1)), array.address)
        self.assertTrue(Stream(self, 1).is_idle())
        for number in 0, -2:
            self.assertRaisesRegex(ValueError, "not a stream", array.__dlpack__, stream=number)
        self.assertRaisesRegex(BufferError, "without a copy", np.from_dlpack, self.source, device="cpu", copy=False)

    def check_memory_outlasts(self, worker, lend):
        result = self.zeros()
        bufferry.trim(self.manager)
        before = self.in_use()
        capsule = lend(bufferry.to_device(self.values, manager=self.manager).block_until_ready())
        release = worker.hold()
        worker.copy(result.address, data_of(capsule))
        address = data_of(capsule)
        del capsule
        time.sleep(0.05)
        self.assertEqual(self.in_use(), before + SIZE)
        self.assertNotEqual(bufferry.to_device(self.values + 1, manager=self.manager).address, address)
        release()
        worker.wait()
        self.assertSame(result, self.values)
        # A pool looks at its busy memory only when it is asked for some, or trimmed.
        self.assertEventually(lambda: (bufferry.trim(self.manager), self.in_use())[1] == before)

    def test_a_deleted_tensors_memory_outlasts_the_consumers_queued_work(self):
        own = Stream(self)
        self.check_memory_outlasts(own, lambda array: array.__dlpack__(stream=own.handle.value))
        self.check_memory_outlasts(Stream(self, 1), lambda array: array.__dlpack__(stream=1))

    def test_with_like_it_outlasts_work_on_a_stream_that_was_never_named(self):
        class Torch:
            """It asks as PyTorch does on its default stream."""
            from_dlpack = staticmethod(lambda array: array.__dlpack__(stream=1))

        def lend(_):
            with unittest.mock.patch.dict("sys.modules", torch=Torch):
                capsule = bufferry.to_device(self.values, like="torch", manager=self.manager)
            Stream(self, 1).wait()
            return capsule

        self.check_memory_outlasts(Stream(self), lend)

    def test_an_import_names_a_stream_and_follows_the_producer(self):
        (array, release), named = self.late_copy(), []

        class Producer:
            __dlpack_device__ = array.__dlpack_device__

            def __dlpack__(self, **options):
                named.append(options["stream"])
                return array.__dlpack__(**options)

        shared = bufferry.from_dlpack(Producer(), manager=self.manager)
        self.assertGreater(*named, 2)
        self.assertEqual((shared.address, shared.is_ready()), (array.address, False))
        threading.Timer(0.1, release).start()
        copies = [bufferry.to_device(Producer(), manager=manager) for manager in (self.manager, bufferry.Manager("host"))]
        for got in shared, *copies:
            self.assertSame(got, self.values)

    def test_a_write_follows_a_kernel_that_still_reads(self):
        result, release = self.late_copy()
        self.source[...] = 9
        self.assertFalse(self.source.is_ready())
        release()
        self.assertSame(result, self.values)
        self.assertSame(self.source, np.full(SIZE, 9, np.uint8))

    def test_an_operand_has_cupys_interface(self):
        stream = Stream(self)
        with bufferry.launch(stream.handle.value, manager=self.manager) as launch:
            operand = launch.read(self.source.reshape(64, 64)[1:, 2])
            self.assertEqual(operand.__cuda_array_interface__, {
                "version": 3, "shape": (63,), "strides": (64,), "typestr": "|u1", "stream": stream.handle.value,
                "data": (self.source.address + 66, True)})
            self.assertRaisesRegex(BufferError, "GPU", np.asarray, operand)
        self.assertEqual(bufferry.launch(0).stream, 1)
        self.assertRaisesRegex(TypeError, "a stream is", bufferry.launch, "default")

    def test_the_wait_for_memory_answers_ctrl_c(self):
        self.manager = bufferry.Manager(memory_limit=4 << 20)
        stream = Stream(self)
        with bufferry.launch(stream, manager=self.manager) as launch:
            launch.output(3 << 20, np.uint8)
            release = stream.hold()
        self.assertInterrupted(bufferry.to_device, np.ones(3 << 20, np.uint8), manager=self.manager)
        threading.Timer(0.2, release).start()
        self.assertTrue(np.asarray(bufferry.to_device(np.ones(3 << 20, np.uint8), manager=self.manager)).all())

    def test_an_interrupted_download_writes_nothing_later(self):
        (array, release), out = self.late_copy(), bufferry.pinned_array(SIZE, np.uint8, manager=self.manager)
        self.assertInterrupted(bufferry.from_device, array, out=out)
        release()
        self.assertSame(array, self.values)
        self.assertFalse(out.any())

    def test_ctrl_c_ends_a_bindings_wait_for_pinned_memory(self):
        manager, stream = bufferry.Manager(pinned_limit=3 << 20), Stream(self)
        array = bufferry.zeros(2 << 20, np.uint8, manager=manager).block_until_ready()
        upload = bufferry.bind_upload(array)
        upload.fill(np.uint8(7))
        release = stream.hold()
        with bufferry.launch(stream, manager=manager) as launch:
            launch.replay_upload(upload)
            upload.enqueue(stream)
        del upload
        for bind in bufferry.bind_upload, bufferry.bind_download:
            self.assertInterrupted(bind, array)
        release()
        bufferry.bind_upload(array).fill(np.uint8(8))

    def test_a_graph_is_captured_once_and_replayed_in_order(self):
        stream, x, y = Stream(self), self.zeros(), self.zeros()
        upload, download = bufferry.bind_upload(x), bufferry.bind_download(y)

        def work():
            upload.enqueue(stream)
            stream.copy(y.address, x.address)
            download.enqueue(stream)

        cuda("cuStreamBeginCapture_v2", stream.handle, 0)
        work()
        self.assertRaisesRegex(bufferry.InvalidStateError, "captur", bufferry.launch(stream, manager=self.manager).__enter__)
        cuda("cuStreamEndCapture", stream.handle, byref(graph := c_void_p()))
        driver, executable = ctypes.CDLL("libcuda.so.1"), c_void_p()
        # One of the stand-ins captures, but cannot replay.
        instantiate = getattr(driver, "cuGraphInstantiateWithFlags", lambda *_: NOT_SUPPORTED)
        self.assertIn(code := instantiate(byref(executable), graph, c_uint64(0)), (0, NOT_SUPPORTED))
        self.assertRaisesRegex(ValueError, "no value yet", download.read)

        for step in range(5):
            values = (self.values + step)[::(-1) ** step]
            upload.fill(values)
            release = stream.hold()
            with bufferry.launch(stream, manager=self.manager) as launch:
                launch.overwrite(y)
                launch.replay_upload(upload)
                launch.replay_download(download)
                work() if code else cuda("cuGraphLaunch", executable, stream.handle)
                self.assertRaisesRegex(ValueError, "has not ended", upload.fill, values)
            self.assertFalse(x.is_ready() or y.is_ready())
            threading.Timer(0.06, release).start()
            upload.fill(0 * values)
            self.assertSame(download.read(), values)
            self.assertSame(y, values)
        self.assertRaisesRegex(TypeError, "float32 cannot be written", upload.fill, numbers(SIZE))


FAULTY = """
import bufferry, numpy as np, test_streams
test_streams.setUpModule()
values, stream = np.arange(1000), test_streams.made_by("cuStreamCreate", 1)

def attempt():
    array = bufferry.to_device(values)
    array.__dlpack__(stream=stream.value)
    with bufferry.launch(stream.value) as launch:
        launch.update(array)
    assert (bufferry.from_device(array) == values).all()
    return "right"

for _ in range(3):
    try:
        print(attempt())
    except bufferry.Error as error:
        print(type(error).__name__)
"""


class Faults(Case):
    def setUp(self):
        cuda("cuDeviceGetName", name := ctypes.create_string_buffer(100), 100, 0)
        if b"stand-in" not in name.value.lower():
            self.skipTest("only a stand-in driver fails on request")

    def outcomes(self, fault):
        return self.output_of(FAULTY, STRICT_CUDA_FAIL=fault, BUFFERRY_STAND_IN_FAIL=fault).split()

    def test_a_refused_call_fails_one_attempt(self):
        for function in "cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuStreamGetCtx":
            with self.subTest(function):
                self.assertEqual(self.outcomes(f"{function}:1:999"), ["DeviceFailedError", "right", "right"])

    def test_a_lost_device_fails_everything_after_it(self):
        for function in "cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync":
            with self.subTest(function):
                self.assertEqual(self.outcomes(f"{function}:2:700"), ["right", "DeviceLostError", "DeviceLostError"])
