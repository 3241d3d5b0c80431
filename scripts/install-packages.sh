#!/usr/bin/env bash
# Installs the Debian or Ubuntu packages that a goal needs and the machine lacks.
# Usage: install-packages.sh demo|test|fresh|fuzz|lint|docs|ci...
# With DRVGPU_NO_INSTALL=1, or where there is no apt, it only lists them. It never fails for that:
# the build goes on with what is there.
set -euo pipefail

# Each entry is a package, and a command or a header that shows it to be there, however it came.
demo=(g++:c++ cmake:cmake ninja-build:ninja
      nlohmann-json3-dev:nlohmann/json.hpp opencl-headers:CL/cl.h ocl-icd-opencl-dev:
      pocl-opencl-icd: libamdhip64-dev:hip/hip_runtime_api.h)
test=("${demo[@]}" libgtest-dev:gtest/gtest.h libgmock-dev:gmock/gmock.h
      libbenchmark-dev:benchmark/benchmark.h git:git pkg-config:pkg-config python3:python3
      libhsa-runtime-dev:hsa/hsa.h python3-dev: python3-venv: libdlpack-dev:dlpack/dlpack.h)
fresh=(debootstrap:debootstrap)
fuzz=(clang-19:clang++-19 libclang-rt-19-dev:)
lint=(clang-format-19:clang-format-19 clang-tidy-22:clang-tidy-22 clang-tidy-19:clang-tidy-22
      python3-venv:)
docs=(doxygen:doxygen)
# The libraries that the recipes are tried with, two more OpenCL runtimes, and a browser.
ci=(libclblast-dev: libclfft-dev: libboost-dev: libopencv-core-dev: libopenmpi-dev: openmpi-bin:
    libx11-dev: clang-19:clang++-19 oclgrind: mesa-opencl-icd: chromium:chromium
    python3-venv: unzip:unzip)

is_present() {
    local package=${1%%:*} sign=${1#*:} prefix prefixes
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] && return 0
    [[ -n $sign ]] || return 1
    [[ $sign == */* ]] || { command -v "$sign" >/dev/null; return; }
    IFS=: read -ra prefixes <<<"/usr:/usr/local:/opt/rocm:${CMAKE_PREFIX_PATH:-/usr}"
    for prefix in "${prefixes[@]}"; do
        [[ -e $prefix/include/$sign ]] && return 0
    done
    return 1
}

missing=()
for goal in "$@"; do
    declare -n entries=$goal
    for entry in "${entries[@]}"; do
        is_present "$entry" || missing+=("${entry%%:*}")
    done
done
((${#missing[@]})) || exit 0

as_root=()
((EUID == 0)) || as_root=(sudo)
if [[ ${DRVGPU_NO_INSTALL:-0} != 0 ]] || ! command -v apt-get >/dev/null ||
    { ((EUID != 0)) && ! command -v sudo >/dev/null; }; then
    echo "Not installing these Debian packages, and going on without them: ${missing[*]}"
    exit 0
fi

echo "Installing with apt-get${as_root[*]:+, through sudo} (DRVGPU_NO_INSTALL=1 prevents it): ${missing[*]}"
apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120)
"${apt[@]}" update || echo "apt-get update failed; trying the package lists that are here."
available=()
for package in "${missing[@]}"; do
    if apt-cache show "$package" >/dev/null 2>&1; then
        available+=("$package")
    else
        echo "This release has no $package; going on without it."
    fi
done
((${#available[@]})) || exit 0
"${apt[@]}" install -y --no-install-recommends "${available[@]}" >/dev/null ||
    echo "The installation failed; going on with what is there."
