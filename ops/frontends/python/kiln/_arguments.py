"""Each function returns an argument as the native module takes it, or says what is wrong with it.

Arrays are left to the native module.
"""

import contextlib
import numbers
import operator
import os
import reprlib
import sys
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from . import _kiln

Array: TypeAlias = Any
Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]


def complaint(name: str, value: object, wanted: str) -> str:
    return f"{name} is {reprlib.repr(value)}, but must be {wanted}."


def _index(name: str, value: Any, wanted: str) -> int:
    if not isinstance(value, bool | np.bool_):  # Older NumPy gives its booleans an index too.
        with contextlib.suppress(TypeError):
            return operator.index(value)
    raise TypeError(complaint(name, value, wanted))


def integer(name: str, value: Any, least: int, most: int, remark: str = "") -> int:
    if type(value) is int and least <= value <= most:  # Small calls would notice the rest.
        return value
    wanted = f"an integer from {least} to {most}{remark}"
    if not least <= (index := _index(name, value, wanted)) <= most:
        raise ValueError(complaint(name, value, wanted))
    return index


def one_of(name: str, value: Any, choices: tuple[int, ...]) -> int:
    wanted = f"one of the integers {choices}"
    if (index := _index(name, value, wanted)) not in choices:
        raise ValueError(complaint(name, value, wanted))
    return index


def extent(name: str, value: Any) -> int:
    return integer(name, value, 0, 2**52)


def positive_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(complaint(name, value, "a number"))
    if value <= 0 or not value < sys.float_info.max:
        raise ValueError(complaint(name, value, "finite and above zero"))
    return float(value)


def flag(name: str, value: Any) -> bool:
    if value is False or value is True:
        return value
    if not isinstance(value, np.bool_):
        raise TypeError(complaint(name, value, "True or False"))
    return bool(value)


def weight_type(name: str, value: Any) -> str:
    """In lower case."""
    if not isinstance(value, str):
        raise TypeError(complaint(name, value, 'a name such as "f16" or "q4_0"'))
    if value.lower() not in _kiln.weight_types:
        raise ValueError(complaint(name, value, f"one of {', '.join(_kiln.weight_types)}"))
    return value.lower()


def packed_weights(name: str, value: Any) -> _kiln.PackedWeights:
    if not isinstance(value, _kiln.PackedWeights):
        raise TypeError(complaint(name, value, "the result of kiln.pack"))
    return value


def indices(name: str, value: Any) -> Array:
    """As int32. NumPy and PyTorch make them in int64, and they are few enough to copy."""
    wanted = "an array or a list of integers that fit 32 bits"
    try:
        is_foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray | type)
        array = np.from_dlpack(value) if is_foreign else np.asarray(value)
    except (TypeError, ValueError, BufferError, RuntimeError):
        raise TypeError(complaint(name, value, wanted)) from None
    if array.ndim == 0 or (array.size > 0 and array.dtype.kind not in "iu"):
        raise TypeError(complaint(name, value, wanted))
    narrow = np.ascontiguousarray(array, np.int32)
    if array.dtype != np.int32 and not np.array_equal(narrow, array):
        raise ValueError(complaint(name, value, wanted))
    return narrow


def path(name: str, value: Any) -> bytes:
    try:
        encoded = os.fsencode(value)
    except TypeError:
        raise TypeError(complaint(name, value, "a str, bytes or os.PathLike")) from None
    except UnicodeError:
        raise ValueError(complaint(name, value, "text that a file name can hold")) from None
    if not encoded or b"\0" in encoded:
        raise ValueError(complaint(name, value, "a path that is not empty and has no zero byte"))
    return encoded


def iterator(name: str, value: Any, wanted: str) -> Iterator[Any]:
    try:
        items: Iterator[Any] = iter(value)
    except TypeError:
        raise TypeError(complaint(name, value, f"an iterable of {wanted}")) from None
    return items
