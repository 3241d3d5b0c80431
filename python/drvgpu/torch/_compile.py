"""Compiles our allocator classes against the installed PyTorch, once."""

import ctypes
import fcntl
import functools
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import torch

PLUGIN = Path(__file__).resolve().with_name("libdrvgpu_torch.so")
_SOURCE = PLUGIN.with_name("source")
_TORCH = Path(torch.__file__).parent
# A compiler that fails for one of these may succeed the next time.
_PASSING_CAUSES = r"killed|terminated|interrupt|no space|quota|out of memory|memory exhausted"


def _list_cuda_includes() -> list[Path]:
    """PyTorch's own CUDA headers come first. They lack the folder crt, which Triton has."""
    folders = []
    for site in (_TORCH.parent, *map(Path, sys.path)):
        folders += sorted(site.glob("nvidia/cu[0-9]*/include"), reverse=True)
        folders += [site / "nvidia/cuda_runtime/include", site / "triton/backends/nvidia/include"]
    folders += [Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")]
    return [folder for folder in dict.fromkeys(folders) if folder.is_dir()]


def _name_library() -> Path:
    """It names no folder of this environment, so environments of one PyTorch share it."""
    digest = hashlib.sha256(
        repr((torch.__version__, torch.version.git_version, torch.version.cuda)).encode()
    )
    digest.update(repr((os.uname().machine, os.confstr("CS_GNU_LIBC_VERSION"))).encode())
    for path in sorted(_SOURCE.rglob("*.?pp")):
        digest.update(path.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "drvgpu")
    return cache / f"torch-{digest.hexdigest()[:24]}.so"


def _name_failure(library: Path, compiler: list[str]) -> Path:
    """Another compiler, or other headers, deserve another try."""
    program = shutil.which(compiler[0])
    facts = (compiler, program and os.stat(program).st_mtime_ns, _list_cuda_includes())
    return library.with_suffix(f".{hashlib.sha256(repr(facts).encode()).hexdigest()[:12]}.failed")


def _compile(compiler: list[str], output: Path, failure: Path) -> None:
    command = [*compiler, "-std=c++20", "-O2", "-shared", "-fPIC"]
    command += ["-fvisibility=hidden", f"-I{_SOURCE}", f"-isystem{_TORCH / 'include'}"]
    command += [f"-isystem{folder}" for folder in _list_cuda_includes()]
    command += [str(_SOURCE / "python/torch/abi/allocator.cpp"), "-o", str(output)]
    # These are loaded by the time that the result is, so it needs no search path.
    command += [f"-L{PLUGIN.parent}", f"-L{_TORCH / 'lib'}"]
    command += ["-ldrvgpu_torch", "-lc10", "-lc10_cuda", "-ltorch_cpu"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode == 0:
        return
    lines = result.stderr.splitlines()
    first = next((line for line in lines if "error" in line), "".join(lines[-1:]))
    reason = f"{compiler[0]} exited with {result.returncode}: {first}"
    if result.returncode > 0 and not re.search(_PASSING_CAUSES, result.stderr, re.IGNORECASE):
        reason += f" (delete {failure} to try again)"
        failure.write_text(reason, encoding="utf-8", errors="replace")
    raise OSError(reason)


def find_library() -> Path:
    """Raises OSError if it cannot be compiled. Of many processes, only one tries."""
    library = _name_library()
    if library.exists():
        return library
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    failure = _name_failure(library, compiler)
    library.parent.mkdir(parents=True, exist_ok=True)
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if failure.exists() and not library.exists():
            raise OSError(failure.read_text(encoding="utf-8", errors="replace"))
        if not library.exists():
            _compile(compiler, library.with_suffix(".part"), failure)
            library.with_suffix(".part").replace(library)
    return library


@functools.cache
def load() -> ctypes.CDLL:
    """Our allocator classes. The plug-in's calls can be reached through them too."""
    ctypes.CDLL(str(PLUGIN))
    library = ctypes.CDLL(str(find_library()))
    scope = ctypes.c_uint64
    for name, result, arguments in (
        ("Install", ctypes.c_bool, []),
        ("OpenScope", scope, [ctypes.c_void_p]),
        ("EnterScope", scope, [scope]),
        ("CloseScope", None, [scope]),
        ("KeepFreesForGraphs", None, [ctypes.c_bool]),
    ):
        call = getattr(library, f"DrvGpuTorch{name}")
        call.restype, call.argtypes = result, arguments
    return library
