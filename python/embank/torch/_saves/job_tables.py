"""What a job has done with its store, over all of its ranks."""

from dataclasses import dataclass, field
from typing import Any

import embank
from embank.torch._layer import layers_on
from embank.torch._ranks.group import from_every_rank, is_embedded, on_every_rank, world_size


@dataclass
class JobTables:
    """Sets of names, in which "" stands for the dense parameters."""

    used: set[str] = field(default_factory=set)
    pushed_to: set[str] = field(default_factory=set)
    created: set[str] = field(default_factory=set)
    opened: set[str] = field(default_factory=set)  # By `table` or `create_table`.
    stated: dict[str, dict[str, Any]] = field(default_factory=dict)
    in_layers: set[str] = field(default_factory=set)
    trainable: set[str] = field(default_factory=set)  # In a layer that is not frozen.
    has_lost_pushes: bool = False

    @property
    def trained(self) -> set[str]:
        """Those that the job has trained, or has shown that it is going to."""
        return self.pushed_to | self.trainable

    @property
    def frozen(self) -> set[str]:
        return self.in_layers - self.trained

    @property
    def declared(self) -> set[str]:
        """Those that the program has asked for as its own, and not just looked up."""
        return (self.stated.keys() | self.trainable) - self.frozen


def tables_of_client(store: embank.Store) -> JobTables:
    job, usage = store._handle.job, store._handle.client().usage()
    foreign, layers = job.inspected - job.opened, layers_on(store)
    tables = [each for each in usage.tables if each.was_pushed_to or each.name not in foreign]
    return JobTables(
        # A fork or a pickle is a new client, which knows only from its job what was opened before.
        used=job.opened | {each.name for each in tables},
        pushed_to={each.name for each in tables if each.was_pushed_to},
        created={each.name for each in tables if each.was_created},
        opened=job.opened,
        stated=job.stated,
        in_layers={name for layer in layers for name in layer.tables},
        trainable={
            n for layer in layers for n, each in layer.handles.items() if each.requires_grad
        },
        has_lost_pushes=usage.has_lost_pushes,
    )


def tables_of_all_ranks(store: embank.Store) -> JobTables:
    """Every rank must call it. From then on, their clients count as one job."""
    own = on_every_rank(lambda: tables_of_client(store))
    if world_size() == 1 or is_embedded(store):
        return own
    job, total = store._handle.job, JobTables()
    for job_id, tables in from_every_rank((job.id, own)):
        job.kin.add(job_id)
        total.used |= tables.used
        total.pushed_to |= tables.pushed_to
        total.created |= tables.created
        total.opened |= tables.opened
        total.in_layers |= tables.in_layers
        total.trainable |= tables.trainable
        total.stated = tables.stated | total.stated
        total.has_lost_pushes |= tables.has_lost_pushes
    return total
