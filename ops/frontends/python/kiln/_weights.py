"""Making, saving and loading packed weights."""

from collections.abc import Mapping

import numpy as np

from . import _arguments, _kiln
from ._arguments import Array, Path, complaint, extent, flag, integer, weight_type
from ._contexts import context
from ._kiln import PackedWeights

_NBITS_WIDTHS = tuple(
    sorted(int(name[5:]) for name in _kiln.weight_types if name.startswith("nbits"))
)


def pack(
    w: Array, type: str | None = None, *, block_size: int | None = None, threads: int | None = None
) -> PackedWeights:
    """Packs a copy of the KxN array `w`, rounding or quantising it if the type asks.

    `type` is "f32", "f16", "bf16", one of ggml's block types such as "q4_0" or "q4_k", or one of
    MatMulNBits such as "nbits4", and by default that of `w`. An unknown name is answered with the
    whole list. `block_size` is for the nbits types, and 32 by default. "int8" keeps 8-bit integers
    as they are, and takes no floats.
    """
    type = "auto" if type is None else weight_type("type", type)
    if block_size is not None and not type.startswith("nbits"):
        raise ValueError(complaint("block_size", block_size, "None but for the nbits types"))
    return _kiln.pack(
        context(threads), w, type, 32 if block_size is None else _block_size(block_size)
    )


def pack_blocks(
    data: Array | bytes, type: str, *, n: int, k: int, threads: int | None = None
) -> PackedWeights:
    """Packs, without loss, a GGUF tensor's bytes: N rows of blocks of a type such as "q4_k"."""
    return _kiln.pack_blocks(
        context(threads), data, weight_type("type", type), extent("n", n), extent("k", k)
    )


def pack_nbits(
    codes: Array | bytes,
    scales: Array,
    zero_points: Array | bytes | None = None,
    *,
    n: int,
    k: int,
    bits: int = 4,
    block_size: int = 32,
    threads: int | None = None,
) -> PackedWeights:
    """Packs, without loss, the inputs B, scales and zero_points of ONNX Runtime's MatMulNBits."""
    return _kiln.pack_nbits(
        context(threads),
        codes,
        scales,
        zero_points,
        f"nbits{_arguments.one_of('bits', bits, _NBITS_WIDTHS)}",
        _block_size(block_size),
        extent("n", n),
        extent("k", k),
    )


def unpack_columns(weights: PackedWeights, columns: Array, *, out: Array | None = None) -> Array:
    """Returns weights.unpack().T[columns], and unpacks no others.

    It looks tokens up in an output head, so that a tied embedding table is held only once.
    """
    weights = _arguments.packed_weights("weights", weights)
    chosen = _arguments.indices("columns", columns)
    if chosen.ndim != 1:
        raise ValueError(complaint("columns", columns, "a vector"))
    return _kiln.unpack_columns(weights, chosen, out)


def export_blocks(weights: PackedWeights) -> Array:
    """Returns the bytes that pack_blocks takes, as a uint8 array with N rows of ggml's blocks."""
    return _kiln.export_blocks(_arguments.packed_weights("weights", weights))


def _block_size(value: int) -> int:
    return _arguments.one_of("block_size", value, (16, 32, 64, 128, 256, 512))


def save(
    path: Path,
    weights: Mapping[str, PackedWeights],
    *,
    attachments: Mapping[str, Array | bytes] | None = None,
) -> None:
    """Writes a file of packed weights. It appears whole, or any earlier one stays as it was.

    That one's owner and permissions are kept, and if it is read-only PermissionError is raised.
    `attachments` are bytes, or arrays, of which only the bytes are kept, in C order. Their names
    differ from those of the weights.
    """
    if not isinstance(weights, Mapping):
        raise TypeError("weights must map names to the results of kiln.pack, as a dict does.")
    if not isinstance(attachments, Mapping | None):
        raise TypeError("attachments must map names to bytes or arrays, as a dict does.")
    entries: dict[bytes, object] = {}
    for name, packed in weights.items():
        if not isinstance(name, str) or not isinstance(packed, PackedWeights):
            raise TypeError(f"In weights, {name!r} must map a str to the result of kiln.pack.")
        entries[_encoded_name("weights", name)] = packed
    for name, data in (attachments or {}).items():
        if not isinstance(name, str) or isinstance(data, PackedWeights):
            raise TypeError(f"In attachments, {name!r} must map a str to bytes or an array.")
        if (encoded := _encoded_name("attachments", name)) in entries:
            raise ValueError(f"In attachments, {name!r} must not be a name in weights too.")
        # The native module takes only the types that it computes with.
        is_plain = isinstance(data, np.ndarray) and not data.dtype.hasobject
        entries[encoded] = np.frombuffer(data.tobytes(), np.uint8) if is_plain else data
    _kiln.save(_arguments.path("path", path), entries)


def _encoded_name(where: str, name: str) -> bytes:
    try:
        return name.encode(errors="surrogateescape")
    except UnicodeError:
        raise ValueError(complaint(f"A name in {where}", name, "valid Unicode")) from None


def load(
    path: Path, *, share: int = 0, shares: int = 1, verify: bool = True
) -> dict[str, PackedWeights]:
    """Maps a file of packed weights, read-only, for as long as any of them lives.

    With `shares`, each matrix is cut into that many nearly equal ranges of columns, and only range
    `share` is mapped. `verify` reads all the weights once, to check their checksums; without it,
    damaged weights give wrong results. A truncated, damaged or newer file raises ValueError, and
    one that can't be opened OSError.
    """
    shares = integer("shares", shares, 1, 2**31 - 1)
    share = integer("share", share, 0, shares - 1)
    entries = _kiln.load(_arguments.path("path", path), share, shares, flag("verify", verify))
    return {name.decode(errors="surrogateescape"): packed for name, packed in entries.items()}


def load_attachments(path: Path, *, verify: bool = True) -> dict[str, Array]:
    """Maps the attachments of such a file, as uint8 vectors. Writes to them don't reach the file.

    `verify` and the errors are as for `load`.
    """
    file = _kiln.File(_arguments.path("path", path), flag("verify", verify))
    return {
        name.decode(errors="surrogateescape"): data for name, data in file.attachments().items()
    }
