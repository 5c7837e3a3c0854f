"""The trace that Perfetto opens."""
import json
import tempfile
from pathlib import Path

import bufferry
import numpy as np
from support import Case


class Trace(Case):
    def setUp(self):
        self.path = Path(self.enterContext(tempfile.TemporaryDirectory()), "trace é.json")

    def spans(self):
        return [event for event in json.loads(self.path.read_bytes()) if event["ph"] == "b"]

    def test_a_manager_takes_a_path(self):
        manager = bufferry.Manager(trace=self.path)
        bufferry.from_device(bufferry.to_device(np.ones(3), manager=manager))
        device, arguments = f"{manager.platform}:{manager.ordinal}", {"bytes": 24, "leaves": 1}
        self.assertEqual([(span["name"], span["args"]) for span in self.spans()],
                         [(f"to_device {device}", arguments), (f"from_device {device}", arguments)])

    def test_processes_that_never_clean_up_add_to_the_variables_file(self):
        for size in 1, 2:
            self.output_of(f"import bufferry, os; bufferry.to_device(bytes({size})); os._exit(0)", BUFFERRY_TRACE=str(self.path))
        self.assertEqual([span["args"]["bytes"] for span in self.spans()], [1, 2])

    def test_a_bad_path_is_named_and_a_blank_variable_is_none(self):
        self.assertRaisesRegex(ValueError, "trace é.json/x.*No such file", bufferry.Manager, trace=self.path / "x")
        program = "import bufferry\ntry: bufferry.default_manager()\nexcept ValueError as error: print(error)"
        self.assertRegex(self.output_of(program, BUFFERRY_TRACE=str(self.path / "x")), "^BUFFERRY_TRACE is .*No such file")
        self.assertEqual(self.output_of(program, BUFFERRY_TRACE=""), "")
