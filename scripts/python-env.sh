#!/usr/bin/env bash
# Makes build/python: an environment with what the Python package's build and tests need. It sees the
# system's packages too, so the tests use PyTorch, CuPy and Numba where those are installed.
# With DRVGPU_NO_INSTALL=1, or if pip fails, the build goes on with the system's Python.
set -euo pipefail
cd "$(dirname "$0")/.."

environment=build/python
requirements=tests/python/requirements.txt
if [[ ${DRVGPU_NO_INSTALL:-0} != 0 ]] || cmp -s $requirements $environment/requirements.txt; then
    exit
fi
echo "Installing $requirements into $environment (DRVGPU_NO_INSTALL=1 prevents it)"
if python3 -m venv --system-site-packages $environment &&
    $environment/bin/pip install --quiet --disable-pip-version-check --requirement $requirements; then
    cp $requirements $environment/requirements.txt
else
    rm -rf $environment
    echo "That failed; going on without it."
fi
