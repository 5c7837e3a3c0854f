#!/usr/bin/env python3
"""Times the Python package beside `jax.device_put` and `torch.Tensor.to`, in turns in one process.

It uses the GPU where there is one, and leaves out a framework that is missing or cannot use the device.
The clock stops when the arrays are ready, and freeing them is timed apart. A ratio is the median of the rounds' own.
"""
import argparse
import gc
import importlib.util
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import bufferry
import numpy as np

# The arrays of a tree, the bytes of each, the trees in a sample, and the bar on the host against `jax.device_put`.
CASES = {"4 B": (1, 4, 200, 1 / 3), "a dict of 1,000 x 256 B": (1000, 256, 1, 1 / 10)}
OURS, JAX = "bufferry.to_device", "jax.device_put"
Call = Callable[[Any], Any]


@dataclass
class Variant:
    name: str
    # It returns when the data has arrived.
    move: Call
    # Makes its argument from a tree of NumPy arrays, outside the clock.
    prepare: Call = lambda tree: tree
    moving: list[float] = field(default_factory=list)
    freeing: list[float] = field(default_factory=list)


def each(call: Call, tree: Any) -> Any:
    return {name: call(leaf) for name, leaf in tree.items()} if isinstance(tree, dict) else call(tree)


def leaves(tree: Any) -> list[Any]:
    """By name, since JAX sorts a dict's keys."""
    return [tree[name] for name in sorted(tree)] if isinstance(tree, dict) else [tree]


def make_tree(count: int, size: int, offset: int) -> Any:
    """Each array starts `offset` bytes past a 64-byte boundary."""
    random, tree = np.random.default_rng(0), {}
    for index in range(count):
        block = random.integers(0, 256, size + 128, np.uint8)
        tree[f"leaf{index}"] = block[-block.ctypes.data % 64 + offset:][:size].view(np.int32)
    return tree if count > 1 else tree["leaf0"]


def upload(tree: Any) -> Any:
    return bufferry.block_until_ready(bufferry.to_device(tree))


def upload_like(like: Literal["numpy", "torch", "jax"], ready: Call) -> Variant:
    return Variant(f'{OURS}(like="{like}")', lambda tree: ready(bufferry.to_device(tree, like=like)))


def jax_variants(manager: bufferry.Manager) -> tuple[list[Variant], list[Variant]]:
    platform = "cuda" if manager.platform == "cuda" else "cpu"
    os.environ.update(JAX_PLATFORMS=platform, XLA_PYTHON_CLIENT_PREALLOCATE="false")
    import jax
    try:
        jax.config.update("jax_default_device", jax.devices()[manager.ordinal])
    except (RuntimeError, AssertionError):
        print("jax is left out: it sees no GPU")
        return [], []
    print(f"jax {jax.__version__}")

    def ready(tree: Any) -> Any:
        # For one array, the method is quicker than the function.
        wait: Call = jax.block_until_ready
        return wait(tree) if isinstance(tree, dict) else tree.block_until_ready()

    put = Variant(JAX, lambda tree: ready(jax.device_put(tree)))
    return [put, upload_like("jax", ready)], [Variant("jax.device_get", jax.device_get, put.move)]


def torch_variants(manager: bufferry.Manager) -> tuple[list[Variant], list[Variant]]:
    import torch
    on_gpu = manager.platform == "cuda"
    if on_gpu and not torch.cuda.is_available():
        print("torch is left out: it sees no GPU")
        return [], []
    print(f"torch {torch.__version__}")
    device, host = torch.device("cuda", manager.ordinal) if on_gpu else torch.device("cpu"), torch.device("cpu")

    def ready(tree: Any) -> Any:
        if on_gpu:
            torch.cuda.current_stream(device).synchronize()
        return tree

    def to(place: Any, **options: Any) -> Call:
        return partial(each, lambda tensor: tensor.to(place, **options))

    tensors = partial(each, torch.from_numpy)
    up, queue = [Variant("torch.Tensor.to", to(device), tensors)], to(device, non_blocking=True)
    if on_gpu:
        up.append(Variant("torch.Tensor.to(non_blocking=True)", lambda tree: ready(queue(tree)), tensors))
    else:
        up.append(Variant("torch.Tensor.to(copy=True)", to(device, copy=True), tensors))
    down = Variant("torch.Tensor.to(copy=True)", to(host, copy=True), lambda tree: to(device)(tensors(tree)))
    return [*up, upload_like("torch", ready)], [down]


def address(array: Any) -> int:
    if isinstance(array, np.ndarray):
        return int(array.ctypes.data)
    if isinstance(array, bufferry.Array):
        return array.address
    return int(array.data_ptr() if hasattr(array, "data_ptr") else array.unsafe_buffer_pointer())


def copies(variant: Variant, tree: Any) -> bool:
    """Checks the data, and says whether the variant made a copy of it."""
    given = variant.prepare(tree)
    got = leaves(variant.move(given))
    for array, original in zip(got, leaves(tree), strict=True):
        if not np.array_equal(array.cpu().numpy() if hasattr(array, "cpu") else array, original):
            raise SystemExit(f"{variant.name} changed the data")
    return all(address(array) != address(source) for array, source in zip(got, leaves(given), strict=True))


def sample(variant: Variant, tree: Any, repeats: int) -> None:
    """Each result is freed before the next call, as in a program's loop."""
    move, moving, freeing = variant.move, 0.0, 0.0
    # New arguments each time, since a JAX array keeps its first download.
    for given in [variant.prepare(tree) for _ in range(repeats)]:
        start = time.perf_counter()
        result = move(given)
        arrived = time.perf_counter()
        del result
        freeing += time.perf_counter() - arrived
        moving += arrived - start
    variant.moving.append(moving / repeats)
    variant.freeing.append(freeing / repeats)


def race(title: str, variants: list[Variant], tree: Any, repeats: int, rounds: int, bar: float | None) -> None:
    """The first variant is bufferry's, with which the others are compared."""
    sharing = [variant.name for variant in variants if not copies(variant, tree)]
    for turn in range(-1, rounds):
        for variant in variants[::1 if turn % 2 else -1]:
            if turn == 0:  # The round before warmed the pools.
                variant.moving, variant.freeing = [], []
            sample(variant, tree, repeats)
        gc.collect()

    print(f"\n{title:46}{'to ready':>13}{'to free':>13}")
    for variant in variants:
        pairs, notes = list(zip(variants[0].moving, variant.moving, strict=True)), []
        if "like=" in variant.name:
            extra = statistics.median(other - ours for ours, other in pairs) / len(leaves(tree))
            notes.append(f"{extra * 1e6:+.2f} us for each array")
        elif variant is not variants[0]:
            ratio = statistics.median(ours / other for ours, other in pairs)
            notes += ["it copies nothing"] * (variant.name in sharing) + [f"bufferry takes {ratio:.3f} of its time"]
            if bar and variant.name == JAX:
                notes.append(f"bar {bar:.3f}, {'met' if ratio <= bar else 'SHORT'}")
        times = "".join(f"{statistics.median(times) * 1e6:10.2f} us" for times in (variant.moving, variant.freeing))
        print(f"  {variant.name:44}{times}  {'; '.join(notes)}".rstrip())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=31, help="samples of each case and variant")
    parser.add_argument("--quick", action="store_true", help="only check that it runs; the times mean nothing")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    rounds, manager = 1 if arguments.quick else arguments.rounds, bufferry.default_manager()
    on_host = manager.platform == "host"
    print(f"bufferry {bufferry.__version__} on {manager.platform}:{manager.ordinal}, medians of {rounds}")

    up, down = [Variant(OURS, upload)], [Variant("bufferry.from_device", bufferry.from_device, upload)]
    if on_host:
        up.append(upload_like("numpy", lambda tree: tree))
    for name, variants in ("jax", jax_variants), ("torch", torch_variants):
        if importlib.util.find_spec(name):
            uploads, downloads = variants(manager)
            up, down = up + uploads, down + downloads
        else:
            print(f"{name} is left out: it is not installed")
    up.sort(key=lambda variant: "like=" in variant.name)

    gc.disable()
    gc.freeze()
    for case, (count, size, repeats, bar) in CASES.items():
        # On the CPU, JAX borrows an array that is aligned to 64 bytes. NumPy promises only 16.
        for alignment, offset in {"": 16, ", aligned": 0}.items() if on_host else [("", 16)]:
            tree = make_tree(count, size, offset)
            race(f"{case}{alignment}, up", up, tree, repeats, rounds, bar if on_host and not arguments.quick else None)
        race(f"{case}, down", down, make_tree(count, size, 16), repeats, rounds, None)
    print(f"\nverified the data of {len(up) + len(down)} variants in {len(CASES)} cases")


if __name__ == "__main__":
    main()
