"""A table's gradient: the lookups that `backward` has reached, and their sum by id."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import torch

from embank import _native
from embank.torch._lookups import BagLookup, Lookup, RowLookup
from embank.torch._pooling import segment_sum


@dataclass(slots=True, eq=False)
class Entry:
    """The gradient of one lookup on this rank, before it is averaged over the ranks."""

    lookup: Lookup
    gradient: torch.Tensor  # A contiguous float32 matrix that nothing else refers to.
    layer: int = 0  # The id() of the layer that read it.
    backward: int = -1  # The number of the backward pass that gave it.


@dataclass(slots=True, eq=False)
class SummedEntry:
    """An `Entry` that was summed by id on arrival. A push shares the sums, so they never change."""

    summed: _native.SummedGradient
    layer: int
    backward: int

    def copy(self, counts_ids: bool) -> Sums:
        ids, rows = self.summed.copy()
        with torch.inference_mode(False):  # They may be kept, and edited later.
            repeats = torch.from_numpy(self.summed.repeats()) if counts_ids else None
            return Sums(torch.from_numpy(ids), torch.from_numpy(rows), repeats=repeats)


AnyEntry = Entry | SummedEntry


@dataclass(slots=True, eq=False)
class Sums:
    """One row for each of `ids`, which are distinct."""

    ids: torch.Tensor
    rows: torch.Tensor
    divisor: int = 1  # They have been averaged over this many ranks.
    # If all ranks hold these sums: this rank and their number. Each pushes a part of the ids.
    share: tuple[int, int] | None = None
    named: torch.Tensor | None = None  # If they span the table, the ids that a batch has named.
    repeats: torch.Tensor | None = (
        None  # The duplicates that were summed, if admission counts them.
    )

    def with_rows(self, rows: torch.Tensor) -> Sums:
        return replace(self, rows=rows)

    def widened(self, ids: torch.Tensor) -> Sums:
        """In the order of `ids`, which ascend. New ones get zeros, and do not count as named."""
        ids = ids.to(self.rows.device)
        if torch.equal(ids, self.ids.to(ids.device)):
            return self
        rows = self.rows.new_zeros(len(ids), self.rows.shape[1])
        rows[torch.searchsorted(ids, self.ids.to(ids.device))] = self.rows
        return replace(self, ids=ids, rows=rows, named=self.named_ids())

    def named_ids(self) -> torch.Tensor:
        return self.ids if self.named is None else self.named

    def as_entries(self, layer: int = 0, backward: int = -1) -> list[Entry]:
        ids, rows = self.ids, self.rows.float()
        if self.named is not None:
            # A row of zeros would still be an update, under momentum or decay.
            kept = (rows != 0).any(1) | torch.isin(ids, self.named.to(ids.device))
            ids, rows = ids[kept], rows[kept]
        if self.share is not None:
            own = self._is_own(ids)
            ids, rows = ids[own], rows[own]
        rows = rows if self.divisor == 1 else rows * self.divisor
        entries = [Entry(RowLookup(ids), rows.contiguous(), layer, backward)]
        if self.repeats is not None:
            # One bag with a gradient of zeros names them all again.
            repeats = self.repeats[self._is_own(self.repeats)]
            bag = BagLookup(repeats, repeats.new_tensor([0, len(repeats)]), None, "sum")
            entries.append(Entry(bag, rows.new_zeros(1, rows.shape[1]), layer, backward))
        return entries

    def _is_own(self, ids: torch.Tensor) -> torch.Tensor:
        """It goes by the id, since ranks may hold their rows in different orders."""
        rank, size = self.share or (0, 1)
        return ids.remainder(size) == rank


@dataclass(slots=True, eq=False)
class Gradient:
    """`entries` are added to `sums` only when somebody looks, since a push sums by id anyway."""

    no_rows: torch.Tensor  # An empty float32 matrix with the table's dim, on the layer's device.
    entries: list[AnyEntry] = field(default_factory=list)
    sums: Sums | None = None
    version: int | None = None  # That of its oldest pull.
    # False if it only stands in for a missing one, so that this rank takes part in collectives.
    is_real: bool = True
    exchanged_after: int | None = None  # The last backward pass before the ranks shared it.
    read_after: int | None = None  # The same, when this rank last looked at what they shared.
    was_pushed: bool = False  # And has not grown since.
    has_graph: bool = False  # In torch it could be differentiated, after `create_graph=True`.
    counts_ids: bool = False  # Whether its table admits an id by how often it is named.
    passes: int = 0  # How many times it has grown.
    passes_at_step: int = 0  # The same, when an optimizer last stepped without it.
    missed_steps: int = 0

    def add(self, entries: Iterable[AnyEntry], version: int | None) -> None:
        self.entries.extend(entries)
        self.is_real, self.was_pushed = True, False
        self.passes += 1
        if version is not None and (self.version is None or version < self.version):
            self.version = version

    def take_from(self, other: Gradient) -> None:
        if other.is_real:
            self.add(other.own_entries(), other.version)
            other.zero()

    def zero(self) -> None:
        self.entries, self.sums, self.version, self.missed_steps = [], None, None, 0
        self.exchanged_after, self.read_after, self.was_pushed = None, None, False
        self.has_graph = False

    def own_entries(self) -> list[AnyEntry]:
        """All that this rank has to push."""
        return self.entries if self.sums is None else [*self.sums.as_entries(), *self.entries]

    def tensors(self) -> list[torch.Tensor]:
        """Scaling these in place scales the gradient."""
        summed = [] if self.sums is None else [self.sums.rows]
        entries = as_tensors(self.entries, self.counts_ids)
        self.entries = list(entries)
        return summed + [entry.gradient for entry in entries]

    def summed(self, divisor: int = 1) -> Sums:
        """Adds up what this rank has. Editing the result in place edits what will be pushed."""
        if self.sums is None or self.entries:
            self.replace(self.sum_of(self.own_entries(), divisor))
        assert self.sums is not None
        return self.sums

    def sum_of(self, entries: Sequence[AnyEntry], divisor: int = 1) -> Sums:
        if len(entries) == 1 and isinstance(entries[0], SummedEntry):
            sums = entries[0].copy(self.counts_ids)
        else:
            sums = self._add_up(as_tensors(entries, self.counts_ids))
        if divisor != 1:
            sums.rows, sums.divisor = sums.rows.div_(divisor), divisor
        return sums

    def _add_up(self, entries: list[Entry]) -> Sums:
        if all(entry.gradient.is_cpu and entry.lookup.ids.is_cpu for entry in entries):
            # The push's own kernels, so that looking at a gradient changes no bit of the result.
            given = [(*each.lookup.arrays(), each.gradient.numpy(force=True)) for each in entries]
            ids, rows = map(torch.from_numpy, _native.sum_by_id(given, self.no_rows.shape[1]))
            rows = rows if entries else self.no_rows
        else:
            ids, rows = sum_by_id(*of_each_id(entries, self.no_rows))
        sums = Sums(ids, rows)
        if self.counts_ids and entries:
            named = torch.cat([each.lookup.ids.to(rows.device) for each in entries]).sort().values
            sums.repeats = named[1:][named[1:] == named[:-1]]
        return sums

    def replace(self, sums: Sums) -> None:
        self.entries, self.sums = [], sums


def as_tensors(entries: Iterable[AnyEntry], counts_ids: bool) -> list[Entry]:
    """The entries, with copies in place of those that were summed on arrival."""
    plain = []
    for each in entries:
        if isinstance(each, SummedEntry):
            plain += each.copy(counts_ids).as_entries(each.layer, each.backward)
        else:
            plain.append(each)
    return plain


def of_each_id(entries: list[Entry], no_rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids, with their duplicates, and a gradient for each."""
    if not entries:
        return no_rows.new_empty(0, dtype=torch.int64), no_rows
    device = entries[0].gradient.device
    ids = [entry.lookup.ids.to(device) for entry in entries]
    rows = [entry.lookup.gradient_of_each_id(entry.gradient).to(device) for entry in entries]
    return (ids[0], rows[0]) if len(entries) == 1 else (torch.cat(ids), torch.cat(rows))


def sum_by_id(ids: torch.Tensor, gradients: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    distinct, segments = torch.unique(ids, return_inverse=True)
    return distinct, segment_sum(gradients, segments, len(distinct))


def scale_all(gradients: Iterable[torch.Tensor], factor: float | torch.Tensor) -> None:
    """Multiplies in place. A factor of 1 is skipped, unless reading it would wait for a GPU."""
    if isinstance(factor, torch.Tensor) and not factor.is_cpu:
        for gradient in gradients:
            gradient.mul_(factor.to(gradient.device))
    elif (number := float(factor)) != 1:
        for gradient in gradients:
            gradient.mul_(number)
