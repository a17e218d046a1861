"""Lays out a disk from which boot.S starts Linux by the PVH boot protocol."""

import struct
import subprocess
from collections.abc import Iterator

MEMORY_MIB = 512

_SECTOR = 512
_PAGE = 4096
_CYLINDER = 16 * 63 * _SECTOR  # Bochs derives the disk's geometry from its size.
_BOOT_TABLE_OFFSET = 0x180
_KERNEL_ADDRESS = 16 << 20
_START_INFO_ADDRESS = 128 << 20  # The initial file system follows, one page later.


def decompress_kernel(bz_image: bytes) -> bytes:
    """Returns the ELF file inside a vmlinuz."""
    setup_bytes = (bz_image[0x1F1] + 1) * _SECTOR
    offset, length = struct.unpack_from("<II", bz_image, 0x248)
    payload = bz_image[setup_bytes + offset :][: length - 4]  # The last word is the full size.
    tool = {b"\x02\x21": "lz4", b"\x28\xb5": "zstd", b"\xfd7": "xz"}[payload[:2]]
    return subprocess.check_output([tool, "-dc"], input=payload)


def _segments(elf: bytes, wanted_type: int) -> Iterator[tuple[int, bytes]]:
    """Yields the physical address and the contents of each segment of one type."""
    (table,) = struct.unpack_from("<Q", elf, 32)
    entry_bytes, entries = struct.unpack_from("<HH", elf, 54)
    for header in range(table, table + entries * entry_bytes, entry_bytes):
        kind, offset, address, size = struct.unpack_from("<I4xQ8xQQ", elf, header)
        if kind == wanted_type:
            yield address, elf[offset : offset + size]


def _memory_image(elf: bytes) -> bytes:
    pt_load = 1
    image = bytearray()
    for address, contents in sorted(_segments(elf, pt_load)):
        image += bytes(address - _KERNEL_ADDRESS - len(image)) + contents
    return bytes(image.rstrip(b"\0"))  # Memory starts as zeros, and reading a disk is slow.


def _pvh_entry(elf: bytes) -> int:
    pt_note, xen_phys32_entry = 4, 18
    for _, notes in _segments(elf, pt_note):
        while notes:
            name_bytes, value_bytes, kind = struct.unpack_from("<III", notes)
            value = 12 + name_bytes + -name_bytes % 4
            if kind == xen_phys32_entry and notes[12:16] == b"Xen\0":
                return int.from_bytes(notes[value : value + 4], "little")
            notes = notes[value + value_bytes + -value_bytes % 4 :]
    raise ValueError("the guest kernel has no PVH entry point")


def _start_info(initrd_bytes: int, command_line: str) -> bytes:
    """Returns a page that holds an hvm_start_info and all that it points to."""
    modules, memory_map, text = (_START_INFO_ADDRESS + offset for offset in (64, 128, 256))
    magic, version, ram = 0x336EC578, 1, 1
    regions = [(0, 0x9F000), (1 << 20, (MEMORY_MIB - 2) << 20)]  # The BIOS keeps the rest.
    header = struct.pack("<II4xIQQ8xQI", magic, version, 1, modules, text, memory_map, len(regions))
    module = struct.pack("<QQ", _START_INFO_ADDRESS + _PAGE, initrd_bytes)
    entries = b"".join(struct.pack("<QQI4x", start, size, ram) for start, size in regions)
    return _pad(
        _pad(header, 64) + _pad(module, 64) + _pad(entries, 128) + command_line.encode(), _PAGE
    )


def _pad(data: bytes, unit: int) -> bytes:
    return data + bytes(-len(data) % unit)


def disk_image(boot_sector: bytes, kernel_elf: bytes, initrd: bytes, command_line: str) -> bytes:
    kernel = _pad(_memory_image(kernel_elf), _SECTOR)
    rest = _pad(_start_info(len(initrd), command_line) + initrd, _SECTOR)
    boot = bytearray(boot_sector)
    extents = (_KERNEL_ADDRESS, len(kernel) // _SECTOR, _START_INFO_ADDRESS, len(rest) // _SECTOR)
    struct.pack_into(
        "<6I", boot, _BOOT_TABLE_OFFSET, *extents, _pvh_entry(kernel_elf), _START_INFO_ADDRESS
    )
    return _pad(bytes(boot) + kernel + rest, _CYLINDER)
