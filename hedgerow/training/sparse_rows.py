"""The innermost loops of `sparse_kernels`. Numba would keep a row in memory, but an LLVM vector stays in registers.

Numba's cache watches only that module's file, so touch it after a change here.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_WORD = ir.IntType(32)


class _Code:
    """Writes operations on rows of `lanes` floats. `values` are the call's arguments, with a pointer for each array."""

    def __init__(self, lanes: int, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self.builder, self.vector = builder, ir.VectorType(ir.FloatType(), lanes)
        self.values = [
            context.make_array(kind)(context, builder, value).data if isinstance(kind, types.Array) else value
            for kind, value in zip(signature.args, arguments, strict=True)
        ]

    def row(self, panel: Any, index: Any) -> Any:
        return self.builder.gep(self.builder.bitcast(panel, self.vector.as_pointer()), [index])

    def load(self, place: Any) -> Any:
        return self.builder.load(place, align=4)

    def add(self, place: Any, term: Any) -> None:
        self.builder.store(self.builder.fadd(self.load(place), term, flags=["contract"]), place, align=4)

    def times(self, left: Any, right: Any) -> Any:
        return self.builder.fmul(left, right, flags=["contract"])

    def entry(self, entries: Any, place: Any) -> tuple[Any, Any]:
        """Its index, and its value in every lane."""
        builder = self.builder
        entries = builder.bitcast(entries, ir.LiteralStructType([_WORD, ir.FloatType()]).as_pointer())
        index, value = (builder.load(builder.gep(entries, [place, _WORD(field)])) for field in (0, 1))
        return builder.zext(index, place.type), self.in_every_lane(value)

    def in_every_lane(self, value: Any) -> Any:
        first = self.builder.insert_element(self.vector(None), value, _WORD(0))
        return self.builder.shuffle_vector(first, first, ir.VectorType(_WORD, self.vector.count)(None))

    def sum(self, vector: Any) -> Any:
        while half := vector.type.count // 2:
            halves = (ir.VectorType(_WORD, half)(list(range(first, first + half))) for first in (0, half))
            low, high = (self.builder.shuffle_vector(vector, vector, lanes) for lanes in halves)
            vector = self.builder.fadd(low, high, flags=["contract"])
        return self.builder.extract_element(vector, _WORD(0))


def scatter(lanes: int) -> Any:
    """others[index] += value * own[row], for each of entries[start:stop]."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        code = _Code(lanes, context, builder, signature, arguments)
        entries, start, stop, own, row, others = code.values
        source = code.load(code.row(own, row))
        with cgutils.for_range(builder, stop, start) as loop:
            index, value = code.entry(entries, loop.index)
            code.add(code.row(others, index), code.times(value, source))

    def typed(_: Any, entries: Any, start: Any, stop: Any, own: Any, row: Any, others: Any) -> Any:
        return types.void(entries, types.intp, types.intp, own, types.intp, others), emit

    return intrinsic(typed)


def gather(lanes: int) -> Any:
    """own[row] += value * others[index], for each of entries[start:stop].

    Unless `dots` is None, its element at each entry's place gains the inner product of those two rows as they were.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        code = _Code(lanes, context, builder, signature, arguments)
        entries, start, stop, own, row, others, dots = code.values
        before = code.load(code.row(own, row))
        # From zero: small terms added one by one to a weight would be rounded away.
        total = cgutils.alloca_once_value(builder, code.vector(None))
        with cgutils.for_range(builder, stop, start) as loop:
            index, value = code.entry(entries, loop.index)
            other = code.load(code.row(others, index))
            code.add(total, code.times(value, other))
            if signature.args[-1] != types.none:
                code.add(builder.gep(dots, [loop.index]), code.sum(code.times(before, other)))
        code.add(code.row(own, row), code.load(total))

    def typed(_: Any, entries: Any, start: Any, stop: Any, own: Any, row: Any, others: Any, dots: Any) -> Any:
        return types.void(entries, types.intp, types.intp, own, types.intp, others, dots), emit

    return intrinsic(typed)


def block(rows: int, lanes: int) -> Any:
    """Add to `out` the rows x lanes block of left @ right that starts at (row, column). Only `left` may be strided."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        code, (row, column) = _Code(lanes, context, builder, signature, arguments), arguments[3:]
        arrays = [context.make_array(signature.args[k])(context, builder, arguments[k]) for k in range(3)]

        def element(which: int, *place: Any) -> Any:
            return cgutils.get_item_pointer(context, builder, signature.args[which], arrays[which], place)

        places = [builder.add(row, row.type(offset)) for offset in range(rows)]
        totals = [cgutils.alloca_once_value(builder, code.vector(None)) for _ in places]
        with cgutils.for_range(builder, builder.extract_value(arrays[0].shape, 1)) as loop:
            right = code.load(code.row(element(1, loop.index, column), row.type(0)))
            for place, total in zip(places, totals, strict=True):
                code.add(total, code.times(code.in_every_lane(builder.load(element(0, place, loop.index))), right))
        for place, total in zip(places, totals, strict=True):
            code.add(code.row(element(2, place, column), row.type(0)), code.load(total))

    def typed(_: Any, left: Any, right: Any, out: Any, row: Any, column: Any) -> Any:
        return types.void(left, right, out, types.intp, types.intp), emit

    return intrinsic(typed)


def _typed_prefetch(_: Any, entries: Any, place: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        entries, place = _Code(1, context, builder, signature, arguments).values
        address = builder.bitcast(builder.gep(entries, [place]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, _WORD, _WORD, _WORD])
        # For reading, into the second-level cache, as data.
        hints = _WORD(0), _WORD(2), _WORD(1)
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0"), [address, *hints])

    return types.void(entries, types.intp), emit


prefetch: Any = intrinsic(_typed_prefetch)
