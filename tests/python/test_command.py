import os
import subprocess
import sys

import pytest

import drvgpu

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
