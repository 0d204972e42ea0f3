"""Streams Criteo's click logs: on each line a label, 13 numbers and 26 categories, between tabs."""

import fileinput
import itertools
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

NUMBERS, CATEGORIES = 13, 26
MISSING = -1  # The id of an empty category.

# The name, the pattern and the meaning of each field. pandas writes 5 as 5.0 beside empty fields.
_FIELDS = [
    ("the label", r"[01](?:\.0)?", "0 or 1"),
    *((f"I{n + 1}", r"(?:-?[0-9]{1,30}(?:\.0)?)?", "an integer") for n in range(NUMBERS)),
    *((f"C{n + 1}", r"[0-9a-fA-F]{0,15}", "up to 15 hex digits") for n in range(CATEGORIES)),
]
_WRAPPING = ' "'
_LINE = re.compile("\t".join(pattern for _, pattern, _ in _FIELDS))


class BadFileError(Exception):
    """Names the file and, if one is at fault, the line."""


class Line(NamedTuple):
    path: Path
    number: int
    text: str


class Batch(NamedTuple):
    labels: NDArray[np.float32]
    numbers: NDArray[np.float32]  # log(1 + x), with empty and negative ones as 0.
    ids: NDArray[np.int64]


def batches(paths: Sequence[Path], size: int) -> Iterator[list[Line]]:
    """Yields unparsed lines, so that a trainer parses only its own, and a resumed one can skip."""
    lines = itertools.chain.from_iterable(map(_lines, paths))
    while batch := list(itertools.islice(lines, size)):
        yield batch


def parse(lines: Sequence[Line]) -> Batch:
    numbers: list[float] = []
    ids: list[int] = []
    for line in lines:
        fields = line.text.split("\t")
        if not _LINE.fullmatch(line.text):
            fields = [field.strip(_WRAPPING) for field in fields]
            if problem := _problem(fields):
                raise BadFileError(f"{line.path}, line {line.number}: {problem}")
        numbers += [float(field) if field else 0.0 for field in fields[: 1 + NUMBERS]]
        ids += [int(field, 16) if field else MISSING for field in fields[1 + NUMBERS :]]
    matrix = np.array(numbers, np.float32).reshape(-1, 1 + NUMBERS)
    return Batch(
        matrix[:, 0].copy(),
        np.log1p(matrix[:, 1:].clip(min=0)),
        np.array(ids, np.int64).reshape(-1, CATEGORIES),
    )


def _lines(path: Path) -> Iterator[Line]:
    """Leaves out blank lines, and a header that starts with "label"."""
    number = count = 0
    try:
        with fileinput.hook_compressed(path, "r", encoding="utf-8-sig", errors="replace") as text:
            for number, line in enumerate(text, 1):
                header = not count and line.partition("\t")[0].strip(_WRAPPING).lower() == "label"
                if header or line.isspace():
                    continue
                count += 1
                yield Line(path, number, line.rstrip("\n"))  # Tabs at the end are empty fields.
    except (OSError, EOFError, zlib.error) as error:
        where = f"{path}, after line {number}" if number else path
        raise BadFileError(f"{where}: {getattr(error, 'strerror', None) or error}") from None
    if count == 0:
        raise BadFileError(f"{path}: it has no examples")


def _problem(fields: list[str]) -> str | None:
    if any("\0" in field or "\ufffd" in field for field in fields):
        return "this is not UTF-8 text. If it is gzipped, its name must end in .gz"
    if len(fields) != len(_FIELDS):
        return (
            f"expected {len(_FIELDS)} fields between tabs (a label, {NUMBERS} integers and "
            f"{CATEGORIES} categories), but found {len(fields)}"
        )
    for field, (name, pattern, meaning) in zip(fields, _FIELDS, strict=True):
        if not re.fullmatch(pattern, field):
            return f"{name} must be {meaning}, not {field[:40]!r}"
    return None
