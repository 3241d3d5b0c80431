"""The drvgpu command: `run`, and the compiled subcommands, which here take snapshots too."""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from drvgpu import _snapshot

_PACKAGE = Path(__file__).resolve().parent
_RUN = "Run a Python program with the pool under PyTorch, CuPy, Numba and PyOpenCL"
_RUN_USAGE = (
    f"{_RUN}\nUsage: drvgpu run [PYTHON'S OPTIONS] SCRIPT | -m MODULE | -c CODE [ARGUMENTS]"
)
# Python's options, up to one that makes it ignore PYTHONPATH or sitecustomize.
_ISOLATING = r"(?:-[bBdiOPqRsuvx]*(?:[WX]\0?[^\0]+)?\0)*-[bBdiOPqRsuvx]*([EIS])"


def _become(program: str, arguments: list[str]) -> NoReturn:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    sys.stdout.flush()  # What a start-up hook has printed would be lost.
    os.execv(program, [program, *arguments])


def _run(arguments: list[str]) -> int:
    """The program runs as Python itself would run it, and its subprocesses inherit the path."""
    if not arguments or arguments[0] in ("-h", "--help"):
        print(_RUN_USAGE, file=sys.stdout if arguments else sys.stderr)
        return 0 if arguments else 2
    if isolating := re.match(_ISOLATING, "\0".join(arguments)):
        print(f"drvgpu: Python would not load the pool with -{isolating[1]}", file=sys.stderr)
        return 2
    paths = [str(_PACKAGE / "_startup"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    _become(sys.executable, arguments)


def _convert_snapshot(arguments: list[str]) -> list[str]:
    """Gives the compiled command's arguments, and leaves it the trace of any snapshot in them."""
    parser = argparse.ArgumentParser("drvgpu", add_help=False, allow_abbrev=False)
    parser.add_argument("--recorded-device", type=int)
    ours, theirs = parser.parse_known_args(arguments)
    path = next(filter(_snapshot.is_pickle, theirs), None)
    if path is None:
        return arguments
    try:
        with tempfile.TemporaryFile("w", encoding="utf-8", errors="replace") as output:
            _snapshot.write_trace(path, ours.recorded_device, output)
            trace = os.dup(output.fileno())
    except (_snapshot.SnapshotError, OSError) as error:
        sys.exit(f"drvgpu: {path}: {error}")
    os.set_inheritable(trace, True)
    os.environ["DRVGPU_SNAPSHOT_TRACE"] = f"/proc/self/fd/{trace}"
    return theirs


def main() -> int:
    arguments = sys.argv[1:]
    if arguments[:1] == ["run"]:
        return _run(arguments[1:])
    compiled = str(_PACKAGE / "bin/drvgpu")
    if arguments[:1] in (["-h"], ["--help"]):
        name, effect = "run", _RUN
    elif arguments[:1] not in (["report"], ["replay"]):
        _become(compiled, arguments)
    elif {"-h", "--help"} & set(arguments):
        name, effect = "--recorded-device N", "If FILE is a PyTorch snapshot, the device to read"
    else:
        _become(compiled, _convert_snapshot(arguments))
    status = subprocess.call([compiled, *arguments])
    print(f"  {name:<34} {effect}")
    return status


if __name__ == "__main__":
    sys.exit(main())
