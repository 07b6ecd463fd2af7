#!/usr/bin/env bash
# Runs the kernel tests on NEON: Debian's Arm Python, with Arm wheels, under qemu.
# Needs Debian's qemu-user and mmdebstrap, and a PYTHON that has tokenmill's test dependencies.
# Usage: tests/on_arm.sh PYTHON FOLDER [PYTEST OPTIONS]
set -euo pipefail
python=$1 root=$(realpath -m "$2")
shift 2

for program in qemu-aarch64 mmdebstrap; do
    command -v $program >/dev/null || { echo "Install qemu-user and mmdebstrap first." >&2; exit 1; }
done
# Both Pythons compile kernels, and must give the same code.
llvmlite=llvmlite==$("$python" -c 'import llvmlite; print(llvmlite.__version__)')
if ! grep -qsxF "$llvmlite" "$root/ready"; then
    rm -rf "$root/system" "$root/packages"
    mkdir -p "$root"
    mmdebstrap --quiet --variant=extract --arch=arm64 --skip=check/qemu \
        --include=python3.11,libstdc++6 bookworm "$root/system"
    "$python" -m pip install --quiet --compile --target "$root/packages" --only-binary :all: \
        --python-version 3.11 --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
        numpy "$llvmlite" gguf platformdirs pytest
    echo "$llvmlite" >"$root/ready"
fi

# Of the tests for encoders and entries, a few quick ones: `-k neon` runs them all.
chosen="test_kernels or largest_narrow or outlier or shift or sparse or latent"
PYTHONPATH="src:$root/packages" TOKENMILL_CACHE="$root/cache" HOST_PYTHON="$python" \
    qemu-aarch64 -cpu neoverse-n1 -L "$root/system" "$root/system/usr/bin/python3.11" -m pytest \
    tests/devices/test_{kernels,encoders,entries,latent,sparse_attention}.py -k "neon and ($chosen)" \
    -p tests.devices.cross_compiling -p no:cacheprovider "$@"
