"""Keeps the layers, the manual and the script behind its figures true."""

import json
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]

BELOW = {
    "core": set(),
    "pool": {"core"},
    "transfer": {"core"},
    "diagnostics": {"core"},
    "memory": {"core", "pool", "transfer", "diagnostics"},
}


def squeeze(code):
    return re.sub(r"\s+", "", code)


class Layers(unittest.TestCase):
    def test_includes_point_one_way(self):
        folders = [
            (ROOT / top / layer, layer) for layer in BELOW for top in ("include/DrvGPU", "src")
        ]
        for folder, layer in [*folders, (ROOT / "backends", "core")]:
            for path in folder.rglob("*.?pp"):
                used = re.findall(r'#include "(?:DrvGPU|src)/(\w+)[/.]', path.read_text())
                allowed = BELOW[layer] | {layer, "system", "version"}
                self.assertLessEqual(set(used), allowed, path)


class Manual(unittest.TestCase):
    def test_its_code_is_taken_from_programs_that_the_tests_run(self):
        sources = [*ROOT.glob("examples/**/*.c[pu]*"), *ROOT.glob("tests/**/*.cpp")]
        compiled = [squeeze(path.read_text()) for path in sources]
        checked = 0
        for page in PAGES:
            for block in re.findall(
                r"(?<!not run -->\n)```cpp\n(.*?)```", page.read_text(), re.DOTALL
            ):
                self.assertTrue(
                    any(squeeze(block) in text for text in compiled), f"{page}:\n{block}"
                )
                checked += 1
        self.assertGreater(checked, 5)

    def test_its_links_lead_somewhere(self):
        for page in PAGES:
            prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
            for target in re.findall(r"\]\((?!http)([^)#]+)", prose):
                self.assertTrue((page.parent / target).exists(), f"{page}: {target}")


class Figures(unittest.TestCase):
    def test_interleaved_repetitions_give_medians_in_the_order_of_the_workloads(self):
        entries = [
            {
                "name": f"CUDA/copy/{size}/DrvGPU/iterations:1/manual_time",
                "family_index": family,
                "run_type": "iteration",
                "real_time": time,
                "driver_ns": 600,
                "GBps": 1,
            }
            for family, size, times in ((1, "1KiB", (900, 200, 300)), (0, "4B", (100, 150, 800)))
            for time in times
        ]
        with tempfile.NamedTemporaryFile("w") as results:
            json.dump({"context": {"CUDA": "a GPU"}, "benchmarks": entries}, results)
            results.flush()
            script = ROOT / "scripts/compare_benchmarks.py"
            printed = subprocess.check_output([sys.executable, script, results.name], text=True)
        self.assertEqual(
            printed.splitlines(),
            [
                "CUDA: a GPU",
                "CUDA/copy/4B: 4.00x | DrvGPU 150 ns, driver 600 ns",
                "CUDA/copy/1KiB: 2.00x | DrvGPU 300 ns, driver 600 ns",
            ],
        )


if __name__ == "__main__":
    unittest.main()
