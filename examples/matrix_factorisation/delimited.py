"""Reads a text file as rows of cells, with the separator that fits it best."""

import csv
import fileinput
import itertools
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from matrix_factorisation.errors import BadFileError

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
_DOUBLE_COLON = "\x1f"  # Stands in for "::", because csv takes only one character.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # "surrogateescape" turns a bad byte into a surrogate.


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_rows(path: Path, encoding: str) -> tuple[str, Iterator[Row]]:
    """The file's separator, and its rows that are not blank, with their cells stripped."""
    lines = _lines(path, encoding)
    sample = list(itertools.islice(lines, SAMPLE_LINES))
    separator = max(SEPARATORS, key=lambda candidate: _fitness(sample, candidate))
    return separator, _rows(itertools.chain(sample, lines), separator)


def _lines(path: Path, encoding: str) -> Iterator[str]:
    fix = (
        "Save a workbook as CSV in UTF-8, unpack an archive whose name does not end in .gz or "
        ".bz2, or name the encoding, such as --encoding cp1252 or utf-16"
    )
    try:
        with fileinput.hook_compressed(path, "r", encoding=encoding, errors="surrogateescape") as f:
            for number, line in enumerate(f, start=1):
                if bad := _NOT_TEXT.search(line):
                    problem = f"the byte 0x{ord(bad[0]) & 0xFF:02x} is not {encoding} text"
                    raise BadFileError(problem, fix, number)
                yield line.lstrip("\ufeff")  # Files joined with cat have a byte-order mark each.
    except UnicodeError as error:
        raise BadFileError(f"this is not {encoding} text ({error})", fix) from None
    except (OSError, EOFError, zlib.error) as error:
        problem = f"cannot read it ({error})"
        raise BadFileError(problem, "Check its name, or copy it again") from None


def _fitness(sample: list[str], separator: str) -> tuple[bool, float]:
    """Ranks a separator by the share of rows that it cuts to one width, of three cells or more."""
    widths = Counter(len(row.cells) for row in _rows(sample, separator, strict=False))
    alike = max((count for width, count in widths.items() if width >= 3), default=0)
    share = alike / max(widths.total(), 1)
    # Spaces split any prose, so they win only where nothing else fits.
    return share > 0.5 and separator != " ", share


def _rows(lines: Iterable[str], separator: str, strict: bool = True) -> Iterator[Row]:
    if separator == "::":
        lines, separator = (line.replace("::", _DOUBLE_COLON) for line in lines), _DOUBLE_COLON
    # csv would take spaces after a closing quote for an error, or at a line's end for a cell.
    after_quote = f'(?<=") +(?={re.escape(separator)}|$)'
    padding = re.compile(r"^[ \t]+|[ \t]+$" if separator == " " else after_quote)
    lines = (padding.sub("", line) for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    start = 1
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield Row(start, stripped)
            start = reader.line_num + 1
    except csv.Error as error:
        if strict:
            fix = 'Put the whole cell in quotes, and write a quote inside it as ""'
            raise BadFileError(f"the quotes do not pair up ({error})", fix, start) from None
