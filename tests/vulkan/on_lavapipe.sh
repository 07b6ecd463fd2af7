#!/usr/bin/env bash
# Usage: [SUBGROUP=8|16] on_lavapipe.sh FOLDER COMMAND...
# Runs the command with Mesa's lavapipe, which is Vulkan on the CPU, as its only Vulkan driver.
# The first run installs that in the folder, with Khronos' loader, validation layer and SPIR-V tools.
# They come from conda-forge, since Debian's lavapipe is too old.
set -euo pipefail
export LAVAPIPE=$(realpath -m "$1")
shift

if [ ! -d "$LAVAPIPE/chosen" ]; then
    command -v micromamba >/dev/null || { echo "lavapipe is installed with micromamba" >&2; exit 1; }
    rm -rf "$LAVAPIPE/env"
    micromamba create --yes --quiet --prefix "$LAVAPIPE/env" --override-channels -c conda-forge \
        'mesa-lavapipe>=26.2' libvulkan-loader vulkan-validation-layers spirv-tools
    # Only these take the place of the system's libraries. The driver needs the newer C++ runtime.
    mkdir "$LAVAPIPE/chosen"
    ln -s "$LAVAPIPE"/env/lib/{libvulkan.so.1,libstdc++.so.6,libVkLayer_khronos_validation.so} \
        "$LAVAPIPE/chosen"
fi

export LD_LIBRARY_PATH="$LAVAPIPE/chosen" VK_LAYER_PATH="$LAVAPIPE/env/share/vulkan/explicit_layer.d"
export VK_DRIVER_FILES=$(echo "$LAVAPIPE"/env/share/vulkan/icd.d/lvp*.json)
export LP_NATIVE_VECTOR_WIDTH=$((32 * ${SUBGROUP:-8}))
export MESA_SHADER_CACHE_DIR="$LAVAPIPE/shaders-$LP_NATIVE_VECTOR_WIDTH"
exec "$@"
