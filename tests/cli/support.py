"""Runs the command named by DRVGPU_COMMAND in a folder of its own."""

import json
import os
import subprocess
import tempfile
import unittest
from pathlib import Path

COMMAND = os.path.abspath(os.environ["DRVGPU_COMMAND"])
TRACES = Path(__file__).resolve().parents[2] / "benchmarks" / "traces"
MIB = 1 << 20

# At the peak, event 5, the second block has left a hole that the fourth does not fit.
TAGGED = f"""op,id,bytes,stream,time_ns,tag
alloc,1,{8 * MIB},0,0,weights
alloc,2,{4 * MIB},0,1000,scratch
alloc,3,{8 * MIB},0,2000,weights
free,2,{4 * MIB},0,3000,
alloc,4,{6 * MIB},0,4000,cache
free,1,{8 * MIB},0,5000,
free,3,{8 * MIB},0,9000,
"""

RMM_LOG = """Thread,Time,Action,Pointer,Size,Stream
7,10:00:00.000100,allocate,0x7f0000000000,4096,0x0
7,10:00:00.000200,allocate,0x7f0000001000,1000,0x55aa
7,10:00:00.000300,allocate failure,(nil),99999999999,0x0
7,10:00:00.000400,free,0x7f0000000000,4096,0x0
"""


def get_checks(device, status):
    """The details of a device's checks that have a status, by "group/name"."""
    found = (check for check in device["checks"] if check["status"] == status)
    return {f"{check['group']}/{check['name']}": check["detail"] for check in found}


class CommandTest(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def write(self, name, text):
        (self.folder / name).write_text(text, encoding="utf-8")
        return name

    def read(self, name):
        return (self.folder / name).read_text(encoding="utf-8")

    def run_command(self, *arguments, status=0, **variables):
        """The caller's own settings of the library are left out."""
        environment = {k: v for k, v in os.environ.items() if not k.startswith("DRVGPU_")}
        result = subprocess.run(
            [COMMAND, *map(str, arguments)],
            cwd=self.folder,
            env=environment | variables,
            capture_output=True,
            encoding="utf-8",
            timeout=600,
        )
        self.assertEqual(result.returncode, status, result.stderr)
        return result

    def run_json(self, *arguments, **variables):
        return json.loads(self.run_command(*arguments, "--json", **variables).stdout)

    def expect_error(self, text, *arguments, status=1):
        result = self.run_command(*arguments, status=status)
        self.assertIn(text, result.stderr)
        self.assertEqual(result.stdout, "")

    def require_backend(self, name):
        backends = self.run_json("info")["backends"]
        backend = next(one for one in backends if one["name"].lower() == name)
        if backend["available"]:
            return
        if name in os.environ.get("DRVGPU_TEST_REQUIRE", "").lower().split(","):
            self.fail(f"{name} is required: {backend['reason']}")
        self.skipTest(backend["reason"])
