"""The training run that a store object belongs to, so that runs leave each other's work alone."""

import json
import os
import secrets
import sys
import time
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import Any

from embank import _native
from embank._texts import hash_ids
from embank.errors import ConflictError, InvalidArgumentError

# The node's record of a host's silence may be half a second old.
_SECONDS_TO_SETTLE = 1
# By then, the node has closed the connections of a host that has vanished.
_MOST_SECONDS_OF_SILENCE = 20


@dataclass
class Job:
    """Each `embank.open()` or `embank.connect()` begins one. Forks and pickles carry it along.

    In the sets of names, "" stands for the dense parameters.
    """

    id: int = field(default_factory=lambda: secrets.randbits(64))
    kin: set[int] = field(default_factory=set)  # The ids of the ranks that it saves with.
    opened: set[str] = field(default_factory=set)
    # By table: what the program has asked for in `create_table`, or in an `alter` as it set out.
    stated: dict[str, dict[str, Any]] = field(default_factory=dict)
    # The optimizers that it has stated for tables which go on following other jobs' trainers.
    own_optimizers: dict[str, Any] = field(default_factory=dict)
    saves: set[str] = field(default_factory=set)  # The ids of those that it wrote or loaded.
    loaded: dict[str, bool] = field(default_factory=dict)  # That save's tables: was each trained?
    # The tables that a run without a save had left behind when `load` let this job start afresh.
    leftovers: set[str] = field(default_factory=set)
    # The tables that `load` has looked at or created again, which does not make them the job's.
    inspected: set[str] = field(default_factory=set)
    # The tables whose rows are known to go with a model's state that it has loaded.
    matched: set[str] = field(default_factory=set)

    def introduce(self, client: _native.Client) -> None:
        rank, size = _place_in_process_group() or _place_in_environment() or (None, 1)
        client.join_job(_native.JobIdentity(self.id, _group_id(size), rank))

    def note_options(self, table: str, options: str) -> None:
        self.opened.add(table)
        self.stated.setdefault(table, {}).update(json.loads(options))

    def note_rename(self, old: str, new: str) -> None:
        if old in self.own_optimizers:
            self.own_optimizers[new] = self.own_optimizers.pop(old)

    def check_no_leftover(self, client: _native.Client, tables: Iterable[str]) -> None:
        """Before a push, for the tables that `load` could not know this job would train."""
        if suspects := self.leftovers.intersection(tables):
            if found := suspects & unattended_tables(client.activity()).keys():
                raise leftover_error(found)
            self.leftovers -= suspects

    def restore_options(
        self, force: bool, scope: _native.RestoreScope | None = None
    ) -> _native.RestoreOptions:
        # Any program can inherit a trainer's environment, but only a rank is in its process group.
        _, size = _place_in_process_group() or (None, 1)
        return _native.RestoreOptions(as_force(force), [*self.kin, _group_id(size)], scope)


def as_force(force: object) -> bool:
    if not isinstance(force, bool):
        raise InvalidArgumentError(f"force must be True or False, not {force!r}")
    return force


def distributed_rank() -> int | None:
    rank, _ = _place_in_process_group() or _place_in_environment() or (None, 1)
    return rank


def settled_activity(
    client: _native.Client, tables: Container[str] | None = None
) -> list[_native.TableActivity]:
    """That of these tables or of all, once their trainers have been heard from, or count as gone.

    One whose host has vanished seems connected for a while, and may be this job's earlier run.
    """
    began = time.monotonic()
    while True:
        activity = [each for each in client.activity() if tables is None or each.name in tables]
        silences = [each.silent_millis / 1000 for each in activity if each.is_in_training]
        silence = min(max(silences, default=0), _MOST_SECONDS_OF_SILENCE)
        if not silences or time.monotonic() - began > silence + _SECONDS_TO_SETTLE:
            return activity
        time.sleep(0.1)


def unattended_tables(activity: Iterable[_native.TableActivity]) -> dict[str, int]:
    """The version of the last push, for each table that only absent clients have pushed to."""
    return {t.name: t.pushed_at for t in activity if t.pushed_at and not t.is_in_training}


def pushed_tables(client: _native.Client) -> set[str]:
    """Those that this client has pushed to."""
    return {table.name for table in client.usage().tables if table.was_pushed_to}


def describe_tables(names: Iterable[str]) -> str:
    texts = [f"table {name!r}" if name else "the dense parameters" for name in sorted(names)]
    return ", ".join(texts[:8]) + (f" and {len(texts) - 8} more" if len(texts) > 8 else "")


def leftover_error(tables: Iterable[str]) -> ConflictError:
    return ConflictError(
        f"this job has no save to resume from, but an earlier run has pushed to "
        f"{describe_tables(tables)}. It may have crashed before its first save, and step 0 would "
        "now begin over trained rows. To start over, remove the tables with store.drop_table, or "
        "use a new directory. To keep the rows and begin at step 0, pass force=True to "
        "embank.torch.load for this one start"
    )


def _place_in_process_group() -> tuple[int, int] | None:
    """This process's rank, and the number of ranks."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return None
    return int(distributed.get_rank()), int(distributed.get_world_size())


def _place_in_environment() -> tuple[int, int] | None:
    """torchrun sets these before the process group exists."""
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(size)) if rank.isdecimal() and size.isdecimal() else None


def _group_id(size: int) -> int:
    """The same on all ranks of a job. Two jobs may have it too, but then have a rank twice."""
    if size < 2:
        return 0
    return id_of_launch(size)


def id_of_launch(*facts: int) -> int:
    """A hash of these facts and of what a launcher tells all the ranks that it starts."""
    launch = [os.environ.get(key) for key in ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")]
    return int(hash_ids(json.dumps([*facts, *launch]))) % 2**64
