#!/usr/bin/env bash
# Checks that installing tokenmill needs no compiler on Windows, or on macOS on Arm: the version of
# each dependency that pip would choose must have a wheel. Usage: tests/wheels.sh UV
set -euo pipefail
export MACOSX_DEPLOYMENT_TARGET=14.0  # the oldest that PyAV's wheels run on

for system in x86_64-pc-windows-msvc aarch64-apple-darwin; do
    for python in 3.11 3.15; do
        # Unlike pip, uv reads markers such as `sys_platform` for the system that it is asked about.
        resolve=("$1" pip compile --quiet --no-header --no-annotate --python-platform $system
            --python-version $python pyproject.toml)
        newest=$("${resolve[@]}")
        with_wheels=$("${resolve[@]}" --only-binary :all:)
        if lacking=$(grep -vxF "$with_wheels" <<<"$newest"); then
            echo "No wheel for Python $python on $system:" $lacking >&2
            exit 1
        fi
        echo "Python $python on $system: all $(wc -l <<<"$newest") packages have wheels"
    done
done
