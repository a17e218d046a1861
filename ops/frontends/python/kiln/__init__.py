"""Matrix products, convolutions and attention on kernels generated for the CPU at hand.

Arrays are NumPy's, or any others on the CPU that speak DLPack. They are read in place, at any
strides, and are not held after the call. Every function may be called from many threads at once,
and releases the GIL while it works. `threads` is the most that a call uses, the caller's included;
None takes KILN_THREADS, or else all. A wrong argument raises TypeError or ValueError before
anything is written.
"""

import importlib as _importlib
import typing as _typing

from . import _kiln
from ._attention import attention
from ._contexts import TuningProblem, info, record
from ._convolutions import ConvPlan, conv, conv_transpose, plan_conv, plan_conv_transpose
from ._kiln import PackedWeights
from ._products import matmul, matmul_experts, matmul_groups
from ._tuning import TuneResult, tune
from ._weights import (
    export_blocks,
    load,
    load_attachments,
    pack,
    pack_blocks,
    pack_nbits,
    save,
    unpack_columns,
)

__all__ = [
    "ConvPlan",
    "PackedWeights",
    "TuneResult",
    "TuningProblem",
    "attention",
    "conv",
    "conv_transpose",
    "export_blocks",
    "info",
    "load",
    "load_attachments",
    "matmul",
    "matmul_experts",
    "matmul_groups",
    "pack",
    "pack_blocks",
    "pack_nbits",
    "plan_conv",
    "plan_conv_transpose",
    "record",
    "save",
    "tune",
    "unpack_columns",
]
__version__ = _kiln.version


def __getattr__(name: str) -> _typing.Any:
    # The engines are optional and slow to import, so their modules wait until they are used.
    if name in ("onnxruntime", "torch"):
        return _importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
