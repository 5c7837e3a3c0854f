#!/usr/bin/env python3
"""Loads a safetensors file with one of Python's loaders, each time that `measure --loaders` asks.

`measure` owns the file and its place in the page cache, and has the loaders take turns with bufferry. A request is a
line, `check` or then `time`, and its answer is a line of JSON.
"""
import argparse
import gc
import inspect
import json
import os
import sys
import time
import zlib
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

Tensors = dict[str, Any]
Load = Callable[[str], Tensors]


class Skipped(Exception):
    """The loader cannot run here."""


class Host:
    """NumPy arrays. PyTorch's tensors would only be views of the mapped file."""

    device: str | None = None

    def wait(self) -> None:
        """Returns when the data has arrived."""

    def release(self) -> None:
        """Gives freed memory back, so that the next load needs new memory too."""

    def array(self, tensor: Any) -> Any:
        return tensor


class Cuda(Host):
    """PyTorch's tensors on the first GPU."""

    device = "cuda:0"

    def __init__(self) -> None:
        self.cuda = import_module("torch").cuda
        if not self.cuda.is_available():
            raise Skipped("PyTorch sees no GPU")

    def wait(self) -> None:
        self.cuda.synchronize()

    def release(self) -> None:
        self.cuda.empty_cache()

    def array(self, tensor: Any) -> Any:
        return tensor.cpu().numpy()


def safetensors(device: str | None, **options: str) -> Load:
    load_file = import_module("safetensors.torch" if device else "safetensors.numpy").load_file
    if missing := options.keys() - inspect.signature(load_file).parameters.keys():
        raise Skipped(f"this version has no choice of {', '.join(missing)}")
    return partial(load_file, **options, **({"device": device} if device else {}))


def fastsafetensors(device: str | None) -> Load:
    library = import_module("fastsafetensors")

    def load(path: str) -> Tensors:
        # GPUDirect Storage would go past the page cache, to the disk.
        with library.fastsafe_open(path, framework="pt", device=device, nogds=True) as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}

    return load


def instanttensor(device: str | None) -> Load:
    # Its default is direct reads. Its documentation advises this for a file that is cached.
    os.environ.setdefault("INSTANTTENSOR_BACKEND", "BUFFERED")
    library = import_module("instanttensor")

    def load(path: str) -> Tensors:
        with library.safe_open(path, framework="pt", device=device) as file:
            return dict(file.tensors())

    return load


# Each name starts with that of its package.
LOADERS: dict[str, Callable[[str | None], Load]] = {
    "safetensors": safetensors,
    "safetensors_pread": partial(safetensors, backend="pread"),
    "fastsafetensors": fastsafetensors,
    "instanttensor": instanttensor,
}


def checksums(load: Load, memory: Host, path: str) -> dict[str, int]:
    tensors = load(path)
    memory.wait()
    if not memory.device and os.path.realpath(path) in Path("/proc/self/maps").read_text():
        raise RuntimeError("the tensors are views of the file, and not copies")
    return {name: zlib.crc32(memory.array(tensor)) for name, tensor in tensors.items()}


def seconds(load: Load, memory: Host, path: str) -> float:
    start = time.perf_counter()
    tensors = load(path)
    memory.wait()
    end = time.perf_counter()
    del tensors  # Freeing is not timed.
    return end - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loader", choices=LOADERS)
    parser.add_argument("platform", choices=["host", "cuda"])
    parser.add_argument("file")
    arguments = parser.parse_args()
    # What a library prints must not be taken for an answer.
    answer = partial(print, file=os.fdopen(os.dup(1), "w"), flush=True)
    os.dup2(2, 1)
    try:
        release = version(arguments.loader.split("_")[0])
        memory = Cuda() if arguments.platform == "cuda" else Host()
        load = LOADERS[arguments.loader](memory.device)
    except (ImportError, OSError, Skipped) as reason:
        sys.stdin.readline()
        return answer(json.dumps({"skipped": str(reason)}))
    result: dict[str, object]
    for request in sys.stdin:
        if request.strip() == "check":
            result = {"version": release, "checksums": checksums(load, memory, arguments.file)}
        else:
            result = {"seconds": seconds(load, memory, arguments.file)}
        # Before the answer, since the next variant starts its clock then.
        gc.collect()
        memory.release()
        answer(json.dumps(result))


if __name__ == "__main__":
    main()
