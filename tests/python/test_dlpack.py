"""Arrays go between NumPy, JAX and bufferry through DLPack."""
import ctypes
import weakref

import bufferry
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from support import Case, capsule_pointer, numbers

CPU = (1, 0)


class Legacy:
    """A producer from before DLPack 1.0."""

    def __init__(self, array):
        self.array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


class DLPack(Case):
    def setUp(self):
        self.host = bufferry.Manager("host")

    def test_numpy_and_bufferry_have_the_same_address(self):
        for dtype in [bool, np.uint8, np.int64, np.float16, np.complex128]:
            block = numbers((4, 5, 6), dtype)
            for array in [block, block.T, block[2:], block[1, 2, 3, ...]]:
                for legacy in [False, True]:
                    with self.subTest(dtype=dtype, strides=array.strides, legacy=legacy):
                        ours = bufferry.from_dlpack(Legacy(array) if legacy else array, copy=False)
                        back = np.from_dlpack(ours, copy=False)
                        self.assertEqual({ours.address, back.ctypes.data}, {array.ctypes.data})
                        self.assertSame(back, array)
                        self.assertSame(ours, array)

    def test_jax_and_bufferry_have_the_same_address(self):
        for dtype in [bool, np.int32, np.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]:
            with self.subTest(dtype=dtype):
                array = jnp.array(numbers((8, 9), dtype)).block_until_ready()
                ours = bufferry.from_dlpack(array, copy=False)
                self.assertEqual(ours.address, array.unsafe_buffer_pointer())
                copy = bufferry.to_device(ours, manager=ours.manager)
                back = jnp.from_dlpack(copy)
                self.assertEqual(back.unsafe_buffer_pointer(), copy.address)
                self.assertSame(back, array)

    def test_both_can_read_bufferrys_own_memory_after_its_array_has_gone(self):
        ours = bufferry.to_device(numbers((8, 9)), manager=self.host)
        address, in_numpy, in_jax = ours.address, np.from_dlpack(ours), jnp.from_dlpack(ours)
        self.assertEqual({in_numpy.ctypes.data, in_jax.unsafe_buffer_pointer()}, {address})
        self.assertFalse(in_numpy.flags.writeable)
        del ours
        self.assertNotEqual(bufferry.zeros((8, 9), np.float32, manager=self.host).address, address)
        self.assertSame(in_numpy, numbers((8, 9)))
        self.assertSame(in_jax + 1, numbers((8, 9)) + 1)

    def test_an_array_goes_to_the_device_and_back_by_copy(self):
        ours = bufferry.to_device(numbers((300, 400)))
        back = np.from_dlpack(ours, device="cpu", copy=True)
        ours[...] = -1
        self.assertSame(back, numbers((300, 400)))
        self.assertTrue(back.flags.writeable)

    def test_gaps_reversals_and_broadcasts_need_a_copy(self):
        block = numbers((6, 8))
        for array in [block[::2, 1::3], block[::-1], np.broadcast_to(block[0], (3, 8))]:
            with self.subTest(strides=array.strides):
                self.assertSame(np.from_dlpack(bufferry.from_dlpack(array)), array)
                with self.assertRaisesRegex(BufferError, "strides"):
                    bufferry.from_dlpack(array, copy=False)
        ours = bufferry.to_device(block, manager=self.host)
        for part in ours[:, 1], ours[::2]:
            self.assertRaisesRegex(BufferError, "without a copy", np.from_dlpack, part, copy=False)
        self.assertEqual(np.from_dlpack(ours[1], copy=False).ctypes.data, ours[1].address)

    def test_a_shared_array_lives_as_long_as_its_last_user(self):
        array = numbers(100)
        alive, back = weakref.ref(array), np.from_dlpack(bufferry.from_dlpack(array))
        del array
        self.assertIsNotNone(alive())
        self.assertSame(back, numbers(100))
        del back
        self.assertEventually(lambda: alive() is None)

    def test_read_only_memory_is_neither_written_nor_lent_to_a_legacy_consumer(self):
        frozen = np.frombuffer(bytes(64), np.float32)
        ours = bufferry.from_dlpack(frozen)
        self.assertRaisesRegex(bufferry.InvalidStateError, "read-only", ours.__setitem__, 0, 1)
        self.assertNotEqual(bufferry.from_dlpack(Legacy(ours)).address, ours.address)
        writable = bufferry.from_dlpack(numbers(9))
        self.assertEqual(bufferry.from_dlpack(Legacy(writable)).address, writable.address)

    def test_a_write_to_lent_bytes_is_refused_and_does_not_hang(self):
        ours = bufferry.to_device(numbers((2, 4)), manager=self.host)
        lent = np.from_dlpack(ours[0])
        self.assertRaisesRegex(bufferry.InvalidStateError, "shares its memory", ours.__setitem__, (..., 1), 9)
        ours[1] = 9
        self.assertSame(lent, numbers((2, 4))[0])
        del lent
        ours[0] = 9
        self.assertSame(ours, np.full((2, 4), 9, np.float32))

    def test_a_copy_says_so_and_may_be_written(self):
        def flags(array, **options):
            capsule = array.__dlpack__(max_version=(1, 1), **options)
            return ctypes.c_uint64.from_address(capsule_pointer(capsule, b"dltensor_versioned") + 24).value

        ours, read_only, is_copied = bufferry.to_device(numbers((3, 4))), 1, 2
        self.assertEqual([flags(ours), flags(ours[1])], [read_only] * 2)
        copies = [flags(ours[:, 0]), flags(ours[:, :1]), flags(ours, copy=True), flags(ours, copy=True, dl_device=CPU)]
        self.assertEqual(copies, [is_copied] * 4)

    def test_an_import_and_its_source_may_be_the_two_sides_of_a_transfer(self):
        for size in 30, 2200:
            start = np.arange(size * size, dtype=np.float32).reshape(size, size)
            for key, view in (slice(1, None), lambda a: a[:-1]), (..., lambda a: a[::-1]), ((..., 0), lambda a: a[1]):
                for wrap in np.asarray, bufferry.from_dlpack:
                    memory, want = start.copy(), start.copy()
                    bufferry.from_dlpack(memory)[key] = wrap(view(memory))
                    want[key] = view(start)
                    self.assertSame(memory, want)
            memory = start.copy()
            bufferry.from_device(bufferry.from_dlpack(memory), out=memory.T)
            self.assertSame(memory, start.T)

    def test_a_call_is_done_with_imported_memory_when_it_returns(self):
        memory = np.zeros(8 << 20, np.float32)
        imported, ones = bufferry.from_dlpack(memory), bufferry.to_device(memory + 1, manager=self.host)
        copy = bufferry.to_device(imported, manager=self.host)
        memory[-1] = 5
        self.assertSame(copy[-1], np.float32(0))
        imported[...] = ones
        self.assertEqual(memory[-1], 1)

    def test_exports_and_launches_of_one_transfers_arrays_do_not_deadlock(self):
        self.output_of("""
import bufferry, faulthandler, numpy as np, sys, threading
faulthandler.dump_traceback_later(100, exit=True)
sys.setswitchinterval(1e-5)
host = bufferry.Manager("host")
x, y = bufferry.to_device([np.zeros(4), np.ones(4)], manager=host)

def add():
    for _ in range(300):
        while True:
            try:
                with bufferry.launch(manager=host) as launch:
                    np.asarray(launch.update(x))[:] += np.asarray(launch.read(y))
                break
            except bufferry.InvalidStateError as error:
                assert "shares its memory" in str(error), error

threads = [threading.Thread(target=add) for _ in range(2)]
for thread in threads:
    thread.start()
# A launch is refused while an export lives, so exports without end could keep it out for ever.
for _ in range(6000):
    x.__dlpack__()
for thread in threads:
    thread.join()
assert np.asarray(x).tolist() == [600] * 4
""")

    def test_a_capsule_that_nobody_takes_lets_go_of_its_array(self):
        array = numbers(4, np.uint16)
        alive, ours = weakref.ref(array), bufferry.from_dlpack(array)
        ours.__dlpack__(max_version=(1, 1))
        ours.__dlpack__()
        del array, ours
        self.assertEventually(lambda: alive() is None)
        with self.assertRaisesRegex((RuntimeError, BufferError), "dtype"):
            np.from_dlpack(bufferry.to_device(numbers(4, ml_dtypes.bfloat16), manager=self.host))

    def test_the_cpu_has_no_streams_and_refusals_are_buffer_errors(self):
        ours = bufferry.from_dlpack(numbers(4))
        self.assertEqual(ours.__dlpack_device__(), CPU)
        self.assertRaisesRegex(ValueError, "not a stream", ours.__dlpack__, stream=1)
        self.assertRaisesRegex(BufferError, "cannot go to", ours.__dlpack__, dl_device=(10, 0))

    def test_a_producer_that_breaks_the_protocol_is_refused(self):
        producer = Legacy(numbers(4))
        capsule = producer.__dlpack__()
        producer.__dlpack__ = lambda **_: capsule
        bufferry.from_dlpack(producer)
        self.assertRaisesRegex(ValueError, "no unused tensor", bufferry.to_device, producer)
        producer.__dlpack__ = lambda **_: 7
        self.assertRaises(TypeError, bufferry.to_device, producer)

    def test_a_plugin_array_arrives_by_way_of_numpy(self):
        held = jax.device_put(numbers((3, 4)), jax.devices("bufferry")[0])
        self.assertSame(bufferry.to_device(np.asarray(held)), numbers((3, 4)))
