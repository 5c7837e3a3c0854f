"""The examples in the manual's pages for Python."""
import os
import re
import tempfile
from pathlib import Path

from support import Case, needs, needs_nixl

DOCS = Path(__file__).parents[2] / "docs"


class Manual(Case):
    def test_each_example_runs(self):
        if not DOCS.is_dir():
            self.skipTest("it needs the checkout")
        for page in "python.md", "compiled-programs.md":
            examples = re.findall(r"^```python\n(.*?)^```", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE)
            self.assertGreater(len(examples), 1)
            for example in examples:
                with self.subTest(example), tempfile.TemporaryDirectory() as folder:
                    if "torch" in example:
                        needs("torch")
                    if "Endpoint" in example:
                        needs_nixl()
                    # JAX has only its CPU here.
                    backend = {"BUFFERRY_BACKEND": "host"} if "jax" in example else {}
                    self.output_of(f"import os; os.chdir({os.fspath(folder)!r})\n{example}", **backend)
