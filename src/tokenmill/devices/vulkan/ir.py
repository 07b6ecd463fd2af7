"""What kernels are written with: values, memory and control flow, which emit SPIR-V as they run.

There are 32-bit integers and floats, booleans, and 64-bit addresses. Smaller numbers lie packed in
integers. No float operation may be fused or reordered by the driver, so that two kernels which do
the same operations give the same bits.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from tokenmill.devices.vulkan import spirv
from tokenmill.devices.vulkan.card import Card
from tokenmill.devices.vulkan.spirv import Op

Kind = Literal["int", "float", "bool", "address"]
Number: TypeAlias = "Value | int | float"
Int: TypeAlias = "Value | int"
Index: TypeAlias = "Int | tuple[Int, Int]"

PUSH_CONSTANTS = 16
"""Every card has room for so many of 64 bits: an offset for the grid's x, and arrays' addresses."""
MOST_ARRAYS = PUSH_CONSTANTS - 1
WORKGROUP_SCOPE, SUBGROUP_SCOPE, NON_PRIVATE = 2, 3, 0x20
_TYPES = {"int": (Op.TypeInt, 32, 1), "float": (Op.TypeFloat, 32), "address": (Op.TypeInt, 64, 0)}
_KINDS: dict[type, Kind] = {np.float32: "float", np.uint64: "address"}
_BLOCK, _BUILT_IN, _OFFSET, _NO_CONTRACTION, _ALIGNED = 2, 11, 35, 42, 2
_WORKGROUP_ID, _SUBGROUP_ID, _LANE = 26, 40, 41
_PACK_HALVES, _UNPACK_HALVES = 58, 62
_SHARED_MEMORY_FENCE = 0x6108  # acquire and release workgroup memory, made available and visible


class Emitter(spirv.Module):
    def __init__(self, card: Card) -> None:
        super().__init__()
        self.card, self.arrays = card, 0
        block = self.type(Op.TypeStruct, *[self.type_of("address")] * PUSH_CONSTANTS)
        self.decorate(block, _BLOCK)
        for member in range(PUSH_CONSTANTS):
            self.decorate(block, member, _OFFSET, 8 * member, op=Op.MemberDecorate)
        self._push_constants = self.variable(block, spirv.PUSH_CONSTANT)
        self.thread: Value

    def type_of(self, kind: Kind, count: int = 1) -> int:
        scalar = self.type(*_TYPES.get(kind, (Op.TypeBool,)))  # type: ignore[arg-type]
        return self.type(Op.TypeVector, scalar, count) if count > 1 else scalar

    def push_constant(self, index: int) -> "Value":
        type = self.type(Op.TypePointer, spirv.PUSH_CONSTANT, self.type_of("address"))
        member = self.compute(Op.AccessChain, type, self._push_constants, value(index).id)
        return emit(Op.Load, "address", member)

    def built_in(self, which: int, count: int = 1) -> int:
        type = self.type_of("int", count)
        self.decorate(id := self.variable(type, spirv.INPUT), _BUILT_IN, which)
        return self.compute(Op.Load, type, id)


_emitter = ContextVar[Emitter]("emitter")
current = _emitter.get


@contextmanager
def emitting(card: Card) -> Iterator[Emitter]:
    token = _emitter.set(Emitter(card))
    try:
        yield current()
    finally:
        _emitter.reset(token)


def emit(op: Op, kind: Kind, *operands: "Value | int") -> "Value":
    """An integer operand is a literal or an id."""
    ids = (each.id if isinstance(each, Value) else each for each in operands)
    result = Value(current().compute(op, current().type_of(kind), *ids), kind)
    if kind == "float" and op in (Op.FAdd, Op.FSub, Op.FMul, Op.FDiv, Op.ExtInst):
        current().decorate(result.id, _NO_CONTRACTION)
    return result


def value(x: Number, kind: Kind | None = None) -> "Value":
    if isinstance(x, Value):
        return x
    kind = kind or ("float" if isinstance(x, float) else "int")
    words = struct.unpack("I", struct.pack("f", x)) if kind == "float" else (int(x),)
    words += (int(x) >> 32,) if kind == "address" else ()
    return Value(current().constant(current().type_of(kind), *words), kind)


def _alike(*numbers: Number) -> list["Value"]:
    kind = next((x.kind for x in numbers if isinstance(x, Value)), None)
    return [value(x, kind) for x in numbers]


def _operator(
    for_int: Op, other: Op | None = None, compares: bool = False, swaps: bool = False
) -> Callable[["Value", Number], "Value"]:
    """`other` is the instruction for floats or for booleans."""

    def apply(self: "Value", x: Number) -> "Value":
        op = other if other and self.kind in ("float", "bool") else for_int
        operands = _alike(self, x)[:: -1 if swaps else 1]
        return emit(op, "bool" if compares else self.kind, *operands)

    return apply


@dataclass(frozen=True)
class Value:
    """`//` and `%` are for integers that are not negative, and `>>` shifts zeros in."""

    id: int
    kind: Kind

    __add__ = __radd__ = _operator(Op.IAdd, Op.FAdd)
    __mul__ = __rmul__ = _operator(Op.IMul, Op.FMul)
    __sub__, __rsub__ = _operator(Op.ISub, Op.FSub), _operator(Op.ISub, Op.FSub, swaps=True)
    __truediv__, __rtruediv__ = _operator(Op.FDiv), _operator(Op.FDiv, swaps=True)
    __and__, __or__ = _operator(Op.BitwiseAnd, Op.LogicalAnd), _operator(Op.BitwiseOr, Op.LogicalOr)
    __xor__ = _operator(Op.BitwiseXor)
    __lshift__, __rshift__ = _operator(Op.ShiftLeftLogical), _operator(Op.ShiftRightLogical)
    __lt__ = _operator(Op.SLessThan, Op.FOrdLessThan, True)
    __gt__ = _operator(Op.SLessThan, Op.FOrdLessThan, True, swaps=True)
    __le__ = _operator(Op.SLessThanEqual, Op.FOrdLessThanEqual, True)
    __ge__ = _operator(Op.SLessThanEqual, Op.FOrdLessThanEqual, True, swaps=True)
    equals = _operator(Op.IEqual, Op.FOrdEqual, True)

    def __floordiv__(self, n: int) -> "Value":
        return emit(Op.SDiv, "int", self, value(n)) if n & n - 1 else self >> n.bit_length() - 1

    def __mod__(self, n: int) -> "Value":
        return emit(Op.SRem, "int", self, value(n)) if n & n - 1 else self & n - 1

    def __invert__(self) -> "Value":
        return emit(Op.LogicalNot, "bool", self)

    def __bool__(self) -> bool:
        raise TypeError("only the card knows this value: use `when` or `select`")

    def to(self, kind: Kind) -> "Value":
        ops = {"float": Op.ConvertSToF, "int": Op.ConvertFToS, "address": Op.UConvert}
        return emit(ops[kind], kind, self)

    def bits_as(self, kind: Kind) -> "Value":
        return self if kind == self.kind else emit(Op.Bitcast, kind, self)


def _glsl(for_float: int, for_int: int = 0) -> Callable[..., Value]:
    """A function of GLSL.std.450, by its numbers."""

    def apply(*numbers: Number) -> Value:
        first, *_ = operands = _alike(*numbers)
        number = for_float if first.kind == "float" else for_int
        return emit(Op.ExtInst, first.kind, current().glsl, number, *operands)

    return apply


round_even, absolute, sign, exp, log, sqrt, fma = map(_glsl, (2, 4, 6, 27, 28, 31, 50))
minimum, maximum, clamp = _glsl(37, 39), _glsl(40, 42), _glsl(43, 45)


def select(condition: Value, yes: Number, no: Number) -> Value:
    first, second = _alike(yes, no)
    return emit(Op.Select, first.kind, condition, first, second)


def dot4(a: Value, b: Int) -> Value:
    """Of the four signed bytes in each integer."""
    return emit(Op.SDot, "int", a, value(b), 0)


def elements(composite: int, kind: Kind, count: int) -> list[Value]:
    return [emit(Op.CompositeExtract, kind, composite, i) for i in range(count)]


def _vector(items: Sequence[Value]) -> int:
    type, ids = current().type_of(items[0].kind, len(items)), [x.id for x in items]
    return current().compute(Op.CompositeConstruct, type, *ids) if ids[1:] else ids[0]


def unpack_halves(word: Value) -> list[Value]:
    operands = current().type_of("float", 2), current().glsl, _UNPACK_HALVES, word.id
    return elements(current().compute(Op.ExtInst, *operands), "float", 2)


def pack_halves(low: Value, high: Value) -> Value:
    """Saturates, and rounds to nearest even: some cards' own conversion cuts bits off."""
    both = [clamp(x, -65504.0, 65504.0).bits_as("int") for x in (low, high)]
    rounded = [((x + 0xFFF + (x >> 13 & 1)) & ~0x1FFF).bits_as("float") for x in both]
    return emit(Op.ExtInst, "int", current().glsl, _PACK_HALVES, _vector(rounded))


def pack_bytes(quad: Sequence[Value]) -> Value:
    """Four floats, rounded to signed bytes."""
    a, b, c, d = (round_even(x).to("int") & 255 for x in quad)
    return a | b << 8 | c << 16 | d << 24


def unpack_bytes(word: Value) -> list[Value]:
    return [((word >> 8 * i & 255) ^ 128).to("float") - 128.0 for i in range(4)]


# Threads and control flow.


def workgroup(threads: int) -> tuple[Value, Value, Value, Value]:
    """Every kernel starts with this. It gives the thread's number, and the place in the grid."""
    emitter, size = current(), current().card.subgroup_size
    emitter.threads = max(threads, size)
    subgroup, lane = (Value(emitter.built_in(which), "int") for which in (_SUBGROUP_ID, _LANE))
    emitter.thread = subgroup * size + lane
    x, y, z = elements(emitter.built_in(_WORKGROUP_ID, 3), "int", 3)
    return emitter.thread, x + emit(Op.SConvert, "int", emitter.push_constant(0)), y, z


class Variable:
    def __init__(self, initial: Number) -> None:
        self._kind = value(initial).kind
        self._id = current().variable(current().type_of(self._kind), spirv.FUNCTION)
        self.set(initial)

    def get(self) -> Value:
        return emit(Op.Load, self._kind, self._id)

    def set(self, x: Number) -> None:
        current().emit(Op.Store, self._id, value(x, self._kind).id)

    def add(self, x: Number) -> None:
        self.set(self.get() + x)


@contextmanager
def when(condition: Value, end: Op = Op.Branch) -> Iterator[None]:
    emitter = current()
    body, after = emitter.new_id(), emitter.new_id()
    emitter.emit(Op.SelectionMerge, after, 0)
    emitter.emit(Op.BranchConditional, condition.id, body, after)
    emitter.emit(Op.Label, body)
    yield
    emitter.emit(end, *[after] * (end == Op.Branch))
    emitter.emit(Op.Label, after)


def exit_if(condition: Value) -> None:
    """Before a barrier, it must be the same for all threads."""
    with when(condition, Op.Return):
        pass


def loop(start: Int, stop: Int, step: int = 1) -> Iterator[Value]:
    """As `range`, on the card. Python passes through the body once."""
    emitter, counter = current(), Variable(start)
    head, body, latch, after = (emitter.new_id() for _ in range(4))
    emitter.emit(Op.Branch, head)
    emitter.emit(Op.Label, head)
    goes_on = (index := counter.get()) < stop
    # A software renderer compiles unrolled code slowly, and gains little by it.
    emitter.emit(Op.LoopMerge, after, latch, 2 if emitter.card.kind == "software" else 0)
    emitter.emit(Op.BranchConditional, goes_on.id, body, after)
    emitter.emit(Op.Label, body)
    yield index
    emitter.emit(Op.Branch, latch)
    emitter.emit(Op.Label, latch)
    counter.set(index + step)
    emitter.emit(Op.Branch, head)
    emitter.emit(Op.Label, after)


def spread(count: Int) -> Iterator[Value]:
    """A loop whose turns are shared among the workgroup's threads."""
    return loop(current().thread, count, current().threads)


def barrier() -> None:
    scope = value(WORKGROUP_SCOPE).id
    current().emit(Op.ControlBarrier, scope, scope, value(_SHARED_MEMORY_FENCE).id)


def shuffle(x: Value, lane: Int, op: Op = Op.GroupShuffle) -> Value:
    """The x of another lane of the subgroup."""
    unsigned = current().compute(Op.Bitcast, current().type(Op.TypeInt, 32, 0), value(lane).id)
    return emit(op, x.kind, value(SUBGROUP_SCOPE), x, unsigned)


def across(lanes: int, x: Value, combine: Callable[[Value, Value], Value] = Value.__add__) -> Value:
    """Combines x within each run of so many lanes, a power of two. All of them get the result."""
    for bit in range(lanes.bit_length() - 1):
        x = combine(x, shuffle(x, 1 << bit, Op.GroupShuffleXor))
    return x


def reduce(x: Value, combine: Callable[[Value, Value], Value] = Value.__add__) -> Value:
    """Combines x over the workgroup, in a fixed order. All threads get the result."""
    emitter, size = current(), current().card.subgroup_size
    x = across(size, x, combine)
    if emitter.threads == size:
        return x
    parts = Shared(emitter.threads // size, kind=x.kind)
    with when((emitter.thread % size).equals(0)):
        parts[emitter.thread // size] = x
    barrier()
    total = Variable(parts[0])
    for i in loop(1, emitter.threads // size):
        total.set(combine(total.get(), parts[i]))
    barrier()
    return total.get()


# Memory.


@dataclass(frozen=True)
class Array:
    """Items in the card's memory, indexed flat or by [row, column]. Nothing checks the bounds.

    On the host its address is a number, and within a kernel a `Value`.
    """

    address: Any
    stride: int = 0
    kind: Kind = "float"
    allocation: Any = field(default=None, repr=False)
    """The `gpu.Allocation` that it lies in."""

    @property
    def offset(self) -> int:
        return int(self.address - self.allocation.address)

    def after(self, bytes: Int) -> "Array":
        shift = bytes.to("address") if isinstance(bytes, Value) else bytes
        return replace(self, address=self.address + shift)

    def holding(self, dtype: type, stride: int = 0) -> "Array":
        return replace(self, kind=_KINDS.get(dtype, "int"), stride=stride)

    def __getitem__(self, index: Index) -> Value:
        return self.load(index, 1)[0]

    def __setitem__(self, index: Index, x: Number) -> None:
        self.store(index, [value(x, self.kind)])

    def store(self, index: Index, items: Sequence[Value]) -> None:
        """One, two or four items, at an index that is aligned to them."""
        pointer, alignment = self._pointer(index, len(items))
        current().emit(Op.Store, pointer, _vector(items), _ALIGNED, alignment)

    def load(self, index: Index, count: int) -> list[Value]:
        """Consecutive items, in loads of up to 16 bytes. The index must be aligned to those."""
        if count > 4:
            return self.load(index, 4) + self.after(16).load(index, count - 4)
        pointer, alignment = self._pointer(index, count)
        type = current().type_of(self.kind, count)
        loaded = current().compute(Op.Load, type, pointer, _ALIGNED, alignment)
        return elements(loaded, self.kind, count) if count > 1 else [Value(loaded, self.kind)]

    def _pointer(self, index: Index, count: int) -> tuple[int, int]:
        emitter, size = current(), 8 if self.kind == "address" else 4
        address = self.address + _flat(index, self.stride).to("address") * size
        type = emitter.type(Op.TypePointer, spirv.PHYSICAL, emitter.type_of(self.kind, count))
        return emitter.compute(Op.ConvertUToPtr, type, address.id), size * count


def _flat(index: Index, stride: int) -> Value:
    return value(index[0] * stride + index[1] if isinstance(index, tuple) else index)


def argument(array: Array) -> Array:
    """The array as a kernel sees it, with its address from the next push constant."""
    emitter = current()
    emitter.arrays += 1
    assert emitter.arrays <= MOST_ARRAYS
    return Array(emitter.push_constant(emitter.arrays), array.stride, array.kind)


class Shared:
    """An array in the workgroup's own memory."""

    def __init__(self, rows: int, stride: int = 1, kind: Kind = "int") -> None:
        self.stride, self.kind, emitter = stride, kind, current()
        type = emitter.type(Op.TypeArray, emitter.type_of(kind), value(rows * stride).id)
        self._id = emitter.variable(type, spirv.WORKGROUP)

    def pointer(self, index: Index) -> int:
        type = current().type(Op.TypePointer, spirv.WORKGROUP, current().type_of(self.kind))
        return current().compute(Op.AccessChain, type, self._id, _flat(index, self.stride).id)

    def __getitem__(self, index: Index) -> Value:
        return emit(Op.Load, self.kind, self.pointer(index), NON_PRIVATE)

    def __setitem__(self, index: Index, x: Number) -> None:
        current().emit(Op.Store, self.pointer(index), value(x, self.kind).id, NON_PRIVATE)

    def increment(self, index: Index) -> Value:
        """Atomically. Gives the value before."""
        scope = value(WORKGROUP_SCOPE)
        return emit(Op.AtomicIAdd, "int", self.pointer(index), scope, value(0), value(1))
