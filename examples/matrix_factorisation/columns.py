"""Finds where a file's table starts, and which of its columns hold what."""

import re
import statistics
from typing import NamedTuple

from matrix_factorisation.delimited import Row
from matrix_factorisation.errors import BadFileError, shown
from matrix_factorisation.rating_values import NUMBER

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


class Layout(NamedTuple):
    """`columns` are those of the user, the item, the rating and perhaps the title, from 0."""

    header: list[str]  # Empty if the file has none.
    first_line: int
    width: int
    columns: list[int]

    def describe(self) -> str:
        names = {i: shown(name) for i, name in enumerate(self.header) if name}
        pairs = zip(ROLES, self.columns, strict=False)
        return ", ".join(f"{role} = {names.get(i, f'column {i + 1}')}" for role, i in pairs)


def find_layout(sample: list[Row], chosen: list[str] | None) -> Layout:
    """`sample` is the file's first rows, and `chosen` the value of --columns."""
    rows = sample[_table_start(sample, chosen) :]
    line, cells = rows[0]
    header = cells if _names_columns(cells, chosen) or _is_unknown_header(rows) else []
    width = len(header) or statistics.mode(len(row.cells) for row in rows)
    if width < 3:
        fix = "Give a user, an item and a rating, separated by commas, tabs, semicolons or '::'"
        raise BadFileError(f"{shown(' '.join(cells))} has fewer than three columns", fix, line)
    if chosen:
        return Layout(header, line, width, _chosen_columns(chosen, header, line, width))
    if header:
        return Layout(header, line, width, _named_columns(header, line))
    _check_positional(rows, width)
    return Layout(header, line, width, [0, 1, 2])


def _plain_name(name: str) -> str:
    # After a colon comes a type, as in RecBole's "user_id:token".
    return re.sub(r"[\W_]", "", name.split(":")[0]).casefold()


def _table_start(sample: list[Row], chosen: list[str] | None) -> int:
    """The index of the header or the first rating, below any title and comment lines."""
    possible = []
    for index, (_, cells) in enumerate(sample):
        if len(cells) >= 3 and _names_columns(cells, chosen):
            return index
        filled, numeric = sum(map(bool, cells)), any(map(NUMBER.fullmatch, cells))
        # A lone number is more likely a rating that lost its other cells than a title.
        if (filled >= 2 or numeric) and not cells[0].startswith("#"):
            possible.append(index)
            if filled >= 3 and numeric:
                break  # This is a rating, so no header can follow.
    return possible[0] if possible else 0


def _matches(cells: list[str], role: str) -> list[int]:
    for pattern in _NAMES[role]:
        if found := [i for i, cell in enumerate(cells) if re.fullmatch(pattern, _plain_name(cell))]:
            return found
    return []


def _names_columns(cells: list[str], chosen: list[str] | None) -> bool:
    names = {_plain_name(name) for name in chosen or () if not name.isdecimal()}
    known = sum(bool(_matches(cells, role)) for role in ROLES)
    return known >= 2 or not names.isdisjoint(map(_plain_name, cells))


def _is_unknown_header(rows: list[Row]) -> bool:
    """Words are a header, unless one comes again below: then they are ids and a bad rating."""
    first = rows[0].cells
    if any(map(NUMBER.fullmatch, first)) or sum(map(bool, first)) < 3:
        return False
    below = (cells for _, cells in rows if cells != first)
    return not any(a and a == b for cells in below for a, b in zip(first, cells, strict=False))


def _chosen_columns(chosen: list[str], header: list[str], line: int, width: int) -> list[int]:
    names, columns = list(map(_plain_name, header)), []
    for choice in chosen:
        if choice.isdecimal() and 1 <= int(choice) <= width:
            columns.append(int(choice) - 1)
        elif names.count(_plain_name(choice)) == 1:
            columns.append(names.index(_plain_name(choice)))
        else:
            among = f" or a name from {shown(','.join(header))}" if header else ""
            fix = f"Give --columns a number from 1 to {width}{among}"
            raise BadFileError(f"{shown(choice)} does not name one column", fix, line)
    if len(set(columns[:3])) < 3:
        problem = f"--columns {','.join(chosen)} names a column twice"
        raise BadFileError(problem, "Name three different ones")
    return columns


def _named_columns(header: list[str], line: int) -> list[int]:
    titles, columns = _matches(header, "title")[:1], {}
    for role in ROLES:
        found = _matches(header, role) or (titles if role == "item" else [])
        if len(found) > 1:
            names = " and ".join(shown(header[column]) for column in found)
            raise BadFileError(f"{names} could each be the {role}", _NAME_THEM, line)
        if found:
            columns[role] = found[0]
    if missing := [role for role in ROLES if role not in columns]:
        # In a header of three names, the unknown ones are the missing roles, in the usual order.
        spare = [i for i, cell in enumerate(header) if cell and i not in columns.values()]
        columns.update(zip(missing, spare, strict=False))
        if (
            len(spare) != len(missing)
            or not (len(missing) == 1 or columns["user"] < columns["item"] < columns["rating"])
            or _NEVER_A_RATING.fullmatch(_plain_name(header[columns["rating"]]))
        ):
            problem = f"the header {shown(','.join(header))} names no {' or '.join(missing)} column"
            raise BadFileError(problem, _NAME_THEM, line)
    return [columns[role] for role in ROLES] + titles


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
