"""`like=` gives the frameworks' own arrays over our memory, and theirs are sources too."""
import tempfile
from pathlib import Path

import bufferry
import ml_dtypes
import numpy as np
from support import ON_CUDA, Case, manager_for, needs, numbers


class Like:
    like = None

    def setUp(self):
        self.framework, self.manager = needs(self.like), manager_for(self.like)

    def put(self, tree):
        return bufferry.to_device(tree, like=self.like, manager=self.manager)

    def in_use(self):
        memory = bufferry.stats(self.manager)["memory"]
        return memory["in_use"] + memory["busy"]

    def test_it_computes_on_our_memory_and_gives_it_back(self):
        source = numbers((64, 64))
        probe = bufferry.to_device(source, manager=self.manager)
        address = probe.address
        del probe
        self.assertEventually(lambda: self.in_use() == 0)
        # The pool gives its one free block again.
        theirs = self.put({"x": [source.T]})["x"][0]
        self.assertEqual(self.address(theirs), address)
        stats = bufferry.stats(self.manager)
        self.assertEqual((stats["to_device"]["bytes"], stats["device_to_device"]["bytes"]), (2 * source.nbytes, 0))
        self.put(np.zeros_like(source))
        self.assertSame(bufferry.to_device(theirs @ theirs), source.T @ source.T)
        del theirs
        self.assertEventually(lambda: self.in_use() == 0)

    def test_types_and_odd_shapes_pass_through(self):
        types = [bool, np.uint8, np.int32, np.float16, np.complex64, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
        tree = [numbers(shape, dtype) for dtype in types for shape in [(), (0, 3), (1, 3, 2)]]
        for got, want in zip(bufferry.to_device(self.put(tree)), tree, strict=True):
            self.assertSame(got, want)

    def test_a_checkpoint_is_loaded_and_saved(self):
        path = Path(self.enterContext(tempfile.TemporaryDirectory()), "model.safetensors")
        tree = {"weight": numbers((30, 20), ml_dtypes.bfloat16), "bias": numbers(20)}
        bufferry.save({name: theirs.T if theirs.ndim == 2 else theirs for name, theirs in self.put(tree).items()}, path)
        self.assertEventually(lambda: self.in_use() == 0)
        loaded = bufferry.load(path, like=self.like, manager=self.manager)
        self.assertIsInstance(loaded["bias"], self.array_class())
        self.assertGreaterEqual(self.in_use(), 1280)
        for name, ours in bufferry.to_device(loaded).items():
            self.assertSame(ours, tree[name].T)


class NumPy(Like, Case):
    like = "numpy"

    def array_class(self):
        return np.ndarray

    def address(self, array):
        return array.ctypes.data

    def test_it_is_writable_and_on_the_host_whatever_the_default_device(self):
        array = bufferry.to_device(numbers(4), like="numpy")
        array += 1
        self.assertSame(array, numbers(4) + 1)
        self.assertSame(bufferry.to_device(numbers(5, ml_dtypes.int4), like="numpy"), numbers(5, ml_dtypes.int4))
        if ON_CUDA:
            self.assertRaisesRegex(BufferError, "GPU", bufferry.to_device, 1, like="numpy", manager=bufferry.Manager())


class Jax(Like, Case):
    like = "jax"

    def array_class(self):
        return self.framework.Array

    def address(self, array):
        return array.unsafe_buffer_pointer()

    def test_memory_outlasts_the_programs_that_were_queued_on_it(self):
        jax = self.framework
        slow = jax.jit(lambda x: jax.lax.fori_loop(0, 20, lambda _, total: total + (x @ x).max(), 0.0))
        totals = [slow(self.put(np.full((256, 256), value, np.float32))) for value in range(10)]
        self.assertEqual([float(total) for total in totals], [20.0 * 256 * value**2 for value in range(10)])

    def test_a_donated_array_gives_the_right_result(self):
        step = self.framework.jit(lambda x: x + 1, donate_argnums=0)
        self.assertSame(step(self.put(numbers(100))), numbers(100) + 1)


class Torch(Like, Case):
    like = "torch"

    def array_class(self):
        return self.framework.Tensor

    def address(self, tensor):
        return tensor.data_ptr()

    def test_a_model_takes_loaded_tensors_and_trains_them_in_place(self):
        torch, folder = self.framework, self.enterContext(tempfile.TemporaryDirectory())
        original = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3))
        bufferry.save(original.state_dict(), folder, shard_bytes=32)
        with torch.device("meta"):
            model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3))
        loaded = bufferry.load(folder, like="torch", manager=self.manager)
        model.load_state_dict(loaded, assign=True)
        weight = model[0].weight
        self.assertEqual(weight.data_ptr(), loaded["0.weight"].data_ptr())
        self.assertTrue(torch.equal(weight.cpu(), original[0].weight))
        weight.sum().backward()
        torch.optim.SGD([weight], lr=1).step()
        self.assertTrue(torch.equal(loaded["0.weight"].cpu(), original[0].weight - 1))

    def test_its_views_are_sources_and_its_dtypes_are_arguments(self):
        torch = self.framework
        tensor = self.put(numbers((6, 8)))
        self.assertSame(bufferry.to_device(tensor[1::2, 3].expand(2, 3)), np.tile(numbers((6, 8))[1::2, 3], (2, 1)))
        self.assertEqual(bufferry.to_device(tensor, cast=torch.bfloat16).dtype, ml_dtypes.bfloat16)
        self.assertRaisesRegex(BufferError, r"at \[0\].*detach", bufferry.to_device, [torch.nn.Parameter(tensor)])

    def test_a_lazily_negated_tensor_is_not_misread(self):
        tensor = self.framework.tensor([1 + 2j]).conj().imag
        self.assertRaisesRegex(BufferError, "resolve_neg", bufferry.to_device, tensor)
        self.assertSame(bufferry.to_device(tensor.resolve_neg()), np.float32([-2]))

    def test_pairs_of_four_bit_floats_pass_through(self):
        torch = self.framework
        pairs = torch.arange(6, dtype=torch.uint8).reshape(2, 3).view(torch.float4_e2m1fn_x2)
        self.assertEqual(bufferry.to_device(pairs).shape, (2, 6))
        back = self.put(pairs)
        self.assertEqual((back.dtype, back.view(torch.uint8).tolist()), (pairs.dtype, [[0, 1, 2], [3, 4, 5]]))
