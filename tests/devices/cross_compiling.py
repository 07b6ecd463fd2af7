"""A pytest plugin for `on_arm.sh`, which has the host's Python compile the kernels for Arm.

Under qemu, compiling takes several times as long as the tests do. Run as a program, this file is
the host's side: it answers each pickled request on its standard input with an object file.
"""

import os
import pickle
import subprocess
import sys

import llvmlite.binding as llvm
import pytest

from tokenmill.devices.cpu import jit
from tokenmill.devices.cpu.kernels.walk import walk


@pytest.fixture(scope="session", autouse=True)
def compiled_by_the_host():
    command, pipe = (
        [os.environ["HOST_PYTHON"], __file__, llvm.get_process_triple()],
        subprocess.PIPE,
    )
    env = os.environ | {"PYTHONPATH": "src"}  # without the packages for Arm
    build_here, compared = jit.build, set()

    def build(name, source, *arguments):
        if source is walk:  # It has inline assembly, which llvmlite reads only for its own machine.
            return build_here(name, source, *arguments)
        pickle.dump((name, source, *arguments), host.stdin)
        host.stdin.flush()
        code = pickle.load(host.stdout)
        if source not in compared:  # One variant of each kernel shows that LLVM on Arm agrees.
            compared.add(source)
            assert code == build_here(name, source, *arguments)
        return code

    with (
        subprocess.Popen(command, stdin=pipe, stdout=pipe, env=env) as host,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(jit, "build", build)
        yield


if __name__ == "__main__":
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.get_process_triple = lambda: sys.argv[1]
    while sys.stdin.buffer.peek():
        pickle.dump(jit.build(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
        sys.stdout.buffer.flush()
