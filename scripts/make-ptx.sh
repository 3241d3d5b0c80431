#!/usr/bin/env bash
# Writes backends/kernel/move.ptx from move.cl. It takes Clang, which unlike a recent nvcc writes
# PTX that old drivers and GPUs accept. The result is committed, so that a build needs neither.
set -euo pipefail
cd "$(dirname "$0")/../backends/kernel"

ptx=$("${CLANG:-clang-19}" -x cuda --cuda-device-only -nocudainc -nocudalib --cuda-path=/nonexistent \
    --cuda-gpu-arch=sm_50 -O2 -fno-unroll-loops -include stddef.h \
    '-D__global__=__attribute__((global))' \
    -include __clang_cuda_builtin_vars.h -S -o - move.cl)
{
    echo "// Made by scripts/make-ptx.sh from the move.cl whose SHA-256 is"
    echo "// $(sha256sum <move.cl | cut -d ' ' -f 1)"
    grep -v -E '^\s*(//|$)' <<<"$ptx"
} >move.ptx
