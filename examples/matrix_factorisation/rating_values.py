"""From a cell's text to a rating, whichever decimal mark the file uses."""

import re

from matrix_factorisation.errors import BadFileError, shown

# No rating scale goes this far, but timestamps and ids in the wrong column do.
MAX_RATING = 1e6
_NUMBER = re.compile(r"[-+\u2212]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[-+\u2212]?[1-9]\d{0,2}[.,]\d{3}")
_MARKS = {"point": ".", "comma": ","}


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


class RatingParser:
    """Parses one file's ratings. `finish` refuses those that the whole file left ambiguous."""

    def __init__(self, separator: str, decimal: str | None) -> None:
        self._separator = separator
        self._decimal = decimal
        self._parsed: dict[str, float] = {}
        self._proven_marks: set[str] = set()
        self._first_doubt: dict[str, tuple[str, int]] = {}

    def parse(self, text: str, line: int) -> float:
        if text not in self._parsed:
            self._parsed[text] = self._parse_new(text, line)
        return self._parsed[text]

    def finish(self) -> None:
        marks = self._proven_marks
        if not marks and self._separator != ";":
            marks = {"."}  # semicolons are the sign of a locale that writes 1.234 for 1234
        for mark, (text, line) in self._first_doubt.items():
            if marks != {mark}:
                readings = f"{text.replace(',', '.')} or {text.replace(mark, '')}"
                fix = "Name the decimal mark with --decimal point or --decimal comma"
                raise BadFileError(f"the rating {shown(text)} could be {readings}", fix, line)

    def _parse_new(self, text: str, line: int) -> float:
        if not text:
            raise BadFileError("the rating is empty", "Fill it in, or delete the line", line)
        if not is_number(text):
            fix = "Write it like 4 or 3.5, delete the line, or choose the column with --columns"
            raise BadFileError(f"the rating {shown(text)} is not a number", fix, line)
        plain = self._with_decimal_point(text, line)
        value = float(plain.replace("\u2212", "-"))
        if abs(value) >= MAX_RATING:
            fix = "Correct it or, if it is a timestamp or an id, choose the column with --columns"
            raise BadFileError(f"{shown(text)} is too large for a rating", fix, line)
        return value

    def _with_decimal_point(self, text: str, line: int) -> str:
        mark = next((mark for mark in _MARKS.values() if mark in text), None)
        if mark is None:
            return text
        maybe_thousands = _MAYBE_THOUSANDS.fullmatch(text)
        if self._decimal is None:
            if maybe_thousands:
                self._first_doubt.setdefault(mark, (text, line))
            else:
                self._proven_marks.add(mark)
        elif mark != _MARKS[self._decimal]:
            if maybe_thousands:
                return text.replace(mark, "")
            problem = f"the rating {shown(text)} has no decimal {self._decimal}"
            raise BadFileError(problem, "Correct it, or change --decimal", line)
        return text.replace(",", ".")
