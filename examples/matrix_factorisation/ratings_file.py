"""Reads the user's own file of user, item, rating."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from matrix_factorisation.columns import Layout, find_layout
from matrix_factorisation.delimited import SAMPLE_LINES, SEPARATORS, Row, read_rows
from matrix_factorisation.errors import BadFileError, DemoError, shown
from matrix_factorisation.rating_values import RatingParser
from matrix_factorisation.ratings import Ratings, collect_ratings

MIN_RATINGS = 10  # every tenth is held out
_NO_ID = {"", "NA", "N/A", "#N/A", "NULL", "null", "NaN", "\\N"}
_ROUNDED_ID = re.compile(r"\d[.,]\d+E\+\d\d")


def read_ratings(
    path: Path,
    columns: list[str] | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> tuple[Ratings, str]:
    """The ratings, and a sentence on how the file was understood. Raises `DemoError`."""
    try:
        separator, rows = read_rows(path, encoding)
        sample = list(itertools.islice(rows, SAMPLE_LINES))
        layout = find_layout(sample, columns)
        parser = RatingParser(separator, decimal)
        ratings = collect_ratings(_records(itertools.chain(sample, rows), layout, parser))
        parser.finish()
        if len(ratings) < MIN_RATINGS:
            fix = f"Every tenth is held out, so give at least {MIN_RATINGS}"
            raise BadFileError(f"too few ratings ({len(ratings)})", fix)
    except BadFileError as error:
        raise DemoError(f"{path}: {error}") from None
    return ratings, f"separated by {SEPARATORS[separator]}; {layout.describe()}"


def _records(
    rows: Iterable[Row], layout: Layout, parser: RatingParser
) -> Iterator[tuple[str, str, float, str]]:
    header = layout.header.cells if layout.header else None
    for line, cells in rows:
        # The header comes again in files that were joined.
        if line < layout.first_line or cells == header:
            continue
        if len(cells) != layout.width:
            if cells[0].startswith("#"):
                continue
            cells = _fitted(cells, layout, line)
        yield (
            _id(cells, layout.user, "user", line),
            _id(cells, layout.item, "item", line),
            parser.parse(cells[layout.rating], line),
            "" if layout.title is None else " ".join(cells[layout.title].split()),
        )


def _fitted(cells: list[str], layout: Layout, line: int) -> list[str]:
    """Only empty cells at the end may come or go: any other change shifts the columns."""
    if len(cells) > layout.width and not any(cells[layout.width :]):
        return cells
    if len(cells) < layout.width and layout.header and not any(layout.header.cells[len(cells) :]):
        return cells + [""] * (layout.width - len(cells))
    expected = "the header has" if layout.header else "other lines have"
    count = "1 cell" if len(cells) == 1 else f"{len(cells)} cells"
    problem = f"{shown(' | '.join(cells))} has {count}, but {expected} {layout.width}"
    if len(cells) > layout.width:
        fix = "Put quotes round any cell that holds the separator, or delete the line"
        raise BadFileError(problem, fix, line)
    raise BadFileError(problem, "Complete the line, or delete it", line)


def _id(cells: list[str], column: int, role: str, line: int) -> str:
    text = cells[column]
    if text in _NO_ID:
        problem = f"the {role} is missing in {shown(' | '.join(cells))}"
        raise BadFileError(problem, "Fill it in, or delete the line", line)
    if "\n" in text:
        problem = f"the {role} {shown(text)} runs over several lines"
        raise BadFileError(problem, "Close its quote, or remove it", line)
    if "E+" in text and _ROUNDED_ID.fullmatch(text):
        problem = f"the {role} {shown(text)} is an id that a spreadsheet has rounded"
        raise BadFileError(problem, "Export the file again with that column as text", line)
    # pandas writes 12 as 12.0 once a column has held a gap.
    return text[:-2] if text.endswith(".0") and text[:-2].isdecimal() else text
