"""Arrays go between NumPy, JAX and bufferry's C API through DLPack."""
import weakref

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from bufferry_ctypes import (
    CPU,
    MUST_COPY,
    MUST_SHARE,
    ON_DEVICE,
    Error,
    Manager,
    ReadOnly,
)
from support import Case, numbers


class DLPack(Case):
    def setUp(self):
        self.manager = Manager()

    def test_numpy_and_bufferry_have_the_same_address(self):
        for dtype in [bool, np.uint8, np.int64, np.float16, np.complex128]:
            block = numbers((4, 5, 6), dtype)
            for array in [block, block.T, block[2:], block[1, 2, 3, ...]]:
                for legacy in [False, True]:
                    with self.subTest(dtype=dtype, strides=array.strides, legacy=legacy):
                        buffer = self.manager.from_dlpack(array, MUST_SHARE, legacy)
                        back = np.from_dlpack(buffer, copy=False)
                        self.assertEqual({buffer.address(), back.ctypes.data}, {array.ctypes.data})
                        self.assertSame(back, array)

    def test_jax_and_bufferry_have_the_same_address(self):
        for dtype in [bool, np.int32, np.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]:
            with self.subTest(dtype=dtype):
                array = jnp.array(numbers((8, 9), dtype)).block_until_ready()
                buffer = self.manager.from_dlpack(array, MUST_SHARE)
                back = jnp.from_dlpack(ReadOnly(buffer))
                self.assertEqual({buffer.address(), back.unsafe_buffer_pointer()}, {array.unsafe_buffer_pointer()})
                self.assertSame(back, array)

    def test_both_can_read_bufferrys_own_memory_after_its_handle_has_gone(self):
        buffer = Manager("host").from_dlpack(numbers((8, 9)), MUST_COPY)
        address, in_numpy, in_jax = buffer.address(), np.from_dlpack(buffer), jnp.from_dlpack(ReadOnly(buffer))
        self.assertEqual({in_numpy.ctypes.data, in_jax.unsafe_buffer_pointer()}, {address})
        self.assertFalse(in_numpy.flags.writeable)
        manager = buffer.manager
        del buffer
        self.assertNotEqual(manager.from_dlpack(np.zeros((8, 9), np.float32), MUST_COPY).address(), address)
        self.assertSame(in_numpy, numbers((8, 9)))
        self.assertSame(in_jax + 1, numbers((8, 9)) + 1)

    def test_an_array_goes_to_the_device_and_back_by_copy(self):
        array = numbers((300, 400))
        buffer = self.manager.from_dlpack(array, ON_DEVICE | MUST_COPY)
        array[:] = -1
        back = np.from_dlpack(buffer, device="cpu", copy=True)
        self.assertSame(back, numbers((300, 400)))
        self.assertTrue(back.flags.writeable)

    def test_gaps_reversals_and_broadcasts_need_a_copy(self):
        block = numbers((6, 8))
        for array in [block[::2, 1::3], block[::-1], np.broadcast_to(block[0], (3, 8))]:
            with self.subTest(strides=array.strides):
                self.assertSame(np.from_dlpack(self.manager.from_dlpack(array)), array)
                with self.assertRaisesRegex(Error, "strides"):
                    self.manager.from_dlpack(array, MUST_SHARE)

    def test_a_shared_array_lives_as_long_as_its_last_user(self):
        array = numbers(100)
        alive, back = weakref.ref(array), np.from_dlpack(self.manager.from_dlpack(array))
        del array
        self.assertIsNotNone(alive())
        self.assertSame(back, numbers(100))
        del back
        self.assertEventually(lambda: alive() is None)

    def test_a_legacy_consumer_gets_a_copy_unless_it_is_vouched_for(self):
        buffer = self.manager.from_dlpack(numbers(9))
        self.assertNotEqual(self.manager.from_dlpack(buffer, legacy=True).address(), buffer.address())
        self.assertEqual(self.manager.from_dlpack(ReadOnly(buffer), legacy=True).address(), buffer.address())

    def test_a_capsule_that_nobody_takes_lets_go_of_its_array(self):
        array = numbers(4, np.uint16)
        alive, buffer = weakref.ref(array), self.manager.from_dlpack(array)
        buffer.__dlpack__(max_version=(1, 1))
        ReadOnly(buffer).__dlpack__()
        del array, buffer
        self.assertEventually(lambda: alive() is None)
        with self.assertRaisesRegex((RuntimeError, BufferError), "dtype"):
            np.from_dlpack(self.manager.from_dlpack(jnp.ones(4, ml_dtypes.bfloat16)))

    def test_the_cpu_has_no_streams_and_refusals_are_buffer_errors(self):
        buffer = self.manager.from_dlpack(numbers(4))
        self.assertEqual(buffer.__dlpack_device__(), CPU)
        self.assertRaisesRegex(ValueError, "not a stream", buffer.__dlpack__, stream=1)
        self.assertRaisesRegex(BufferError, "cannot go to", buffer.__dlpack__, dl_device=(10, 0))

    def test_on_cuda_both_sides_name_their_streams(self):
        if self.manager.dl_device == CPU:
            self.skipTest("it needs CUDA")
        buffer, named = self.manager.from_dlpack(numbers(9), ON_DEVICE), []
        self.assertEqual(buffer.__dlpack_device__(), self.manager.dl_device)
        self.assertRaisesRegex(ValueError, "not a stream", buffer.__dlpack__, stream=0)

        class Producer(ReadOnly):
            def __dlpack__(self, **options):
                named.append(options["stream"])
                return super().__dlpack__(**options)

        shared = self.manager.from_dlpack(Producer(buffer))
        self.assertGreater(*named, 2)
        self.assertEqual(shared.address(), buffer.address())
        for stream in None, -1, 1, 2:
            self.assertIn("dltensor_versioned", repr(shared.__dlpack__(stream=stream, max_version=(1, 1))))
        shared.wait()
        self.assertSame(np.from_dlpack(shared, device="cpu"), numbers(9))

    def test_a_plugin_array_arrives_by_way_of_numpy(self):
        held = jax.device_put(numbers((3, 4)), jax.devices("bufferry")[0])
        self.assertSame(np.from_dlpack(self.manager.from_dlpack(np.asarray(held))), numbers((3, 4)))
