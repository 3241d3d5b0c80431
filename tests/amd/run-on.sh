#!/usr/bin/env bash
# Usage: run-on.sh VERSION BUILD_DIR PROGRAM [ARGUMENT...]
# Runs a program on one of the runtimes of scripts/fetch-amd-runtimes.sh, over the stand-in that
# BUILD_DIR holds.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
runtime=$root/build/amd/$1
preload=$(realpath "$2/lib/libdrvgpu_hsa_stand_in.so")
export DRVGPU_TEST_HIP_VERSION=$1
shift 2

# A sanitizer's runtime has to be loaded first.
sanitizer=$(ldd "$1" | awk '/libasan/ { print $3 }')
preload=${sanitizer:+$sanitizer:}$preload

# HIP lays all streams on four queues by default, and a held one would hold its neighbours.
export GPU_MAX_HW_QUEUES=64
export ROCM_PATH=$runtime

if [[ $DRVGPU_TEST_HIP_VERSION == 7 ]]; then
    libraries=$runtime/usr/lib/$(uname -m)-linux-gnu
    export OCL_ICD_VENDORS=$runtime/etc/OpenCL/vendors
    exec "$libraries"/ld-linux-*.so.? --library-path "$libraries" --preload "$preload" "$@"
fi
# conda-forge's libraries need its C++ library, which is newer than the system's.
[[ ! -e $runtime/lib/libstdc++.so.6 ]] || preload+=:$runtime/lib/libstdc++.so.6
LD_PRELOAD=$preload exec "$@"
