#!/usr/bin/env python3
"""Times `jax.device_put` to the PJRT plugin's host backend and to JAX's own CPU backend, in turns in one process.

`cargo xtask peers device-put` builds the library, and starts this in an interpreter that has JAX.
The clock stops when the arrays are ready. Freeing them is not timed. A ratio is the median of the rounds' own.
"""
import argparse
import gc
import os
import statistics
import time
from pathlib import Path

# What is copied: leaves, the bytes of each, how far each starts past a 64-byte boundary, and bufferry's goal.
CASES = {
    "64 MiB, misaligned": (1, 64 << 20, 4, 0.5),
    "1000 x 256 B, misaligned": (1000, 256, 4, 1.0),
    "1000 x 256 B, aligned": (1000, 256, 0, 1.0),
}


def make_leaves(count, size, offset):
    import numpy
    random, leaves = numpy.random.default_rng(0), []
    for _ in range(count):
        block = random.integers(0, 256, size + 128, numpy.uint8)
        leaves.append(block[-block.ctypes.data % 64 + offset:][:size].view(numpy.int32))
    return leaves


def put(jax, leaves, device):
    """The seconds that it took, and the arrays."""
    start = time.perf_counter()
    arrays = jax.block_until_ready(jax.device_put(leaves, device))
    return time.perf_counter() - start, arrays


def copies(jax, leaves, device):
    """Checks the data, and says whether the backend made a copy of it."""
    arrays = put(jax, leaves, device)[1]
    if any(jax.device_get(array).tobytes() != leaf.tobytes() for array, leaf in zip(arrays, leaves)):
        raise RuntimeError(f"the data came back changed from {device}")
    return all(array.unsafe_buffer_pointer() != leaf.ctypes.data for array, leaf in zip(arrays, leaves))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", type=Path, required=True, metavar="FILE", help="a release build of the plugin")
    parser.add_argument("--rounds", type=int, default=101, help="samples of each case and backend")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    library = arguments.library.resolve()
    os.environ.update(JAX_PLATFORMS="cpu,bufferry", BUFFERRY_BACKEND="host",
                      PJRT_NAMES_AND_LIBRARY_PATHS=f"bufferry:{library}")
    import jax
    devices = [jax.devices(backend)[0] for backend in ("bufferry", "cpu")]

    print(f"jax {jax.__version__}, medians of {arguments.rounds}")
    print(f"{'':26}{'bufferry':>12}{'cpu':>12}{'ratio':>8}{'goal':>7}")
    gc.disable()
    for case, (count, size, offset, goal) in CASES.items():
        leaves, times = make_leaves(count, size, offset), {device: [] for device in devices}
        sharing = [f"{device.platform} copies nothing" for device in devices if not copies(jax, leaves, device)]
        for turn in range(arguments.rounds):
            for device in devices[::1 if turn % 2 else -1]:
                times[device].append(put(jax, leaves, device)[0])
                gc.collect()
        ours, theirs = (statistics.median(times[device]) for device in devices)
        ratio = statistics.median(one / other for one, other in zip(*times.values()))
        notes = ["SHORT"] * (ratio > goal) + sharing
        row = f"{case:26}{ours * 1e3:9.2f} ms{theirs * 1e3:9.2f} ms{ratio:8.3f}{goal:7.2f}"
        print(f"{row}  {'; '.join(notes)}".rstrip())


if __name__ == "__main__":
    main()
