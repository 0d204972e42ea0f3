"""From a file's bytes to rows of cells."""

import codecs
import contextlib
import csv
import gzip
import io
import itertools
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from matrix_factorisation.errors import BadFileError, shown

# On a tie the earlier one wins: commas and spaces also occur inside numbers and titles.
SEPARATORS = {
    "::": "'::'",
    "\t": "tabs",
    ";": "semicolons",
    ",": "commas",
    "|": "'|'",
    " ": "spaces",
}
SAMPLE_LINES = 200
_DOUBLE_COLON = "\x1f"  # stands in for "::", because csv takes one character
_GZIP = b"\x1f\x8b"
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1": "a Parquet file",
    b"BZh9": "a bzip2 archive",
    b"\xfd7zXZ": "an xz archive",
}


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_rows(path: Path, encoding: str | None) -> tuple[str, Iterator[Row]]:
    """The file's separator, and its rows that are not blank, with their cells stripped."""
    lines = _lines(_unpacked(path), encoding)
    sample = list(itertools.islice(lines, SAMPLE_LINES))
    separator = max(SEPARATORS, key=lambda candidate: _fitness(sample, candidate))
    return separator, _rows(itertools.chain(sample, lines), separator)


def _unpacked(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise BadFileError(f"cannot read it ({error.strerror})", "Check the path") from None
    if data.startswith(_GZIP):
        try:
            data = gzip.decompress(data)
        except (OSError, EOFError, zlib.error) as error:
            raise BadFileError(f"the gzip data are damaged ({error})", "Copy it again") from None
    for magic, kind in _NOT_TEXT.items():
        if data.startswith(magic):
            raise BadFileError(f"this is {kind}", "Unpack it, or save the ratings as CSV")
    return data


def _lines(data: bytes, encoding: str | None) -> Iterator[str]:
    if encoding is None:
        has_mark = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        encoding = "utf-16" if has_mark else "utf-8"
    # Bad bytes become surrogates, so that the error can name their line.
    text = io.TextIOWrapper(io.BytesIO(data), encoding, errors="surrogateescape")
    not_text = re.compile("[\0\udc80-\udcff]")
    fix = "Save it as UTF-8, or name its encoding, such as --encoding cp1252 or utf-16-le"
    try:
        for number, line in enumerate(text, start=1):
            if found := not_text.search(line):
                byte = ord(found.group()) & 0xFF
                raise BadFileError(f"the byte 0x{byte:02x} is not {encoding} text", fix, number)
            yield line.lstrip("\ufeff")  # files joined with cat have one mark each
    except UnicodeError as error:
        raise BadFileError(f"this is not {encoding} text ({error})", fix) from None


def _fitness(sample: list[str], separator: str) -> tuple[bool, float, float]:
    """Ranks a separator by the share of rows that it cuts to one width, of three cells or more."""
    widths: Counter[int] = Counter()
    with contextlib.suppress(BadFileError):  # raised again if this separator is chosen
        for row in _rows(sample, separator, strict=False):
            widths[len(row.cells)] += 1
    rows = max(widths.total(), 1)
    share = max((count for width, count in widths.items() if width >= 3), default=0) / rows
    # Spaces split any prose, so they win only where nothing else fits.
    return share > 0.5 and separator != " ", share, widths[2] / rows


def _rows(lines: Iterable[str], separator: str, strict: bool = True) -> Iterator[Row]:
    delimiter = _DOUBLE_COLON if separator == "::" else separator
    # csv takes a space after a closing quote for an error.
    padding = re.compile(f'" +(?={re.escape(delimiter)}|$)' if separator != " " else '" +$')
    current = ""

    def prepared() -> Iterator[str]:
        nonlocal current
        for line in lines:
            current = current or line
            if separator == "::":
                line = line.replace("::", _DOUBLE_COLON)
            elif separator == " ":
                line = line.strip() + "\n"
            yield padding.sub('"', line) if '" ' in line else line

    reader = csv.reader(prepared(), delimiter=delimiter, skipinitialspace=True, strict=strict)
    start = 1
    try:
        for cells in reader:
            stripped = [cell.strip() for cell in cells]
            if any(stripped):
                yield Row(start, stripped)
            start, current = reader.line_num + 1, ""
    except csv.Error:
        problem = f"the quotes in {shown(current.strip())} do not pair up"
        fix = 'Put the whole cell in quotes, and write a quote inside it as ""'
        raise BadFileError(problem, fix, start) from None
