"""Reads the user's own file of user, item, rating."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from matrix_factorisation.columns import Layout, find_layout
from matrix_factorisation.delimited import SAMPLE_LINES, SEPARATORS, Row, read_rows
from matrix_factorisation.errors import BadFileError, DemoError, shown
from matrix_factorisation.rating_values import check_decimal_mark, parse_rating
from matrix_factorisation.ratings import Ratings, collect_ratings

MIN_RATINGS = 10  # Every tenth is held out.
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
        separator, rows = read_rows(path, encoding or "utf-8")
        if not (sample := list(itertools.islice(rows, SAMPLE_LINES))):
            fix = "It needs a user, an item and a rating on each line"
            raise BadFileError("the file is empty", fix)
        layout = find_layout(sample, columns)
        rows = itertools.chain(sample, rows)
        ratings = collect_ratings(_records(rows, layout, separator, decimal))
        if len(ratings) < MIN_RATINGS:
            fix = f"Every tenth is held out, so give at least {MIN_RATINGS}"
            raise BadFileError(f"too few ratings ({len(ratings)})", fix)
    except BadFileError as error:
        raise DemoError(f"{path}: {error}") from None
    return ratings, f"separated by {SEPARATORS[separator]}; {layout.describe()}"


def _records(
    rows: Iterable[Row], layout: Layout, separator: str, decimal: str | None
) -> Iterator[tuple[str, str, float, str]]:
    user, item, rating, *title = layout.columns
    values: dict[str, float] = {}  # A file has few distinct ratings, so each is parsed once.
    first_lines: dict[str, int] = {}
    for line, cells in rows:
        # The header comes again in files that were joined.
        if line < layout.first_line or cells == layout.header:
            continue
        if len(cells) != layout.width:
            if cells[0].startswith("#"):
                continue
            cells = _fitted(cells, layout, line)
        ids = _id(cells, user, "user", line), _id(cells, item, "item", line)
        if (text := cells[rating]) not in values:
            values[text], first_lines[text] = parse_rating(text, line, decimal), line
        yield *ids, values[text], " ".join(cells[title[0]].split()) if title else ""
    if decimal is None:
        check_decimal_mark(first_lines, separator)


def _fitted(cells: list[str], layout: Layout, line: int) -> list[str]:
    """Only empty cells at the end may come or go: any other change shifts the columns."""
    if len(cells) > layout.width:
        if not any(cells[layout.width :]):
            return cells
        fix = "Put quotes round any cell that holds the separator, or delete the line"
    elif layout.header and not any(layout.header[len(cells) :]):
        return cells + [""] * (layout.width - len(cells))
    else:
        fix = "Complete the line, or delete it"
    expected = "the header has" if layout.header else "other lines have"
    count = "1 cell" if len(cells) == 1 else f"{len(cells)} cells"
    problem = f"{shown(' | '.join(cells))} has {count}, but {expected} {layout.width}"
    raise BadFileError(problem, fix, line)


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
