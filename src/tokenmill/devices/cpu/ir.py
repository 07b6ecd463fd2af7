"""A thin layer over llvmlite, so that a kernel reads like the loop that it generates.

Python runs once, when the kernel is built: a plain `for` unrolls and a plain `if` specialises,
while `k.range` and `k.when` become loops and branches in the machine code.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, TypeAlias

from llvmlite import ir

Type: TypeAlias = Any
I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, PTR, VOID = ir.HalfType(), ir.FloatType(), ir.PointerType(), ir.VoidType()
vector = ir.VectorType
Operand: TypeAlias = "Value | int | float"
_Operator: TypeAlias = Callable[["Value", Operand], "Value"]


def _element(type: Type) -> Type:
    return type.element if isinstance(type, vector) else type


def _bits(type: Type) -> int:
    element = _element(type)
    return int(element.width) if isinstance(element, ir.IntType) else 32 if element == F32 else 16


def _operator(on_integers: str, on_floats: str = "") -> _Operator:
    def apply(left: "Value", right: Operand) -> "Value":
        k = left.k
        if left.type == PTR:
            return Value(k, k.builder.gep(left.raw, [k.value(right, I64).raw], source_etype=I8))
        a, b = k.alike(left, right)
        return Value(k, getattr(k.builder, on_floats if a.is_float else on_integers)(a.raw, b.raw))

    return apply


def _comparison(symbol: str) -> _Operator:
    def apply(left: "Value", right: Operand) -> "Value":
        a, b = left.k.alike(left, right)
        compare = a.k.builder.fcmp_ordered if a.is_float else a.k.builder.icmp_signed
        return Value(a.k, compare(symbol, a.raw, b.raw))

    return apply


class Value:
    """A scalar, vector or pointer. Scalars and Python numbers are broadcast to fit a vector."""

    def __init__(self, k: "Code", raw: Any) -> None:
        self.k, self.raw, self.type = k, raw, raw.type

    __add__ = _operator("add", "fadd")  # on a pointer, in bytes
    __sub__ = _operator("sub", "fsub")
    __mul__ = _operator("mul", "fmul")
    __truediv__ = _operator("", "fdiv")
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__, shift_signed = _operator("shl"), _operator("lshr"), _operator("ashr")
    __lt__, __le__, __gt__, __ge__, equals = map(_comparison, ("<", "<=", ">", ">=", "=="))

    def __bool__(self) -> bool:
        raise TypeError("a Value is known only when the kernel runs: use k.when or k.select")

    def __len__(self) -> int:
        return int(self.type.count)

    def __getitem__(self, lane: "Value | int") -> "Value":
        return Value(self.k, self.k.builder.extract_element(self.raw, self.k.value(lane, I32).raw))

    @property
    def is_float(self) -> bool:
        return _element(self.type) in (F16, F32)

    @property
    def address(self) -> "Value":
        """A pointer as an integer."""
        return Value(self.k, self.k.builder.ptrtoint(self.raw, I64))

    def with_lane(self, lane: int, x: "Value") -> "Value":
        return Value(self.k, self.k.builder.insert_element(self.raw, x.raw, I32(lane)))

    def pick(self, lanes: Iterable[int], other: "Value | None" = None) -> "Value":
        """The given lanes of this vector, with those of `other` numbered behind them."""
        mask = list(lanes)
        second = (self if other is None else other).raw
        order = vector(I32, len(mask))(mask)
        return Value(self.k, self.k.builder.shuffle_vector(self.raw, second, order))

    def to(self, element: Type, signed: bool = True) -> "Value":
        """The same numbers in another element type."""
        wider = _bits(element) > _bits(self.type)
        if element in (F16, F32):
            how = ("fpext" if wider else "fptrunc") if self.is_float else "sitofp"
        else:
            how = ("sext" if signed else "zext") if wider else "trunc"
        type = vector(element, len(self)) if isinstance(self.type, vector) else element
        return Value(self.k, getattr(self.k.builder, how)(self.raw, type))

    def view(self, element: Type) -> "Value":
        """The same bits as another element type."""
        if isinstance(self.type, vector):
            element = vector(element, len(self) * _bits(self.type) // _bits(element))
        return Value(self.k, self.k.builder.bitcast(self.raw, element))


Pointer: TypeAlias = Annotated[Value, PTR]
Integer: TypeAlias = Annotated[Value, I64]


class Variable:
    """A value that a loop or a branch changes. It ends up in a register."""

    def __init__(self, initial: Value) -> None:
        self.k, self.type = initial.k, initial.type
        with self.k.builder.goto_entry_block():
            self.slot = self.k.builder.alloca(self.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self.k, self.k.builder.load(self.slot))

    @value.setter
    def value(self, new: Operand) -> None:
        self.k.builder.store(self.k.value(new, self.type).raw, self.slot)


class Code:
    """One function under construction."""

    def __init__(self, name: str, *parameters: Type) -> None:
        self.module = ir.Module()
        function = ir.Function(self.module, ir.FunctionType(VOID, parameters), name)
        function.attributes.add("nounwind")
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.parameters = [Value(self, argument) for argument in function.args]
        self._constants: dict[tuple[Any, ...], Any] = {}

    def finish(self) -> str:
        self.builder.ret_void()
        return str(self.module)

    def value(self, x: "Operand | list[int]", type: Type = I64) -> Value:
        """x as a Value of `type`: a number becomes a constant, and a scalar fills a vector."""
        if not isinstance(x, Value):
            number = float(x) if _element(type) == F32 and not isinstance(x, list) else x
            return Value(self, type(number))
        if isinstance(type, vector) and not isinstance(x.type, vector):
            one = self.builder.insert_element(vector(x.type, 1)(ir.Undefined), x.raw, I32(0))
            return Value(self, one).pick([0] * type.count)
        return x

    def constant(self, numbers: list[int], element: Type) -> Value:
        """The address of an array that lies with the code."""
        key = element, *numbers
        if key not in self._constants:
            type, name = ir.ArrayType(element, len(numbers)), f"constant{len(self._constants)}"
            array = self._constants[key] = ir.GlobalVariable(self.module, type, name)
            array.initializer, array.global_constant = type(numbers), True
            array.linkage, array.align, array.type = "private", 64, PTR
        # Hidden from LLVM, which would spend an instruction on the address of each part of it.
        return self.asm("", "=r,0", PTR, Value(self, self._constants[key]))

    def alike(self, *operands: Operand) -> list[Value]:
        types = [x.type for x in operands if isinstance(x, Value)]
        type = next((t for t in types if isinstance(t, vector)), types[0])
        return [self.value(x, type) for x in operands]

    def load(self, type: Type, address: Value) -> Value:
        return Value(self, self.builder.load(address.raw, typ=type, align=1))

    def store(self, address: Value, x: Value) -> None:
        self.builder.store(x.raw, address.raw, align=1)

    def prefetch(self, address: Value, locality: int = 3) -> None:
        """A hint, which cannot fault: the address may lie past the end of a buffer."""
        flags = (self.value(flag, I32) for flag in (0, locality, 1))
        self.call("llvm.prefetch.p0", VOID, address, *flags)

    def call(self, name: str, result: Type, *arguments: Value) -> Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return Value(self, self.builder.call(function, [argument.raw for argument in arguments]))

    def call_address(self, address: Value, *arguments: Value) -> None:
        signature = ir.FunctionType(VOID, [argument.type for argument in arguments])
        function = self.builder.inttoptr(address.raw, signature.as_pointer())
        self.builder.call(function, [argument.raw for argument in arguments])

    def intrinsic(self, name: str, x: Value, *others: Value) -> Value:
        """One of LLVM's intrinsics that exist for every type, and return that type."""
        result = x.type.element if name.startswith("vector.reduce") else x.type
        lanes = f"v{len(x)}" if isinstance(x.type, vector) else ""
        suffix = f"{lanes}{'f' if x.is_float else 'i'}{_bits(x.type)}"
        return self.call(f"llvm.{name}.{suffix}", result, x, *others)

    def asm(self, text: str, constraints: str, result: Type, *arguments: Value) -> Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        raw = [argument.raw for argument in arguments]
        return Value(self, self.builder.asm(signature, text, constraints, raw, side_effect=True))

    def select(self, condition: Value, yes: Operand, no: Operand) -> Value:
        a, b = self.alike(yes, no)
        return Value(self, self.builder.select(condition.raw, a.raw, b.raw))

    def min(self, a: Value, b: Operand) -> Value:
        return self.select(a < b, a, b)

    def max(self, a: Value, b: Operand) -> Value:
        return self.select(a > b, a, b)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.raw):
            yield

    @contextmanager
    def while_(self, condition: Callable[[], Value]) -> Iterator[None]:
        head, body, done = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(head)
        self.builder.position_at_end(head)
        self.builder.cbranch(condition().raw, body, done)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(head)
        self.builder.position_at_end(done)

    def range(self, start: Operand, stop: Operand, step: "Value | int" = 1) -> Iterator[Value]:
        """Use in a `for`, whose body Python then runs once."""
        counter = Variable(self.value(start))
        with self.while_(lambda: counter.value < stop):
            yield counter.value
            counter.value += step
