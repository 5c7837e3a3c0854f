"""A thread keeps a few batches ahead."""
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import bufferry
import numpy as np
from support import Case, manager_for, needs


def threads():
    return [thread for thread in threading.enumerate() if thread.name == "bufferry-prefetch"]


class Prefetch(Case):
    def tearDown(self):
        self.assertEventually(lambda: not threads())

    def test_batches_come_in_order_even_from_one_reused_array(self):
        def batches():
            reused = np.empty(1000, np.int32)
            for index in range(20):
                reused[:] = index
                yield {"x": reused}

        got = list(bufferry.prefetch(batches()))
        self.assertSame([np.asarray(batch["x"]) for batch in got], np.int32(np.arange(20).repeat(1000).reshape(20, -1)))
        self.assertEqual(list(bufferry.prefetch([])), [])
        self.assertEqual(list(bufferry.prefetch([None, ()])), [None, ()])

    def test_it_stays_just_so_far_ahead_and_frees_what_was_not_taken(self):
        manager = bufferry.Manager()

        def uploaded():
            return bufferry.stats(manager)["to_device"]["bytes"] // 8

        with bufferry.prefetch(itertools.count(), 3, manager=manager) as batches:
            for taken in range(3):
                self.assertEventually(lambda want=taken + 3: uploaded() == want)
                time.sleep(0.02)
                self.assertEqual(uploaded(), taken + 3)
                next(batches)
        self.assertEventually(lambda: bufferry.stats(manager)["memory"]["in_use"] == 0)
        self.assertEqual(list(batches), [])

    def test_an_error_comes_in_its_turn(self):
        def broken():
            yield 1
            raise KeyError("the third file")

        for source, error in (broken(), KeyError), ([1, "text"], TypeError):
            batches = bufferry.prefetch(source)
            self.assertSame(next(batches), 1)
            self.assertRaises(error, next, batches)
            self.assertEqual(list(batches), [])
        self.assertRaisesRegex(ValueError, "depth", bufferry.prefetch, [], 0)
        self.assertRaisesRegex(ValueError, "like", bufferry.prefetch, [], like="pandas")
        self.assertRaises(TypeError, bufferry.prefetch, 3)

    def test_several_consumers_all_see_the_end(self):
        may_end = threading.Event()
        batches = bufferry.prefetch(iter(may_end.wait, True))
        threading.Timer(0.1, may_end.set).start()
        with ThreadPoolExecutor(4) as pool:
            self.assertEqual(list(pool.map(list, [batches] * 4)), [[]] * 4)

    def test_leaving_the_loop_stops_the_thread(self):
        for _ in bufferry.prefetch(itertools.count()):
            self.assertEqual(len(threads()), 1)
            break

    def test_a_data_loader_forks_its_workers_for_each_epoch(self):
        torch, manager = needs("torch"), manager_for("torch")
        data = torch.arange(64.0).reshape(32, 2)
        loader = torch.utils.data.DataLoader(data, batch_size=4, num_workers=2, multiprocessing_context="fork")
        for _ in range(3):
            got = torch.cat(list(bufferry.prefetch(loader, like="torch", manager=manager)))
            self.assertTrue(torch.equal(got.cpu(), data))
        self.assertEqual(bufferry.stats(manager)["to_device"]["bytes"], 3 * 256)
