"""Jitted programs on JAX's CPU backend take from an infeed and give to an outfeed."""
from concurrent.futures import ThreadPoolExecutor

import jax
import ml_dtypes
import numpy as np
from bufferry_ctypes import Error, Manager, call, infeed, outfeed
from support import Case, numbers

TOKEN = np.int32(0)
ROW = jax.ShapeDtypeStruct((3,), np.float32)


class Feeds(Case):
    def setUp(self):
        self.manager = Manager()
        self.manager.attach("test")
        self.addCleanup(call, "feeds_attach", b"test", None)

    def assertFails(self, program, pattern):
        with self.assertRaisesRegex((jax.errors.JaxRuntimeError, ValueError), pattern):
            jax.block_until_ready(jax.jit(program)(TOKEN))

    def test_a_loop_streams_more_batches_than_the_queues_hold(self):
        steps, batch = 50, jax.ShapeDtypeStruct((16, 100), np.float32)

        def step(index, carried):
            token, total = carried
            token, (values, scale) = infeed(token, "test", batch, jax.ShapeDtypeStruct((), np.int32))
            total += values * scale
            return outfeed(token, "test", index, total), total

        train = jax.jit(lambda: jax.lax.fori_loop(0, steps, step, (TOKEN, np.zeros(batch.shape, np.float32)))[1])
        batches = numbers((steps, *batch.shape))
        with ThreadPoolExecutor(2) as pool:
            feeding = pool.submit(lambda: list(map(self.manager.push, batches, np.arange(steps, dtype=np.int32))))
            reports = pool.submit(lambda: [self.manager.pop() for _ in range(steps)])
            final = train().block_until_ready()
        feeding.result()
        totals = np.cumsum(batches * np.arange(steps, dtype=np.float32)[:, None, None], axis=0)
        self.assertEqual([int(index) for index, _ in reports.result()], list(range(steps)))
        self.assertSame(np.stack([total for _, total in reports.result()]), totals)
        self.assertSame(final, totals[-1])

    def test_types_empty_arrays_and_transposes_pass_through(self):
        arrays = [numbers((2, 5), dtype) for dtype in (bool, np.int8, ml_dtypes.bfloat16, np.complex64)]
        arrays.append(numbers((0, 3)))

        @jax.jit
        def transpose(token):
            token, taken = infeed(token, "test", *(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays))
            for array in taken:
                token = outfeed(token, "test", array.T)

        self.manager.push(*arrays)
        transpose(TOKEN)
        for array in arrays:
            self.assertSame(*self.manager.pop(), array.T)

    def test_a_compiled_program_follows_the_name_to_another_manager(self):
        take = jax.jit(lambda token: infeed(token, "test", ROW)[1][0])
        for value in (1, 2):
            manager = Manager()
            manager.attach("test")
            manager.push(np.full(3, value, np.float32))
            del manager
            self.assertSame(take(TOKEN), np.full(3, value, np.float32))

    def test_an_empty_infeed_times_out_and_a_closed_one_ends(self):
        self.assertFails(lambda token: infeed(token, "test", ROW, timeout_ms=10), 'DEADLINE_EXCEEDED.*infeed of "test"')
        self.manager.close_infeed()
        self.assertFails(lambda token: infeed(token, "test", ROW, timeout_ms=-1), "OUT_OF_RANGE.*closed")

    def test_a_full_outfeed_times_out_and_keeps_what_it_has(self):
        def flood(token):
            return jax.lax.fori_loop(0, 9, lambda index, token: outfeed(token, "test", index, timeout_ms=10), token)

        self.assertFails(flood, "DEADLINE_EXCEEDED")
        self.assertEqual([int(*self.manager.pop()) for _ in range(8)], list(range(8)))
        with self.assertRaisesRegex(Error, "deadline"):
            self.manager.pop(timeout=0)

    def test_a_value_of_another_shape_is_refused_and_keeps_its_place(self):
        cases = [([numbers(4)], r"f32\[4\].*f32\[3\]"), ([numbers(3, np.int32)], r"s32\[3\].*f32\[3\]"),
                 ([numbers(3), numbers(3)], "wants 1 arrays")]
        for value, _ in cases:
            self.manager.push(*value)

        @jax.jit
        def take_like(token, arrays):
            shapes = (jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays)
            return infeed(token, "test", *shapes, timeout_ms=0)[1]

        for value, pattern in cases:
            self.assertFails(lambda token: infeed(token, "test", ROW), "INVALID_ARGUMENT.*" + pattern)
            jax.tree.map(self.assertSame, take_like(TOKEN, value), value)

    def test_bad_calls_are_refused_by_name(self):
        def without_token(token):
            return jax.ffi.ffi_call("BufferryOutfeed", ROW, has_side_effect=True)(numbers(3), feed="test")

        self.assertFails(without_token, "must be a token")
        self.assertFails(lambda token: outfeed(token, "other", 1), 'NOT_FOUND.*"other"')
        self.assertFails(lambda token: outfeed(token, "test", 1, timeout=1), '"timeout"')
        self.assertFails(lambda token: outfeed(token, "test", 1, timeout_ms=0.5), "int64")
        self.assertFails(lambda token: outfeed(token, "test", numbers(4, ml_dtypes.int4)), "UNIMPLEMENTED.*s4")
