"""Reads a library's sections from its file, so that no foreign code runs."""

import os
import struct
from pathlib import Path
from typing import BinaryIO

from ..support.errors import Error

INFO_SECTION, PLAN_SECTION = ".tvmprec", ".tvmprec.plan"

_ELF_HEADER = struct.Struct("<6s34xQ12xHH")  # magic; the section table's offset, length and names
_SECTION = struct.Struct("<I20xQQ24x")  # name, offset, size
_ELF64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"


def is_elf(path: str | os.PathLike[str]) -> bool:
    if not isinstance(path, str | os.PathLike):
        raise Error(f"Give the path of a file, not {type(path).__name__}.")
    try:
        with Path(path).open("rb") as file:
            return file.read(4) == _ELF64_LITTLE_ENDIAN[:4]
    except OSError as error:
        raise Error(f"Cannot read {os.fspath(path)!r}: {error.strerror}. Check the path.") from None


def read_section(file: BinaryIO, section: str) -> bytes:
    def read(offset: int, size: int) -> bytes:
        if offset + size > os.fstat(file.fileno()).st_size:
            raise ValueError("truncated")
        file.seek(offset)
        return file.read(size)

    magic, table, count, names_index = _ELF_HEADER.unpack(read(0, _ELF_HEADER.size))
    if magic != _ELF64_LITTLE_ENDIAN:
        raise ValueError("another kind of ELF file")
    sections = list(_SECTION.iter_unpack(read(table, count * _SECTION.size)))
    names = read(*sections[names_index][1:])
    places = {names[name : names.index(0, name)]: place for name, *place in sections}
    return read(*places[section.encode()])
