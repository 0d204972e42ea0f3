"""Plans the read of one feature: what to pull, and how to turn the rows into the output."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from embank._base_store import BaseStore
from embank._native import PulledFeature
from embank.torch._inputs import BagInput, table_error
from embank.torch._lookups import BagLookup, Lookup, RowLookup
from embank.torch._pooling import bag_of_each_id, pool


@dataclass(slots=True)
class Read:
    table: str
    lookup: Lookup
    blank: int | None = None  # An id whose rows read as zeros.
    finish: Callable[[torch.Tensor], torch.Tensor] | None = None  # Runs under autograd.
    unchecked: BagInput | None = None  # Its offsets are left for the store to check.

    def asks_for_the_same(self, other: "Read") -> bool:
        """Whether a pull for `other`, which is on the host, answers this read too."""
        return self.table == other.table and self.lookup.reads_the_same(other.lookup)


# For each read, its rows and what the sum of their gradient needs; and the version of the rows.
Answers = tuple[Sequence[Any], Sequence[PulledFeature | None], int]


def read_rows(table: str, ids: torch.Tensor, padding: int | None, blank: bool = True) -> Read:
    if padding is not None and ids.is_cpu and padding not in ids.numpy():
        padding = None  # Looking costs less than masking the rows and then their gradients.
    return Read(table, RowLookup(ids, padding), padding if blank else None)


def read_bags(table: str, given: BagInput, mode: str, padding: int | None) -> Read:
    learned = given.weights is not None and given.weights.requires_grad and torch.is_grad_enabled()
    # The store checks offsets where they are, but only those that reach it as they were given.
    if learned or padding is not None:
        given.check_offsets(table)
    bags = given if padding is None else given.without(padding)
    if learned and bags.weights is not None:
        # A weight's gradient needs its row, which a pooled reply lacks.
        finish = functools.partial(pool, weights=bags.weights, offsets=bags.offsets, mode=mode)
        return Read(table, RowLookup(bags.ids), finish=finish)
    weights = None if bags.weights is None else bags.weights.detach().to(torch.float32, copy=True)
    return Read(table, BagLookup(bags.ids, bags.offsets, weights, mode), unchecked=given)


def read_sequences(table: str, given: BagInput, length: int, padding: int | None) -> Read:
    """Each position is a bag of one id or of none, so the store does the padding with zeros."""
    if given.weights is not None:
        raise table_error(table, "a sequence is not pooled, so it takes no weights")
    given.check_offsets(table)
    ids, offsets, count = given.ids, given.offsets, len(given.offsets) - 1
    sequence = bag_of_each_id(offsets, len(ids))
    position = torch.arange(len(ids), device=ids.device) - offsets.index_select(0, sequence)
    wanted = position < length if padding is None else (position < length) & (ids != padding)
    kept = wanted.nonzero().view(-1)
    cells = (sequence * length + position).index_select(0, kept)
    bounds = torch.searchsorted(cells, torch.arange(count * length + 1, device=ids.device))
    lookup = BagLookup(ids.index_select(0, kept), bounds, None, "sum")
    return Read(table, lookup, finish=lambda rows: rows.view(count, length, rows.shape[-1]))


def pull_reads(store: BaseStore, reads: list[Read], trains: bool) -> Answers:
    """One pull. The reads are all on the host, or all on one GPU. `trains` is only a hint."""
    if reads[0].lookup.ids.is_cpu:
        return store._pull_for_layers(
            [(read.table, *read.lookup.arrays()) for read in reads], trains
        )
    request: dict[str, tuple[Any, ...]] = {}
    for read in reads:
        request[read.table] = (*request.get(read.table, ()), read.lookup.feature())
    pulled = store.pull(request)
    rows = {table: iter(pulled[table]) for table in pulled}
    return [next(rows[read.table]) for read in reads], [None] * len(reads), pulled.version
