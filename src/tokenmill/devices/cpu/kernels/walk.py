"""The native loop in which every thread runs a program's ops, with work stealing and no Python.

An op's tasks are split into one range for each thread, so that each reads weights as one stream.
A thread takes tasks from the front of its own range, and then steals from the back of the others'.
The thread that finishes an op's last task starts the next op. So there is no barrier that all must
reach: a thread that the system has descheduled delays only the tasks that it had claimed.
"""

from tokenmill.devices.cpu.ir import I64, PTR, VOID, Integer, Pointer, Value, Variable
from tokenmill.devices.cpu.jit import Kernel

UNFINISHED, OP, PUBLISHED, RUNNING, THREADS, RANGES = 0, 16, 17, 32, 33, 48
MOST_RANGES = 16
"""More threads than this share ranges, or publishing them would take longer than a small op."""
SHARE = 3
"""A thread claims a third of what is left of a range, divided among the threads that share it."""
SHARED_WORDS = RANGES + 16 * MOST_RANGES
"""The words that the threads share. Those that change often have cache lines to themselves."""

CODE, UNITS, UNITS_PER_TASK, ACROSS, CLOCK, ARGUMENTS = range(6)
OP_WORDS = 20
"""An op has ceil(*UNITS / UNITS_PER_TASK) * ACROSS tasks. A CODE of 0 ends the program."""

_SPINS = 1000
_YIELDS = 4000
"""An idle worker spins and yields so many times, a few ms in all, and then sleeps in Python."""


def walk(
    k: Kernel,
    *,
    shared: Pointer,
    program: Pointer,
    stays: Integer,
    thread: Integer,
    yield_cpu: Integer,
) -> None:
    """Starts the `program`, unless that is null, and works on it if the thread `stays`.

    Thread 0 then returns at the program's end, and the others once they have long been idle.
    """
    walker = _Walker(k, shared)
    with k.when(program.address > 0):
        walker.start_op(program)
        with k.while_(lambda: walker.done.value > 0):
            walker.report()

    def continues() -> Value:
        still_waits = (thread > 0) & (walker.idle.value < _SPINS + _YIELDS)
        takes_part = (stays > 0) & (thread < walker.get(THREADS))
        return ((walker.get(RUNNING) > 0) | still_waits) & takes_part | (walker.done.value > 0)

    with k.while_(continues):
        walker.idle.value += 1
        # Neighbours share a range, since they are on one NUMA node.
        home = thread * walker.ranges() // walker.get(THREADS)
        walker.claim(home, own=True)
        with k.when(walker.idle.value > 0):
            walker.report()
            with k.when(walker.get(PUBLISHED) > 0):
                walker.claim(home + walker.idle.value, own=False)
        with k.when(walker.idle.value > 0):
            k.asm("pause" if "x86" in k.isa.target()[0] else "yield", "", VOID)
            with k.when(walker.idle.value > _SPINS):
                k.call_address(yield_cpu)


class _Walker:
    def __init__(self, k: Kernel, shared: Value) -> None:
        self.k, self.shared = k, shared
        self.idle, self.done = Variable(k.value(0)), Variable(k.value(0))

    def ranges(self) -> Value:
        return self.k.min(self.get(THREADS), MOST_RANGES)

    def claim(self, owner: Value, own: bool) -> None:
        """Run some of what is left of a range. A range is one word: end << 32 | start."""
        k, word = self.k, owner % self.ranges() * 16 + RANGES
        seen = self.get(word)
        start, end = seen & 0xFFFFFFFF, seen >> 32
        with k.when(start < end):
            sharers = (self.get(THREADS) + (MOST_RANGES - 1)) // MOST_RANGES
            share = k.max((end - start) // (sharers * SHARE), 1)
            rest = seen + share if own else seen - (share << 32)
            swap = k.builder.cmpxchg(self._at(word), seen.raw, rest.raw, "acq_rel", "acquire")
            # Whichever op is current at this instant owns the claim, and cannot end without it.
            with k.when(Value(k, k.builder.extract_value(swap, 1))):
                first = start if own else end - share
                self._run(k.load(PTR, self.shared + 8 * OP), first, first + share)
                self.done.value += share
                self.idle.value = 0

    def report(self) -> None:
        """Count this thread's finished tasks, and start the next op if they were the last."""
        k, done = self.k, self.done.value
        with k.when(done > 0):
            self.done.value = 0
            left = k.builder.atomic_rmw("sub", self._at(UNFINISHED), done.raw, "acq_rel")
            with k.when(Value(k, left).equals(done)):
                self.start_op(k.load(PTR, self.shared + 8 * OP) + 8 * OP_WORDS)
                self.idle.value = 0

    def start_op(self, first: Value) -> None:
        """Publish the next op that has several tasks, or end the program. One task runs here."""
        k = self.k
        op, tasks = Variable(first + -8 * OP_WORDS), Variable(k.value(0))
        with k.while_(lambda: (tasks.value >> 1).equals(0)):
            op.value += 8 * OP_WORDS
            with k.when(k.load(I64, op.value + 8 * CLOCK) > 0):
                k.store(op.value + 8 * CLOCK, k.call("llvm.readcyclecounter", I64))
            tasks.value = -1
            with k.when(k.load(I64, op.value + 8 * CODE) > 0):
                units = k.load(I64, k.load(PTR, op.value + 8 * UNITS))
                per_task, across = (k.load(I64, op.value + 8 * i) for i in (UNITS_PER_TASK, ACROSS))
                tasks.value = (units + per_task - 1) // per_task * across
            with k.when(tasks.value.equals(1)):
                self._run(op.value, k.value(0), k.value(1))
        with k.when(tasks.value > 0):
            self._publish_ranges(op.value, tasks.value)
        with k.when(tasks.value < 0):
            self._set(RUNNING, k.value(0))

    def get(self, word: Value | int) -> Value:
        return Value(self.k, self.k.builder.load_atomic(self._at(word), "acquire", 8, typ=I64))

    def _publish_ranges(self, op: Value, tasks: Value) -> None:
        """No thread steals until all ranges are published, since its own is about to appear."""
        ranges = self.ranges()
        self.k.store(self.shared + 8 * OP, op)
        self._set(PUBLISHED, self.k.value(0))
        self._set(UNFINISHED, tasks + 1)
        for index in self.k.range(0, ranges):
            start, end = tasks * index // ranges, tasks * (index + 1) // ranges
            self._set(index * 16 + RANGES, start | end << 32)
        self._set(PUBLISHED, self.k.value(1))
        self.done.value = 1  # Publishing counts as a task, so that the op cannot end during it.

    def _run(self, op: Value, first: Value, last: Value) -> None:
        k = self.k
        k.call_address(k.load(I64, op + 8 * CODE), op + 8 * ARGUMENTS, first, last, k.scratch)

    def _at(self, word: Value | int) -> object:
        return (self.shared + word * 8).raw

    def _set(self, word: Value | int, value: Value) -> None:
        self.k.builder.atomic_rmw("xchg", self._at(word), value.raw, "acq_rel")
