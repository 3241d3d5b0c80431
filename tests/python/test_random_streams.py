"""Random programs that are right by a library's own rules give the same values on both pools."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = Path(__file__).with_name("programs") / "random_streams.py"


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_both_allocators_give_the_values_that_were_written(need_on_cuda, library):
    need_on_cuda(library)
    for way in ([], ["-m", "drvgpu", "run"]):
        command = [sys.executable, *way, PROGRAM, library, "12"]
        results = json.loads(subprocess.check_output(command, timeout=240))
        assert [seed for seed, (read, written) in enumerate(results) if read != written] == [], way
        assert min(len(read) for read, _ in results) > 20
