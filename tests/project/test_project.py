"""Keeps the layers, and the manual, true."""

import re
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


if __name__ == "__main__":
    unittest.main()
