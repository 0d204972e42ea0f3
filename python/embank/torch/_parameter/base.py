"""A handle's state: its table, its gradient, and who trains it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

import embank
from embank._known_tables import known_tables
from embank._layer_tables import Source, reader_of
from embank.torch._inputs import table_error
from embank.torch._parameter.dispatch import MAX_MATRIX_NUMBERS
from embank.torch._parameter.gradient import AnyEntry, Gradient
from embank.torch._ranks.group import is_embedded, world_size
from embank.torch._state.copies import RowsView

# Beyond this many lookups, a gradient that is never cleared is summed, to bound its memory.
_MAX_ENTRIES = 256

# By the id of the source, which a handle keeps alive, and the table's name.
_BY_TABLE: dict[tuple[int, str], weakref.WeakSet[HandleBase]] = {}
# By id. Every step goes through them all, which takes far longer for a WeakSet.
_ALL: dict[int, weakref.ref[HandleBase]] = {}


@dataclass(slots=True, eq=False)
class Training:
    """Who trains a handle, and how. Optimizers are held weakly."""

    holders: weakref.WeakSet[torch.optim.Optimizer] = field(default_factory=weakref.WeakSet)
    is_owned: Callable[[], object] = bool  # Whether an `embank.torch.Optimizer` has taken it.
    average: bool = True
    sync: bool | None = None
    was_stepped: bool = False  # Since it got its newest holder.
    reached_in: int = -1  # The latest backward pass that gave it a gradient.
    has_hooks: bool = False  # Whether a hook on its gradient was ever registered.
    steps: int = 0  # How many times its gradient was pushed.
    was_matrix: bool = False  # Whether its rows were trained or edited as a weight, in training.
    # Set while a stock optimizer updates the dense weights, and must not see the gradient.
    hidden_by: object | None = None
    in_backward: list[torch.optim.Optimizer] | None = None  # Held strongly, as torch holds them.
    replaces: Callable[[], object] = bool  # The weight that `convert` took out of the model.


class Rows(torch.Tensor):
    """Stands for the numbers of `handle`'s table that the meta tensor `span` lays out."""

    stands_for_table = True
    handle: HandleBase
    span: torch.Tensor

    def set_(self, source: Any = None, *_: Any, **__: Any) -> torch.Tensor:
        """torch does not pass this call to `__torch_function__`."""
        if is_same(self, source):
            return self
        raise table_error(self.handle.table, "set_ cannot replace its weight. Use copy_")


class HandleBase(Rows, torch.nn.Parameter):
    """Stands for the table `table` of `source`. `TableHandle` adds all that torch calls."""

    source: Source
    table: str
    empty: torch.Tensor  # What it really is: no rows, with its device and dtype.
    gradient: Gradient | None
    training: Training
    rows_view: RowsView
    blank: int | None  # An id whose row reads as zeros.
    views: weakref.WeakValueDictionary[int, Rows]

    @property
    def handle(self) -> HandleBase:  # type: ignore[override]
        return self

    @property
    def span(self) -> torch.Tensor:  # type: ignore[override]
        return torch.empty((self.vocabulary_size or 0, self.empty.shape[1]), device="meta")

    @property
    def vocabulary_size(self) -> int | None:
        return known_tables(reader_of(self.source))[self.table].spec.vocabulary_size

    @property
    def is_read_only(self) -> bool:
        """Whether it reads a checkpoint, and so is frozen for good."""
        return isinstance(self.source, embank.Checkpoint)

    def move(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Gives it, and so its layers' outputs, another device or dtype."""
        moved = convert(self.empty)
        if moved is not self.empty and not moved.is_meta:  # It has no memory to give up.
            self.empty = moved
            with torch._C.DisableTorchFunctionSubclass():
                self._grad = None
                self.data = self.empty

    def is_small_matrix(self) -> bool:
        return 0 < self.span.numel() <= MAX_MATRIX_NUMBERS

    def is_shared_by_ranks(self) -> bool:
        if world_size() == 1 or self.training.sync is False:
            return False
        return isinstance(self.source, embank.Store) and not is_embedded(self.source)

    def ranks_to_average(self) -> int:
        return world_size() if self.training.average else 1

    def has_gradient(self) -> bool:
        return self.gradient is not None and self.gradient.is_real

    def ensure_gradient(self) -> Gradient:
        if self.gradient is None:
            known = known_tables(reader_of(self.source)).get(self.table)
            counts_ids = known is not None and known.spec.admit_after > 1
            self.gradient = Gradient(self.empty.float(), is_real=False, counts_ids=counts_ids)
        return self.gradient

    def record(self, entry: AnyEntry, version: int) -> None:
        if self.training.hidden_by is not None:
            # The dense update failed after the push, and no `zero_grad` has seen the gradient.
            self.training.hidden_by = self.gradient = None
        gradient, self.training.reached_in = self.ensure_gradient(), entry.backward
        # A hook is still to see the entries of the backward pass that is running.
        is_new_pass = gradient.entries and gradient.entries[-1].backward != entry.backward
        if is_new_pass and self._is_bulky(gradient.entries):
            gradient.replace(gradient.sum_of(gradient.own_entries()))
        gradient.add((entry,), version)

    def twins(self) -> list[HandleBase]:
        """The handles of other layers on its table that the same optimizers train."""
        on_table = _BY_TABLE[id(self.source), self.table]
        return [each for each in on_table if self._trains_with(each)] if len(on_table) > 1 else []

    def companions(self) -> list[HandleBase]:
        """The other handles on its store that the same optimizers train."""
        return [h for h in all_handles() if h.source is self.source and self._trains_with(h)]

    def _register(self) -> None:
        key, own = (id(self.source), self.table), id(self)
        _BY_TABLE.setdefault(key, weakref.WeakSet()).add(self)
        _ALL[own] = weakref.ref(self, lambda _: _ALL.pop(own, None))
        if len(_BY_TABLE) > 2 * len(_ALL):
            for gone in [each for each, handles in list(_BY_TABLE.items()) if not handles]:
                _BY_TABLE.pop(gone, None)

    def _is_bulky(self, entries: list[AnyEntry]) -> bool:
        if self.training.was_matrix:
            return True  # An entry may be as large as the table.
        return len(entries) >= _MAX_ENTRIES and not self.training.is_owned()

    def _trains_with(self, other: HandleBase) -> bool:
        holders = self.training.holders
        return other is not self and bool(holders) and other.training.holders == holders


def all_handles() -> list[HandleBase]:
    return [handle for each in list(_ALL.values()) if (handle := each()) is not None]


def drop_gradients(store: embank.Store) -> None:
    for handle in all_handles():
        if handle.source is store:
            handle.gradient = None


def is_same(own: Rows | None, value: Any) -> bool:
    if own is None or not isinstance(value, Rows) or value.handle is not own.handle:
        return False
    return layout(own.span) == layout(value.span)


def layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()
