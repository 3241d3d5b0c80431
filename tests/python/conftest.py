"""The tests run against the drvgpu that Python finds: an installed wheel, or a build's package."""

import gc
import importlib.util
import os
import subprocess
import sys
import textwrap

import hypothesis
import pytest

import drvgpu

REQUIRED = {"cpu", *os.environ.get("DRVGPU_TEST_REQUIRE", "").lower().split(",")}

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("DRVGPU_TEST_EXAMPLES", "150")),
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def open_or_skip(backend):
    try:
        return drvgpu.open(backend)
    except drvgpu.UnsupportedError as error:
        if backend in REQUIRED and backend in drvgpu.BACKENDS:
            raise
        pytest.skip(str(error))


def use_afresh(backend):
    gpu = open_or_skip(backend)
    budget = gpu.budget()
    gc.collect()
    gpu.trim()
    gpu.reset_statistics()
    yield gpu
    gpu.set_budget(budget)


@pytest.fixture(params=["cpu", "opencl", "cuda"])
def gpu(request):
    yield from use_afresh(request.param)


@pytest.fixture(params=["cpu", "cuda"])
def paged(request):
    """A device with virtual memory, and with events for other processes."""
    yield from use_afresh(request.param)


@pytest.fixture
def cpu():
    yield from use_afresh("cpu")


@pytest.fixture
def cuda():
    yield from use_afresh("cuda")


@pytest.fixture(scope="session")
def need_on_cuda():
    """Skips without a CUDA device or without one of the libraries. It imports none of them."""

    def need(*libraries):
        open_or_skip("cuda")
        for name in libraries:
            if importlib.util.find_spec(name) is None:
                pytest.skip(f"{name} is not installed")

    return need


@pytest.fixture
def python(tmp_path):
    """Runs a script in a process of its own, which must succeed and say nothing on stderr."""

    def run(code, *arguments, before=(), status=0, quiet=True, **environment):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(code))
        result = subprocess.run(
            [sys.executable, *before, script, *arguments],
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert result.returncode == status, result.stdout + result.stderr
        assert not quiet or result.stderr == ""
        return result

    return run
