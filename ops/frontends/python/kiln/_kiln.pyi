from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy.typing as npt

# (scale, bias, activation, a_zero_point, w_zero_point)
_Steps = tuple[object, object, str | None, object, object]

version: str
weight_types: list[str]

class Context:
    def __init__(self, threads: int, gomp_parallel: int, /) -> None: ...
    def info(self) -> dict[str, Any]: ...

class PackedWeights:
    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def type(self) -> str: ...
    @property
    def nbytes(self) -> int: ...
    def unpack(self) -> npt.NDArray[Any]: ...

class ConvGeometry:
    def __init__(
        self,
        channels_first: bool,
        strides: Sequence[int],
        dilations: Sequence[int],
        pad_before: Sequence[int],
        pad_after: Sequence[int],
        groups: int,
        /,
        fast_math: bool = False,
    ) -> None: ...

class ConvLayer:
    def __init__(
        self,
        context: Context,
        w: object,
        geometry: ConvGeometry,
        steps: _Steps,
        per_call_bias: bool,
        /,
    ) -> None: ...
    def run(
        self,
        x: object,
        bias: object,
        out: object,
        allocate: Callable[[list[int]], object] | None,
        /,
    ) -> Any: ...
    def unpack(self) -> npt.NDArray[Any]: ...
    @property
    def nbytes(self) -> int: ...

class ConvTransposeGeometry:
    def __init__(
        self,
        channels_first: bool,
        strides: Sequence[int],
        dilations: Sequence[int],
        pad_before: Sequence[int],
        pad_after: Sequence[int],
        groups: int,
        output_padding: Sequence[int],
        /,
    ) -> None: ...

class ConvTransposeLayer:
    def __init__(
        self,
        context: Context,
        w: object,
        geometry: ConvTransposeGeometry,
        steps: _Steps,
        per_call_bias: bool,
        /,
    ) -> None: ...
    def run(
        self,
        x: object,
        bias: object,
        out: object,
        allocate: Callable[[list[int]], object] | None,
        /,
    ) -> Any: ...
    def unpack(self) -> npt.NDArray[Any]: ...
    @property
    def nbytes(self) -> int: ...

def matmul(
    context: Context,
    a: object,
    w: object,
    steps: _Steps,
    quantize_activations: bool | None,
    fast_math: bool,
    out: object,
    /,
) -> Any: ...
def matmul_groups(
    context: Context, groups: list[tuple[object, PackedWeights, _Steps, object]], /
) -> list[Any]: ...
def matmul_experts(
    context: Context,
    a: object,
    experts: list[PackedWeights],
    ids: object,
    quantize_activations: bool,
    fast_math: bool,
    out: object,
    /,
) -> Any: ...

class AttentionOptions:
    def __init__(
        self,
        scale: float | None,
        causal: bool,
        window: int,
        soft_cap: float,
        k_type: str,
        v_type: str,
        /,
    ) -> None: ...

def attention(
    context: Context,
    q: object,
    k: object,
    v: object,
    mask: object,
    key_rows: object,
    alibi_slopes: object,
    sinks: object,
    options: AttentionOptions,
    out: object,
    allocate_bf16: Callable[[list[int]], object],
    /,
) -> Any: ...
def rank_of(name: str, array: object, /) -> int: ...
def conv(
    context: Context, a: object, w: object, geometry: ConvGeometry, steps: _Steps, out: object, /
) -> Any: ...
def conv_transpose(
    context: Context,
    a: object,
    w: object,
    geometry: ConvTransposeGeometry,
    steps: _Steps,
    out: object,
    /,
) -> Any: ...
def is_output_head(name: str, /) -> bool: ...
def is_token_table(name: str, /) -> bool: ...
def head_type_for(type: str, /) -> str: ...
def pack(context: Context, w: object, type: str, block_size: int, /) -> PackedWeights: ...
def pack_blocks(context: Context, data: object, type: str, n: int, k: int, /) -> PackedWeights: ...
def pack_nbits(
    context: Context,
    codes: object,
    scales: object,
    zero_points: object,
    type: str,
    block_size: int,
    n: int,
    k: int,
    /,
) -> PackedWeights: ...
def unpack_columns(weights: PackedWeights, columns: object, out: object, /) -> Any: ...
def export_blocks(weights: PackedWeights, /) -> npt.NDArray[Any]: ...
def format_of(weights: PackedWeights, /) -> list[int]: ...
def panels_of(weights: PackedWeights, /) -> npt.NDArray[Any]: ...
def wrap_panels(data: object, format: Sequence[int], /) -> PackedWeights: ...
def columns_of(weights: PackedWeights, begin: int, end: int, /) -> PackedWeights: ...

class File:
    def __init__(self, path: bytes, verify: bool, /) -> None: ...
    def weights(self, name: str, /) -> PackedWeights: ...
    def attachment(self, name: str, /) -> npt.NDArray[Any]: ...
    def attachments(self) -> dict[bytes, npt.NDArray[Any]]: ...

def save(path: bytes, entries: Mapping[bytes, object], /) -> None: ...
def load(path: bytes, share: int, shares: int, verify: bool, /) -> dict[bytes, PackedWeights]: ...
def checksum(address: int, nbytes: int, /) -> int: ...

class TuningProblem: ...

def layer_problem(m: int, n: int, k: int, type: str, /) -> TuningProblem: ...
def start_recording(context: Context, /) -> None: ...
def stop_recording(context: Context, /) -> list[TuningProblem]: ...
def tune(
    context: Context,
    problems: list[TuningProblem],
    seconds: float,
    cold: bool,
    file: bytes,
    progress: Callable[[float], None],
    /,
) -> list[tuple[str, int, float, float, str]]: ...

# For kiln.torch. Each Any is a tensor.
def attach_torch(
    torch: object, context_for: Callable[[int], Context], mode_tests: list[object], /
) -> None: ...
def is_plain_call(*tensors: object) -> bool: ...
def torch_checksum(*tensors: object) -> int: ...
def torch_linear(x: Any, weights: PackedWeights, bias: Any, activation: str | None, /) -> Any: ...
def torch_experts(x: Any, stack: PackedWeights, count: int, ids: Any, /) -> Any: ...
def torch_look_up(ids: Any, table: PackedWeights, out: Any, /) -> None: ...
def torch_attention(
    q: Any, k: Any, v: Any, mask: Any, scale: float, causal: bool, soft_cap: float, sinks: Any, /
) -> Any: ...
def torch_activate(x: Any, name: str, out: Any, /) -> None: ...
def torch_rms_norm(x: Any, weight: Any, epsilon: float, offset: float, /) -> Any: ...
def torch_rotate(x: Any, cos: Any, sin: Any, out: Any, /) -> bool: ...
