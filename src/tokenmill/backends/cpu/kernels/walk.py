"""The loop in which every thread walks a program, with no Python between its ops.

Threads share a count of the current op's unclaimed tasks, and whoever finishes its last task opens
the next op. So there is no barrier that all must reach: a thread that has lost its core holds up
nothing but the tasks that it had claimed.
"""

from tokenmill.backends.cpu.ir import I64, PTR, VOID, Integer, Pointer, Value, Variable
from tokenmill.backends.cpu.jit import Kernel

UNCLAIMED, UNFINISHED, OP, TASKS, RUNNING, THREADS = 0, 16, 32, 33, 48, 49
SHARED_WORDS = 64
"""The words that the threads share. Those that change often have cache lines to themselves."""

CODE, UNITS, UNITS_PER_TASK, ACROSS, CLOCK, ARGUMENTS = range(6)
OP_WORDS = 20
"""An op has ceil(*UNITS / UNITS_PER_TASK) * ACROSS tasks. A CODE of 0 ends the program."""

_SPINS = 200
_YIELDS = 4000
"""Then, if no program is running, a worker goes back to Python to sleep: after a few ms."""


def walk(
    k: Kernel, *, shared: Pointer, program: Pointer, thread: Integer, give_way: Integer
) -> None:
    """Thread 0 starts the program and returns at its end. The others return when idle."""
    leads, idle = thread.equals(0), Variable(k.value(0))
    with k.when(leads):
        _open(k, shared, program)

    def wanted() -> Value:
        running = _get(k, shared, RUNNING) > 0
        patient = (thread > 0) & (idle.value < _SPINS + _YIELDS)
        return (running | patient) & (thread < _get(k, shared, THREADS))

    with k.while_(wanted):
        left = _get(k, shared, UNCLAIMED)
        with k.when(left > 0):
            idle.value = 0
            _claim_and_run(k, shared, left)
        with k.when(left <= 0):
            idle.value += 1
            k.asm("pause" if "x86" in k.isa.target()[0] else "yield", "", VOID)
            with k.when(idle.value > _SPINS):
                k.call_address(give_way)


def _claim_and_run(k: Kernel, shared: Value, left: Value) -> None:
    """Large shares first keep reads sequential, and small ones last keep the end even."""
    share = k.max(left // (_get(k, shared, THREADS) * 2), 1)
    # Whichever op is current at this instant owns the claim, and cannot end without it.
    left = _subtract(k, shared, UNCLAIMED, share)
    with k.when(left > 0):
        share = k.min(share, left)
        op, first = k.load(PTR, shared + 8 * OP), k.load(I64, shared + 8 * TASKS) - left
        k.call_address(
            k.load(I64, op + 8 * CODE), op + 8 * ARGUMENTS, first, first + share, k.scratch
        )
        with k.when(_subtract(k, shared, UNFINISHED, share).equals(share)):
            _open(k, shared, op + 8 * OP_WORDS)


def _open(k: Kernel, shared: Value, first: Value) -> None:
    """Offer the tasks of the next op that has any, or end the program."""
    op, tasks = Variable(first + -8 * OP_WORDS), Variable(k.value(0))
    with k.while_(lambda: tasks.value.equals(0)):
        op.value += 8 * OP_WORDS
        with k.when(k.load(I64, op.value + 8 * CLOCK) > 0):
            k.store(op.value + 8 * CLOCK, k.call("llvm.readcyclecounter", I64))
        tasks.value = -1
        with k.when(k.load(I64, op.value + 8 * CODE) > 0):
            units = k.load(I64, k.load(PTR, op.value + 8 * UNITS))
            per_task, across = (k.load(I64, op.value + 8 * i) for i in (UNITS_PER_TASK, ACROSS))
            tasks.value = (units + per_task - 1) // per_task * across
    with k.when(tasks.value > 0):
        k.store(shared + 8 * OP, op.value)
        k.store(shared + 8 * TASKS, tasks.value)
        _set(k, shared, UNFINISHED, tasks.value)
        _set(k, shared, UNCLAIMED, tasks.value)
    with k.when(tasks.value < 0):
        _set(k, shared, RUNNING, k.value(0))


def _get(k: Kernel, shared: Value, word: int) -> Value:
    return Value(k, k.builder.load_atomic((shared + 8 * word).raw, "acquire", 8, typ=I64))


def _set(k: Kernel, shared: Value, word: int, value: Value) -> None:
    k.builder.atomic_rmw("xchg", (shared + 8 * word).raw, value.raw, "acq_rel")


def _subtract(k: Kernel, shared: Value, word: int, amount: Value) -> Value:
    """Returns what was there before."""
    return Value(k, k.builder.atomic_rmw("sub", (shared + 8 * word).raw, amount.raw, "acq_rel"))
