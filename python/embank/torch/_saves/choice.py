"""Tells the saves of different jobs apart, by the tables that each used and trained."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import embank
from embank._job import describe_tables


@dataclass(frozen=True)
class Save:
    """A save's tables, under the names that they have now. "" stands for the dense parameters."""

    info: embank.CheckpointInfo
    tables: frozenset[str]
    trained: frozenset[str]

    @property
    def own(self) -> frozenset[str]:
        """The tables that tell its job from others. Before the first step, that may be any."""
        return self.trained or self.tables

    def may_be_of(self, tables: Iterable[str]) -> bool:
        """Whether a job with these tables could have written it. Jobs may share a frozen table."""
        if self.trained:
            return not self.trained.isdisjoint(tables)
        return bool(self.tables) and _is_nested(self.tables, frozenset(tables))

    def is_of_same_job(self, other: "Save") -> bool:
        agree = self.may_be_of(other.tables) and other.may_be_of(self.tables)
        return agree and _is_nested(self.tables, other.tables)


def saved_tables(info: embank.CheckpointInfo) -> list[tuple[int, str, bool]]:
    """The origin and name of each, and whether the job trained it. Dropped ones are left out."""
    return [each for each in info._saved_tables if each[0] != 0 or each[1] == ""]


def as_save(info: embank.CheckpointInfo, names: Mapping[int, str]) -> Save:
    """`names` has the names that some tables have now, by their origins."""
    tables = {names.get(origin, name): trained for origin, name, trained in saved_tables(info)}
    return Save(info, frozenset(tables), frozenset(name for name in tables if tables[name]))


def saves_among(
    checkpoints: Iterable[embank.CheckpointInfo], names: Mapping[int, str]
) -> list[Save]:
    return [as_save(each, names) for each in checkpoints if each._is_save and not each.abandoned]


def newest_of_each_job(saves: list[Save]) -> list[Save]:
    """The newest comes first here, but last in `saves`."""
    found: list[Save] = []
    for save in reversed(saves):
        # A save without tables may be any job's from before it made its layers.
        if not found or (save.tables and not any(map(save.is_of_same_job, found))):
            found.append(save)
    return found


def candidates(saves: list[Save], used: set[str]) -> list[Save]:
    """The newest save of each job that a client with these tables may belong to."""
    if not used:
        # A table may have been renamed from one save to the next.
        names = {origin: name for save in saves for origin, name, _ in saved_tables(save.info)}
        return newest_of_each_job([as_save(save.info, names) for save in saves])
    possible = [save for save in saves if save.may_be_of(used)]
    if any(save.tables <= used for save in possible):
        # A job that reads these tables, and has more of its own, may have saved at its step 0.
        possible = [save for save in possible if save.trained or save.tables <= used]
    most = max((len(save.tables & used) for save in possible), default=0)
    best = [save for save in possible if len(save.tables & used) == most]
    # A job may have saved again since then, with fewer tables.
    return newest_of_each_job([save for save in possible if any(map(save.is_of_same_job, best))])


def without_ended_jobs(found: list[Save], existing: Iterable[str]) -> list[Save]:
    """A job whose tables have all been dropped is over, unless it was the last to save."""
    tables = set(existing)
    return [*found[:1], *(save for save in found[1:] if save.own & tables)]


def unclear_error(found: list[Save], used: Iterable[str], advice: str) -> embank.ConflictError:
    listed = "; ".join(
        f"version {save.info.version} ({save.info.id}) with "
        + (describe_tables(save.tables) or "no table")
        for save in found
    )
    return embank.ConflictError(
        f"it is not clear which save is meant, since the caller uses "
        f"{describe_tables(used) or 'no table yet'}. There is {listed}. Name a save as `which`, or "
        f"first build the model of just one job on the store. {advice}".rstrip()
    )


def _is_nested(one: frozenset[str], other: frozenset[str]) -> bool:
    return one <= other or other <= one
