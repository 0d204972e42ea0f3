"""The round that a step's push belongs to, so that the ranks of a job make one update."""

import embank


def round_of(store: embank.Store, tables: list[str], sync: bool | None) -> None:
    return None
