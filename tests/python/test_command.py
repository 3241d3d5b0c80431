import importlib.util
import os
import subprocess
import sys

import pytest

import drvgpu
from drvgpu import _nccl

RUN = ["-m", "drvgpu", "run"]


def command(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "drvgpu", *arguments], capture_output=True, text=True
    )


def test_it_has_the_compiled_subcommands_and_run():
    assert command("--version").stdout == f"drvgpu {drvgpu.__version__}\n"
    assert "CPU" in command("info", "--backend", "cpu").stdout
    assert {"replay", "run"} <= set(command("--help").stdout.split())
    assert {"--json", "--recorded-device"} <= set(command("report", "-h").stdout.split())
    assert [command(*words).returncode for words in ([], ["run"])] == [2] * 2


def test_run_refuses_the_options_that_would_lose_the_pool():
    for options in (["-I"], ["-uE"], ["-u", "-X", "dev", "-Wignore", "-S"]):
        assert "would not load the pool" in command("run", *options, "-c", "pass").stderr
    assert command("run", "-u", "-c", "pass", "-E").returncode == 0


def test_run_leaves_the_program_as_it_is_and_imports_nothing(python, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    result = python(
        """
        import sys
        print(__name__, sys.argv[1:], {"numpy", "drvgpu"} & set(sys.modules))
        sys.exit(3)
        """,
        "--help",
        "a b; $HOME",
        before=RUN,
        status=3,
        PYTHONUNBUFFERED="",
        PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path]),
    )
    assert result.stdout.splitlines() == ["theirs"] * 2 + [
        "__main__ ['--help', 'a b; $HOME'] set()"
    ]


@pytest.mark.parametrize(("hip", "words"), [("'6.4'", "ROCm"), ("None", "no GPU")])
def test_a_pytorch_that_we_cannot_serve_is_refused_and_keeps_its_own_allocator(
    python, tmp_path, hip, words
):
    (tmp_path / "torch.py").write_text(
        f"class version: hip, cuda = {hip}, None\n"
        "class UntypedStorage: _share_cuda_ = _new_shared_cuda = None\n"
    )
    result = python(
        """
        import subprocess, sys
        subprocess.check_call([sys.executable, "-c", "import torch"], cwd=sys.path[0])
        import torch
        print(type(torch.__loader__).__name__)
        """,
        before=RUN,
        quiet=False,
    )
    assert result.stdout == "SourceFileLoader\n"
    lines = result.stderr.splitlines()
    assert len(lines) == 2
    assert all("torch keeps its own allocator" in line and words in line for line in lines)


HOOKS = {
    "none": None,
    "next on the path": """
import importlib.machinery as m, importlib.util as u, os, sys
others = [p for p in sys.path if p != os.path.dirname(__file__)]
if spec := m.PathFinder.find_spec("sitecustomize", others):
    spec.loader.exec_module(u.module_from_spec(spec))
""",
    "each on PYTHONPATH": """
import os, runpy
for folder in os.environ["PYTHONPATH"].split(os.pathsep):
    if os.path.exists(path := f"{folder}/sitecustomize.py") and path != __file__:
        runpy.run_path(path)
""",
    "failing": "raise ValueError('theirs')",
}


@pytest.mark.parametrize("hook", HOOKS)
def test_python_starts_as_without_us_whatever_the_users_hook(python, tmp_path, hook):
    if HOOKS[hook]:
        counting = "import sys; sys.runs = getattr(sys, 'runs', 0) + 1\n"
        (tmp_path / "hooks").mkdir()
        (tmp_path / "hooks/sitecustomize.py").write_text(counting + HOOKS[hook])
    code = """
        import sys
        print(getattr(sys, "runs", 0), sys.modules.get("sitecustomize"), sys.path)
        print(sum("DrvGpu" in type(finder).__name__ for finder in sys.meta_path))
    """
    path = os.pathsep.join([str(tmp_path / "hooks"), os.path.dirname(drvgpu.__path__[0])])
    plain, ours = (python(code, before=way, quiet=False, PYTHONPATH=path) for way in ([], RUN))
    assert ours.stdout.splitlines() == [plain.stdout.splitlines()[0], "1"]
    assert ours.stderr == 2 * plain.stderr  # The command is a Python program too.


@pytest.mark.parametrize(
    ("library", "files", "words"),
    [
        (
            "cupy",
            {
                "cupy.py": "__version__ = '12.3.0'\n"
                "class cuda: MemoryPool = PinnedMemoryPool = object"
            },
            "CuPy 12.3.0",
        ),
        (
            "numba.cuda",
            {
                "numba/__init__.py": "__version__ = '0.60'",
                "numba/cuda/__init__.py": "",
                "numba/cuda/cudadrv/driver.py": "AutoFreePointer = NumbaCUDAMemoryManager = object",
            },
            "numba-cuda package",
        ),
    ],
)
def test_a_version_that_we_cannot_serve_is_refused_by_name(python, tmp_path, library, files, words):
    if library == "numba.cuda" and importlib.util.find_spec("numba_cuda"):
        pytest.skip("numba-cuda takes the place of any numba.cuda")
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    said = python(f"import {library}", before=RUN, quiet=False).stderr
    assert "keeps its own allocator" in said and words in said


def test_nccl_is_kept_from_registering_pages_and_an_explicit_wish_is_answered(monkeypatch):
    hook = "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"
    monkeypatch.setattr(os, "environ", {})
    _nccl.forbid_registration()
    assert os.environ == {"NCCL_GRAPH_REGISTER": "0"}
    for name in (hook, "NCCL_GRAPH_REGISTER"):
        os.environ[name] = "1"
        with pytest.warns(RuntimeWarning, match=name):
            _nccl.forbid_registration()
        assert os.environ[name] == "0"
