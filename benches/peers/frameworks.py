#!/usr/bin/env python3
"""Times PyTorch, JAX and CuPy on the cases of `measure gpu`, through their ordinary calls.

A framework that is not installed, or sees no GPU, is skipped; if all are, the exit status is 77.
Each runs in a process of its own.
"""
import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

TREES = Path(__file__).resolve().parent.parent / "trees"
SKIPPED = 77


class Skipped(Exception):
    """The framework cannot run here."""


class Torch:
    def __init__(self, cpu):
        import torch
        if not cpu and not torch.cuda.is_available():
            raise Skipped("it sees no GPU")
        self.torch, self.version, self.device = torch, torch.__version__, "cpu" if cpu else "cuda"
        self.wait = (lambda: None) if cpu else torch.cuda.synchronize

    def host(self, array, pinned):
        tensor = self.torch.from_numpy(array)
        return tensor.pin_memory() if pinned else tensor

    def upload(self, leaves):
        buffers = [leaf.to(self.device, non_blocking=True, copy=True) for leaf in leaves]
        self.wait()
        return buffers

    def download(self, buffers, into):
        for buffer, leaf in zip(buffers, into):
            leaf.copy_(buffer, non_blocking=True)
        self.wait()
        return into


class Jax:
    # An array keeps its host copy, so only its first download moves bytes.
    downloads_once = True

    def __init__(self, cpu):
        os.environ["JAX_PLATFORMS"] = "cpu" if cpu else "cuda"
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        import jax
        try:
            jax.devices()
        except (RuntimeError, AssertionError) as error:
            raise Skipped("it sees no GPU") from error
        self.jax, self.version = jax, jax.__version__

    def host(self, array, pinned):
        return None if pinned else array

    def upload(self, leaves):
        return self.jax.block_until_ready(self.jax.device_put(leaves))

    def download(self, buffers, into):
        return self.jax.device_get(buffers)


class Cupy:
    def __init__(self, cpu):
        import cupy
        import cupyx
        if cpu or not cupy.cuda.is_available():
            raise Skipped("it sees no GPU")
        self.cupy, self.cupyx, self.version = cupy, cupyx, cupy.__version__

    def host(self, array, pinned):
        if not pinned:
            return array
        copy = self.cupyx.empty_like_pinned(array)
        copy[...] = array
        return copy

    def upload(self, leaves):
        buffers = [self.cupy.asarray(leaf) for leaf in leaves]
        self.cupy.cuda.get_current_stream().synchronize()
        return buffers

    def download(self, buffers, into):
        return [buffer.get(out=leaf) for buffer, leaf in zip(buffers, into)]


FRAMEWORKS = {"torch": Torch, "jax": Jax, "cupy": Cupy}


def median_time(work, prepare=lambda: None):
    """Samples for about half a second. The first two runs warm up, and `prepare` is not timed."""
    times = []
    while len(times) < 7 or (sum(times[2:]) < 0.5 and len(times) < 500):
        argument = prepare()
        start = time.perf_counter()
        work(argument)
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def time_tree(peer, shapes, pinned=False):
    """The seconds for an upload, a download and both, or None if the peer has no such memory."""
    import numpy
    arrays = [numpy.random.default_rng(seed).random(shape, numpy.float32) for seed, shape in enumerate(shapes)]
    leaves = [peer.host(array, pinned) for array in arrays]
    if leaves[0] is None:
        return None
    into = [peer.host(numpy.full_like(array, -1), pinned) for array in arrays]
    buffers = peer.upload(leaves)
    if not all(map(numpy.array_equal, arrays, peer.download(buffers, into))):
        raise RuntimeError("the data came back changed")
    fresh = (lambda: peer.upload(leaves)) if getattr(peer, "downloads_once", False) else (lambda: buffers)
    return {
        "up": median_time(lambda _: peer.upload(leaves)),
        "down": median_time(lambda buffers: peer.download(buffers, into), fresh),
        "there and back": median_time(lambda _: peer.download(peer.upload(leaves), into)),
    }


def time_framework(name, arguments):
    try:
        peer = FRAMEWORKS[name](arguments.cpu)
    except (ImportError, OSError, Skipped) as reason:
        print(f"{name}: skipped: {reason}")
        sys.exit(SKIPPED)
    rows = map(json.loads, arguments.against.read_text().splitlines()) if arguments.against else []
    ours = {row["case"]: row["median_s"] for row in rows if row.get("variant") == "bufferry"}
    model = [[int(size) for size in sizes.split(",")]
             for sizes in re.findall(r"f32\[([\d,]+)\]", (TREES / "distilgpt2.txt").read_text())]

    meaningless = arguments.cpu or arguments.quick
    print(f"{name} {peer.version}" + (" (a trial: these times mean nothing)" if meaningless else ""))
    for case, shapes, pinned in [("256MiB pinned", [[64 << 20]], True), ("256MiB pageable", [[64 << 20]], False),
                                 ("1000x256B", [[64]] * 1000, False), ("4B", [[1]], False), ("distilgpt2", model, False)]:
        if pinned and arguments.cpu:
            continue
        if arguments.quick:
            shapes = [[-(-first // 32), *rest] for first, *rest in shapes]
        for way, seconds in (time_tree(peer, shapes, pinned) or {}).items():
            row = f"gpu {case} {way}"
            ratio = f"{seconds / ours[row]:9.2f} times bufferry's time" if row in ours else ""
            print(f"  {row:40}{seconds * 1e6:12.1f} µs{ratio}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, metavar="FILE", help="rows from `measure --save FILE gpu`")
    parser.add_argument("--quick", action="store_true", help="shrink the work, to check that it runs")
    parser.add_argument("--cpu", action="store_true", help="use the CPU, to check that it runs")
    parser.add_argument("--only", choices=FRAMEWORKS, help="run one framework, in this process")
    arguments = parser.parse_args()
    if arguments.only:
        return time_framework(arguments.only, arguments)
    runs = [subprocess.run([sys.executable, __file__, *sys.argv[1:], "--only", name]) for name in FRAMEWORKS]
    statuses = {run.returncode for run in runs} - {SKIPPED}
    sys.exit(any(statuses) if statuses else SKIPPED)


if __name__ == "__main__":
    main()
