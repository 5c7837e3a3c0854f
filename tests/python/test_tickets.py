"""Tickets as bytes, sound and unsound."""
import collections
import json
import pickle
import struct
import tempfile
import zlib
from pathlib import Path

import bufferry
import numpy as np
from bufferry import Ticket
from support import Case, endpoint_for, numbers
from test_lifetimes import BINDING


def sealed(body):
    return body + struct.pack("<I", zlib.crc32(body))


def wrapped(structure, plain, version=1):
    """A ticket with any tree and a right checksum."""
    text = structure if isinstance(structure, bytes) else json.dumps(structure).encode()
    return sealed(b"BFPY" + struct.pack("<II", version, len(text)) + text + plain)


class Tickets(Case):
    @classmethod
    def setUpClass(cls):
        cls.endpoint = endpoint_for(cls.addClassCleanup)

    def ticket_for(self, tree):
        return self.endpoint.offer(tree, pulls=None, lifetime=600).ticket

    def test_it_comes_back_from_bytes_and_from_a_pickle(self):
        ticket = self.ticket_for({"a": numbers((2, 3)), 7: [None, numbers((), np.int8)]})
        data = bytes(ticket)
        for again in *map(Ticket.from_bytes, (data, bytearray(data), memoryview(data))), pickle.loads(pickle.dumps(ticket)):
            self.assertEqual((again, hash(again), bytes(again)), (ticket, hash(ticket), data))
            self.assertEqual(again.shape, {"a": (2, 3), 7: [None, ()]})
            self.assertEqual(again.dtype, {"a": np.float32, 7: [None, np.int8]})
            self.assertEqual(again.address, self.endpoint.address)
        self.assertNotEqual(ticket, self.ticket_for(1))
        self.assertEqual(self.endpoint.address[0], "127.0.0.1")
        self.assertRaises(TypeError, Ticket.from_bytes, data.hex())
        self.assertRaises(TypeError, self.endpoint.pull, data)

    def test_an_array_or_a_tuple_has_the_bytes_of_rust_and_any_tree_can_have_them(self):
        for tree in numbers(3), (numbers(3),), (numbers(3), 1):
            self.assertEqual(bytes(self.ticket_for(tree))[:4], b"BFRT")
        ticket = self.ticket_for({"b": [numbers(3)], "a": numbers(2, np.uint8)})
        self.assertEqual((bytes(ticket)[:4], bytes(ticket.plain())[:4]), (b"BFPY", b"BFRT"))
        first, second = self.endpoint.pull(Ticket.from_bytes(bytes(ticket.plain())))
        self.assertSame(first, numbers(3))
        self.assertSame(second, numbers(2, np.uint8))

    def test_c_pulls_what_python_offers_and_python_what_c_offers_in_any_layout(self):
        self.output_of(BINDING + """
theirs, ours = make("endpoint_open", manager, None), bufferry.Endpoint(bufferry.Manager("host"))
library.bufferry_ticket_as_bytes.restype = c_void_p

def zeros(shape):
    return make("buffer_allocate_zeroed", manager, make("shape_parse", shape))

def offered(buffer):
    ticket, size = make("offer_ticket", make("offer", theirs, buffer, None, None)), c_size_t()
    start = library.bufferry_ticket_as_bytes(ticket, byref(size))
    return bufferry.Ticket.from_bytes(ctypes.string_at(start, size.value))

tree, buffer = {"w": np.arange(15.0).reshape(3, 5), "b": np.int8([1, 2])}, zeros(b"(f64[3,5]{0,1:T(2,2)}, s8[2])")
data = bytes(ours.offer(tree).ticket.plain())
make("pull_into", theirs, make("ticket_from_bytes", data, c_size_t(len(data))), buffer, None, c_int64(60 * 10**9))
np.testing.assert_equal(ours.pull(offered(buffer), like="numpy"), tuple(tree.values()))

np.testing.assert_equal(ours.pull(offered(zeros(b"((u8[2], ()), f32[])")), like="numpy"), (([0, 0], ()), 0))
np.testing.assert_raises_regex(bufferry.UnsupportedError, "fixed shape", ours.pull, offered(zeros(b"f32[<=4]")))
""")

    def test_special_containers_arrive_as_plain_ones(self):
        pair = collections.namedtuple("Pair", "x y")
        pulled = self.endpoint.pull(self.ticket_for(collections.OrderedDict(z=pair(1, 2), a={}, é=[])))
        self.assertEqual((type(pulled), list(pulled), type(pulled["z"])), (dict, ["z", "a", "é"], tuple))
        self.assertEqual((pulled["a"], pulled["é"]), ({}, []))

    def test_a_tree_that_it_cannot_carry_is_refused_before_there_is_an_offer(self):
        before = self.endpoint.stats()["offers"]
        for key in (1, 2), 0.5, None, b"name", 1 << 64, "\ud800":
            self.assertRaisesRegex(TypeError, "only keys that are strings or", self.endpoint.offer, {key: 1})
        self.assertRaisesRegex(bufferry.InvalidArgumentError, "has room for", self.endpoint.offer, {"x" * (4 << 20): 1})
        self.assertRaisesRegex(TypeError, r"at \['b'\]: a str is not an array", self.endpoint.offer, {"a": 1, "b": ""})
        self.assertEqual(self.endpoint.stats()["offers"], before)

    def test_every_cut_and_every_changed_byte_is_refused(self):
        ticket = self.ticket_for({"a": numbers(3)})
        for data in bytes(ticket), bytes(ticket.plain()):
            self.assertRaises(bufferry.BadTicketError, Ticket.from_bytes, data + b"\0")
            for at in range(len(data)):
                self.assertRaises(bufferry.BadTicketError, Ticket.from_bytes, data[:at])
                changed = data[:at] + bytes([data[at] ^ 0x40]) + data[at + 1:]
                self.assertRaises(bufferry.UnsupportedError if 4 <= at < 8 else bufferry.BadTicketError, Ticket.from_bytes, changed)
        self.assertRaises(bufferry.BadTicketError, Ticket.from_bytes, pickle.dumps(ticket))

    def test_a_tree_that_does_not_fit_is_refused_despite_its_checksum(self):
        plain = bytes(self.ticket_for((1, 2)))
        self.assertEqual(Ticket.from_bytes(wrapped([{"dict": ["a", -1]}, "array", "array"], plain)).shape, {"a": (), -1: ()})
        for problem, structure in [
            ("ends early", []),
            ("ends early", [{"list": (1 << 64) - 1}, "array", "array"]),
            ("goes on after", ["array", "array"]),
            ("fewer arrays", ["array"]),
            ("more arrays", [{"tuple": 3}, "array", "array", "array"]),
            ("a key twice", [{"dict": ["a", "a"]}, "array", "array"]),
            ("levels deep", [{"list": 1}] * 100_000),
            ("cannot be read", [{"class": "os.system"}]),
            ("cannot be read", b'[{"dict":' + b"[" * 100_000),
            ("takes over", b" " * (5 << 20)),
        ]:
            self.assertRaisesRegex(bufferry.BadTicketError, problem, Ticket.from_bytes, wrapped(structure, plain))
        self.assertRaises(bufferry.BadTicketError, Ticket.from_bytes, sealed(b"BFPY" + struct.pack("<II", 1, 99)))
        self.assertRaisesRegex(bufferry.UnsupportedError, "2", Ticket.from_bytes, wrapped([], plain, version=2))

    def test_a_long_key_over_many_arrays_takes_little_memory(self):
        data = wrapped([{"dict": ["k" * 500_000]}, {"list": 2000}, *["array"] * 2000], bytes(self.ticket_for((1,) * 2000)))
        path = Path(self.enterContext(tempfile.TemporaryDirectory())) / "ticket"
        path.write_bytes(data)
        growth = self.output_of(f"""
import pathlib, bufferry, numpy as np
def peak():
    return int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
endpoint, ticket = bufferry.Endpoint(), bufferry.Ticket.from_bytes(pathlib.Path({str(path)!r}).read_bytes())
before = peak()
for problem, count in ("out has 1 arrays", 1), ("nothing at", 2000):
    np.testing.assert_raises_regex(ValueError, problem, endpoint.pull_into, ticket, dict(w=[np.zeros(1)] * count))
print((peak() - before) >> 10)
""")
        self.assertLess(int(growth), 100, "MiB, where a path for each array takes 1,000")

    def test_equal_leaves_share_their_description(self):
        first, second = Ticket.from_bytes(bytes(self.ticket_for([np.zeros((1,) * 30)] * 2))).shape
        self.assertEqual(first, (1,) * 30)
        self.assertIs(first, second)

    def test_a_forged_secret_gets_nothing_and_the_real_one_still_works(self):
        ticket = self.ticket_for(numbers(3))
        body = bytearray(bytes(ticket)[:-4])
        body[4 + 4 + 16 + 2] ^= 1
        self.assertRaises(bufferry.ExpiredError, self.endpoint.pull, Ticket.from_bytes(sealed(body)))
        self.assertSame(self.endpoint.pull(ticket), numbers(3))
