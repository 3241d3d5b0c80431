#!/usr/bin/env bash
# Usage: run-all.sh BUILD_DIR VERSION...
# Runs the tests and the command on each of AMD's runtimes, over the stand-in.
set -euo pipefail
cd "$(dirname "$0")/../.."
build=$1
shift

run() {
    echo "== HIP $version: ${*#"$build"/bin/}"
    timeout 600 tests/amd/run-on.sh "$version" "$build" "$@"
}
run_tests() { run "$build/bin/drvgpu_tests" --gtest_brief=1 --gtest_filter="$1"; }

skip() {
    echo "Skipping $1: $2."
    skipped+=${skipped:+:}$1
}

no_drivers=$(mktemp -d)
trap 'rmdir "$no_drivers"' EXIT
# AMD's runtimes free nothing at exit.
export ASAN_OPTIONS=detect_leaks=0

for version in "$@"; do
    skipped=
    skip 'Profile.*' "the stand-in cannot run their kernels"
    [[ $version != 5.2 ]] || skip 'Soak.*' "HIP 5.2 itself leaks host memory as it runs"
    [[ $version != 5.2 ]] || skip 'Graphs.*:GraphModel.*' "HIP 5.2 does not capture the launches of the tests' kernels"
    [[ $version != 6.0 ]] || skip 'GraphModel.*' "HIP 6.0 fails a capture in which a stream waits twice for the same work"
    # PoCL and Mesa are hidden here, since they clash with HIP 5.2.
    OCL_ICD_VENDORS=$no_drivers DRVGPU_TEST_REQUIRE=hip run_tests "*/HIP-$skipped"
    case $version in
        5.2)
            run_tests 'AmdClash.AfterOpenCl*'
            run_tests 'AmdClash.AfterHipsCompiler*'
            ;;
        7)
            echo "With virtual memory:"
            DRVGPU_TEST_REQUIRE=hip DRVGPU_HIP_VIRTUAL_MEMORY=1 run_tests "*/HIP-$skipped"
            DRVGPU_TEST_REQUIRE=opencl run_tests "*/OpenCL-$skipped"
            ;;
    esac
    if [[ -e $build/bin/drvgpu ]]; then
        run "$build/bin/drvgpu" info
        run "$build/bin/drvgpu" check --backend hip
        [[ $version != 7 ]] || run "$build/bin/drvgpu" check --backend opencl
        run "$build/bin/drvgpu" replay --backend hip benchmarks/traces/fft_batches.csv
    fi
done
