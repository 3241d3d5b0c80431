"""Builds the wheel from a git URL with pip alone, and tests it in a fresh environment."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SOURCE = Path(__file__).resolve().parents[2]

pytestmark = pytest.mark.skipif(
    os.environ.get("DRVGPU_NO_INSTALL", "0") not in ("", "0"), reason="pip would download packages"
)


def run(*command, folder, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(
        command,
        cwd=folder,
        env=inherited | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert result.returncode == 0, result.stdout
    return result.stdout


def test_the_wheel_needs_no_header_of_the_system_and_passes_the_suite(tmp_path):
    origin, programs = tmp_path / "origin", tmp_path / "environment/bin"
    shutil.copytree(SOURCE, origin, ignore=shutil.ignore_patterns("build", ".*", "traces"))
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], [*identity, "commit", "-m", "copy"]):
        run("git", *step, folder=origin)
    run(sys.executable, "-m", "venv", programs.parent, folder=tmp_path)

    hidden = "-DCMAKE_IGNORE_PATH=/usr/include;/usr/local/cuda/include -DIconv_IS_BUILT_IN=ON"
    pip = [programs / "pip", "--no-cache-dir"]
    log = run(
        *pip,
        "wheel",
        "-v",
        "--no-deps",
        f"git+{origin.as_uri()}",
        folder=tmp_path,
        CMAKE_ARGS=hidden,
    )
    assert re.search(r"holds these backends: cuda (hip )?opencl cpu", log), log
    shutil.rmtree(origin)

    (wheel,) = tmp_path.glob("drvgpu-*.whl")
    run(*pip, "install", wheel, folder=tmp_path)
    installed = run(*pip, "freeze", folder=tmp_path)
    assert re.findall(r"^\w+", installed, re.MULTILINE) == ["drvgpu", "ml_dtypes", "numpy"]
    assert "CPU" in run(programs / "drvgpu", "info", folder=tmp_path)
    assert "[42. 42." in run(
        programs / "drvgpu", "run", SOURCE / "examples/quickstart.py", folder=tmp_path
    )

    run(*pip, "install", "-r", SOURCE / "tests/python/requirements.txt", folder=tmp_path)
    run(programs / "pytest", "-q", SOURCE / "tests/python", folder=tmp_path)
