"""Runs clang-tidy over a build's compilation database, and names the sources that it missed.

Usage: run_clang_tidy.py BUILD_DIR SOURCE...

A unity build's few large units take a fraction of the time of the files one by one.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

Job = tuple[Path, list[str]]

# Version 22 skips system headers, and is four times as fast. Ubuntu 24.04 does not have it.
CLANG_TIDY = shutil.which("clang-tidy-22") or "clang-tidy-19"
# The clang that CI has cannot parse CUDA 13's device headers, so CUDA sources are read as host C++.
CUDA_AS_CPP = ["-xc++", "-std=c++17", "-include", "scripts/cuda_for_tidy.hpp"]
LAUNCH = re.compile(r"<<<.*?>>>", re.DOTALL)
INCLUDE = re.compile(r"^#include .*", re.MULTILINE)


def make_job(entry: dict[str, str], scratch: Path) -> Job:
    source = Path(entry["file"])
    words = shlex.split(entry["command"].replace("-isystem=", "-isystem "))[1:]
    flags = []
    for previous, word in zip(["", *words], words, strict=False):
        if word.startswith(("-D", "-I", "-std=")) or "-isystem" in (previous, word):
            flags.append(word)
        elif previous == "--options-file":
            flags += shlex.split((Path(entry["directory"]) / word).read_text())
    if source.suffix != ".cu":
        return source, flags
    copy = scratch / source.parent.name / f"{source.stem}.cpp"
    copy.parent.mkdir(parents=True, exist_ok=True)
    copy.write_text(LAUNCH.sub("", source.read_text()))
    toolkit = Path(shlex.split(entry["command"])[0]).resolve().parent.parent / "include"
    includes = [f"-I{source.parent}", f"-isystem{toolkit}", f"-isystem{toolkit}/cccl"]
    return copy, [*flags, *includes, *CUDA_AS_CPP]


def join_examples(jobs: list[Job], scratch: Path) -> list[Job]:
    """Reads the examples that have the same flags as one unit, each in a namespace of its own."""
    groups: dict[tuple[str, ...], list[Path]] = defaultdict(list)
    joined = []
    for source, flags in jobs:
        if source.parent == Path("examples").resolve() and source.suffix == ".cpp":
            groups[tuple(flags)].append(source)
        else:
            joined.append((source, flags))
    for number, (shared, sources) in enumerate(groups.items()):
        lines = [line for source in sources for line in INCLUDE.findall(source.read_text())]
        lines.append("#define main Main")
        lines += [f'namespace {s.stem} {{\n#include "{s}"\n}}' for s in sources]
        unit = scratch / "Unity" / f"examples_{number}.cpp"
        unit.parent.mkdir(parents=True, exist_ok=True)
        unit.write_text("\n".join(lines) + "\n")
        joined.append((unit, [*shared, f"-I{sources[0].parent}"]))
    return joined


def run(job: Job) -> bool:
    source, flags = job
    command = [CLANG_TIDY, "--quiet", "--config-file=.clang-tidy", str(source)]
    left_out = []
    if source.parent.name == "Unity":
        left_out.append("-bugprone-suspicious-include")
    if "rmm" in str(source):  # This check crashes clang-tidy 19 in one of RMM's headers.
        left_out.append("-bugprone-pointer-arithmetic-on-polymorphic-object")
    command.append("--checks=" + ",".join(left_out))
    result = subprocess.run([*command, "--", *flags], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout, result.stderr, flush=True)
    return result.returncode == 0


def main() -> int:
    build = Path(sys.argv[1])
    entries: list[dict[str, str]] = json.loads((build / "compile_commands.json").read_text())
    entries = [entry for entry in entries if "nanobind" not in entry["file"]]  # not our code
    scratch = build / "tidy"
    jobs = join_examples([make_job(entry, scratch) for entry in entries], scratch)
    seen = "".join(entry["file"] + Path(entry["file"]).read_text() for entry in entries)
    unbuilt = [
        name for name in sys.argv[2:] if not name.endswith((".hpp", ".h")) and name not in seen
    ]
    for name in unbuilt:
        print(f"clang-tidy: {name} is not in this build, so it is read with the default flags")
        jobs.append((Path(name), ["-std=c++17", "-Iinclude", "-I."]))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(run, jobs))
    print(f"clang-tidy: {sum(passed)} of {len(jobs)} units are clean")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
