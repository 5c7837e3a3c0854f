"""The `checkpoint` example on files that Python's libraries write, and those libraries on what it saves.

usage: interchange.py EXAMPLE [MODEL...]. Each model is downloaded from Hugging Face, and checked as well.
"""
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import huggingface_hub
import ml_dtypes
import numpy as np
import safetensors

EXAMPLE, *MODELS = sys.argv[1:]
INDEX = "model.safetensors.index.json"
# Each dtype that Python writes: its name there, and the bytes of what Python counts as one element.
DTYPES = {
    "BOOL": ("bool", 1), "U8": ("uint8", 1), "I8": ("int8", 1), "U16": ("uint16", 2), "I16": ("int16", 2),
    "U32": ("uint32", 4), "I32": ("int32", 4), "U64": ("uint64", 8), "I64": ("int64", 8),
    "F16": ("float16", 2), "BF16": ("bfloat16", 2), "F32": ("float32", 4), "F64": ("float64", 8),
    "C64": ("complex64", 8), "F8_E4M3": ("float8_e4m3fn", 1), "F8_E5M2": ("float8_e5m2", 1),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 1), "F8_E5M2FNUZ": ("float8_e5m2fnuz", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1), "F4": ("float4_e2m1fn_x2", 1),
}
CASTABLE = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16,
            "F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2}


def read(path):
    """Each tensor's dtype, shape and bytes, as the safetensors package reads them."""
    if path.is_file():
        return {name: (it["dtype"], list(it["shape"]), bytes(it["data"]))
                for name, it in safetensors.deserialize(path.read_bytes())}
    index = json.loads((path / INDEX).read_text())
    shards = {shard: read(path / shard) for shard in set(index["weight_map"].values())}
    tensors = {name: shards[shard][name] for name, shard in index["weight_map"].items()}
    assert sum(map(len, shards.values())) == len(tensors)
    assert index["metadata"]["total_size"] == size(tensors)
    return tensors


def size(tensors):
    return sum(len(data) for _, _, data in tensors.values())


def write(tensors, path):
    def spec(dtype, shape, data):
        pairs = [*shape[:-1], shape[-1] // 2] if dtype == "F4" else shape
        start = np.frombuffer(data, np.uint8).ctypes.data
        return safetensors.TensorSpec(dtype=DTYPES[dtype][0], shape=pairs, data_ptr=start, data_len=len(data))

    safetensors.serialize_file({name: spec(*it) for name, it in tensors.items()}, path, {"format": "pt"})


def write_shards(tensors, folder):
    split = huggingface_hub.split_state_dict_into_shards_factory(
        tensors, get_storage_size=lambda it: len(it[2]), filename_pattern="model{suffix}.safetensors",
        max_shard_size=size(tensors) // 4)
    assert split.is_sharded
    folder.mkdir()
    for shard, names in split.filename_to_tensors.items():
        write({name: tensors[name] for name in names}, folder / shard)
    (folder / INDEX).write_text(json.dumps({"metadata": split.metadata, "weight_map": split.tensor_to_filename}, indent=2))


def as_f16(dtype, shape, data):
    if dtype not in CASTABLE:
        return dtype, shape, data
    with np.errstate(all="ignore"):
        return "F16", shape, np.frombuffer(data, CASTABLE[dtype]).astype(np.float16).tobytes()


def check(label, path, tensors, scratch):
    """`path` leads to these tensors."""
    shards, file, folder = scratch / "shards", scratch / "out.safetensors", scratch / "out"
    write_shards(tensors, shards)
    cast = {name: as_f16(*it) for name, it in tensors.items()}
    several = ["--shard-bytes", size(tensors) // 3]
    for source, out, options, wanted in [
        (path, file, [], tensors),
        (shards, folder, ["--devices", 2, *several], tensors),
        (folder, folder, ["--devices", 3, *several], tensors),
        (shards / INDEX, file, ["--cast", "f16", "--devices", 2], cast),
    ]:
        command = [str(word) for word in [EXAMPLE, source, "--save", out, *options]]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        assert "GB/s" in output and output.endswith(f"verified {len(tensors)} leaves, {size(tensors)} bytes\n"), output
        saved = read(out)
        assert saved.keys() == wanted.keys()
        assert [name for name in wanted if saved[name] != wanted[name]] == [], command
    with safetensors.safe_open(file, "np") as saved:
        assert saved.metadata() == {"format": "pt"}
    print(f"verified {label}: {len(tensors)} tensors, {size(tensors)} bytes")


def every_dtype():
    random, tensors = np.random.default_rng(0), {}
    for dtype, (_, width) in DTYPES.items():
        count = 7 * 301 * width
        data = random.integers(0, 2 if dtype == "BOOL" else 256, count, np.uint8).tobytes()
        tensors[f"{dtype}.weight"] = dtype, [7, 602 if dtype == "F4" else 301], data
    return {**tensors, 'a "scalar"\n\u00e9': ("I64", [], bytes(range(8))), "empty": ("F32", [3, 0], b"")}


def main():
    with tempfile.TemporaryDirectory() as scratch:
        file, tensors = Path(scratch) / "in.safetensors", every_dtype()
        write(tensors, file)
        check("every dtype", file, tensors, Path(scratch))
        reader, closed = os.pipe()
        os.close(reader)
        subprocess.run([EXAMPLE, file], check=True, stdout=closed, stderr=closed)
    for model in MODELS:
        snapshot = Path(huggingface_hub.snapshot_download(model, allow_patterns="model.safetensors"))
        with tempfile.TemporaryDirectory() as scratch:
            check(model, snapshot, read(snapshot / "model.safetensors"), Path(scratch))


main()
