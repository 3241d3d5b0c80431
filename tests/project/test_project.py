"""Keeps the layers, the manual and the script behind its figures true."""

import hashlib
import json
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]

# Each layer may include itself and those of a lower rank.
RANKS = {
    "system": 0,
    "core": 1,
    "order": 2,
    "pool": 3,
    "transfer": 3,
    "diagnostics": 3,
    "storage": 4,
    "memory": 5,
    "facade": 6,
    "interop": 7,
}
# Public headers keep their paths, whatever their layer.
ELSEWHERE = {
    "DrvGPU/core/errors.hpp": "system",
    "DrvGPU/core/sizes.hpp": "system",
    "DrvGPU/version.hpp": "system",
    "DrvGPU/drv_gpu.h": "facade",
    "DrvGPU/drv_gpu.hpp": "facade",
}
TOOLS_MAY_SHARE = {"src/system/text.hpp", "src/diagnostics/escape.hpp", "src/diagnostics/table.hpp"}


def list_sources(*folders):
    """Fails for a folder that is missing or empty, where a check would pass unseen."""
    for folder in folders:
        paths = [p for p in (ROOT / folder).rglob("*") if p.suffix in (".cpp", ".hpp", ".cu")]
        if not paths:
            raise AssertionError(f"{folder} has no sources")
        yield from paths


def name_of(path):
    return path.relative_to(ROOT).as_posix().removeprefix("include/")


def layer_of(name):
    found = re.match(r"(?:DrvGPU/(?:detail/)?|src/)(\w+)/", name)
    return ELSEWHERE.get(name) or (found[1] if found else name.split("/")[0])


def list_includes(path):
    return re.findall(r'#include (?:"|<(?=DrvGPU/))([^">]+)', path.read_text())


def squeeze(code):
    return re.sub(r"\s+", "", code)


class Layers(unittest.TestCase):
    def test_the_library_has_these_layers_and_no_others(self):
        found = {layer_of(name_of(path)) for path in list_sources("include", "src")}
        self.assertEqual(found, set(RANKS))

    def test_includes_point_one_way(self):
        for path in list_sources("include", "src"):
            own = layer_of(name_of(path))
            for name in list_includes(path):
                if (name_of(path), name) == ("src/core/registry.cpp", "backends/providers.hpp"):
                    continue
                layer = layer_of(name)
                self.assertIn(layer, RANKS, f"{path}: {name}")
                self.assertTrue(layer == own or RANKS[layer] < RANKS[own], f"{path}: {name}")

    def test_installed_headers_include_only_each_other(self):
        for path in list_sources("include"):
            for name in list_includes(path):
                self.assertTrue((ROOT / "include" / name).exists(), f"{path}: {name}")

    def test_backends_know_nothing_above_the_order_of_streams(self):
        for path in list_sources("backends"):
            used = {layer_of(name) for name in list_includes(path)}
            self.assertLessEqual(used, {"backends", "system", "core", "order"}, path)

    def test_programs_use_the_public_headers(self):
        for path in list_sources("tools", "python", "benchmarks"):
            for name in set(list_includes(path)) - TOOLS_MAY_SHARE:
                self.assertNotRegex(name, r"^(src|backends|tests)/", path)
        for path in list_sources("examples"):
            self.assertNotRegex(path.read_text(), r"detail(::|/)", path)
            for name in list_includes(path):
                self.assertNotRegex(name, r"^(src|backends|tools|tests|examples)/", path)

    def test_each_public_header_is_in_the_reference_and_has_a_public_name(self):
        reference = (ROOT / "docs/api.md").read_text()
        for path in list_sources("include"):
            if "detail" not in path.parts:
                self.assertIn(name_of(path).removeprefix("DrvGPU/"), reference)
                self.assertNotIn("namespace drv_gpu_lib::detail", path.read_text(), path)

    def test_no_layer_asks_which_backend_it_has_or_asks_a_driver_about_captures(self):
        for path in list_sources("include", "src"):
            name, text = name_of(path), path.read_text()
            if layer_of(name) not in ("interop", "core"):
                self.assertNotRegex(text, r"[!=]= BackendType::(?!AUTO)", path)
            if name != "DrvGPU/detail/order/capture.hpp":
                self.assertNotRegex(text, r"(\.|->)IsCapturing\(", path)


class Kernel(unittest.TestCase):
    def test_its_ptx_was_made_from_its_source_as_it_is_now(self):
        digest = hashlib.sha256((ROOT / "backends/kernel/move.cl").read_bytes()).hexdigest()
        header = (ROOT / "backends/kernel/move.ptx").read_text().splitlines()[1]
        self.assertEqual(header, f"// {digest}", "run scripts/make-ptx.sh")


class Manual(unittest.TestCase):
    def test_its_code_is_taken_from_programs_that_the_tests_run(self):
        sources = [*ROOT.glob("examples/**/*.[cp]*"), *ROOT.glob("tests/**/*.cpp")]
        compiled = [squeeze(path.read_text()) for path in sources]
        checked = 0
        for page in PAGES:
            for block in re.findall(
                r"(?<!not run -->\n)```(?:c|cpp|python)\n(.*?)```", page.read_text(), re.DOTALL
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
                "driver:real_time": 600,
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
