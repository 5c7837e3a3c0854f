"""Offers and pulls, within a process and between two."""
import collections
import contextlib
import gc
import os
import subprocess
import sys
import tempfile
import unittest.mock
import weakref
from pathlib import Path

import bufferry
import numpy as np
from bufferry import _nixl
from support import (
    Case,
    endpoint_for,
    environment_with,
    held,
    manager_for,
    needs,
    needs_nixl,
    numbers,
)

START = """
import ctypes, os, sys
import bufferry, numpy as np
from support import ON_CUDA, held, numbers

# NIXL would log that it cannot register a stand-in driver's memory.
endpoint = bufferry.Endpoint(stage_device_memory=ON_CUDA)

def send(offer):
    print(bytes(offer.ticket).hex(), flush=True)
    return offer
"""
# Large enough to go directly, and not through staging.
LARGE = (64, 1024)


def fail(array):
    try:
        with bufferry.launch(manager=array.manager) as launch:
            launch.update(array)
            raise KeyError("the kernel's own trouble")
    except KeyError:
        return array


class OneProcess(Case):
    @classmethod
    def setUpClass(cls):
        cls.sender, cls.receiver = endpoint_for(cls.addClassCleanup), endpoint_for(cls.addClassCleanup)

    def test_any_kind_of_leaf_arrives_with_its_type(self):
        ml, whole = needs("ml_dtypes"), numbers((6, 8, 512))
        ours, elsewhere = bufferry.to_device(whole), bufferry.to_device(whole, manager=bufferry.Manager("host"))
        plain = [numbers(LARGE), whole.T, whole[::-2], np.zeros((0, 3)), np.float16(2), 5, memoryview(b"abc"),
                 *(numbers((5, 3), dtype) for dtype in (bool, np.complex64, ml.bfloat16, ml.float8_e5m2, ml.int4))]
        keys = [..., 2, np.s_[1:4], [4, 0, 4], np.s_[:, 3], np.s_[1, [5, 2]], np.s_[::-1, ::2, 7], np.s_[1, 2, 3]]
        tree = [*plain, *(ours[key] for key in keys), elsewhere, bufferry.from_dlpack(whole.T), ours.view(np.uint8)]
        wanted = [*plain, *(whole[key] for key in keys), whole, whole.T, whole.view(np.uint8)]
        for got, want in zip(self.receiver.pull(self.sender.offer(tree).ticket), wanted, strict=True):
            self.assertIs(got.manager, self.receiver.manager)
            self.assertSame(got, want)

    def test_a_tree_may_have_no_array(self):
        for tree in None, {}, (), {"a": [None]}:
            offer = self.sender.offer(tree)
            self.assertEqual(self.receiver.pull(offer.ticket), tree)
            offer.wait(60)

    def test_a_pull_into_slices_changes_only_those(self):
        source = numbers((3, 4096))
        for key in [7, 0, 3], np.s_[2:8:2], np.s_[5:2:-1]:
            cache, want = bufferry.zeros((2, 8, 4096), np.float32), np.zeros((2, 8, 4096), np.float32)
            out = {"v": cache[1, key], "k": cache.reshape(16, 4096)[key]}
            ticket = self.sender.offer({"k": source, "v": source + 1}).ticket
            self.assertIs(self.receiver.pull_into(ticket, out), out)
            want[0, key], want[1, key] = source, source + 1
            self.assertSame(cache, want)

    def test_the_pages_of_a_layer_take_no_temporary_array(self):
        endpoint, source = endpoint_for(self.addCleanup, bufferry.Manager()), numbers((2, 8, 4096))
        cache = bufferry.to_device(source, manager=endpoint.manager)
        before = bufferry.stats(endpoint.manager)["device_to_device"]["bytes"]
        endpoint.pull_into(endpoint.offer(cache[0, [5, 1, 2]]).ticket, cache[1, [7, 0, 3]])
        self.assertEqual(bufferry.stats(endpoint.manager)["device_to_device"]["bytes"], before)
        source[1, [7, 0, 3]] = source[0, [5, 1, 2]]
        self.assertSame(cache, source)

    def test_any_slice_can_be_pulled_into(self):
        for key in np.s_[1, 2, 3], np.s_[:, 3], np.s_[1, ::2, 5], np.s_[2, ::-1, 1:4], np.s_[1, [4, 2], ::3], np.s_[0, :0]:
            for non_blocking in False, True:
                array, want = bufferry.zeros((3, 5, 7), np.float32), np.zeros((3, 5, 7), np.float32)
                want[key] = numbers(want[key].shape) + 1
                self.receiver.pull_into(self.sender.offer(want[key]).ticket, array[key], non_blocking=non_blocking)
                self.assertSame(array, want)

    def test_a_pull_into_numpy_and_into_another_device(self):
        out = np.zeros(LARGE, np.float32, order="F"), bufferry.zeros(3, np.int8, manager=bufferry.Manager("host"))
        self.receiver.pull_into(self.sender.offer((numbers(LARGE), numbers(3, np.int8))).ticket, out)
        self.assertSame(out[0], numbers(LARGE))
        self.assertSame(out[1], numbers(3, np.int8))

    def test_a_refused_pull_writes_nothing_and_leaves_the_offer_its_pull(self):
        ticket = self.sender.offer({"a": numbers(4), "b": numbers(4)}).ticket
        arena, frozen = bufferry.zeros(8, np.float32), numbers(4)
        frozen.flags.writeable = False
        for problem, other in [(r"at \['b'\]: out is float32\[3\], but the offer has float32\[4\]", {"b": arena[5:]}),
                               ("out is int32", {"b": arena[4:].view(np.int32)}), ("shares bytes", {"b": arena[3:7]}),
                               (r"nothing at \['b'\]", {"c": arena[4:]}), ("out has 1 arrays", {}),
                               ("read-only", {"b": frozen})]:
            self.assertRaisesRegex(bufferry.InvalidArgumentError, problem,
                                   self.receiver.pull_into, ticket, {"a": arena[:4], **other})
        for options in {"timeout": -1}, {"like": "pandas"}, {"like": "numpy", "non_blocking": True}:
            self.assertRaises(bufferry.InvalidArgumentError, self.receiver.pull, ticket, **options)
        self.assertRaisesRegex(bufferry.InvalidArgumentError, "only bufferry.Arrays", self.receiver.pull_into,
                               ticket, {"a": arena[:4], "b": numbers(4)}, non_blocking=True)
        self.assertFalse(np.asarray(arena).any())
        self.assertSame(self.receiver.pull(ticket, like="numpy", timeout=None)["b"], numbers(4))

    def test_senseless_terms_are_refused(self):
        for terms in {"pulls": 0}, {"lifetime": 0}, {"lifetime": float("nan")}:
            self.assertRaises(bufferry.InvalidArgumentError, self.sender.offer, 1, **terms)

    def test_an_offer_ends_after_its_pulls(self):
        offer = self.sender.offer(numbers(3), pulls=2, lifetime=float("inf"))
        for _ in range(2):
            self.assertFalse(offer.has_ended())
            self.assertRaises(bufferry.TimedOutError, offer.wait, 0)
            self.assertSame(self.receiver.pull(offer.ticket, timeout=1e12), numbers(3))
        offer.wait(60)
        self.assertTrue(offer.has_ended())
        self.assertRaises(bufferry.ExpiredError, self.receiver.pull, offer.ticket)

    def test_offered_bytes_cannot_be_written_until_the_offer_ends(self):
        array, other = bufferry.to_device(numbers((4, 8))), self.sender.offer(numbers(8), pulls=None)
        for end in bufferry.Offer.withdraw, lambda offer: (self.receiver.pull(offer.ticket), offer.wait(60)):
            offer = self.sender.offer([array[1], array[2:, 0]])
            for write in (lambda: array.__setitem__(1, 0), lambda: array.__setitem__(3, 0), lambda: fail(array),
                          lambda: self.receiver.pull_into(other.ticket, array[1])):
                self.assertRaisesRegex(bufferry.InvalidStateError, "on offer", write)
            array[0] = array[1]
            end(offer)
            array[...] = 9
            self.assertSame(array, np.full((4, 8), 9, np.float32))
        other.withdraw()

    def test_an_expired_offer_says_so_and_frees_its_array(self):
        array = bufferry.zeros(4, np.float32)
        offer = self.sender.offer(array, lifetime=0.001)
        self.assertRaises(bufferry.ExpiredError, offer.wait, 60)
        array[...] = 1
        self.assertRaises(bufferry.ExpiredError, self.receiver.pull, offer.ticket)

    def test_a_dropped_offer_stands_and_keeps_its_arrays(self):
        source, array = numbers(LARGE), bufferry.to_device(numbers(LARGE))
        ticket, alive = self.sender.offer([bufferry.from_dlpack(source), array]).ticket, weakref.ref(source)
        self.assertRaises(bufferry.InvalidStateError, array.__setitem__, ..., 0)
        del source, array
        gc.collect()
        for got in self.receiver.pull(ticket):
            self.assertSame(got, numbers(LARGE))
        # A source is released in the next call.
        self.assertEventually(lambda: self.sender.stats() and alive() is None)

    def test_leaves_become_ready_as_they_are_produced(self):
        early, late = bufferry.to_device(numbers(LARGE)), bufferry.to_device(numbers(LARGE))
        with held(late):
            pulled = self.receiver.pull(self.sender.offer([late, early]).ticket, non_blocking=True)
            self.assertSame(pulled[1], numbers(LARGE))
            self.assertFalse(pulled[0].is_ready())
        self.assertSame(pulled[0], numbers(LARGE))

    def test_a_pull_fails_at_its_timeout_and_waits_answer_ctrl_c(self):
        array, out = bufferry.zeros(4, np.float32), np.ones(4, np.float32)
        with held(array):
            offer = self.sender.offer(array, pulls=None)
            self.assertRaises(bufferry.DeadlineError, self.receiver.pull, offer.ticket, timeout=0.1)
            self.assertInterrupted(self.receiver.pull, offer.ticket, timeout=None)
            self.assertInterrupted(self.receiver.pull_into, offer.ticket, out, timeout=None)
            self.assertInterrupted(offer.wait)
            self.assertEventually(lambda: self.receiver.stats()["pulls"] == 0)
        offer.withdraw()
        offer.wait(60)
        self.assertTrue(out.all())

    def test_leaving_the_block_shuts_it_down(self):
        array = bufferry.zeros(4, np.float32)
        with bufferry.Endpoint(interface="lo", staging_bytes=4 << 20, held_back_limit=1 << 20) as endpoint:
            offer = endpoint.offer(array)
            self.assertEventually(lambda: endpoint.stats()["offers"] == 1)
        for use in offer.wait, lambda: endpoint.offer(1), lambda: endpoint.pull(offer.ticket):
            self.assertRaises(bufferry.ClosedError, use)
        endpoint.shutdown(60)
        array[...] = 1
        self.assertRaises(bufferry.PeerFailedError, self.receiver.pull, offer.ticket)

    def test_an_interface_must_exist(self):
        self.assertRaisesRegex(bufferry.IOFailedError, "no-such-one", bufferry.Endpoint, interface="no-such-one")


class Destinations(Case):
    @classmethod
    def setUpClass(cls):
        cls.endpoint = endpoint_for(cls.addClassCleanup)

    def ticket_for(self, tree):
        return self.endpoint.offer(tree, pulls=None, lifetime=600).ticket

    def test_overlaps_are_refused_whoever_owns_the_memory(self):
        ticket, plain, ours = self.ticket_for([np.ones(4)] * 3), np.zeros(12), bufferry.zeros(12, np.float64)
        for one, other in (plain, plain), (ours, ours), (bufferry.from_dlpack(plain), plain):
            self.assertRaisesRegex(bufferry.InvalidArgumentError, r"at \[2\]: it shares bytes",
                                   self.endpoint.pull_into, ticket, [one[2:6], np.zeros(4), other[:4]])
        even = bufferry.from_dlpack(plain)[:8:2]
        for other in even, plain[6:10]:
            self.assertRaisesRegex(bufferry.InvalidArgumentError, "shares bytes",
                                   self.endpoint.pull_into, ticket, [even, np.zeros(4), other])
        self.assertFalse(plain.any() or np.asarray(ours).any())
        self.endpoint.pull_into(ticket, [even, bufferry.from_dlpack(plain)[1:8:2], plain[8:]])
        self.assertTrue(plain.all())

    def test_the_last_of_tied_arrays_wins(self):
        size = 1 << 21
        ticket = self.ticket_for([np.full(size, value, np.float32) for value in (1, 2, 3, 4)])
        for make, non_blocking in (np.zeros, False), (bufferry.zeros, False), (bufferry.zeros, True):
            for _ in range(5):
                tied, other = make(size, np.float32), make(size, np.float32)
                self.endpoint.pull_into(ticket, [tied, other, tied[:], tied], non_blocking=non_blocking)
                self.assertEqual((np.unique(tied).tolist(), np.unique(other).tolist()), ([4], [2]))
        imports = [bufferry.from_dlpack(array) for array in [np.zeros(size, np.float32)] * 4]
        self.assertRaisesRegex(bufferry.InvalidArgumentError, "only a blocking pull",
                               self.endpoint.pull_into, ticket, imports, non_blocking=True)

    def test_thousands_of_rows_are_told_apart(self):
        source = numbers((4000, 8))
        ticket, cache = self.ticket_for(list(source)), bufferry.zeros(source.shape, np.float32)
        rows = list(cache)[::-1]
        self.assertRaisesRegex(bufferry.InvalidArgumentError, r"at \[3999\]: it shares bytes",
                               self.endpoint.pull_into, ticket, [*rows[:-1], cache[2000:2008, 3]])
        self.endpoint.pull_into(ticket, rows)
        self.assertSame(cache, source[::-1])

    def test_out_needs_containers_of_the_same_kind(self):
        one, two, made_up = np.zeros(4), np.zeros(4), collections.defaultdict(lambda: np.zeros(4), b=np.zeros(4))
        for problem, tree, out in [("a position needs a list", [np.ones(1)], memoryview(one)),
                                   ("a position needs a list", [np.ones(4)], {0: one}),
                                   ("a key needs a mapping", {-1: np.ones(4), 1: np.ones(4)}, [one, two]),
                                   (r"nothing at \['a'\]$", {"a": np.ones(4)}, made_up)]:
            self.assertRaisesRegex(bufferry.InvalidArgumentError, problem, self.endpoint.pull_into, self.ticket_for(tree), out)
        self.assertEqual(list(made_up), ["b"])
        self.endpoint.pull_into(self.ticket_for([np.ones(4), {"unused": None}]), (one,))
        self.assertTrue(one.all())

    def test_after_a_failed_pull_our_arrays_raise_and_others_keep_their_values(self):
        offer = self.endpoint.offer([numbers(4)] * 4)
        offer.withdraw()
        offer.wait(60)
        cache, elsewhere = bufferry.zeros((4, 4), np.float32), bufferry.zeros(4, np.float32, manager=bufferry.Manager("host"))
        ours, plain = [bufferry.zeros((4, 4), np.float32)[1], cache[:, 1], elsewhere], np.full(4, 9, np.float32)
        self.assertRaises(bufferry.ExpiredError, self.endpoint.pull_into, offer.ticket, [*ours, plain])
        for array in ours:
            self.assertRaises(bufferry.ExpiredError, bufferry.from_device, array)
        self.assertSame(cache[:, 2], np.zeros(4, np.float32))
        self.assertSame(plain, np.full(4, 9, np.float32))

    def test_a_timeout_or_ctrl_c_cancels_every_copy_to_other_libraries(self):
        ticket, plain = self.ticket_for([np.ones(4)] * 2), np.zeros((2, 4))
        out = [bufferry.from_dlpack(row) for row in plain]
        with held(out[0]), held(out[1]):
            self.assertRaises(bufferry.DeadlineError, self.endpoint.pull_into, ticket, out, timeout=0.2)
            self.assertInterrupted(self.endpoint.pull_into, ticket, out, timeout=None)
        bufferry.block_until_ready(out)
        self.assertFalse(plain.any())

    def test_ctrl_c_cancels_every_copy_to_our_arrays(self):
        ticket, cache = self.ticket_for([np.ones(4)] * 2), bufferry.zeros((4, 4), np.float64)
        with held(cache):
            self.assertInterrupted(self.endpoint.pull_into, ticket, [cache[:, 0], cache[:, 2]], timeout=None)
        self.assertSame(cache, np.zeros((4, 4)))

    def test_cancel_stops_a_pull_that_does_not_block(self):
        source, cache = bufferry.to_device(np.ones(4)), bufferry.zeros((4, 4), np.float64)
        with held(source):
            ticket = self.endpoint.offer(source, pulls=None).ticket
            array = self.endpoint.pull(ticket, non_blocking=True)
            bufferry.cancel(array)
            self.assertRaises(bufferry.CancelledError, array.block_until_ready, 30)
            for key in 1, np.s_[:, 1]:
                bufferry.cancel(self.endpoint.pull_into(ticket, cache[key], non_blocking=True))
        self.assertSame(cache, np.zeros((4, 4)))

    def test_cancel_stops_every_copy_behind_a_pull_that_has_landed(self):
        ticket, cache = self.ticket_for([np.ones(4)] * 2), bufferry.zeros((4, 4), np.float64)
        with held(cache):
            columns = self.endpoint.pull_into(ticket, [cache[:, 0], cache[:, 2]], non_blocking=True)
            self.assertEventually(lambda: self.endpoint.stats()["pulls"] == 0)
            bufferry.cancel(columns[0])
        self.assertSame(cache, np.zeros((4, 4)))

    def test_a_timeout_behind_earlier_work_leaves_no_old_values_to_read(self):
        for key in 1, np.s_[:, 1]:
            cache = bufferry.zeros((4, 4), np.float64)
            with held(cache):
                self.assertRaises(bufferry.DeadlineError, self.endpoint.pull_into, self.ticket_for(np.ones(4)), cache[key], timeout=0.2)
            with contextlib.suppress(bufferry.DeadlineError):
                self.assertSame(cache[key], np.ones(4))

    def test_a_timeout_ends_each_wait_for_memory(self):
        endpoint = endpoint_for(self.addCleanup, bufferry.Manager(memory_limit=10 << 20))
        cache, source = bufferry.zeros((1 << 19, 2, 2), np.float32, manager=endpoint.manager), numbers((1 << 19, 1, 2))
        ticket = self.ticket_for(source)
        for pull in (lambda **timeout: endpoint.pull(ticket, **timeout),
                     lambda **timeout: endpoint.pull_into(ticket, source.copy(), **timeout),
                     lambda **timeout: endpoint.pull_into(ticket, cache[:, :1], **timeout)):
            self.assertRaises(bufferry.DeadlineError, pull, timeout=0)
            self.assertRaises(bufferry.OutOfMemoryError, pull, timeout=None)
        self.assertRaises(bufferry.OutOfMemoryError, endpoint.offer, cache[:, :1])
        self.assertFalse(np.asarray(cache).any())


class Frameworks(Case):
    def round_trip(self, like, tree):
        """The endpoint, and the tree as it arrives. An offer of imports must take no memory of the manager's."""
        endpoint = endpoint_for(self.addCleanup, manager_for(like))
        offer = endpoint.offer({name: bufferry.from_dlpack(x, manager=endpoint.manager) for name, x in tree.items()})
        self.assertEqual(bufferry.stats(endpoint.manager)["memory"]["peak_in_use"], 0)
        return endpoint, endpoint.pull(offer.ticket, like=like)

    def test_another_librarys_array_may_change_once_it_is_offered(self):
        endpoint, source = endpoint_for(self.addCleanup), numbers(LARGE)
        offer = endpoint.offer(source)
        source[...] = 0
        self.assertSame(endpoint.pull(offer.ticket), numbers(LARGE))

    def test_numpy(self):
        frozen = np.frombuffer(numbers(LARGE).tobytes(), np.float32)
        _, pulled = self.round_trip("numpy", {"w": numbers(LARGE), "frozen": frozen})
        self.assertIsInstance(pulled["w"], np.ndarray)
        self.assertSame(pulled["w"], numbers(LARGE))
        self.assertSame(pulled["frozen"], frozen)

    def test_jax(self):
        jax = needs("jax")
        weights = jax.numpy.asarray(numbers(LARGE), "bfloat16")
        endpoint, pulled = self.round_trip("jax", {"w": weights})
        self.assertIsInstance(pulled["w"], jax.Array)
        self.assertSame(pulled["w"], weights)
        ticket = endpoint.offer(weights + 1).ticket
        self.assertRaisesRegex(bufferry.InvalidArgumentError, "read-only", endpoint.pull_into, ticket, weights)

    def test_torch(self):
        torch = needs("torch")
        device = "cuda" if torch.cuda.is_available() else "cpu"
        trained, served = (torch.nn.Linear(256, 256, dtype=torch.bfloat16, device=device) for _ in range(2))
        endpoint, pulled = self.round_trip("torch", trained.state_dict())
        endpoint.pull_into(endpoint.offer(pulled).ticket, served.state_dict())
        for got in pulled, served.state_dict():
            torch.testing.assert_close(dict(got), dict(trained.state_dict()), rtol=0, atol=0)

    def test_torch_with_tied_weights(self):
        torch, endpoint = needs("torch"), endpoint_for(self.addCleanup, bufferry.Manager("host"))
        trained, served = (torch.nn.Sequential(*[torch.nn.Linear(256, 256)] * 2) for _ in range(2))
        endpoint.pull_into(endpoint.offer(trained.state_dict()).ticket, served.state_dict())
        torch.testing.assert_close(served.state_dict(), trained.state_dict(), rtol=0, atol=0)
        self.assertRaisesRegex(bufferry.InvalidArgumentError, "a position needs a list",
                               endpoint.pull_into, endpoint.offer([torch.ones(4)]).ticket, torch.zeros(3, 4))

    def test_an_offer_outlives_the_storage_of_its_tensor(self):
        torch, endpoint = needs("torch"), endpoint_for(self.addCleanup)
        tensor = torch.tensor(numbers(LARGE))
        offer = endpoint.offer(tensor)
        tensor.zero_().untyped_storage().resize_(0)
        self.assertSame(endpoint.pull(offer.ticket), numbers(LARGE))


class TwoProcesses(Case):
    def setUp(self):
        self.endpoint = endpoint_for(self.addCleanup)

    def start(self, program):
        """A sender. It goes on past `input()` when it is told to."""
        sender = self.enterContext(subprocess.Popen(
            [sys.executable, "-c", START + program], env=environment_with(), text=True,
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE))
        self.addCleanup(sender.kill)
        return sender

    def ticket_of(self, sender):
        return bufferry.Ticket.from_bytes(bytes.fromhex(sender.stdout.readline() or self.fail(sender.stderr.read())))

    def assertEndsWell(self, sender):
        self.assertEqual((sender.communicate("\n", timeout=120), sender.returncode), (("", ""), 0))

    def test_a_dict_of_weights_arrives_as_the_same_dict(self):
        sender = self.start("""
layers = [{"w": bufferry.to_device(numbers((300, 1024)) + n, cast="float16"), "b": numbers(9, np.int64)} for n in range(3)]
send(endpoint.offer({"layers": layers, "step": 7, "unused": None})).wait()
assert endpoint.stats()["bytes_sent"] >= 3 * 300 * 1024 * 2
""")
        pulled = self.endpoint.pull(self.ticket_of(sender))
        self.assertEqual((list(pulled), pulled["unused"], len(pulled["layers"])), (["layers", "step", "unused"], None, 3))
        self.assertSame(pulled["step"], 7)
        for number, layer in enumerate(pulled["layers"]):
            self.assertSame(layer["w"], numbers((300, 1024), np.float16) + number)
            self.assertSame(layer["b"], numbers(9, np.int64))
        self.assertEndsWell(sender)

    def test_a_failed_producer_reaches_the_receiver_with_its_cause(self):
        sender = self.start("""
from test_remote import fail
send(endpoint.offer({"good": numbers(5), "bad": fail(bufferry.zeros(5, np.float32))}, pulls=None))
input()
""")
        ticket = self.ticket_of(sender)
        self.assertRaisesRegex(bufferry.ProducerFailedError, "the kernel's own trouble", self.endpoint.pull, ticket)
        pulled = self.endpoint.pull(ticket, non_blocking=True)
        self.assertRaises(bufferry.ProducerFailedError, pulled["bad"].block_until_ready)
        self.assertSame(pulled["good"], numbers(5))
        self.assertEndsWell(sender)

    def test_a_sender_that_is_killed_or_exits_with_its_endpoint_open_fails_the_pull(self):
        for end in subprocess.Popen.kill, self.assertEndsWell:
            sender = self.start("""
late = bufferry.zeros(1 << 20, np.float32)
never = held(late)
never.__enter__()
ctypes.pythonapi.Py_IncRef(ctypes.py_object(never))  # Its end would wait for a thread that the exit has stopped.
send(endpoint.offer([numbers(1 << 20), late]))
input()
""")
            early, late = self.endpoint.pull(self.ticket_of(sender), non_blocking=True, timeout=120)
            self.assertSame(early, numbers(1 << 20))
            end(sender)
            self.assertRaises(bufferry.PeerFailedError, late.block_until_ready)

    def test_a_receiver_may_exit_in_the_middle_of_its_pulls(self):
        offer = self.endpoint.offer(numbers(1 << 22), pulls=None, lifetime=600)
        self.output_of(START + f"""
ticket = bufferry.Ticket.from_bytes({bytes(offer.ticket)})
pulled = [endpoint.pull(ticket, non_blocking=True) for _ in range(8)]
pulled[0].block_until_ready()
""")
        self.assertSame(self.endpoint.pull(offer.ticket), numbers(1 << 22))

    def test_a_forked_child_gets_errors_and_leaves_its_parent_working(self):
        self.output_of(START + """
with endpoint:
    offer = endpoint.offer(numbers(1 << 16))
    if os.fork() == 0:
        for use in (endpoint.stats, endpoint.shutdown, offer.wait, offer.withdraw, offer.has_ended,
                    lambda: endpoint.offer(1), lambda: endpoint.pull(offer.ticket)):
            try:
                use()
                sys.exit(f"{use} should have been refused")
            except bufferry.ForkedError:
                pass
        sys.exit()
    assert os.wait()[1] == 0
    assert (endpoint.pull(offer.ticket, like="numpy") == numbers(1 << 16)).all()
""")


class TwoProcessesOverTcp(TwoProcesses):
    """Only here can a read still be in flight when a process ends."""

    def setUp(self):
        self.enterContext(unittest.mock.patch.dict(os.environ, UCX_TLS="tcp"))
        super().setUp()


class FindingNixl(Case):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def test_where_it_is_missing_the_error_says_how_to_install_it(self):
        # A process that has loaded NIXL keeps it.
        message = self.output_of(f"""
import bufferry
try:
    bufferry.Endpoint(nixl={os.fspath(self.folder)!r})
except bufferry.UnavailableError as error:
    print(error)
""")
        self.assertRegex(message, f"pip install .*{self.folder.name}")

    def test_only_the_right_version_counts_and_the_variable_comes_first(self):
        for name, version in ("nixl_cu13", "0.1"), ("nixl_cu12", "0.2"):
            (about := self.folder / f"{name}-{version}.dist-info").mkdir()
            (about / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        self.enterContext(unittest.mock.patch.object(sys, "path", [os.fspath(self.folder)]))
        with unittest.mock.patch.dict(os.environ, BUFFERRY_NIXL=""):
            self.assertEqual([_nixl.folder(version) for version in ("0.1", "0.2", "0.3")], [sys.path[0], sys.path[0], None])
        with unittest.mock.patch.dict(os.environ, BUFFERRY_NIXL="elsewhere"):
            self.assertIsNone(_nixl.folder("0.1"))

    def test_an_endpoint_uses_the_environments_own_without_importing_it(self):
        program = f"""
import os, sys, bufferry
del os.environ["BUFFERRY_NIXL"]
sys.path.append({needs_nixl()!r})
bufferry.Endpoint().shutdown()
print([name for name in sys.modules if name.startswith("nixl")])
"""
        self.assertEqual(self.output_of(program, HOME=os.fspath(self.folder)), "[]\n")
