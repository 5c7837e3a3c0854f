"""Trees go to the default device and come back."""
import array
import collections
import copy
import ctypes
import operator
import pickle
import sys
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import bufferry
import ml_dtypes
import numpy as np
from support import ON_CUDA, Case, held, numbers

NUMPY = [bool, *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
         "float16", "float32", "float64", "complex64", "complex128", np.longlong]
ML_DTYPES = ["bfloat16", "int2", "int4", "uint2", "uint4", "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn",
             "float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2",
             "float8_e5m2fnuz", "float8_e8m0fnu"]
# More than the caller's own thread stages.
LARGE = 5 << 20


def round_trip(tree, **options):
    return bufferry.from_device(bufferry.to_device(tree, **options))


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class Transfers(Case):
    def setUp(self):
        self.manager = bufferry.Manager()

    def stats(self):
        return bufferry.stats(self.manager)

    def test_every_type_keeps_its_values(self):
        for dtype in NUMPY + ML_DTYPES:
            with self.subTest(dtype=dtype):
                source = (np.arange(35).reshape(5, 7) % 5 - 2).astype(dtype).T
                on_device = bufferry.to_device(source)
                self.assertEqual((on_device.shape, on_device.dtype), (source.shape, source.dtype))
                back = bufferry.from_device(on_device)
                self.assertEqual(back.dtype, source.dtype)
                self.assertSame(back.astype(np.complex128), source.astype(np.complex128))

    def test_any_strides_arrive_row_major(self):
        block = numbers((6, 8, 10))
        unaligned = np.frombuffer(bytes(range(41)), np.int32, offset=1)
        field = np.array([(1, 2.5), (3, 4.5)], "i1,f8")["f1"]
        views = [block, block.T, block[::2, 1::3], block[::-1, :, ::-2], np.broadcast_to(block[0, 0], (3, 10)),
                 block[1, 2, 3, ...], block[:0], block[:, :0].T, np.lib.stride_tricks.sliding_window_view(block[0, 0], 3)]
        for source in [*views, unaligned, field, *map(OnlyDLPack, views)]:
            want = source if isinstance(source, np.ndarray) else np.from_dlpack(source)
            with self.subTest(kind=type(source), shape=want.shape, strides=want.strides):
                back = round_trip(source)
                self.assertSame(back, want)
                self.assertTrue(back.flags.c_contiguous and back.flags.writeable)

    def test_buffers_numbers_and_the_other_byte_order(self):
        cases = [(b"ab", np.uint8([97, 98])), (bytearray(0), np.uint8([])), (array.array("h", [1, -2]), np.int16([1, -2])),
                 (memoryview(b"abcd")[::-2], np.uint8([100, 98])), ((ctypes.c_double * 1)(2), np.float64([2])),
                 (True, True), (3, 3), (0.5, 0.5), (1j, 1j), (np.float16(2), np.float16(2)),
                 (ml_dtypes.bfloat16(2), ml_dtypes.bfloat16(2)), (np.array([1, 2], ">i4"), np.int32([1, 2]))]
        for source, want in cases:
            with self.subTest(source):
                self.assertSame(round_trip(source), want)

    def test_a_tree_keeps_its_containers(self):
        Pair = collections.namedtuple("Pair", "left right")
        tree = {"z": [1, (2, None)], 3: Pair(4, {}), "ordered": collections.OrderedDict(b=5, a=6), "empty": ((), []),
                "default": collections.defaultdict(list, a=7), "user": collections.UserDict(a=8)}
        back = round_trip(tree)
        self.assertEqual(back, tree)
        self.assertEqual([(key, type(value)) for key, value in back.items()],
                         [(key, type(value)) for key, value in tree.items()])
        self.assertIs(back["default"].default_factory, list)
        self.assertIs(type(tree["user"]["a"]), int)
        self.assertEqual(round_trip(types.MappingProxyType({"a": 1})), {"a": 1})
        self.assertEqual([round_trip(empty) for empty in (None, {}, [])], [None, {}, []])

    def test_other_containers_are_rebuilt_without_touching_the_callers(self):
        class Wrapper(collections.abc.MutableMapping):
            def __init__(self, entries):
                self.entries = entries

            __getitem__, __setitem__, __delitem__, __iter__, __len__ = (
                lambda self, *rest, name=name: getattr(self.entries, f"__{name}__")(*rest)
                for name in ("getitem", "setitem", "delitem", "iter", "len"))

        class Attributes(dict):
            def __init__(self, entries):
                super().__init__(entries)
                self.__dict__ = self

        class Sizes(tuple):
            def __new__(cls, sizes):
                return super().__new__(cls, map(operator.index, sizes))

        tree = [Wrapper({"x": 1}), Attributes({"x": 2}), Sizes([3])]
        wrapper, attributes, sizes = bufferry.to_device(tree)
        self.assertEqual([type(wrapper), type(sizes), type(tree[0]["x"])], [Wrapper, tuple, int])
        self.assertEqual(bufferry.from_device([wrapper["x"], attributes.x, *sizes]), [1, 2, 3])

    def test_arrays_are_swapped_through_out(self):
        first, second = bufferry.to_device([1, 2])
        bufferry.to_device([first, second], out=[second, first])
        self.assertEqual(bufferry.from_device([first, second]), [2, 1])

    def test_a_thousand_arrays_are_one_transfer_each_way(self):
        tree = {f"leaf {index}": np.full(64, index, np.int32) for index in range(1000)}
        back = round_trip(tree, manager=self.manager)
        self.assertSame(list(back.values()), list(tree.values()))
        for direction in "to_device", "from_device":
            self.assertEqual(self.stats()[direction]["bytes"], 256_000)
            if ON_CUDA:
                self.assertEqual(self.stats()[direction]["copies"], 1)

    def test_arrays_come_back_in_any_order_and_from_any_manager(self):
        first, second = bufferry.to_device([1, 2]), bufferry.to_device([3, 4], manager=self.manager)
        self.assertEqual(bufferry.from_device([first[::-1], second, first[0], first]), [[2, 1], [3, 4], 1, [1, 2]])

    def test_a_source_may_change_as_soon_as_the_call_returns(self):
        for size in 100, LARGE:
            for source in np.empty(size, np.float32), bufferry.pinned_array(size, np.float32):
                source[:], references = 1, sys.getrefcount(source)
                on_device = bufferry.to_device(source)
                source[:] = 2
                self.assertEqual(sys.getrefcount(source), references)
                self.assertTrue((bufferry.from_device(on_device) == 1).all())

    def test_without_blocking_a_source_is_kept_and_then_let_go(self):
        target = bufferry.zeros(LARGE, np.float32)
        with held(target):
            source = np.ones(LARGE, np.float32)
            alive = weakref.ref(source)
            self.assertIs(bufferry.to_device(source, out=target, non_blocking=True), target)
            del source
            self.assertIsNotNone(alive())
        self.assertTrue((bufferry.from_device(target) == 1).all())
        self.assertEventually(lambda: target.is_ready() and alive() is None)

    def test_pinned_arrays_need_no_staging(self):
        pinned = bufferry.pinned_array((256, 1024), "float32", manager=self.manager)
        self.assertSame(pinned, np.zeros((256, 1024), np.float32))
        pinned[:] = numbers(pinned.shape)
        on_device = bufferry.to_device(pinned, non_blocking=True, manager=self.manager).block_until_ready()
        pinned[:] = 0
        self.assertIs(bufferry.from_device(on_device, out=pinned), pinned)
        self.assertSame(pinned, numbers(pinned.shape))
        for direction in "to_device", "from_device":
            self.assertEqual(self.stats()[direction]["bytes_by_route"]["direct" if ON_CUDA else "in_place"], 1 << 20)
        self.assertEqual(self.stats()["pinned"]["in_use"], 1 << 20)
        del pinned
        self.assertEventually(lambda: self.stats()["pinned"]["in_use"] == 0)

    def test_out_is_matched_by_key_and_checked_before_anything_is_written(self):
        out = bufferry.to_device({"a": np.zeros(2), "b": np.zeros(2)})
        bufferry.to_device({"b": np.ones(2), "a": np.full(2, 2.0)}, out=out)
        with self.assertRaisesRegex(ValueError, r"at \['b'\].*shape \[3\]"):
            bufferry.to_device({"a": np.zeros(2), "b": np.zeros(3)}, out=out)
        self.assertRaisesRegex(ValueError, r"nothing at \['c'\]", bufferry.to_device, {"a": 1.0, "c": 1.0}, out=out)
        self.assertRaisesRegex(ValueError, "out has 2 arrays", bufferry.to_device, {"a": 1.0}, out=out)
        self.assertRaisesRegex(ValueError, "a key needs a mapping", bufferry.to_device, {-1: 1.0, 1: 1.0}, out=[*out.values()])
        self.assertRaisesRegex(ValueError, "needs a list or a tuple", bufferry.from_device, [out["a"]], out={0: np.zeros(2)})
        block = np.zeros((2, 3))
        bufferry.from_device(out, out={"b": block[:, 2], "a": block[::-1, 0]})
        self.assertSame(block, np.array([[2.0, 0, 1], [2, 0, 1]]))
        for wrong, pattern in [(np.zeros(3), r"float64\[3\]"), (np.zeros(2, ">f8"), ">f8"),
                               (np.frombuffer(bytes(16)), "read-only")]:
            self.assertRaisesRegex(ValueError, pattern, bufferry.from_device, out["a"], out=wrong)

    def test_a_cast_changes_only_the_types_that_it_is_for(self):
        for size in 3, LARGE:
            values = np.full(size, 257, np.float32)
            on_device = bufferry.to_device([values, np.int32(257), bufferry.to_device(values)], cast="bfloat16")
            for got, want in zip(on_device, [values.astype(ml_dtypes.bfloat16), np.int32(257)] * 2):
                self.assertSame(got, want)
        self.assertRaisesRegex(ValueError, "cannot cast to int8", bufferry.to_device, 1.0, cast=np.int8)

    def test_an_array_is_copied_to_any_manager(self):
        source = bufferry.to_device(numbers((4, 5)))
        for manager in self.manager, bufferry.Manager("host"):
            there = bufferry.to_device(source[:, 1], manager=manager)
            self.assertIs(there.manager, manager)
            self.assertSame(there, numbers((4, 5))[:, 1])
        for twin in pickle.loads(pickle.dumps(source)), copy.deepcopy(source):
            self.assertNotEqual(twin.address, source.address)
            self.assertSame(twin, source)

    def test_each_array_frees_its_own_bytes(self):
        arrays = bufferry.to_device([np.full(1024, index, np.int32) for index in range(100)], manager=self.manager)
        kept = bufferry.block_until_ready(arrays)[50][:1]
        del arrays
        self.assertEventually(lambda: self.stats()["memory"]["in_use"] == 4096)
        self.assertSame(kept, np.int32([50]))
        del kept
        self.assertEventually(lambda: self.stats()["memory"]["in_use"] + self.stats()["memory"]["busy"] == 0)
        self.assertGreater(bufferry.trim(self.manager), 0)
        self.assertEqual(self.stats()["memory"]["reserved"], 0)

    def test_a_result_is_freed_without_a_further_call(self):
        for size in 10, LARGE:
            alive = weakref.ref(bufferry.from_device(bufferry.zeros(size, np.float32)))
            self.assertIsNone(alive())

    def test_readiness(self):
        value = bufferry.to_device(1).block_until_ready()
        with held(value):
            self.assertFalse(value.is_ready())
            self.assertRaises(TimeoutError, value.block_until_ready, 0)
            self.assertRaises(bufferry.TimedOutError, bufferry.block_until_ready, [value], timeout=0.12)
        self.assertTrue(value.block_until_ready(float("inf")).is_ready())
        self.assertRaisesRegex(ValueError, "timeout", value.block_until_ready, -1)

    def test_threads_share_the_arrays_of_one_transfer(self):
        arrays = bufferry.to_device([np.zeros((4, 100), np.int32) for _ in range(4)])

        def work(index):
            row = arrays[index // 4][index % 4]
            for step in range(30):
                row[:] = index * 100 + step
                self.assertSame(row, np.full(100, index * 100 + step, np.int32))

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(16)))

    def test_bad_input_is_refused_with_its_place(self):
        circle = []
        circle.append(circle)
        for source, error, pattern in [
            ({"x": [1, "text"]}, TypeError, r"at \['x'\]\[1\]: a str is not an array"),
            ([np.array(["text"])], TypeError, r"at \[0\]: the dtype <U4"),
            (np.array([object()]), TypeError, "dtype object"),
            (np.zeros(1, "datetime64[s]"), TypeError, "datetime64"),
            (np.zeros(1, "i4,i4"), TypeError, "dtype"),
            (1 << 70, TypeError, "dtype object"),
            (np.ma.masked_equal([1, 2], 1), TypeError, "mask"),
            (circle, ValueError, "contains itself"),
            (np.broadcast_to(np.int8(0), 1 << 60), bufferry.OutOfMemoryError, "memory"),
        ]:
            with self.subTest(pattern):
                self.assertRaisesRegex(error, pattern, bufferry.to_device, source)
        self.assertRaisesRegex(TypeError, r"at \[0\].*not numpy.ndarray", bufferry.from_device, [np.zeros(1)])
        self.assertRaisesRegex(ValueError, "'torch', 'jax', 'numpy'", bufferry.to_device, 1, like="tensorflow")
        self.assertRaisesRegex(bufferry.InvalidArgumentError, "tpu", bufferry.Manager, "tpu")
        small = bufferry.Manager(memory_limit=1 << 20)
        self.assertRaises(MemoryError, bufferry.to_device, np.zeros(1 << 20), manager=small)

    def test_the_default_manager_can_be_chosen(self):
        self.addCleanup(bufferry.set_default_manager, bufferry.default_manager())
        bufferry.set_default_manager(self.manager)
        self.assertIs(bufferry.to_device(1).manager, self.manager)
        self.assertEqual(bufferry.stats()["to_device"]["bytes"], 8)


class Queues(Case):
    def test_values_pass_through_both_feeds_in_order(self):
        manager = bufferry.Manager(feed_capacity=2)
        for value in numbers(LARGE), {"a": numbers((2, 3)).T, "b": 1}:
            manager.infeed.push(value)
        self.assertRaises(TimeoutError, manager.infeed.push, 1, timeout=0.06)
        manager.infeed.close()
        self.assertRaises(bufferry.ClosedError, manager.infeed.push, 1)
        manager.outfeed.push(manager.infeed.pop())
        manager.outfeed.push(manager.infeed.pop()[0][::-1, 1])
        self.assertRaises(EOFError, manager.infeed.pop)
        self.assertSame(*manager.outfeed.pop(), numbers(LARGE))
        self.assertSame(*manager.outfeed.pop(), numbers((2, 3)).T[::-1, 1])
        self.assertRaises(TimeoutError, manager.outfeed.pop, 0)
