"""PyTorch makes the calls, eager and compiled. It runs on a GPU where both sides have one."""
import signal
import unittest
from concurrent.futures import ThreadPoolExecutor

import bufferry
import numpy as np
from support import ON_CUDA, Case, needs, numbers

torch = needs("torch")
calls = needs("bufferry.torch")

DEVICE = "cuda" if ON_CUDA and torch.cuda.is_available() else "cpu"
ROW = ((3,), torch.float32)


def tensor(array):
    return torch.from_numpy(array).to(DEVICE)


def in_each_mode(function):
    yield function
    for backend in "aot_eager", "inductor":
        torch.compiler.reset()
        yield torch.compile(function, fullgraph=True, backend=backend)


class Operators(Case):
    def setUp(self):
        self.manager = bufferry.Manager()
        self.manager.attach("test")
        self.addCleanup(bufferry.detach, "test")

    def push(self, *arrays):
        self.manager.infeed.push(arrays, timeout=60)

    def pop(self):
        return self.manager.outfeed.pop(60)

    def assertFeedsEmpty(self):
        stats = bufferry.stats(self.manager)
        self.assertEqual((stats["infeed"], stats["outfeed"], calls.offloaded("test")), (0, 0, 0))

    def test_the_compiler_neither_drops_nor_merges_nor_reorders_calls(self):
        def step():
            calls.infeed("test", ROW, device=DEVICE)
            [first], [second] = (calls.infeed("test", ROW, device=DEVICE) for _ in range(2))
            # The first to be given takes the longest to compute, and the second is given twice.
            calls.outfeed("test", (first + second).cumsum(0).flip(0))
            calls.outfeed("test", first)
            calls.outfeed("test", first)
            calls.offload("test", first)
            calls.offload("test", second)
            calls.offload("test", second)
            calls.reload("test", ROW, device=DEVICE)
            [newer], [older] = (calls.reload("test", ROW, device=DEVICE) for _ in range(2))
            return 10 * older + newer

        for program in in_each_mode(step):
            for start in 0, 5:
                unused, first, second = np.arange(start, start + 9, dtype=np.float32).reshape(3, 3)
                for value in unused, first, second:
                    self.push(value)
                self.assertSame(program().cpu(), 10 * first + second)
                for value in np.cumsum(first + second)[::-1], first, first:
                    self.assertSame(*self.pop(), value)
                self.assertFeedsEmpty()

    def test_a_call_on_a_constant_is_not_made_while_it_is_traced(self):
        def report():
            calls.outfeed("test", torch.tensor(7, device=DEVICE))

        for program in in_each_mode(report):
            program()
            self.assertSame(*self.pop(), np.int64(7))
            self.assertFeedsEmpty()

    def test_an_operand_is_copied_before_the_program_overwrites_it(self):
        def count(x):
            for _ in range(3):
                calls.outfeed("test", x.add_(1))

        for program in in_each_mode(count):
            program(tensor(numbers(3)))
            for step in 1, 2, 3:
                self.assertSame(*self.pop(), numbers(3) + step)

    def test_a_backward_pass_reloads_what_the_forward_pass_offloaded(self):
        class Square(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                calls.offload("test", x, key="x")
                return x * x

            @staticmethod
            def backward(context, dy):
                [x] = calls.reload("test", (dy.shape, dy.dtype), device=dy.device, key="x")
                return 2 * x * dy

        for program in in_each_mode(lambda x: Square.apply(Square.apply(x) + 1).sum()):
            x = tensor(numbers(5)).requires_grad_()
            loss = program(x)
            self.assertEqual(calls.offloaded("test", "x"), 2)
            loss.backward()
            self.assertSame(x.grad.cpu(), 4 * numbers(5) * (numbers(5) ** 2 + 1))
            self.assertFeedsEmpty()

    def test_one_compilation_serves_any_size(self):
        def swap(x):
            calls.offload("test", x.T)
            return calls.reload("test", (x.T.shape, x.dtype), device=x.device)[0]

        program = torch.compile(swap, fullgraph=True, dynamic=True, backend="aot_eager")
        program(tensor(numbers((2, 3))))
        with torch.compiler.set_stance("fail_on_recompile"):
            self.assertSame(program(tensor(numbers((7, 4)))).cpu(), numbers((7, 4)).T)

    def test_types_views_and_empty_tensors_pass_through(self):
        matrix = tensor(numbers((4, 6)))
        views = [matrix.T, matrix[1:, ::2], matrix[2], matrix[1, 1], matrix[:0], matrix[0].expand(2, 6),
                 (matrix * 1j).conj(), (matrix * 1j).conj().imag, matrix.bool(), matrix.long()]
        calls.outfeed("test", *views)
        for got, view in zip(self.pop(), views, strict=True):
            self.assertSame(got, view.numpy(force=True))

        views += [matrix.bfloat16(), matrix.to(torch.float8_e4m3fn)]
        calls.offload("test", *views)
        restored = calls.reload("test", *((view.shape, view.dtype) for view in views), device=DEVICE)
        for got, view in zip(restored, views, strict=True):
            self.assertEqual((got.dtype, got.device, got.tolist()), (view.dtype, view.device, view.tolist()))

    def test_a_loop_streams_more_batches_than_the_queues_hold_while_other_threads_serve_them(self):
        batches = numbers((50, 16, 100))
        with ThreadPoolExecutor(2) as pool:
            feeding = pool.submit(lambda: list(map(self.push, batches)))
            reports = pool.submit(lambda: [self.pop()[0] for _ in batches])
            for _ in batches:
                calls.outfeed("test", 2 * calls.infeed("test", ((16, 100), torch.float32), device=DEVICE)[0])
        feeding.result()
        self.assertSame(np.stack(reports.result()), 2 * batches)

    @unittest.skipUnless(DEVICE == "cuda", "it needs PyTorch on a GPU")
    def test_calls_follow_the_current_stream(self):
        self.push(numbers(3))
        with torch.cuda.stream(torch.cuda.Stream()):
            [x] = calls.infeed("test", ROW, device=DEVICE)
            torch.cuda._sleep(100_000_000)
            calls.outfeed("test", x.add_(1))
            x.zero_()
        self.assertSame(*self.pop(), numbers(3) + 1)

    def test_a_wait_times_out_or_is_interrupted_and_a_closed_feed_ends(self):
        with self.assertRaisesRegex(bufferry.TimedOutError, 'infeed of "test"'):
            calls.infeed("test", ROW, device=DEVICE, timeout_ms=120)

        self.addCleanup(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, signal.default_int_handler))
        for _ in range(8):
            calls.outfeed("test", tensor(numbers(3)))
        for wait in (lambda: calls.infeed("test", ROW, device=DEVICE, timeout_ms=-1),
                     lambda: calls.outfeed("test", tensor(numbers(3)), timeout_ms=-1)):
            with self.assertRaises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.2)
                wait()
        self.assertEqual(bufferry.stats(self.manager)["outfeed"], 8)

        self.manager.infeed.close()
        with self.assertRaises(bufferry.ClosedError):
            calls.infeed("test", ROW, device=DEVICE)

    def test_a_value_of_another_shape_is_refused_and_keeps_its_place(self):
        self.push(numbers(4))
        calls.offload("test", tensor(numbers(4)))
        for take in calls.infeed, calls.reload:
            with self.assertRaisesRegex(bufferry.InvalidArgumentError, r"f32\[4\].*f32\[3\]"):
                take("test", ROW, device=DEVICE)
            self.assertSame(take("test", ((4,), torch.float32), device=DEVICE)[0].cpu(), numbers(4))

    def test_bad_calls_are_refused_by_name(self):
        x, freed = tensor(numbers(3)), torch.ones(8, device=DEVICE)[4:]
        freed.untyped_storage().resize_(0)
        for error, pattern, call in [
            (bufferry.InvalidArgumentError, "freed", lambda: calls.offload("test", freed)),
            (bufferry.NotFoundError, '"other"', lambda: calls.outfeed("other", x)),
            (bufferry.NotFoundError, 'key "a"', lambda: calls.reload("test", ROW, device=DEVICE, key="a")),
            (bufferry.InvalidArgumentError, "one device", lambda: calls.outfeed("test")),
            (bufferry.UnsupportedError, "dense", lambda: calls.outfeed("test", x.to_sparse())),
            (bufferry.UnsupportedError, "u4", lambda: calls.infeed("test", ((2,), torch.uint4))),
            (TypeError, "bits8", lambda: calls.infeed("test", ((2,), torch.bits8))),
        ]:
            with self.subTest(pattern), self.assertRaisesRegex(error, pattern):
                call()
        self.assertFeedsEmpty()
