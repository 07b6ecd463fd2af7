"""Runs a range of another kernel's tasks, so that a long launch can be spread over time."""

from tokenmill.devices.cpu.ir import Integer, Pointer
from tokenmill.devices.cpu.jit import Kernel


def run_tasks(k: Kernel, *, code: Integer, arguments: Pointer, offset: Integer) -> None:
    """Task i is the other kernel's task `offset` + i."""
    for task in k.tasks():
        k.call_address(code, arguments, offset + task, offset + task + 1, k.scratch)
