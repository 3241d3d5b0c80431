"""The drvgpu command: `run`, and the subcommands of the compiled one."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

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


def main() -> int:
    arguments = sys.argv[1:]
    if arguments[:1] == ["run"]:
        return _run(arguments[1:])
    compiled = str(_PACKAGE / "bin/drvgpu")
    if arguments[:1] not in (["-h"], ["--help"]):
        _become(compiled, arguments)
    status = subprocess.call([compiled, *arguments])
    print(f"  {'run':<34} {_RUN}")
    return status


if __name__ == "__main__":
    sys.exit(main())
