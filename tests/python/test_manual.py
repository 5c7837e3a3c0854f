"""The examples in the manual's page for Python."""
import os
import re
import tempfile
from pathlib import Path

from support import Case

PAGE = Path(__file__).parents[2] / "docs/python.md"


class Manual(Case):
    def test_each_example_runs(self):
        if not PAGE.exists():
            self.skipTest("it needs the checkout")
        examples = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)
        self.assertGreater(len(examples), 3)
        for example in examples:
            with self.subTest(example), tempfile.TemporaryDirectory() as folder:
                # JAX has only its CPU here.
                backend = {"BUFFERRY_BACKEND": "host"} if "jax" in example else {}
                self.output_of(f"import os; os.chdir({os.fspath(folder)!r})\n{example}", **backend)
