"""Turns a kernel's Python source into machine code, which is kept on disk and loaded once.

A kernel is a function `(k, *constants, **arguments)`. It is specialised to its positional
constants, and its keyword-only arguments are read from the program when it runs.
"""

import hashlib
import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from tokenmill import storage
from tokenmill.devices.cpu.ir import F32, I32, I64, PTR, Code, Value, vector
from tokenmill.devices.cpu.isa import Isa
from tokenmill.graph import formats, grouped
from tokenmill.graph.ops import AXES, MAX_TOP_K
from tokenmill.runtime import index_page
from tokenmill.runtime.batch import PAGE_TOKENS

Source = Callable[..., None]

_lock = threading.Lock()
_loaded: dict[Hashable, int] = {}

if sys.platform != "win32":  # A child forked in mid-compilation would find the lock held for ever.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class Kernel(Code):
    """`void kernel(arguments, first task, last task, this thread's scratch memory)`."""

    def __init__(self, name: str, isa: Isa) -> None:
        super().__init__(name, PTR, I64, I64, PTR)
        self.isa = isa
        self.floats, self.ints = vector(F32, isa.lanes), vector(I32, isa.lanes)
        self.arguments, self._first, self._last, self.scratch = self.parameters

    def tasks(self) -> Iterator[Value]:
        """A loop over the tasks that this thread has claimed."""
        return self.range(self._first, self._last)


@cache
def argument_types(source: Source) -> dict[str, Any]:
    code = source.__code__
    names = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
    return {name: source.__annotations__[name].__metadata__[0] for name in names}


def load(source: Source, isa: Isa, *constants: Hashable) -> int:
    """The address of a kernel's code, which stays valid for the life of the process."""
    key = (source, isa, isa.streams, constants)
    with _lock:
        if key not in _loaded:
            own_file = _file_hash(Path(source.__code__.co_filename))
            identity = (own_file, source.__name__, isa, isa.target(), isa.streams)
            path = storage.cache_path("kernels", version(), identity, constants)
            name = f"{source.__name__}_{path.stem}"
            code = storage.read_or_build(path, lambda: build(name, source, isa, *constants))
            _linker().add_object_file(llvm.ObjectFileRef.from_data(code))
            _linker().finalize_object()
            _loaded[key] = _linker().get_function_address(name)
        return _loaded[key]


def build(name: str, source: Source, isa: Isa, *constants: Hashable) -> bytes:
    """A kernel as an object file."""
    k = Kernel(name, isa)
    arguments = {
        argument: k.load(type, k.arguments + 8 * index)
        for index, (argument, type) in enumerate(argument_types(source).items())
    }
    source(k, *constants, **arguments)
    machine = _machine(*isa.target())
    module = llvm.parse_assembly(k.finish())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()  # nothing more: a kernel is written unrolled and vectorised
    passes.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions(2)))
    return bytes(machine.emit_object(module))


def _machine(triple: str, features: str) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(features=features, opt=3, jit=True)


@cache
def _linker() -> Any:
    machine = _machine(llvm.get_process_triple(), "")
    linker = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    linker.close = lambda: None  # threads may still be in its code while Python exits
    return linker


@cache
def version() -> str:
    """Changes with the code that all kernels are generated from, and with no other."""
    here = Path(__file__).parent
    shared = [here / name for name in ("ir.py", "isa.py", "jit.py", "panels.py")]
    layouts = map(Path, (formats.__file__, grouped.__file__, index_page.__file__))
    paths = [*sorted(here.glob("kernels/*.py")), *shared, *layouts]
    constants = llvmlite.__version__, AXES, MAX_TOP_K, PAGE_TOKENS
    return hashlib.sha256(repr([constants, *map(_file_hash, paths)]).encode()).hexdigest()


@cache
def _file_hash(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
