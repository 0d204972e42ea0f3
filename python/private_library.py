"""Copies a shared library for the wheel, so that it shares no symbol with the rest of a process.

GCC marks the static data of templates as unique in the process, whatever library defines it.
pycapnp carries another release of Cap'n Proto with the same names, and the two would call into each
other and crash. In the copy those symbols are ordinary weak ones.
"""

import io
import sys
from pathlib import Path

from elftools.elf.elffile import ELFFile

_WEAK, _UNIQUE = 2, 10


def copy_privately(source: Path, target: Path) -> None:
    data = bytearray(source.read_bytes())
    library = ELFFile(io.BytesIO(data))
    symbols = library.get_section_by_name(".dynsym")
    if symbols is None:
        sys.exit(f"{source} is not a shared library")
    # The upper half of a symbol's st_info byte is its binding.
    first = symbols["sh_offset"] + (4 if library.elfclass == 64 else 12)
    for info in range(first, first + symbols["sh_size"], symbols["sh_entsize"]):
        if data[info] >> 4 == _UNIQUE:
            data[info] = _WEAK << 4 | data[info] & 15
    target.write_bytes(data)


if __name__ == "__main__":
    copy_privately(*map(Path, sys.argv[1:]))
