"""Portable SIMD for Numba: LLVM vectors as a Numba type, and unchecked pointers to load them from.

The intrinsics emit target-independent IR, which LLVM maps to AVX2, AVX-512 or NEON registers. Loads and stores need
no alignment. Arithmetic operators round once per operation, so their results are the same on every CPU.
"""

import operator
import os
import platform
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

_CONFIGURED_FEATURES = vars(config)["CPU_FEATURES"]
_FEATURES = (get_host_cpu_features() if _CONFIGURED_FEATURES is None else _CONFIGURED_FEATURES).split(",")

# float32 lanes of the filter's vectors. The override lets the tests run the AVX-512 layout on any CPU.
LANES = int(os.environ.get("DASKMEANS_LANES", 16 if "+avx512bw" in _FEATURES else 8))
CONVERTS_FLOAT16 = "+f16c" in _FEATURES or platform.machine() in ("aarch64", "arm64")
# Only x86 multiplies and adds int16 pairs in one instruction; elsewhere float32 is at least as fast.
MULTIPLIES_INT16_PAIRS = "+avx2" in _FEATURES

type Pointer = Any
type Vector = Any

_INT32 = ir.IntType(32)


class VectorType(types.Type):
    def __init__(self, dtype: types.Type, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.lanes))


def _define(resolve: Callable[..., tuple[Any, Callable[..., Any]]]) -> Any:
    """Define an intrinsic from ``resolve(*argument_types) -> (result_type, emit)``.

    ``emit(builder, llvm_result_type, *llvm_arguments)`` returns the result. Integer constants arrive as literal
    types, which is how lane counts are passed.
    """

    def type_call(_context: Any, *argument_types: Any) -> Any:
        result_type, emit = resolve(*argument_types)

        def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            values = cgutils.unpack_tuple(builder, arguments[0], len(argument_types))
            result = emit(builder, context.get_value_type(result_type), *values)
            return context.get_dummy_value() if result_type is types.void else result

        return result_type(types.StarArgTuple.from_types(argument_types)), generate

    type_call.__name__ = type_call.__qualname__ = resolve.__name__
    return intrinsic(prefer_literal=True)(type_call)


def _is_float(vector: VectorType) -> bool:
    return isinstance(vector.dtype, types.Float)


def _call(builder: Any, name: str, result_type: Any, *arguments: Any, suffix: str = "") -> Any:
    """Call the LLVM intrinsic `name`, overloaded on the vector type `result_type`."""
    full_name = f"llvm.{name}.v{result_type.count}{result_type.element.intrinsic_name}{suffix}"
    function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, full_name), arguments)


def _shuffle(builder: Any, first: Any, second: Any, indices: Any) -> Any:
    indices = list(indices)
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT32, len(indices)), indices))


def _broadcast(builder: Any, value: Any, lanes: int) -> Any:
    undefined = ir.Constant(ir.VectorType(value.type, lanes), ir.Undefined)
    return _shuffle(builder, builder.insert_element(undefined, value, _INT32(0)), undefined, [0] * lanes)


def _locate(builder: Any, pointer: Any, index: Any, vector_type: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [index]), vector_type.as_pointer())


def _register_operator(functions: tuple[Any, ...], float_method: str | None, integer_method: str) -> None:
    class Template(AbstractTemplate):
        def generic(self, arguments: Any, _keywords: Any) -> Any:
            is_match = isinstance(arguments[0], VectorType) and arguments[0] == arguments[1]
            return arguments[0](*arguments) if is_match else None

    def generate(_context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return getattr(builder, str(float_method) if _is_float(signature.return_type) else integer_method)(*arguments)

    for function in functions:
        infer_global(function)(Template)
        lower_builtin(function, VectorType, VectorType)(generate)


_register_operator((operator.add, operator.iadd), "fadd", "add")
_register_operator((operator.sub,), "fsub", "sub")
_register_operator((operator.mul,), "fmul", "mul")
_register_operator((operator.truediv,), "fdiv", "sdiv")
_register_operator((operator.and_,), None, "and_")
_register_operator((operator.or_,), None, "or_")
_register_operator((operator.rshift,), None, "lshr")


def _type_get_pointer(_context: Any, array: Any) -> Any:
    """Return a pointer to the first element. The array must stay referenced while the pointer is in use."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return context.make_array(array)(context, builder, arguments[0]).data

    return types.CPointer(array.dtype)(array), generate


get_pointer: Any = intrinsic(_type_get_pointer)


@_define
def keep_alive(*_arrays: Any) -> Any:
    """Mark the last use of arrays that were accessed through pointers: Numba frees a variable after its last use."""
    return types.void, lambda *_: None


@_define
def prevent_unrolling(_index: Any) -> Any:
    """Keep LLVM from unrolling the enclosing loop, which is slower at the small trip counts of narrow rows."""

    def emit(builder: Any, *_: Any) -> None:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)

    return types.void, emit


@_define
def cast_pointer(pointer: Any, dtype: Any) -> Any:
    """Return a pointer, or an integer address, as a pointer to `dtype`."""

    def emit(builder: Any, result: Any, value: Any, _: Any) -> Any:
        return (builder.bitcast if isinstance(pointer, types.CPointer) else builder.inttoptr)(value, result)

    return types.CPointer(dtype.instance_type), emit


@_define
def advance(pointer: Any, _count: Any) -> Any:
    return pointer, lambda builder, _, value, count: builder.gep(value, [count])


@_define
def prefetch(_address: Any) -> Any:
    def emit(builder: Any, _: Any, address: Any) -> None:
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(address, cgutils.voidptr_t), _INT32(0), _INT32(2), _INT32(1)])

    return types.void, emit


@_define
def load(pointer: Any, _index: Any, lanes: Any) -> Any:
    def emit(builder: Any, result: Any, value: Any, index: Any, _: Any) -> Any:
        return builder.load(_locate(builder, value, index, result), align=1)

    return VectorType(pointer.dtype, lanes.literal_value), emit


@_define
def load_partial(pointer: Any, _index: Any, lanes: Any, _count: Any) -> Any:
    """Load the first `count` lanes and zero the others, without reading their memory."""

    def emit(builder: Any, result: Any, value: Any, index: Any, _: Any, count: Any) -> Any:
        positions = ir.Constant(ir.VectorType(_INT32, result.count), list(range(result.count)))
        mask = builder.icmp_signed("<", positions, _broadcast(builder, builder.trunc(count, _INT32), result.count))
        address = _locate(builder, value, index, result)
        return _call(builder, "masked.load", result, address, _INT32(1), mask, result(None), suffix=".p0")

    return VectorType(pointer.dtype, lanes.literal_value), emit


@_define
def store(pointer: Any, _index: Any, vector: Any) -> Any:
    def emit(builder: Any, _: Any, value: Any, index: Any, lanes: Any) -> None:
        builder.store(lanes, _locate(builder, value, index, lanes.type), align=1)

    if pointer.dtype != vector.dtype:
        raise TypeError(f"cannot store {vector} through {pointer}")
    return types.void, emit


@_define
def splat(scalar: Any, lanes: Any) -> Any:
    result_type = VectorType(types.unliteral(scalar), lanes.literal_value)
    return result_type, lambda builder, result, value, _: _broadcast(builder, value, result.count)


@_define
def build_vector(*scalars: Any) -> Any:
    def emit(builder: Any, result: Any, *values: Any) -> Any:
        vector = result(ir.Undefined)
        for lane, value in enumerate(values):
            vector = builder.insert_element(vector, value, _INT32(lane))
        return vector

    return VectorType(scalars[0], len(scalars)), emit


@_define
def get_lane_indices(lanes: Any) -> Any:
    return VectorType(types.int32, lanes.literal_value), lambda _, result, __: result(list(range(result.count)))


@_define
def get_lane(vector: Any, _lane: Any) -> Any:
    return vector.dtype, lambda builder, _, value, lane: builder.extract_element(value, lane)


@_define
def split_halves(vector: Any) -> Any:
    half = vector.lanes // 2

    def emit(builder: Any, _: Any, value: Any) -> Any:
        halves = [_shuffle(builder, value, value, range(start, start + half)) for start in (0, half)]
        return cgutils.pack_array(builder, halves)

    return types.UniTuple(VectorType(vector.dtype, half), 2), emit


@_define
def add_halves(vector: Any) -> Any:
    def emit(builder: Any, result: Any, value: Any) -> Any:
        halves = (_shuffle(builder, value, value, range(start, start + result.count)) for start in (0, result.count))
        return builder.fadd(*halves) if _is_float(vector) else builder.add(*halves)

    return VectorType(vector.dtype, vector.lanes // 2), emit


@_define
def join_halves(low: Any, _high: Any) -> Any:
    result_type = VectorType(low.dtype, 2 * low.lanes)
    return result_type, lambda builder, result, left, right: _shuffle(builder, left, right, range(result.count))


@_define
def deinterleave(first: Any, _second: Any) -> Any:
    """Return the even and the odd lanes: of every four, two from `first` and then two from `second`."""
    lanes = first.lanes
    even = [start + lane for start in range(0, lanes, 4) for lane in (0, 2, lanes, lanes + 2)]

    def emit(builder: Any, _: Any, left: Any, right: Any) -> Any:
        parts = [_shuffle(builder, left, right, [index + shift for index in even]) for shift in (0, 1)]
        return cgutils.pack_array(builder, parts)

    return types.UniTuple(first, 2), emit


@_define
def convert(vector: Any, dtype: Any) -> Any:
    """Convert each lane to a floating-point or a narrower integer `dtype`. uint16 lanes hold float16 bits."""
    source, target = vector.dtype, dtype.instance_type

    def emit(builder: Any, result: Any, value: Any, _: Any) -> Any:
        if source == target:
            return value
        if source == types.uint16:
            single = builder.fpext(
                builder.bitcast(value, ir.VectorType(ir.HalfType(), result.count)),
                ir.VectorType(ir.FloatType(), result.count),
            )
            return builder.fpext(single, result)
        if isinstance(target, types.Integer):
            return builder.trunc(value, result)
        if not _is_float(vector):
            return (builder.sitofp if source.signed else builder.uitofp)(value, result)
        return (builder.fpext if target.bitwidth > source.bitwidth else builder.fptrunc)(value, result)

    return VectorType(target, vector.lanes), emit


@_define
def round_to_int16(vector: Any) -> Any:
    """Round to the nearest integer, within 0.502. A lane outside int16's range gets an arbitrary value."""

    def emit(builder: Any, result: Any, value: Any) -> Any:
        # Adding 1.5 * 2**23 leaves the rounded integer in the low bits of a float32.
        singles = ir.VectorType(ir.FloatType(), result.count)
        shifted = builder.fadd(builder.fptrunc(value, singles), singles([1.5 * 2**23] * result.count))
        return builder.trunc(builder.bitcast(shifted, ir.VectorType(_INT32, result.count)), result)

    return VectorType(types.int16, vector.lanes), emit


@_define
def reinterpret(value: Any, dtype: Any) -> Any:
    """Return the bits of a vector or scalar as `dtype`. A vector's lane count follows from the sizes."""
    target = dtype.instance_type
    is_vector = isinstance(value, VectorType)
    result_type = VectorType(target, value.lanes * value.dtype.bitwidth // target.bitwidth) if is_vector else target
    return result_type, lambda builder, result, bits, _: builder.bitcast(bits, result)


def _define_elementwise(name: str, float_name: str, integer_name: str = "") -> Any:
    def resolve(first: Any, *_others: Any) -> Any:
        llvm_name = float_name if _is_float(first) else integer_name
        return first, lambda builder, result, *values: _call(builder, llvm_name, result, *values)

    resolve.__name__ = name
    return _define(resolve)


minimum = _define_elementwise("minimum", "minnum", "smin")
maximum = _define_elementwise("maximum", "maxnum", "smax")
sqrt = _define_elementwise("sqrt", "sqrt")
fused_multiply_add = _define_elementwise("fused_multiply_add", "fma")
# Rounds once or twice, depending on the CPU: for approximate scores only.
multiply_add = _define_elementwise("multiply_add", "fmuladd")


@_define
def multiply_add_pairs(first: Any, _second: Any, _total: Any) -> Any:
    """Return `total` plus the dot products of the int16 pairs in each int32 lane. The sum must fit in int32."""
    count = 2 * first.lanes

    def emit(builder: Any, _: Any, left: Any, right: Any, total: Any) -> Any:
        narrow, wide = ir.VectorType(ir.IntType(16), count), ir.VectorType(_INT32, count)
        product = builder.mul(*(builder.sext(builder.bitcast(value, narrow), wide) for value in (left, right)))
        even, odd = (_shuffle(builder, product, product, range(start, count, 2)) for start in (0, 1))
        return builder.add(builder.add(even, odd), total)

    return first, emit


@_define
def multiply_add_bytes(_unsigned: Any, _signed: Any, total: Any) -> Any:
    """Return the int16 lanes of `total` plus the dot products of pairs of unsigned and signed bytes, modulo 2**16.

    Each pair's dot product must fit in int16. The first two arguments are vectors of any dtype and of `total`'s size.
    """
    count = 2 * total.lanes

    def emit(builder: Any, result: Any, left: Any, right: Any, sums: Any) -> Any:
        left, right = (builder.bitcast(value, ir.VectorType(ir.IntType(8), count)) for value in (left, right))
        wide = ir.VectorType(_INT32, result.count) if MULTIPLIES_INT16_PAIRS else result

        def multiply(start: int) -> Any:
            first, second = (_shuffle(builder, value, value, range(start, count, 2)) for value in (left, right))
            return builder.mul(builder.zext(first, wide), builder.sext(second, wide))

        dots = builder.add(multiply(0), multiply(1))
        if MULTIPLIES_INT16_PAIRS:  # x86's instruction saturates, so LLVM selects it only for this pattern.
            dots = _call(builder, "smax", wide, dots, wide([-(2**15)] * wide.count))
            dots = builder.trunc(_call(builder, "smin", wide, dots, wide([2**15 - 1] * wide.count)), result)
        return builder.add(dots, sums)

    return total, emit


@_define
def mask_less(first: Any, _second: Any) -> Any:
    """Return an integer whose bit i is set if ``first < second`` in lane i."""

    def emit(builder: Any, result: Any, left: Any, right: Any) -> Any:
        mask = (builder.fcmp_ordered if _is_float(first) else builder.icmp_signed)("<", left, right)
        return builder.zext(builder.bitcast(mask, ir.IntType(first.lanes)), result)

    return types.int64, emit


@_define
def count_trailing_zeros(_bits: Any) -> Any:
    return types.int64, lambda builder, _, bits: builder.cttz(bits, ir.IntType(1)(1))


@_define
def select_less(first: Any, _second: Any, if_less: Any, _otherwise: Any) -> Any:
    """Return `if_less` in the lanes where ``first < second``, and `otherwise` in the others, NaN included."""

    def emit(builder: Any, _: Any, left: Any, right: Any, *choices: Any) -> Any:
        compare = builder.fcmp_ordered if _is_float(first) else builder.icmp_signed
        return builder.select(compare("<", left, right), *choices)

    return if_less, emit


@_define
def sum_lanes(vector: Any) -> Any:
    """Add adjacent lanes pairwise: the order is fixed."""

    def emit(builder: Any, _: Any, value: Any) -> Any:
        while (count := value.type.count) > 1:
            value = builder.fadd(*(_shuffle(builder, value, value, range(start, count, 2)) for start in (0, 1)))
        return builder.extract_element(value, _INT32(0))

    return vector.dtype, emit


@_define
def is_any_less(first: Any, _second: Any) -> Any:
    def emit(builder: Any, _: Any, left: Any, right: Any) -> Any:
        mask = (builder.fcmp_ordered if _is_float(first) else builder.icmp_signed)("<", left, right)
        bits = builder.bitcast(mask, ir.IntType(first.lanes))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean, emit


@_define
def sum_four(first: Any, *_others: Any) -> Any:
    """Return ``sum_lanes`` of four vectors of four lanes as one vector."""

    def emit(builder: Any, _: Any, *vectors: Any) -> Any:
        def add(left: Any, right: Any, *orders: Any) -> Any:
            parts = (_shuffle(builder, left, right, order) for order in orders)
            return builder.fadd(*parts) if _is_float(first) else builder.add(*parts)

        low, high = (add(*pair, (0, 4, 2, 6), (1, 5, 3, 7)) for pair in (vectors[:2], vectors[2:]))
        return add(low, high, (0, 1, 4, 5), (2, 3, 6, 7))

    return first, emit
