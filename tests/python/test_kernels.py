"""Other libraries' kernels on our arrays. They need a real GPU."""
import unittest

import bufferry
import numpy as np
from support import ON_CUDA, Case, needs, numbers

try:
    import triton
    import triton.language as tl

    @triton.jit
    def double(source, result, count, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(result + at, 2 * tl.load(source + at, mask=at < count), mask=at < count)
except ModuleNotFoundError:
    pass

COUNT = 1 << 20


class Kernels(Case):
    def setUp(self):
        self.torch, self.values = needs("torch"), numbers(COUNT)
        if not (ON_CUDA and self.torch.cuda.is_available()):
            raise unittest.SkipTest("it needs a GPU that PyTorch can use")

    def test_triton_on_the_default_stream_and_on_another(self):
        needs("triton")
        for stream in self.torch.cuda.default_stream(), self.torch.cuda.Stream():
            source = bufferry.to_device(self.values)
            with self.torch.cuda.stream(stream), bufferry.launch() as launch:
                self.assertEqual(launch.stream, stream.cuda_stream or 1)
                result = launch.output(COUNT, np.float32)
                double[(COUNT // 1024,)](launch.read(source), result, COUNT, BLOCK=1024)
            self.assertSame(result.array, 2 * self.values)

    def test_cupy_on_a_column(self):
        cupy, array = needs("cupy"), bufferry.to_device(self.values.reshape(-1, 4))
        with cupy.cuda.Stream(non_blocking=True), bufferry.launch() as launch:
            column = cupy.asarray(launch.update(array[:, 1]))
            column += 1
        self.assertSame(array, self.values.reshape(-1, 4) + np.float32([0, 1, 0, 0]))

    def test_a_torch_graph_replays_our_transfers_around_a_triton_kernel(self):
        needs("triton")
        x, y = bufferry.zeros(COUNT, np.float32), bufferry.zeros(COUNT, np.float32)
        upload, download, graph = bufferry.bind_upload(x), bufferry.bind_download(y), self.torch.cuda.CUDAGraph()
        with bufferry.launch() as launch:
            operands = launch.read(x), launch.overwrite(y)
            double[(COUNT // 1024,)](*operands, COUNT, BLOCK=1024)
        with self.torch.cuda.graph(graph):
            upload.enqueue()
            double[(COUNT // 1024,)](*operands, COUNT, BLOCK=1024)
            download.enqueue()
        for step in range(5):
            upload.fill(self.values + step)
            with bufferry.launch() as launch:
                launch.overwrite(y)
                launch.replay_upload(upload)
                launch.replay_download(download)
                graph.replay()
            self.assertSame(download.read(), 2 * (self.values + step))

    def test_a_tensor_outlasts_its_kernels_on_a_side_stream(self):
        torch, side, sums = self.torch, self.torch.cuda.Stream(), []
        for step in range(10):
            tensor = bufferry.to_device(np.full(COUNT, step, np.float32), like="torch")
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                torch.cuda._sleep(20_000_000)
                sums.append(tensor.double().sum())
            del tensor
        side.synchronize()
        self.assertEqual([int(total) for total in sums], [step * COUNT for step in range(10)])
