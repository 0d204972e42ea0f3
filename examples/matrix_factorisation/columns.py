"""Finds where a file's table starts, and which of its columns hold what."""

import re
from collections import Counter
from dataclasses import dataclass

from matrix_factorisation.delimited import Row
from matrix_factorisation.errors import BadFileError, shown
from matrix_factorisation.rating_values import is_number

ROLES = ("user", "item", "rating")
_THINGS = "item|movie|film|product|book|song|track|artist|anime|game|business|recipe|joke"
# For each role, the names that mean it, the surest first.
_NAMES = {
    "user": ["(user|customer|reviewer|member|u)id", "users?|customer|reviewer|member", "username"],
    "item": [f"({_THINGS}|i)id|asin|isbn", f"({_THINGS})s?"],
    "rating": [f"(user|{_THINGS})?ratings?|(review)?score|stars|starrating|overall"],
    "title": [f"({_THINGS})?title|({_THINGS})name"],
}
_NEVER_A_RATING = re.compile(".*(time|timestamp|date|year|id)")
_NAME_THEM = "Say which columns to use, by name or number: --columns USER,ITEM,RATING"


@dataclass(frozen=True)
class Layout:
    """Columns count from 0."""

    header: Row | None
    first_line: int
    width: int
    user: int
    item: int
    rating: int
    title: int | None = None

    def describe(self) -> str:
        def name(column: int) -> str:
            named = self.header is not None and self.header.cells[column]
            return shown(named) if named else f"column {column + 1}"

        return f"user = {name(self.user)}, item = {name(self.item)}, rating = {name(self.rating)}"


def find_layout(sample: list[Row], chosen: list[str] | None) -> Layout:
    """`sample` is the file's first rows, and `chosen` the value of --columns."""
    rows = _from_table_start(sample, chosen)
    first = rows[0]
    header = first if _is_header(first, rows[1:], chosen) else None
    width = len(first.cells) if header else _usual_width(rows)
    if chosen:
        columns = _chosen_columns(chosen, header, first.line, width)
    elif header:
        columns = _named_columns(header)
    else:
        _check_positional(rows, width)
        columns = [0, 1, 2]
    return Layout(header, first.line, width, *columns)


def plain_name(name: str) -> str:
    # After a colon comes a type, as in RecBole's "user_id:token".
    return re.sub(r"[\W_]", "", name.split(":")[0]).casefold()


def _usual_width(rows: list[Row]) -> int:
    return Counter(len(row.cells) for row in rows).most_common(1)[0][0]


def _filled(row: Row) -> int:
    return sum(map(bool, row.cells))


def _from_table_start(sample: list[Row], chosen: list[str] | None) -> list[Row]:
    """Drops the title and comment lines above the table."""
    if not sample:
        raise BadFileError(
            "the file is empty", "It needs a user, an item and a rating on each line"
        )
    for index, row in enumerate(sample):
        if len(row.cells) >= 3 and _names_columns(row, chosen):
            return sample[index:]
        if _filled(row) >= 3 and not row.cells[0].startswith("#") and _has_number(row):
            break  # a rating, so there is no known header
    is_table = [_filled(row) >= 2 and not row.cells[0].startswith("#") for row in sample]
    start = is_table.index(True) if any(is_table) else 0
    # A lone number is more likely a rating that lost its other cells than a title.
    start = next((index for index in range(start) if _has_number(sample[index])), start)
    if _usual_width(sample[start:]) < 3:
        row = sample[start]
        problem = f"{shown(' '.join(row.cells))} has fewer than three columns"
        fix = "Give a user, an item and a rating, separated by commas, tabs, semicolons or '::'"
        raise BadFileError(problem, fix, row.line)
    return sample[start:]


def _has_number(row: Row) -> bool:
    return not row.cells[0].startswith("#") and any(map(is_number, row.cells))


def _matches(row: Row, role: str) -> list[int]:
    for pattern in _NAMES[role]:
        found = [i for i, cell in enumerate(row.cells) if re.fullmatch(pattern, plain_name(cell))]
        if found:
            return found
    return []


def _names_columns(row: Row, chosen: list[str] | None) -> bool:
    names = {plain_name(name) for name in chosen or () if not name.isdecimal()}
    if names & {plain_name(cell) for cell in row.cells}:
        return True
    return sum(bool(_matches(row, role)) for role in ROLES) >= 2


def _is_header(first: Row, rest: list[Row], chosen: list[str] | None) -> bool:
    if _names_columns(first, chosen):
        return True
    if _has_number(first) or _filled(first) < 3:
        return False
    # Unknown words are a header, unless they come again below: then it is a line with a bad rating.
    below = [row.cells for row in rest if row.cells != first.cells]
    return not any(
        a and a == b for cells in below for a, b in zip(first.cells, cells, strict=False)
    )


def _chosen_columns(chosen: list[str], header: Row | None, line: int, width: int) -> list[int]:
    names = [plain_name(cell) for cell in header.cells] if header else []
    columns = []
    for choice in chosen:
        if choice.isdecimal() and 1 <= int(choice) <= width:
            columns.append(int(choice) - 1)
        elif names.count(plain_name(choice)) == 1:
            columns.append(names.index(plain_name(choice)))
        else:
            among = f" or a name from {shown(','.join(header.cells))}" if header else ""
            fix = f"Give --columns a number from 1 to {width}{among}"
            raise BadFileError(f"{shown(choice)} does not name one column", fix, line)
    if len(set(columns[:3])) < 3:
        problem = f"--columns {','.join(chosen)} names a column twice"
        raise BadFileError(problem, "Name three different ones")
    return columns


def _named_columns(header: Row) -> list[int]:
    known: dict[str, int] = {}
    for role in ROLES:
        found = _matches(header, role)
        if len(found) > 1:
            names = " and ".join(shown(header.cells[column]) for column in found)
            raise BadFileError(f"{names} could each be the {role}", _NAME_THEM, header.line)
        if found:
            known[role] = found[0]
    titles = _matches(header, "title")[:1]
    if titles:
        known.setdefault("item", titles[0])
    if len(known) < 3:
        known = _guess_the_rest(header, known)
    return [known[role] for role in ROLES] + titles


def _guess_the_rest(header: Row, known: dict[str, int]) -> dict[str, int]:
    """With three columns only, those of unknown name are the missing roles, in the usual order."""
    missing = [role for role in ROLES if role not in known]
    spare = [i for i, cell in enumerate(header.cells) if cell and i not in known.values()]
    if len(spare) == len(missing):
        guess = {**known, **dict(zip(missing, spare, strict=True))}
        in_order = guess["user"] < guess["item"] < guess["rating"]
        doubtful = _NEVER_A_RATING.fullmatch(plain_name(header.cells[guess["rating"]]))
        if (in_order or len(missing) == 1) and not doubtful:
            return guess
    problem = f"the header {shown(','.join(header.cells))} names no {' or '.join(missing)} column"
    raise BadFileError(problem, _NAME_THEM, header.line)


def _check_positional(rows: list[Row], width: int) -> None:
    """Refuses the headerless files whose first three columns may well be something else."""
    first = rows[0]
    text = shown(",".join(first.cells))
    if first.cells == [str(column) for column in range(width)]:
        fix = "Put a header such as user,item,rating above it, or in its place"
        raise BadFileError(f"{text} could be a rating or numbered columns", fix, first.line)
    full = [row.cells for row in rows if len(row.cells) == width]
    if width == 3 or len(full) < 10:
        return
    if any(all(cells[0] == str(n) for n, cells in enumerate(full, start)) for start in (0, 1)):
        fix = "If it does, pass --columns 2,3,4; if it is the user, --columns 1,2,3"
        raise BadFileError(f"the first column of {text} seems to number the lines", fix, first.line)
    if {cells[3] for cells in full} == {"0", "5"} and all(cells[2].isdecimal() for cells in full):
        problem = f"columns 3 and 4 of {text} seem to be one rating with a decimal comma"
        fix = "Save the file with semicolons or decimal points; if they are not, --columns 1,2,3"
        raise BadFileError(problem, fix, first.line)
