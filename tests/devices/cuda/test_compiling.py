"""Every kernel compiles for NVIDIA's Ampere, Hopper and Blackwell, and AMD's RDNA 3."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tokenmill

TARGETS = {
    "sm_80": (99, "mma.sync k16"),  # sm_86 and sm_89 have the least shared memory
    "sm_90": (227, "wgmma.mma_async k16"),
    "sm_120": (99, "mma.sync k16"),
    "gfx1100": (64, "v_wmma x16"),
}
"""The KB of shared memory, and the instruction that multiplies matrices."""


@pytest.mark.parametrize(
    "variants",
    ["main", *(pytest.param(name, marks=pytest.mark.large) for name in ("one", "every"))],
)
def test_kernels_compile_ahead_of_time(variants, request):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env["TRITON_CACHE_DIR"] = os.path.join(env["TOKENMILL_CACHE"], "triton")
    command = [sys.executable, "-m", "tests.devices.cuda.compiling", variants, *TARGETS]
    done = subprocess.run(
        command, env=env, cwd=request.config.rootpath, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]

    sources = (Path(tokenmill.__file__).parent / "devices/cuda/executable.py").read_text()
    launched = set(re.findall(r"program\.add\(\s*\w+\.(\w+)", sources))
    for arch, (limit, instruction) in TARGETS.items():
        kernels = [k for k in map(json.loads, done.stdout.splitlines()) if k["arch"] == arch]
        few = variants == "main" and arch not in ("sm_80", "sm_90")
        assert {k["kernel"] for k in kernels} == ({"matmul", "attend"} if few else launched)
        assert [k for k in kernels if not k["code"] or k["shared"] > limit * 1024] == []
        # Equal bits across tiles rest on their all using one kind of tensor-core instruction.
        tiles = {
            tuple(k["products"]) for k in kernels if k["kernel"] == "matmul" and k["bits"] < 32
        }
        assert tiles == {(instruction,)}
