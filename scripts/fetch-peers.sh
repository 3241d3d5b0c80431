#!/usr/bin/env bash
# Unpacks the headers and libraries of RMM's and PyTorch's allocators from their makers' wheels into
# build/peers, where the presets look for them. It downloads about 600 MB, and installs nothing.
set -euo pipefail
cd "$(dirname "$0")/.."
[[ -e build/peers/complete ]] && exit 0

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
python3 -m venv "$work/venv"
"$work/venv/bin/pip" download --quiet --no-cache-dir --no-deps --dest "$work" \
    librmm-cu13==25.10.0 rapids-logger==0.1.19 torch==2.11.0
mkdir -p build/peers
unzip -qo "$work"/librmm*.whl 'librmm/*' -d build/peers
unzip -qo "$work"/rapids_logger*.whl 'rapids_logger/*' -d build/peers
unzip -qo "$work"/torch*.whl 'torch/include/c10/*' 'torch/include/torch/headeronly/*' \
    torch/include/ATen/dlpack.h torch/lib/libc10.so torch/lib/libc10_cuda.so -d build/peers
touch build/peers/complete
