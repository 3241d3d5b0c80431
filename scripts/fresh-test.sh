#!/usr/bin/env bash
# Runs the README's two commands as a new user would: in a minimal Debian root that has only git
# and make, on the files that git tracks or would. It needs root, or sudo.
# CTEST_FLAGS goes on to `make test`, and DEBIAN_RELEASE chooses another release.
set -euo pipefail
cd "$(dirname "$0")/.."

as_root=()
((EUID == 0)) || as_root=(sudo)
root=$PWD/build/fresh
remove_root() { "${as_root[@]}" rm -rf --one-file-system "$root"; }
remove_root
trap remove_root EXIT
mkdir -p "$root"

"${as_root[@]}" debootstrap --variant=minbase --include=git,make "${DEBIAN_RELEASE:-bookworm}" "$root" >/dev/null
# The root reaches the package archives in the way that this machine does.
for setting in /etc/resolv.conf /etc/hosts /etc/pip.conf /etc/apt/apt.conf.d/*[Pp]roxy* \
    /usr/local/share/ca-certificates; do
    [[ ! -e $setting ]] || "${as_root[@]}" cp --recursive --dereference --parents "$setting" "$root"
done
"${as_root[@]}" mkdir "$root/drvgpu"
git ls-files -z --cached --others --exclude-standard |
    tar --create --null --files-from=- --ignore-failed-read |
    "${as_root[@]}" tar --extract --no-same-owner --directory="$root/drvgpu"

# The mounts are in a namespace of their own, so they end with the command.
# shellcheck disable=SC2016
"${as_root[@]}" unshare --mount --pid --fork --kill-child bash -euc '
    mount -t proc proc "$0/proc"
    mount --rbind /sys "$0/sys"
    mount --rbind /dev "$0/dev"
    exec chroot "$0" env -i HOME=/root PATH=/usr/sbin:/usr/bin:/sbin:/bin "$@" sh -ec "
        cd /drvgpu
        git init --quiet && git add --all
        make demo
        make test"' "$root" PIP_CERT=/etc/ssl/certs/ca-certificates.crt \
    DRVGPU_TEST_REQUIRE=cpu,opencl CTEST_FLAGS="${CTEST_FLAGS:-}"
