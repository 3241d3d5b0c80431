#!/usr/bin/env bash
# Unpacks hipFFT's headers into build/peers, so that its example is compiled. They come from this
# system's own release if it has them, and else from Debian 13 on the mirror that apt is set to use.
# It downloads about 10 MB, and installs nothing.
set -euo pipefail
cd "$(dirname "$0")/.."

prefix=build/peers/hipfft
package=libhipfft-dev
[[ ! -e $prefix/complete ]] || exit 0
if ! command -v apt-get >/dev/null; then
    echo "Leaving out hipFFT's headers: there is no apt."
    exit
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
apt=(apt-get -qq -o APT::Sandbox::User="$(id -un)")

if ! apt-cache show $package >/dev/null 2>&1; then
    # shellcheck disable=SC2016  # apt expands the field
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
    if [[ -z $mirror ]]; then
        echo "Leaving out hipFFT's headers: apt knows no $package, and no Debian mirror."
        exit
    fi
    # The lists are private to this run, so the system's own stay as they are.
    mkdir -p "$work"/{lists/partial,sources.d}
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg target=Packages] $mirror trixie main" \
        >"$work/sources.list"
    apt+=(-o Dir::Etc::SourceList="$work/sources.list" -o Dir::Etc::SourceParts="$work/sources.d"
          -o Dir::State::Lists="$work/lists" -o Dir::Cache="$work")
    "${apt[@]}" update --error-on=any
fi

(cd "$work" && "${apt[@]}" download $package)
mkdir -p "$prefix"
dpkg-deb --fsys-tarfile "$work"/$package*.deb | tar -xm -C "$prefix" --strip-components=2 ./usr/include
dpkg-deb --field "$work"/$package*.deb Version >"$prefix/complete"
