"""Checkpoints as dicts by name."""
import json
import os
import tempfile
from pathlib import Path

import bufferry
import ml_dtypes
import numpy as np
from support import Case, numbers


class Checkpoints(Case):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.path = self.folder / "mödel 1.safetensors"

    def assertHolds(self, path, want, **options):
        loaded = bufferry.load(path, **options)
        self.assertEqual(set(loaded), set(want))
        for name, array in loaded.items():
            self.assertSame(array, want[name])

    def test_any_arrays_are_saved_under_their_dotted_paths(self):
        block = numbers((4, 6))
        ours = bufferry.to_device([block, numbers(4, ml_dtypes.float4_e2m1fn)])
        tree = {"layers": [{"w": ours[0], "column": ours[0][:, 1]}, {"w": block.T, "tied": block}], "step": 3,
                "é\0\"": numbers(3, ml_dtypes.bfloat16), "empty": block[:0], "absent": None, "narrow": ours[1]}
        bufferry.save(tree, self.path, metadata={"format": "np"})
        self.assertHolds(str(self.path), {
            "layers.0.w": block, "layers.0.column": block[:, 1], "layers.1.w": block.T, "layers.1.tied": block, "step": 3,
            "é\0\"": tree["é\0\""], "empty": block[:0], "narrow": numbers(4, ml_dtypes.float4_e2m1fn)})
        data = self.path.read_bytes()
        header = json.loads(data[8:8 + int.from_bytes(data[:8], "little")])
        self.assertEqual(header["__metadata__"], {"format": "np"})

    def test_shards_names_and_casts(self):
        tree = {f"w{index}": numbers(100) + index for index in range(5)}
        bufferry.save(tree, self.folder / "model", shard_bytes=800)
        self.assertEqual(len(os.listdir(self.folder / "model")), 4)
        self.assertHolds(self.folder / "model", tree, non_blocking=True)
        self.assertHolds(self.folder / "model", {"w3": tree["w3"].astype(np.float16)}, names=["w3"], cast=np.float16)
        self.assertEqual(bufferry.load(self.folder / "model", names=[]), {})

    def test_regions_are_read_as_numpy_would_pick_them(self):
        block = numbers((6, 4, 2))
        bufferry.save({"a": block, "whole": block}, self.path)
        for key in np.s_[2:5], np.s_[:, 1::2], 3, np.s_[..., -1], [4, 0, 4], np.s_[::-2, [1]], np.s_[1, 2, 0], np.s_[:0], ...:
            for options in {"like": "numpy"}, {"non_blocking": True}:
                self.assertHolds(self.path, {"a": block[key], "whole": block}, regions={"a": key}, **options)
        self.assertHolds(self.path, {"a": block[1].astype(np.float16)}, names=["a"], regions={"a": 1}, cast=np.float16)
        self.assertRaisesRegex(IndexError, 'at "a".*out of bounds', bufferry.load, self.path, regions={"a": 6})
        self.assertRaisesRegex(ValueError, '"a".*not among', bufferry.load, self.path, names=["whole"], regions={"a": 0})

    def test_an_empty_dict_and_a_save_over_what_was_loaded(self):
        bufferry.save({}, self.path)
        self.assertEqual(bufferry.load(self.path), {})
        bufferry.save({"a": numbers(1000)}, self.path)
        bufferry.save({"b": bufferry.load(self.path, non_blocking=True)["a"]}, self.path)
        self.assertHolds(self.path, {"b": numbers(1000)})

    def test_errors_have_types_and_name_their_cause(self):
        self.assertRaisesRegex(FileNotFoundError, "mödel 1", bufferry.load, self.path)
        bufferry.save({"a": numbers(100)}, self.path)
        self.assertRaisesRegex(bufferry.NotFoundError, "missing", bufferry.load, self.path, names=["missing"])
        self.assertRaisesRegex(TypeError, "list of names", bufferry.load, self.path, names="a")
        self.assertRaisesRegex(ValueError, "a.b", bufferry.save, {"a.b": 1, "a": {"b": 2}}, self.path)
        self.assertRaisesRegex(TypeError, r"at \['name'\]", bufferry.save, {"name": "text"}, self.path)
        self.assertRaisesRegex(TypeError, "pass a dict", bufferry.save, numbers(1), self.path)
        self.assertRaises(OSError, bufferry.save, {"a": 1}, self.path / "below a file")
        self.assertHolds(self.path, {"a": numbers(100)})
        os.truncate(self.path, 200)
        self.assertRaisesRegex(bufferry.BadFileError, "mödel 1", bufferry.load, self.path, like="numpy")
