#!/usr/bin/env python3
"""Times PyTorch, JAX and CuPy on the cases of `measure gpu`, through their ordinary calls.

A framework that is not installed, or sees no GPU, is skipped; if all are, the exit status is 77.
Each runs in a process of its own.
"""
import argparse
import json
import math
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Protocol

TREES = Path(__file__).resolve().parent.parent / "trees"
SKIPPED = 77
# How many times bufferry's time every peer should take.
GOALS = {"256MiB pageable": 1, "1000x256B": 1, "distilgpt2": 2}

Leaves = list[Any]


class Skipped(Exception):
    """The framework cannot run here."""


class Peer(Protocol):
    version: str
    can_pin: bool
    # Whether a buffer keeps its host copy, so that only its first download moves bytes.
    downloads_once: bool

    def host(self, array: Any, pinned: bool) -> Any:
        """A NumPy array, as the framework takes it."""

    def own_stream(self) -> AbstractContextManager[Any]:
        """Gives the calling thread a stream of its own."""

    def upload(self, leaves: Leaves) -> Leaves:
        """Returns when the data has arrived."""

    def download(self, buffers: Leaves, into: Leaves) -> Leaves:
        """Returns the data, which is in `into` where the framework allows that."""


class Torch:
    downloads_once = False

    def __init__(self, cpu: bool) -> None:
        import torch
        if not cpu and not torch.cuda.is_available():
            raise Skipped("it sees no GPU")
        self.torch, self.device = torch, "cpu" if cpu else "cuda"
        self.version, self.can_pin = str(torch.__version__), not cpu

    def host(self, array: Any, pinned: bool) -> Any:
        tensor = self.torch.from_numpy(array)
        return tensor.pin_memory() if pinned else tensor

    def own_stream(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.device == "cpu" else self.torch.cuda.stream(self.torch.cuda.Stream())

    def wait(self) -> None:
        if self.device != "cpu":
            self.torch.cuda.current_stream().synchronize()

    def upload(self, leaves: Leaves) -> Leaves:
        buffers = [leaf.to(self.device, non_blocking=True, copy=True) for leaf in leaves]
        self.wait()
        return buffers

    def download(self, buffers: Leaves, into: Leaves) -> Leaves:
        for buffer, leaf in zip(buffers, into):
            leaf.copy_(buffer, non_blocking=True)
        self.wait()
        return into


class Jax:
    can_pin = False
    downloads_once = True

    def __init__(self, cpu: bool) -> None:
        os.environ["JAX_PLATFORMS"] = "cpu" if cpu else "cuda"
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        import jax
        try:
            jax.devices()
        except (RuntimeError, AssertionError) as error:
            raise Skipped("it sees no GPU") from error
        self.jax, self.version = jax, str(jax.__version__)

    def host(self, array: Any, pinned: bool) -> Any:
        return array

    def own_stream(self) -> AbstractContextManager[Any]:
        return nullcontext()  # JAX chooses its streams itself.

    def upload(self, leaves: Leaves) -> Leaves:
        return list(self.jax.block_until_ready(self.jax.device_put(leaves)))

    def download(self, buffers: Leaves, into: Leaves) -> Leaves:
        return list(self.jax.device_get(buffers))


class Cupy:
    can_pin = True
    downloads_once = False

    def __init__(self, cpu: bool) -> None:
        import cupy
        import cupyx
        if cpu or not cupy.cuda.is_available():
            raise Skipped("it sees no GPU")
        self.cupy, self.cupyx, self.version = cupy, cupyx, str(cupy.__version__)

    def host(self, array: Any, pinned: bool) -> Any:
        if not pinned:
            return array
        copy = self.cupyx.empty_like_pinned(array)
        copy[...] = array
        return copy

    def own_stream(self) -> AbstractContextManager[Any]:
        stream: AbstractContextManager[Any] = self.cupy.cuda.Stream(non_blocking=True)
        return stream

    def upload(self, leaves: Leaves) -> Leaves:
        buffers = [self.cupy.asarray(leaf) for leaf in leaves]
        self.cupy.cuda.get_current_stream().synchronize()
        return buffers

    def download(self, buffers: Leaves, into: Leaves) -> Leaves:
        return [buffer.get(out=leaf) for buffer, leaf in zip(buffers, into)]


FRAMEWORKS: dict[str, Callable[[bool], Peer]] = {"torch": Torch, "jax": Jax, "cupy": Cupy}


def median_time(work: Callable[[Any], object], prepare: Callable[[], object] = lambda: None) -> float:
    """Samples for about half a second. The first two runs warm up, and `prepare` is not timed."""
    times: list[float] = []
    while len(times) < 7 or (sum(times[2:]) < 0.5 and len(times) < 500):
        argument = prepare()
        start = time.perf_counter()
        work(argument)
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def time_tree(peer: Peer, shapes: list[list[int]], pinned: bool) -> dict[str, float]:
    """The seconds for an upload, a download and both."""
    import numpy
    arrays = [numpy.random.default_rng(seed).random(shape, numpy.float32) for seed, shape in enumerate(shapes)]
    leaves = [peer.host(array, pinned) for array in arrays]
    into = [peer.host(numpy.full_like(array, -1), pinned) for array in arrays]
    buffers = peer.upload(leaves)
    if not all(map(numpy.array_equal, arrays, peer.download(buffers, into))):
        raise RuntimeError("the data came back changed")
    fresh = (lambda: peer.upload(leaves)) if peer.downloads_once else (lambda: buffers)
    return {
        "up": median_time(lambda _: peer.upload(leaves)),
        "down": median_time(lambda buffers: peer.download(buffers, into), fresh),
        "there and back": median_time(lambda _: peer.download(peer.upload(leaves), into)),
    }


def time_beside_upload(peer: Peer, pinned: bool, shrink: int) -> float | None:
    """The 99th percentile of a 4-byte upload during one of 1 GiB, or None if that always ended too soon.

    As in `measure`, a probe is due each millisecond and is timed from then. Here it sleeps until it is due, since
    spinning would hold the interpreter's lock, so its time includes waking up.
    """
    import numpy
    large = [peer.host(numpy.ones((256 << 20) // shrink, numpy.float32), pinned)]
    word = [peer.host(numpy.ones(1, numpy.float32), pinned)]
    interval = 1e-3 / shrink

    def upload_large() -> tuple[float, float]:
        with stream:
            start = time.perf_counter()
            peer.upload(large)
            return start, time.perf_counter()

    times: list[float] = []
    stream = peer.own_stream()
    with ThreadPoolExecutor(1) as thread, peer.own_stream():
        thread.submit(upload_large).result()
        peer.upload(word)
        for _ in range(100):
            upload, due, probes = thread.submit(upload_large), time.perf_counter() + interval, []
            while not upload.done() or due < upload.result()[1]:
                time.sleep(max(0, due - time.perf_counter()))
                peer.upload(word)
                probes.append((due, time.perf_counter() - due))
                due += interval
            start, end = upload.result()
            times += [seconds for due, seconds in probes if start <= due < end]
            if len(times) >= 500 // shrink:
                break
    return sorted(times)[math.ceil(0.99 * len(times)) - 1] if times else None


def print_row(case: str, seconds: float, ours: float | None, goal: int | None, is_trial: bool) -> None:
    line = f"  {case:40}{seconds * 1e6:12.1f} µs"
    if ours:
        line += f"{seconds / ours:9.2f} times bufferry's time"
        if goal:
            line += f"; the goal is {goal}, " + ("not judged" if is_trial else "met" if seconds > goal * ours else "SHORT")
    print(line)


def time_framework(name: str, arguments: argparse.Namespace) -> None:
    try:
        peer = FRAMEWORKS[name](arguments.cpu)
    except (ImportError, OSError, Skipped) as reason:
        print(f"{name}: skipped: {reason}")
        sys.exit(SKIPPED)
    rows = map(json.loads, arguments.against.read_text().splitlines() if arguments.against else [])
    ours = {row["case"]: row.get("p99_s", row["median_s"]) for row in rows if row.get("variant") == "bufferry"}
    model = [[int(size) for size in sizes.split(",")]
             for sizes in re.findall(r"f32\[([\d,]+)\]", (TREES / "distilgpt2.txt").read_text())]

    is_trial, shrink = arguments.cpu or arguments.quick, 32 if arguments.quick else 1
    print(f"{name} {peer.version}" + (" (a trial: these times mean nothing)" if is_trial else ""))
    for case, shapes, pinned in [("256MiB pinned", [[64 << 20]], True), ("256MiB pageable", [[64 << 20]], False),
                                 ("4MiB pageable", [[1 << 20]], False), ("1000x256B", [[64]] * 1000, False),
                                 ("4B", [[1]], False), ("distilgpt2", model, False)]:
        if peer.can_pin or not pinned:
            shapes = [[-(-first // shrink), *rest] for first, *rest in shapes]
            for way, seconds in time_tree(peer, shapes, pinned).items():
                row = f"gpu {case} {way}"
                print_row(row, seconds, ours.get(row), GOALS.get(case), is_trial)
    for kind in ["pinned", "pageable"] if peer.can_pin else ["pageable"]:
        row, p99 = f"gpu 4B beside 1GiB {kind}", time_beside_upload(peer, kind == "pinned", shrink)
        if p99 is None:
            print(f"  {row}: every upload ended before a probe was due")
        else:
            print_row(f"{row}, 99%", p99, ours.get(row), None, is_trial)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, metavar="FILE", help="rows from `measure --save FILE gpu`")
    parser.add_argument("--quick", action="store_true", help="shrink the work, to check that it runs")
    parser.add_argument("--cpu", action="store_true", help="use the CPU, to check that it runs")
    parser.add_argument("--only", choices=FRAMEWORKS, help="run one framework, in this process")
    arguments = parser.parse_args()
    if arguments.only:
        return time_framework(arguments.only, arguments)
    command = [sys.executable, __file__, *sys.argv[1:], "--only"]
    runs = [subprocess.run([*command, name], check=False) for name in FRAMEWORKS]
    statuses = {run.returncode for run in runs} - {SKIPPED}
    sys.exit(any(statuses) if statuses else SKIPPED)


if __name__ == "__main__":
    main()
