"""Move vectors between memory, in any dtype and at any stride, and FP32 registers.

Where a `count` is given, only that many lanes, at least one, touch memory.
"""

from collections.abc import Callable
from typing import TypeAlias

from bf16lab.kernels.code import Code, KernelCode
from bf16lab.kernels.ir import VOID, Type, Value
from bf16lab.kernels.sizes import Size
from bf16lab.kernels.views import ITEMSIZES, DType

#: None stands for a whole vector.
Count: TypeAlias = Value | int | None
ELEMENTS: dict[DType, str] = {"fp32": "float", "bf16": "i16", "bool": "i8", "int32": "i32", "int64": "i64"}


def each_vector(
    code: Code, length: Value | int, body: Callable[[Value, Count], None], unroll: int = 1
) -> None:
    """Call `body(start, count)` for the vectors that cover `length` elements. Up to `unroll` need no loop."""
    rest = length % code.lanes
    whole = length - rest
    if isinstance(whole, int) and whole <= unroll * code.lanes:
        for first in range(0, whole, code.lanes):
            body(code.constant(first), None)
    else:
        with code.loop(0, whole, code.lanes) as start:
            body(start, None)
    if isinstance(rest, Value):
        with code.when(rest > 0):
            body(code.constant(whole), rest)
    elif rest:
        body(code.constant(whole), rest)


def length_of(code: KernelCode, size: Size) -> Value | int:
    """A size that stays a Python number if it is fixed, so that no code is written for other values."""
    return size if isinstance(size, int) else code.size(size)


def first_lanes(code: Code, count: Value | int) -> Value:
    """A mask of the lanes below `count`, which may be negative or more than there are."""
    numbers = Value(code, code.words, f"<{', '.join(f'i32 {lane}' for lane in range(code.lanes))}>")
    return numbers < code.constant(count).convert("trunc", "i32").broadcast(code.lanes)


def _widen(code: Code, raw: Value, dtype: DType) -> Value:
    if dtype == "bf16":
        wide = (raw.convert("zext", "i32") << 16).convert("bitcast", "float")
        code.before_widening[wide] = raw
        return wide
    if dtype == "bool":
        return raw.differs(0).convert("uitofp", "float")
    return raw if dtype == "fp32" else raw.convert("sitofp", "float")


def narrow(code: Code, vector: Value, dtype: DType) -> Value:
    if dtype == "fp32":
        return vector
    if dtype == "bool":
        return vector.differs(0).convert("zext", "i8")
    if dtype != "bf16":
        raise ValueError(f"Kernels do not store {dtype}.")
    if vector in code.before_widening:
        return code.before_widening[vector]
    if code.isa.native_bf16:
        rounded = code.call("llvm.x86.avx512bf16.cvtneps2bf16.512", vector.kind.of("bfloat"), vector)
        return rounded.convert("bitcast", "i16")
    bits = vector.convert("bitcast", "i32")
    to_nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return vector.differs(vector).select(0x7FC0, to_nearest_even).convert("trunc", "i16")


def load_index(address: Value, dtype: DType) -> Value:
    index = address.load(Type(ELEMENTS[dtype]))
    return index if dtype == "int64" else index.convert("sext", "i64")


def gather(code: Code, address_of: Callable[[Value], Value], dtype: DType, count: Count) -> Value:
    """Load lane by lane, from `address_of(lane)`. The other lanes are zero."""
    raw = code.constant(0, code.floats.of(ELEMENTS[dtype]))
    for lane in range(count if isinstance(count, int) else code.lanes):
        index = (count - 1).at_most(lane) if isinstance(count, Value) else code.constant(lane)
        raw = raw.with_lane(lane, address_of(index).load(Type(ELEMENTS[dtype])))
    if isinstance(count, Value):
        raw = first_lanes(code, count).select(raw, 0)
    return _widen(code, raw, dtype)


def load(code: KernelCode, row: Value, dtype: DType, start: Value, count: Count, stride: Size = 1) -> Value:
    """The elements of a row from `start` on. The lanes beyond `count` are zero."""
    step = code.size(stride * ITEMSIZES[dtype])
    address, kind = row + start * step, code.floats.of(ELEMENTS[dtype])
    if stride == 0 and count is None:
        return _widen(code, row.load(Type(kind.element)).broadcast(code.lanes), dtype)
    if stride != 1:
        return gather(code, lambda lane: address + lane * step, dtype, count)
    if count is None:
        return _widen(code, address.load(kind), dtype)
    alignment, mask, zeros = code.constant(1, Type("i32")), first_lanes(code, count), code.constant(0, kind)
    return _widen(
        code, code.call(f"llvm.masked.load.{kind.suffix}.p0", kind, address, alignment, mask, zeros), dtype
    )


def store(
    code: KernelCode, vector: Value, row: Value, dtype: DType, start: Value, count: Count, stride: Size = 1
) -> None:
    """Write the elements of a row from `start` on."""
    step = code.size(stride * ITEMSIZES[dtype])
    address, raw = row + start * step, narrow(code, vector, dtype)
    if stride != 1:
        with code.loop(0, code.lanes if count is None else count) as lane:
            (address + lane * step).store(raw.lane(lane))
    elif count is None:
        address.store(raw)
    else:
        alignment, mask = code.constant(1, Type("i32")), first_lanes(code, count)
        code.call(f"llvm.masked.store.{raw.kind.suffix}.p0", VOID, raw, address, alignment, mask)


def across_lanes(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine all lanes, and give each of them the result."""
    distance = vector.kind.lanes // 2
    while distance:
        vector = combine(vector, vector.shuffle([lane ^ distance for lane in range(vector.kind.lanes)]))
        distance //= 2
    return vector
