#!/usr/bin/env bash
# Puts what the benchmarks compare DrvGPU with into build/peers, where the presets look for it: the
# headers and libraries of RMM's and PyTorch's allocators from their makers' wheels, and the source of
# DrvGPU 0.1 from this repository's history. It also gets hipFFT's headers for an example, and those of
# the newest PyTorch, which our allocator must compile with. It downloads about 1.2 GB, and installs
# nothing.
set -euo pipefail
cd "$(dirname "$0")/.."

peers=build/peers
wheels=(librmm-cu13==26.10.0 rapids-logger==0.3.0 torch==2.11.0)
contents="${wheels[*]}, and the newest torch"
torch_headers=('torch/include/c10/*' 'torch/include/torch/headeronly/*'
    torch/include/ATen/{dlpack.h,ThreadLocalPythonObjects.h,core/CachingHostAllocator.h})
commit_0_1=ed1490d3ae2d030396cc132f09a05a1ebe18ee5f

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p $peers
scripts/fetch-hipfft.sh

# A stamp names what was unpacked, and is written last.
is_stamped() { [[ -e $1 && $(<"$1") == "$2" ]]; }

if ! is_stamped $peers/complete "$contents"; then
    python3 -m venv "$work/venv"
    "$work/venv/bin/pip" download --quiet --no-cache-dir --no-deps --dest "$work" "${wheels[@]}"
    "$work/venv/bin/pip" download --quiet --no-cache-dir --no-deps --dest "$work/newest" torch
    rm -rf $peers/{complete,librmm,rapids_logger,torch,torch-newest}
    # With -DD the files get the present time, so that what was built from other versions is rebuilt.
    unzip -qDD "$work"/librmm*.whl 'librmm/*' -d $peers
    unzip -qDD "$work"/rapids_logger*.whl 'rapids_logger/*' -d $peers
    unzip -qDD "$work"/torch*.whl "${torch_headers[@]}" torch/lib/libc10{,_cuda}.so -d $peers
    unzip -qDD "$work"/newest/torch*.whl "${torch_headers[@]}" -d "$work/newest"
    mv "$work/newest/torch" $peers/torch-newest
    echo "$contents" >$peers/complete
fi

source_0_1=$peers/drvgpu-0.1
if is_stamped $source_0_1/complete $commit_0_1; then
    exit
elif ! git cat-file -e "$commit_0_1^{commit}" 2>/dev/null; then
    echo "Leaving out DrvGPU 0.1: this checkout's history lacks commit ${commit_0_1:0:7}."
    exit
fi
rm -rf $source_0_1
mkdir $source_0_1
git archive $commit_0_1 include src/{core,diagnostics,memory,system,transfer} backends |
    tar -xm -C $source_0_1
echo $commit_0_1 >$source_0_1/complete
