"""Launches on the host, where the kernel is the code in the block."""
import random
import threading

import bufferry
import numpy as np
from support import Case, held, numbers


class Launch(Case):
    def setUp(self):
        self.manager = bufferry.Manager("host")
        self.x = bufferry.to_device(numbers((3, 4)), manager=self.manager)

    def launch(self):
        return bufferry.launch(manager=self.manager)

    def test_a_kernel_reads_and_writes_our_addresses(self):
        with self.launch() as launch:
            source, result = launch.read(self.x), launch.output((4, 3), np.float32)
            self.assertEqual((source.data_ptr(), source.shape, source.strides), (self.x.address, (3, 4), (16, 4)))
            self.assertFalse(np.asarray(source).flags.writeable or hasattr(source, "__cuda_array_interface__"))
            np.add(np.asarray(source).T, 1, out=np.asarray(result))
            self.assertFalse(result.array.is_ready())
        self.assertSame(result.array, numbers((3, 4)).T + 1)
        self.assertEqual(bufferry.stats(self.manager)["launches"], 1)

    def test_bound_transfers_run_without_a_graph(self):
        x, y = self.x[0], self.x[1:, ::2]
        upload, download = bufferry.bind_upload(x), bufferry.bind_download(y)
        for step in range(3):
            upload.fill(numbers(4) + step)
            with self.launch() as launch:
                source, result = launch.overwrite(x), launch.overwrite(y)
                launch.replay_upload(upload)
                launch.replay_download(download)
                upload.enqueue()
                np.multiply(np.asarray(source).reshape(2, 2), 2, out=np.asarray(result))
                download.enqueue()
            self.assertSame(download.read(), 2 * (numbers((2, 2)) + step))

    def test_parts_of_one_array_are_operands_where_they_lie(self):
        want = numbers((3, 4))
        with self.launch() as launch:
            np.asarray(launch.update(self.x[:, 0]))[:] += np.asarray(launch.read(self.x[:, 3]))
            np.asarray(launch.overwrite(self.x[1, 1:3]))[:] = 9
        want[:, 0] += want[:, 3]
        want[1, 1:3] = 9
        self.assertSame(self.x, want)

    def test_a_new_output_shows_no_earlier_bytes(self):
        address = self.x.address
        del self.x
        with self.launch() as launch:
            result = launch.output((3, 4), np.float32)
            self.assertEqual(result.data_ptr(), address)
            self.assertFalse(np.asarray(result).any())

    def test_an_exception_fails_what_was_to_be_written_until_it_is_overwritten(self):
        with self.assertRaises(ZeroDivisionError), self.launch() as launch:
            launch.update(self.x[0])
            raise ZeroDivisionError("in the kernel")
        for use in bufferry.from_device, bufferry.Array.block_until_ready, np.from_dlpack, bufferry.Array.is_ready:
            self.assertRaisesRegex(bufferry.ProducerFailedError, "ZeroDivisionError.*in the kernel", use, self.x)
        self.assertSame(self.x[1:], numbers((3, 4))[1:])
        self.x[0] = numbers(4)
        self.assertSame(self.x, numbers((3, 4)))

    def test_it_waits_for_a_launch_on_another_thread(self):
        def double():
            with self.launch() as launch:
                np.asarray(launch.update(self.x))[:] *= 2

        thread = threading.Thread(target=double)
        with held(self.x):
            thread.start()
            thread.join(0.12)
            self.assertTrue(thread.is_alive())
        thread.join()
        self.assertSame(self.x, numbers((3, 4)) * 2)

    def test_what_would_wait_for_the_block_itself_is_refused(self):
        with self.launch() as launch:
            launch.update(self.x[0])
            launch.read(self.x[1])
            for refused in (lambda: bufferry.from_device(self.x), lambda: self.x.__setitem__(1, 0),
                            lambda: launch.read(self.x), lambda: launch.update(self.x[1]), launch.__enter__):
                self.assertRaises(bufferry.InvalidStateError, refused)
            self.assertSame(self.x[1], numbers((3, 4))[1])
        self.assertRaisesRegex(bufferry.InvalidStateError, "with block", launch.read, self.x)

    def test_so_is_a_use_of_an_empty_array(self):
        empty = bufferry.to_device(np.zeros((0, 3)), manager=self.manager)
        with self.launch() as launch:
            launch.update(empty)
            for array in empty, empty[:, 1]:
                self.assertRaises(bufferry.InvalidStateError, bufferry.from_device, array)
        self.assertSame(empty, np.zeros((0, 3)))

    def test_among_many_operands_just_those_that_overlap_are_refused(self):
        draw, shape = random.Random(1), (12, 9, 7)
        array = bufferry.to_device(numbers(shape), manager=self.manager)

        def draw_slice(size):
            start = draw.randrange(size)
            return slice(start, start + draw.choice([1, 1, 1, 2, 3, size]), draw.randint(1, 2))

        # Later launches meet the ended loans of the earlier ones.
        for _ in range(5):
            is_taken = np.zeros(shape, bool)
            with self.launch() as launch:
                for _ in range(200):
                    key = tuple(map(draw_slice, shape))
                    if is_taken[key].any():
                        self.assertRaisesRegex(bufferry.InvalidStateError, "still open", launch.read, array[key])
                    else:
                        launch.update(array[key])
                        is_taken[key] = True

    def test_bad_operands_are_refused_and_change_nothing(self):
        with self.launch() as launch:
            for part in self.x[[2, 0, 1]], self.x[::-1]:
                self.assertRaisesRegex(BufferError, "no strides", launch.overwrite, part)
            self.assertRaisesRegex(ValueError, "device|host", launch.read, bufferry.to_device(1))
            self.assertSame(self.x, numbers((3, 4)))
        self.assertRaisesRegex(ValueError, "no streams", bufferry.launch, 7, manager=self.manager)
        self.assertRaisesRegex(ValueError, "no streams", bufferry.bind_upload(self.x).enqueue, 7)
