#!/usr/bin/env bash
# Usage: fuzz.sh SECONDS
# Runs libFuzzer on ParseSize and on the trace reader, side by side. It starts from the inputs in
# tests/fuzz, one to a line in hexadecimal, and leaves there a small set that reaches the same code.
# An input that finds a fault is left in build/fuzz.
set -euo pipefail
cd "$(dirname "$0")/.."

fuzz() {
    local work=build/fuzz/$1 kept=tests/fuzz/$1.hex count=0 line input
    rm -rf "$work"
    mkdir -p "$work"/{found,merged}
    clang++-19 -std=c++17 -g -O1 -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all \
        -Iinclude -I. -DDRVGPU_FUZZED="Fuzz$1" -o "$work/fuzzer" tests/fuzz/fuzzer.cpp \
        src/system/sizes.cpp tools/trace/{csv,stream_numbers,trace,trace_rows}.cpp
    while read -r line; do
        count=$((count + 1))
        basenc --base16 --decode <<<"$line" >"$work/found/kept$count"
    done <"$kept"
    local run=("$work/fuzzer" -max_len="$2" -timeout=5 -artifact_prefix="$work/" -verbosity=0 -print_funcs=0)
    "${run[@]}" -max_total_time="$3" -print_final_stats=1 "$work/found"
    "${run[@]}" -set_cover_merge=1 -use_counters=0 "$work/merged" "$work/found"
    for input in "$work"/merged/*; do
        basenc --base16 --wrap=0 "$input"
        echo
    done | LC_ALL=C sort >"$kept"
}

fuzz Size 64 "$1" &
size=$!
fuzz Trace 1024 "$1"
wait $size
