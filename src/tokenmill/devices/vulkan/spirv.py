"""Assembles a SPIR-V module with one compute function. The numbers are the specification's."""

import struct
from enum import IntEnum
from itertools import count

Word = int | str

PUSH_CONSTANT, INPUT, WORKGROUP, FUNCTION, PHYSICAL = 9, 1, 4, 7, 5349  # storage classes
_MAGIC, _VERSION_1_5, _COMPUTE, _LOCAL_SIZE, _VULKAN_MEMORY = 0x07230203, 0x10500, 5, 17, 3
_PHYSICAL_ADDRESSES = 5348
# Shader, Int64, GroupNonUniform and its Shuffle, VulkanMemoryModel,
# PhysicalStorageBufferAddresses, DotProductInput4x8BitPacked and DotProduct.
_CAPABILITIES = 1, 11, 61, 65, 5345, 5347, 6018, 6019
_MATRIX_CAPABILITIES = 9, 39, 6022  # Float16, Int8 and CooperativeMatrixKHR


class Op(IntEnum):
    Extension, ExtInstImport, ExtInst = 10, 11, 12
    MemoryModel, EntryPoint, ExecutionMode, Capability = range(14, 18)
    TypeVoid, TypeBool, TypeInt, TypeFloat, TypeVector = range(19, 24)
    TypeArray, TypeStruct, TypePointer, TypeFunction = 28, 30, 32, 33
    Constant, ConstantComposite, Function, FunctionEnd = 43, 44, 54, 56
    Variable, Load, Store, AccessChain, Decorate, MemberDecorate = 59, 61, 62, 65, 71, 72
    CompositeConstruct, CompositeExtract = 80, 81
    ConvertFToS, ConvertSToF, UConvert, SConvert = 110, 111, 113, 114
    ConvertUToPtr, Bitcast = 120, 124
    IAdd, FAdd, ISub, FSub, IMul, FMul = range(128, 134)
    SDiv, FDiv, SRem = 135, 136, 138
    LogicalOr, LogicalAnd, LogicalNot, Select = range(166, 170)
    IEqual, SLessThan, SLessThanEqual = 170, 177, 179
    FOrdEqual, FOrdLessThan, FOrdLessThanEqual = 180, 184, 188
    ShiftRightLogical, ShiftLeftLogical, BitwiseOr, BitwiseXor, BitwiseAnd = 194, 196, 197, 198, 199
    ControlBarrier, AtomicIAdd = 224, 234
    LoopMerge, SelectionMerge, Label, Branch, BranchConditional = range(246, 251)
    Return, GroupShuffle, GroupShuffleXor = 253, 345, 346
    SDot, TypeMatrix, MatrixLoad, MatrixMulAdd = 4450, 4456, 4457, 4459


def _encode(op: Op, *operands: Word) -> bytes:
    body = b"".join(
        struct.pack("<I", each & 0xFFFFFFFF)
        if isinstance(each, int)
        else each.encode().ljust(len(each) // 4 * 4 + 4, b"\0")
        for each in operands
    )
    return struct.pack("<HH", op, len(body) // 4 + 1) + body


class Module:
    def __init__(self) -> None:
        self.new_id = count(1).__next__
        self.glsl, self._main = self.new_id(), self.new_id()
        self.threads, self.uses_matrices = 0, False
        self._declared: dict[tuple[int, ...], int] = {}
        self._interface: list[int] = []
        self._decorations: list[bytes] = []
        self._globals: list[bytes] = []
        self._locals: list[bytes] = []
        self._body: list[bytes] = []

    def type(self, op: Op, *operands: int) -> int:
        if (op, *operands) not in self._declared:
            self._declared[op, *operands] = id = self.new_id()
            self._globals.append(_encode(op, id, *operands))
        return self._declared[op, *operands]

    def constant(self, type: int, *words: int, op: Op = Op.Constant) -> int:
        if (op, type, *words) not in self._declared:
            self._declared[op, type, *words] = id = self.new_id()
            self._globals.append(_encode(op, type, id, *words))
        return self._declared[op, type, *words]

    def variable(self, type: int, storage: int) -> int:
        pointer, id = self.type(Op.TypePointer, storage, type), self.new_id()
        section = self._locals if storage == FUNCTION else self._globals
        section.append(_encode(Op.Variable, pointer, id, storage))
        self._interface += [] if storage == FUNCTION else [id]
        return id

    def decorate(self, *operands: int, op: Op = Op.Decorate) -> None:
        self._decorations.append(_encode(op, *operands))

    def emit(self, op: Op, *operands: int) -> None:
        self._body.append(_encode(op, *operands))

    def compute(self, op: Op, type: int, *operands: int) -> int:
        """Emits an instruction that has a result."""
        self.emit(op, type, id := self.new_id(), *operands)
        return id

    def assemble(self) -> bytes:
        void = self.type(Op.TypeVoid)
        signature, entry = self.type(Op.TypeFunction, void), self.new_id()
        capabilities = _CAPABILITIES + _MATRIX_CAPABILITIES * self.uses_matrices
        extensions = ["integer_dot_product"] + ["cooperative_matrix"] * self.uses_matrices
        parts = [
            struct.pack("<5I", _MAGIC, _VERSION_1_5, 0, self.new_id(), 0),
            *(_encode(Op.Capability, capability) for capability in capabilities),
            *(_encode(Op.Extension, f"SPV_KHR_{name}") for name in extensions),
            _encode(Op.ExtInstImport, self.glsl, "GLSL.std.450"),
            _encode(Op.MemoryModel, _PHYSICAL_ADDRESSES, _VULKAN_MEMORY),
            _encode(Op.EntryPoint, _COMPUTE, self._main, "main", *self._interface),
            _encode(Op.ExecutionMode, self._main, _LOCAL_SIZE, self.threads, 1, 1),
            *self._decorations,
            *self._globals,
            _encode(Op.Function, void, self._main, 0, signature),
            _encode(Op.Label, entry),
            *self._locals,
            *self._body,
            _encode(Op.Return),
            _encode(Op.FunctionEnd),
        ]
        return b"".join(parts)
