#!/usr/bin/env bash
# Usage: fetch-amd-runtimes.sh VERSION...
# Unpacks AMD's HIP runtimes into build/amd/VERSION, and installs nothing. 6.0 and 6.3 come from
# conda-forge, and need micromamba. 7 comes from Debian experimental, with AMD's OpenCL and a C
# library of its own, and needs Debian. 5.2 is the system's, on Debian 12. Each takes up to 1 GB.
set -euo pipefail
cd "$(dirname "$0")/.."

from_conda() {
    command -v micromamba >/dev/null || { echo "HIP $2 needs micromamba on the PATH." >&2; exit 1; }
    micromamba create --quiet --yes --prefix "$1" --override-channels --channel conda-forge \
        "hip-runtime-amd=$2"
}

# conda's installer shortens the paths in hipRTC 6.0.2's built-in header, and with them moves the
# size that follows the text. hipRTC then finds a size of 0, and aborts.
mend_header_size() {
    python3 - "$(realpath "$1/lib/libhiprtc.so")" <<'END'
import pathlib, sys
path = pathlib.Path(sys.argv[1])
data = bytearray(path.read_bytes())
built = 0x8B504
text = data.index(b"#pragma clang diagnostic push")
size = data.index(built.to_bytes(4, "little"), text) - text
data[text + built : text + built + 4] = size.to_bytes(4, "little")
path.write_bytes(data)
END
}

from_debian() {
    local work=$1/apt mirror suite package
    # shellcheck disable=SC2016 # apt expands this.
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m1 '/debian/$')
    mkdir -p "$work"/{lists,archives}/partial
    for suite in sid experimental; do
        echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main"
    done >"$work/sources.list"
    local apt=(apt-get -qq -o Dir::Etc::SourceList="$work/sources.list" -o Dir::Etc::SourceParts=-
               -o Dir::State::Lists="$work/lists" -o Dir::State::Status=/dev/null -o Dir::Cache="$work"
               -o Debug::NoLocking=1 -o APT::Sandbox::User="$(id -un)" -o Acquire::Languages=none)
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends --yes --target-release experimental \
        libamdhip64-7 libhiprtc7 rocm-opencl-icd >/dev/null
    for package in "$work"/archives/*.deb; do dpkg-deb --extract "$package" "$1"; done
    rm -rf "$work"
}

for version in "$@"; do
    folder=$PWD/build/amd/$version
    [[ -e $folder/complete ]] && continue
    rm -rf "$folder"
    case $version in
        5.2) mkdir -p "$folder" ;;
        6.0) from_conda "$folder" 6.0.2; mend_header_size "$folder" ;;
        6.3) from_conda "$folder" 6.3.3 ;;
        7) from_debian "$folder" ;;
        *) echo "No source of HIP '$version': there are 5.2, 6.0, 6.3 and 7." >&2; exit 2 ;;
    esac
    touch "$folder/complete"
done
