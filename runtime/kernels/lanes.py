"""Many values at a time in and out of the dynamic code books, as numba intrinsics.

numba's own vectoriser turns a lookup into a gather, which costs more than all the rest of an update. Here a
table of eight is one register, and a lookup is one shuffle where the CPU has AVX2 or AVX-512.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from partitioner.runtime.kernels.dynamic import ALMOST_TWO, BASE, LINES, ZERO_CODE

LANES = 32  # several registers, so that their long chains of dependent instructions overlap
LINE_BYTES = 64
_TABLE = 8
_SHUFFLES = {"+avx512f": (16, "llvm.x86.avx512.permvar.sf.512"), "+avx2": (8, "llvm.x86.avx2.permps")}
_I8, _I32, _F32 = ir.IntType(8), ir.IntType(32), ir.FloatType()
_BYTES, _INTS, _FLOATS = (ir.VectorType(kind, LANES) for kind in (_I8, _I32, _F32))
_BIAS, _MANTISSA = 127, 23
# From a float's bits, its decade less a half: the true decade is this, rounded down, or the next.
_DECADES_PER_BIT = math.log10(2) / 2**_MANTISSA
_DECADE_OF_NO_BITS = 6.5 - _BIAS * math.log10(2)


def _all(value: float) -> Any:
    return ir.Constant(_INTS if type(value) is int else _FLOATS, [value] * LANES)


class _Code:
    """An IR builder, with the vector operations that it lacks."""

    def __init__(self, context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> None:
        self.context, self.builder, self.types, self.args = context, builder, signature.args, args

    def __getattr__(self, name: str) -> Any:
        return getattr(self.builder, name)

    def address(self, position: int, kind: Any) -> Any:
        """Of the element that arguments `position` and `position + 1` name, as an array and an index."""
        array = self.context.make_array(self.types[position])(self.context, self.builder, self.args[position])
        return self.bitcast(self.gep(array.data, [self.args[position + 1]]), kind.as_pointer())

    def spread(self, scalar: Any) -> Any:
        first = self.insert_element(ir.Constant(_FLOATS, None), scalar, _I32(0))
        return self.shuffle_vector(first, first, _all(0))

    def least(self, a: Any, b: Any) -> Any:
        return self.select(self.fcmp_ordered("<", a, b), a, b)

    def most(self, a: Any, b: Any) -> Any:
        return self.select(self.fcmp_ordered(">", a, b), a, b)

    def line(self, x: Any, slope: Any, offset: Any) -> Any:
        return self.fadd(self.fmul(x, slope, flags=("contract",)), offset, flags=("contract",))

    def pick(self, a: Any, b: Any, lanes: range) -> Any:
        return self.shuffle_vector(a, b, ir.Constant(ir.VectorType(_I32, len(lanes)), list(lanes)))

    def lookup(self, table: Sequence[float], index: Any) -> Any:
        """By the low three bits of each index."""
        features = self.context.codegen().magic_tuple()[2].split(",")
        width, name = next((shuffle for feature, shuffle in _SHUFFLES.items() if feature in features), (_TABLE, None))
        entries = ir.Constant(ir.VectorType(_F32, width), list(table) * (width // _TABLE))
        if name is None:
            index, result = self.and_(index, _all(_TABLE - 1)), ir.Constant(_FLOATS, None)
            for lane in map(_I32, range(LANES)):
                entry = self.extract_element(entries, self.extract_element(index, lane))
                result = self.insert_element(result, entry, lane)
            return result
        kind = ir.FunctionType(entries.type, [entries.type, ir.VectorType(_I32, width)])
        permute = cgutils.get_or_insert_function(self.module, kind, name)
        starts = range(0, LANES, width)
        parts = [self.call(permute, [entries, self.pick(index, index, range(i, i + width))]) for i in starts]
        while len(parts) > 1:
            parts = [self.pick(a, b, range(2 * a.type.count)) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]


def _decode(code: _Code, signed: bool) -> None:
    """(rows, byte, values, index, scale)"""
    codes = code.zext(code.load(code.address(0, _BYTES), align=1), _INTS)
    bits = code.bitcast(code.sitofp(code.add(codes, _all(-ZERO_CODE if signed else 1)), _FLOATS), _INTS)
    k = code.bitcast(code.and_(bits, _all(0x7FFFFFFF)), _FLOATS)
    exponent = code.lshr(bits, _all(_MANTISSA))
    turn = -(_BIAS + (not signed)) % _TABLE  # so that the exponent is the index as it stands
    slopes, offsets = (table[turn:] + table[:turn] for table in LINES[signed][2:])
    value = code.line(k, code.lookup(slopes, exponent), code.lookup(offsets, exponent))
    if signed:
        value = code.bitcast(code.xor(code.bitcast(value, _INTS), code.and_(bits, _all(-(1 << 31)))), _FLOATS)
    value = code.select(code.icmp_signed("==", codes, _all(ZERO_CODE if signed else 0)), _all(0.0), value)
    code.store(code.fmul(value, code.spread(code.args[4])), code.address(2, _FLOATS), align=1)


def _encode(code: _Code, signed: bool) -> None:
    """(rows, byte, values, index, the scale's reciprocal)"""
    lines, values = LINES[signed], code.load(code.address(2, _FLOATS), align=1)
    scaled = code.bitcast(code.fmul(values, code.spread(code.args[4])), _INTS)
    bits = code.and_(scaled, _all(0x7FFFFFFF)) if signed else scaled
    size = code.bitcast(bits, _FLOATS)
    guess = code.line(code.sitofp(bits, _FLOATS), _all(_DECADES_PER_BIT), _all(_DECADE_OF_NO_BITS))
    decade = code.fptosi(code.most(guess, _all(0.0)), _INTS)
    decade = code.sub(decade, code.sext(code.fcmp_ordered(">", size, code.lookup(lines.ends, decade)), _INTS))
    inside = code.least(code.line(size, code.lookup(lines.gains, decade), _all(BASE)), _all(ALMOST_TWO))
    if not signed:
        inside = code.most(inside, _all(1.0))
        decade = code.add(decade, _all(1))
    k = code.bitcast(code.add(code.bitcast(inside, _INTS), code.shl(decade, _all(_MANTISSA))), _FLOATS)
    k = code.fptosi(k, _INTS)
    if signed:
        codes = code.add(code.select(code.icmp_signed("<", scaled, _all(0)), code.neg(k), k), _all(ZERO_CODE))
    else:
        codes = code.select(code.fcmp_ordered(">", values, _all(0.0)), code.sub(k, _all(1)), _all(0))
    codes = code.select(code.icmp_signed(">", codes, _all(0)), codes, _all(0))
    codes = code.select(code.icmp_signed("<", codes, _all(255)), codes, _all(255))
    code.store(code.trunc(codes, _BYTES), code.address(0, _BYTES), align=1)


def _lanes(body: Callable[[_Code, bool], None]) -> Any:
    @intrinsic(prefer_literal=True)
    def run(typing_context: Any, rows: Any, byte: Any, values: Any, index: Any, factor: Any, signed: Any) -> Any:
        if not isinstance(signed, types.BooleanLiteral):
            return None

        def generate(*state: Any) -> None:
            body(_Code(*state), signed.literal_value)

        return types.void(rows, byte, values, index, types.float32, signed), generate

    return run


decode_lanes, encode_lanes = _lanes(_decode), _lanes(_encode)


@intrinsic
def load_scale(typing_context: Any, rows: Any, byte: Any) -> Any:
    def generate(*state: Any) -> Any:
        code = _Code(*state)
        return code.load(code.address(0, _F32), align=1)

    return types.float32(rows, byte), generate


@intrinsic
def store_scale(typing_context: Any, rows: Any, byte: Any, scale: Any) -> Any:
    def generate(*state: Any) -> None:
        code = _Code(*state)
        code.store(code.args[2], code.address(0, _F32), align=1)

    return types.void(rows, byte, types.float32), generate


@intrinsic
def prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    """Ask for an element's cache line. The index may be past the end."""

    def generate(*state: Any) -> None:
        code = _Code(*state)
        kind = ir.FunctionType(ir.VoidType(), [_I8.as_pointer(), _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(code.module, kind, "llvm.prefetch.p0")
        code.call(function, [code.address(0, _I8), _I32(0), _I32(3), _I32(1)])

    return types.void(array, index), generate


@intrinsic
def stream_line(typing_context: Any, array: Any, index: Any, source: Any, source_index: Any) -> Any:
    """Write a whole, aligned cache line without reading it first. Other threads see it after a `fence`."""

    def generate(*state: Any) -> None:
        code, line = _Code(*state), ir.VectorType(_I8, LINE_BYTES)
        store = code.store(code.load(code.address(2, line), align=1), code.address(0, line), align=LINE_BYTES)
        store.set_metadata("nontemporal", code.module.add_metadata([_I32(1)]))

    return types.void(array, index, source, source_index), generate


@intrinsic
def fence(typing_context: Any) -> Any:
    def generate(*state: Any) -> None:
        _Code(*state).fence("seq_cst")

    return types.void(), generate
