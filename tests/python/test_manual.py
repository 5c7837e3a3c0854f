"""The manual's Python examples. Each runs as a script, in a process and a folder of its own."""
import re
import tempfile
from pathlib import Path

from support import ON_CUDA, Case, needs, needs_nixl

ROOT = next((folder for folder in Path(__file__).parents if (folder / "docs/python.md").is_file()), None)
# tests/manual/main.rs has the same list.
FOLDERS = "", "docs/", "benches/", "ffi/python/"


class Manual(Case):
    def test_each_example_runs(self):
        if not ROOT:
            self.skipTest("it needs the manual")
        examples = [(page.name, example) for folder in FOLDERS for page in sorted(ROOT.glob(f"{folder}*.md"))
                    for example in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)]
        self.assertIn("python.md", dict(examples))
        for number, (page, example) in enumerate(examples):
            with self.subTest(page, number=number), tempfile.TemporaryDirectory() as folder:
                self.run_example(example, Path(folder))

    def run_example(self, example, folder):
        if "torch" in example:
            torch = needs("torch")
            if "torch.cuda" in example and not (ON_CUDA and torch.cuda.is_available()):
                self.skipTest("it needs a GPU that PyTorch can use")
        if "triton" in example:
            needs("triton")
        if "Endpoint" in example:
            needs_nixl()
        environment = {}
        # JAX has only its CPU here, and no framework runs on a stand-in driver.
        if "jax" in example or ("torch" in example and not needs("torch").cuda.is_available()):
            environment["BUFFERRY_BACKEND"] = "host"
        # JAX warns of every platform that it does not know.
        if "PJRT" in example:
            environment["JAX_LOGGING_LEVEL"] = "ERROR"
        # Triton warns unless this is chosen.
        if "triton" in example:
            environment["TRITON_DEFAULT_FP_FUSION"] = "1"
        # Triton reads a kernel's source from its file.
        script = folder / "example.py"
        script.write_text(example)
        program = f"import os, runpy; os.chdir({str(folder)!r}); runpy.run_path({str(script)!r}, run_name='__main__')"
        self.output_of(program, **environment)
