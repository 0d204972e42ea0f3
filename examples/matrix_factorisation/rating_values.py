"""Turns a cell's text into a rating, whichever decimal mark the file uses."""

import re

from matrix_factorisation.errors import BadFileError, shown

# No rating scale goes this far, but timestamps and ids in the wrong column do.
MAX_RATING = 1e6
NUMBER = re.compile(r"[-+\u2212]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[-+\u2212]?[1-9]\d{0,2}[.,]\d{3}")


def parse_rating(text: str, line: int, decimal: str | None) -> float:
    """`decimal` is the value of --decimal. Without it, either mark is a decimal mark."""
    if not text:
        raise BadFileError("the rating is empty", "Fill it in, or delete the line", line)
    if not NUMBER.fullmatch(text):
        fix = "Write it like 4 or 3.5, delete the line, or choose the column with --columns"
        raise BadFileError(f"the rating {shown(text)} is not a number", fix, line)
    plain = text if decimal is None else text.replace("," if decimal == "point" else ".", "")
    if plain != text and not _MAYBE_THOUSANDS.fullmatch(text):
        problem = f"the rating {shown(text)} has no decimal {decimal}"
        raise BadFileError(problem, "Correct it, or change --decimal", line)
    if abs(value := float(plain.replace(",", ".").replace("\u2212", "-"))) >= MAX_RATING:
        fix = "Correct it or, if it is a timestamp or an id, choose the column with --columns"
        raise BadFileError(f"{shown(text)} is too large for a rating", fix, line)
    return value


def check_decimal_mark(first_lines: dict[str, int], separator: str) -> None:
    """Refuses a rating such as 1.250, unless the other ratings show that its mark is decimal."""
    doubtful = {text: n for text, n in first_lines.items() if _MAYBE_THOUSANDS.fullmatch(text)}
    marks = {mark for text in first_lines.keys() - doubtful for mark in ".," if mark in text}
    if not marks and separator != ";":
        marks = {"."}  # Semicolons are the sign of a locale that writes 1.234 for 1234.
    for text, line in doubtful.items():
        if marks != {text[-4]}:
            readings = f"{text.replace(',', '.')} or {text.replace(text[-4], '')}"
            fix = "Name the decimal mark with --decimal point or --decimal comma"
            raise BadFileError(f"the rating {shown(text)} could be {readings}", fix, line)
