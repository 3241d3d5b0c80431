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

V2 = "op,id,bytes,stream,time_ns,type,tag,pool,route,from,to,duration_ns,link_bytes_per_s\n"


def make_wasteful_trace():
    """40 steps of 10 ms. Each leaks, uploads from pageable memory, and sends small pieces."""
    rows = [f"alloc,1,{64 * MIB},0,0,Device,weights,model", f"alloc,2,{32 * MIB},0,0,Shared,input,"]
    for step in range(40):
        at = step * 10_000_000
        rows.append(f"alloc,3,{8 * MIB},0,{at},Device,scratch,")
        rows.append(f"alloc,{10 + step},{MIB},0,{at},Device,history,")
        rows.append(f"copy,,10000000,0,{at},,frames,,staged,pageable,device,1000000,50000000000")
        small = f"copy,,256,0,{at},,knobs,,direct,pinned,device,10000,50000000000"
        rows += [small] * 10
        rows.append(f"copy,7,4000000,0,{at},,,,direct,device,pinned,,40000000000")
        rows.append(f"copied,7,4000000,0,{at},,,,direct,device,pinned,100000,40000000000")
        rows.append(f"free,3,0,0,{at + 5_000_000},,,")
    rows += [f"free,{10 + step},0,0,400000000,,," for step in range(40)]
    return V2 + "\n".join(rows) + "\n"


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
