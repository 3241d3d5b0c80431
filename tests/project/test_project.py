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
    def compare(self, entries):
        with tempfile.NamedTemporaryFile("w") as results:
            json.dump({"context": {"CUDA": "a GPU"}, "benchmarks": entries}, results)
            results.flush()
            script = ROOT / "scripts/compare_benchmarks.py"
            printed = subprocess.check_output([sys.executable, script, results.name], text=True)
        return printed.splitlines()

    def compare_figures(self, figures):
        entries = [
            {"name": f"CUDA/{name}/iterations:1", "family_index": index, "run_type": "iteration"}
            | values
            for index, (name, values) in enumerate(figures.items())
        ]
        return self.compare(entries)[1:]

    def compare_times(self, times):
        return self.compare_figures({name: {"real_time": time} for name, time in times.items()})

    def test_each_door_is_set_against_the_best_peer_and_the_earlier_version_is_no_peer(self):
        times = {"CUB": 900, "RMM": 300, "DrvGPU": 50, "DrvGPU-0.1": 60, "DrvGPU-Buffer": 100}
        self.assertEqual(
            self.compare_times({f"pair/{name}": time for name, time in times.items()}),
            [
                "CUDA/pair: 6.00x | DrvGPU 50 ns, CUB 900 ns, RMM 300 ns",
                "    DrvGPU against 0.1: 1.20x | 0.1 60 ns",
                "    DrvGPU-Buffer: 3.00x | 100 ns",
            ],
        )

    def test_with_no_peer_a_variant_is_set_against_the_raw_door(self):
        self.assertEqual(
            self.compare_times({"tag/1/DrvGPU": 40, "tag/1/DrvGPU-tag-open": 50}),
            ["CUDA/tag/1: DrvGPU 40 ns", "    DrvGPU-tag-open: costs 1.25x of DrvGPU | 50 ns"],
        )

    def test_a_large_workload_is_set_against_its_small_form(self):
        printed = self.compare_times({"streams/10/DrvGPU": 40, "streams/1000/DrvGPU": 100})
        self.assertEqual(
            printed[2:], ["time of CUDA/streams/1000 over CUDA/streams/10: DrvGPU 2.50x"]
        )

    def test_less_is_better_for_memory_and_the_slowest_call_and_a_count_has_no_ratio(self):
        ours = {"real_time": 10, "slowest_ns": 2e6, "reserved_MiB": 4096, "holes": 5000}
        peer = {"real_time": 20, "slowest_ns": 8e6, "reserved_MiB": 512, "holes": 4000}
        self.assertEqual(
            self.compare_figures({"heap/DrvGPU": ours, "heap/peer": peer})[1:],
            [
                "CUDA/heap slowest_ns: 4.00x | DrvGPU 2 ms, peer 8 ms",
                "CUDA/heap reserved_MiB: 0.12x | DrvGPU 4,096, peer 512",
                "CUDA/heap holes: DrvGPU 5,000, peer 4,000",
            ],
        )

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
        self.assertEqual(
            self.compare(entries),
            [
                "CUDA: a GPU",
                "CUDA/copy/4B: 4.00x | DrvGPU 150 ns, driver 600 ns",
                "CUDA/copy/1KiB: 2.00x | DrvGPU 300 ns, driver 600 ns",
            ],
        )


if __name__ == "__main__":
    unittest.main()
