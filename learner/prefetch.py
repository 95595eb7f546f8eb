"""A hint to the processor. Rows lie all over a table, and without it a compiled loop waits for each in turn."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_BYTES, _NUMBER = cgutils.voidptr_t, ir.IntType(32)
_TO_READ, _INTO_EVERY_CACHE, _AS_DATA = map(_NUMBER, (0, 3, 1))


def _prefetch(_: Any, table: Any, row: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array = context.make_array(table)(context, builder, arguments[0])
        offset = builder.mul(builder.extract_value(array.strides, 0), arguments[1])
        address = builder.gep(builder.bitcast(array.data, _BYTES), [offset])
        kind = ir.FunctionType(ir.VoidType(), [_BYTES, _NUMBER, _NUMBER, _NUMBER])
        hint = builder.module.declare_intrinsic("llvm.prefetch", [_BYTES], kind)
        builder.call(hint, [address, _TO_READ, _INTO_EVERY_CACHE, _AS_DATA])

    return types.void(table, types.intp), generate


# `prefetch(table, row)` starts to load that row into the cache. It changes nothing, and cannot fail.
prefetch: Any = intrinsic(_prefetch)
