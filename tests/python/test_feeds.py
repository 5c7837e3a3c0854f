"""Jitted programs take from an infeed, give to an outfeed, and offload. They run on a GPU where both sides have one."""
import contextlib
import unittest
from concurrent.futures import ThreadPoolExecutor

import bufferry
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from bufferry._calls import call
from bufferry.jax import discard_offloaded, infeed, offload, offloaded, outfeed, reload
from support import ON_CUDA, Case, numbers

TOKEN = np.int32(0)
ROW = jax.ShapeDtypeStruct((3,), np.float32)


def programs_device():
    if ON_CUDA:
        with contextlib.suppress(RuntimeError):
            return jax.devices("cuda")[0]
    return jax.devices("cpu")[0]


class Programs(Case):
    def setUp(self):
        self.manager = bufferry.Manager()
        self.manager.attach("test")
        self.addCleanup(bufferry.detach, "test")
        with contextlib.ExitStack() as stack:
            stack.enter_context(jax.default_device(programs_device()))
            self.addCleanup(stack.pop_all().close)

    def push(self, *arrays):
        self.manager.infeed.push(arrays, timeout=60)

    def pop(self, timeout=60):
        return self.manager.outfeed.pop(timeout)

    def assertFails(self, program, pattern):
        with self.assertRaisesRegex((jax.errors.JaxRuntimeError, ValueError), pattern):
            jax.block_until_ready(jax.jit(program)(TOKEN))


class Feeds(Programs):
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
            feeding = pool.submit(lambda: list(map(self.push, batches, np.arange(steps, dtype=np.int32))))
            reports = pool.submit(lambda: [self.pop() for _ in range(steps)])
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

        self.push(*arrays)
        transpose(TOKEN)
        for array in arrays:
            self.assertSame(*self.pop(), array.T)

    def test_a_compiled_program_follows_the_name_to_another_manager(self):
        take = jax.jit(lambda token: infeed(token, "test", ROW)[1][0])
        for value in (1, 2):
            manager = bufferry.Manager()
            manager.attach("test")
            manager.infeed.push(np.full(3, value, np.float32))
            del manager
            self.assertSame(take(TOKEN), np.full(3, value, np.float32))

    def test_an_empty_infeed_times_out_and_a_closed_one_ends(self):
        self.assertFails(lambda token: infeed(token, "test", ROW, timeout_ms=10), 'DEADLINE_EXCEEDED.*infeed of "test"')
        self.manager.infeed.close()
        self.assertFails(lambda token: infeed(token, "test", ROW, timeout_ms=-1), "OUT_OF_RANGE.*closed")

    def test_a_full_outfeed_times_out_and_keeps_what_it_has(self):
        def flood(token):
            return jax.lax.fori_loop(0, 9, lambda index, token: outfeed(token, "test", index, timeout_ms=10), token)

        self.assertFails(flood, "DEADLINE_EXCEEDED")
        self.assertEqual([int(*self.pop()) for _ in range(8)], list(range(8)))
        with self.assertRaisesRegex(bufferry.TimedOutError, "deadline"):
            self.pop(timeout=0)

    def test_a_value_of_another_shape_is_refused_and_keeps_its_place(self):
        cases = [([numbers(4)], r"f32\[4\].*f32\[3\]"), ([numbers(3, np.int32)], r"s32\[3\].*f32\[3\]"),
                 ([numbers(3), numbers(3)], "wants 1 arrays")]
        for value, _ in cases:
            self.push(*value)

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
        self.assertFails(lambda token: outfeed(token, "test", 1, key="a"), '"key"')

    def test_a_value_that_is_being_differentiated_can_be_reported(self):
        def loss(x):
            outfeed(TOKEN, "test", 2 * x)
            return (x * x).sum()

        self.assertSame(jax.jit(jax.grad(loss))(numbers(3)), 2 * numbers(3))
        self.assertSame(*self.pop(), 2 * numbers(3))


class Offloads(Programs):
    def test_a_backward_pass_reloads_what_the_forward_pass_offloaded(self):
        def layer(x, weights):
            return jnp.tanh(x @ weights)

        def forward(carried, weights):
            token, x = carried
            return (offload(token, "test", x, key="x"), layer(x, weights)), None

        def backward(carried, weights):
            token, dy = carried
            token, [x] = reload(token, "test", dy, key="x")
            dx, dweights = jax.vjp(layer, x, weights)[1](dy)
            return (token, dx), dweights

        @jax.jit
        def gradient(layers, x):
            (token, y), _ = jax.lax.scan(forward, (TOKEN, x), layers)
            return jax.lax.scan(backward, (token, 2 * y), layers, reverse=True)[1]

        def loss(layers, x):
            return (jax.lax.scan(lambda x, weights: (layer(x, weights), None), x, layers)[0] ** 2).sum()

        layers, x = (numbers((20, 16, 16)) - 3) / 8, numbers((8, 16)) / 7
        with jax.default_matmul_precision("highest"):
            np.testing.assert_allclose(gradient(layers, x), jax.grad(loss)(layers, x), rtol=1e-3, atol=1e-3)
        self.assertEqual(offloaded("test"), 0)
        self.assertGreaterEqual(bufferry.stats(self.manager)["pinned"]["peak_in_use"], 20 * x.nbytes)

    def test_each_key_has_a_stack_that_outlasts_the_program(self):
        arrays = [numbers((2, 5), dtype) for dtype in (bool, ml_dtypes.bfloat16, np.complex64)] + [numbers((0, 3))]

        @jax.jit
        def save(token, arrays):
            token = offload(token, "test", *(array.T for array in arrays))
            return offload(offload(token, "test", numbers(3), key="row"), "test", 1 + numbers(3), key="row")

        save(TOKEN, arrays).block_until_ready()
        self.assertEqual([offloaded("test", key) for key in ("", "row", "other", None)], [1, 2, 0, 3])
        transposed = [array.T for array in arrays]
        jax.tree.map(self.assertSame, jax.jit(lambda token: reload(token, "test", *transposed)[1])(TOKEN), transposed)
        newest = jax.jit(lambda token: reload(token, "test", ROW, key="row")[1][0])
        self.assertSame(newest(TOKEN), 1 + numbers(3))
        self.assertSame(newest(TOKEN), numbers(3))
        self.assertFails(lambda token: reload(token, "test", ROW, key="row"), 'NOT_FOUND.*key "row"')

    def test_what_a_failed_program_left_stays_until_it_is_discarded(self):
        def mismatched(token):
            return reload(offload(offload(token, "test", numbers(3)), "test", numbers(4)), "test", ROW)

        self.assertFails(mismatched, r"INVALID_ARGUMENT.*f32\[4\].*f32\[3\]")
        self.assertEqual([discard_offloaded("test", key) for key in ("other", None, None)], [0, 2, 0])
        self.assertEqual(bufferry.stats(self.manager)["pinned"]["in_use"], 0)
        with self.assertRaisesRegex(bufferry.NotFoundError, '"other"'):
            discard_offloaded("other")

    def test_each_device_of_a_sharded_program_gets_its_own_values_back(self):
        program = """
import bufferry, jax, numpy as np
from bufferry._calls import call
from bufferry.jax import offload, reload
bufferry.Manager().attach("test")
save = jax.jit(lambda x: offload(np.int32(0), "test", x))
restore = jax.jit(lambda x: reload(np.int32(0), "test", x)[1][0] + 0 * x)
shards = [jax.device_put(np.int32(number), device) for number, device in enumerate(jax.devices(), 1)]
for shard in shards:
    save(shard).block_until_ready()
print([int(restore(shard)) for shard in shards])

def both(x):
    return reload(offload(np.int32(0), "test", x), "test", x)[1][0]
spec, mesh = jax.P("x"), jax.sharding.Mesh(jax.devices(), "x")
print(jax.jit(jax.shard_map(both, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))(np.arange(6)))

def gradient(weight, x):
    return jax.grad(lambda weight: jax.lax.psum((weight * both(x)).sum(), "x"))(weight)
print(jax.jit(jax.shard_map(gradient, mesh=mesh, in_specs=(jax.P(), spec), out_specs=jax.P()))(1.0, np.arange(6.0)))
"""
        self.assertEqual(self.output_of(program, JAX_NUM_CPU_DEVICES="3"), "[1, 2, 3]\n[0 1 2 3 4 5]\n15.0\n")


@unittest.skipUnless(ON_CUDA, "it needs a CUDA driver")
class CallsOnCuda(Programs):
    def test_the_calls_that_pytorch_makes_work_on_any_stream_and_device_memory(self):
        """No framework runs on a stand-in driver, so a launch plays its part."""
        self.push(numbers(3))
        with bufferry.launch(manager=bufferry.Manager()) as launch:
            first, second = (launch.output((3,), np.float32) for _ in range(2))
            for operation, array in ("infeed", first), ("offload", first), ("reload", second), ("outfeed", second):
                call(operation, "test", "", [("float32", (3,), array.data_ptr())], (0, launch.stream), 60_000)
        self.assertSame(bufferry.from_device(second.array), numbers(3))
        self.assertSame(*self.pop(), numbers(3))
        self.assertEqual(bufferry.stats(self.manager)["launches"], 4)
