#!/usr/bin/env bash
# Runs tests on Windows' Python, with Windows' wheels, under Wine. Needs an x86-64 machine, Debian's
# wine, wine64 and binutils, and micromamba.
# Usage: tests/on_windows.sh UV FOLDER [PYTEST OPTIONS]
set -euo pipefail
uv=$1 root=$(realpath -m "$2")
shift 2

for program in wine ld micromamba; do
    command -v $program >/dev/null ||
        { echo "Install wine, wine64, binutils and micromamba first." >&2; exit 1; }
done
export WINEPREFIX="$root/wine" WINEDEBUG=-all
# Microsoft's C runtime comes with Python, and NumPy calls functions that Wine's own lacks.
export WINEDLLOVERRIDES="ucrtbase=n,b;mscoree,mshtml,winemenubuilder.exe="

if [ ! -e "$root/ready" ]; then
    rm -rf "$root/python" "$root/wine"
    mkdir -p "$root"
    micromamba create --quiet --yes --prefix "$root/python" --platform win-64 \
        --override-channels --channel conda-forge python=3.11
    wine winecfg -v win10
    # Rust's standard library, and so `tokenizers`, needs a function that Wine 8 lacks.
    printf 'EXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >"$root/random.def"
    ld -m i386pep --shared --entry 0 -o "$root/python/bcryptprimitives.dll" "$root/random.def"
    # Wine 8 lacks these options of sockets too, and Anthropic's client sets those that it finds.
    echo 'import socket; del socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT' \
        >"$root/python/Lib/site-packages/wine.pth"
    touch "$root/ready"
fi
"$uv" pip install --quiet --target "$root/python/Lib/site-packages" --only-binary :all: \
    --python-platform windows --python-version 3.11 --requirements pyproject.toml --extra test

export PYTHONPATH="Z:$PWD/src" TOKENMILL_CACHE='C:\tokenmill' HF_HUB_CACHE='C:\hub'
unset PYTHONDONTWRITEBYTECODE  # uv compiles nothing, so each process would compile torch again.
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1  # None is needed, and Wine opens files slowly.
export HF_HUB_DISABLE_SYMLINKS=1  # Wine 8 says that it has made a link, and makes none.
export HF_HUB_ETAG_TIMEOUT=300  # An inherited one could be more than Windows' sockets take.
export KMP_AFFINITY=disabled  # Otherwise torch's OpenMP asks Wine for NUMA nodes, and aborts.
unless_named=$(echo tests/{devices,library,server,cli,chats,storage,checkpoints/test_hub.py})
# Python cannot start under Wine unless its standard streams are pipes.
: | wine "$root/python/python.exe" -m pytest -o 'cache_dir=C:\pytest' -o "testpaths=$unless_named" \
    --ignore tests/devices/cuda "$@" 2>&1 | cat
