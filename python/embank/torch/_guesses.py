"""One pull for several layers, most of which are yet to be called."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

import embank
from embank._base_store import BaseStore
from embank._layer_tables import Source
from embank._native import Client
from embank.torch._layer import CPU
from embank.torch._module_calls import is_plain
from embank.torch._parameter.handle import TableHandle
from embank.torch._parameter.watch import can_watch_ahead, watch_ahead
from embank.torch._prefetch import Prefetches, prefetches_of
from embank.torch._reads import Answers, Read, pull_reads


class TableLayer(Protocol):
    """A layer on one table."""

    store: Source
    table: embank.Table
    handles: dict[str, TableHandle]
    embedding_dim: int

    def _read(self, side: torch.device, *args: Any) -> Read: ...


class Guess:
    """What a layer will read if it is called with `arguments`, which are plain tensors or None."""

    __slots__ = ("_copies", "_index", "_placement", "_pull", "_watched", "layer", "read")

    def __init__(self, layer: TableLayer, arguments: Sequence[Any]) -> None:
        self.layer, self.read = layer, layer._read(CPU, *arguments)
        given, ids = arguments[0], self.read.lookup.ids
        # The read has its own copy of the ids, unless it has converted or filtered them.
        is_copy = ids.dtype is given.dtype and ids.shape == given.shape
        self._copies = [ids if is_copy else given.clone()]
        for each in arguments[1:]:
            self._copies.append(None if each is None else each.clone())
        self._watched: torch.Tensor | None = None
        self._placement: torch.Tensor | None = None
        self._pull: _Pull
        self._index: int

    def holds_for(self, arguments: tuple[Any, ...]) -> bool:
        """Whether the layer would get the same rows now, provided that it has not been edited."""
        for copy, given in zip(self._copies, arguments, strict=True):
            if copy is None or given is None:
                if copy is not given:
                    return False
            elif not (is_plain(given) and given.dtype is copy.dtype and copy.equal(given)):
                return False
        pull = self._pull
        return pull.client.changes() == pull.changes and not pull.prefetches.has(self.read.table)

    def answers(self) -> Answers:
        rows, features, version = self._pull.answers
        return (rows[self._index],), (features[self._index],), version

    def output_to_train(self, handle: TableHandle) -> torch.Tensor | None:
        """None if the layer has to make its output from the answers."""
        if self._watched is None or handle.empty is not self._placement:
            return None
        # This no-op gives it a node of its own. Without one, a hook on it would be called with
        # None in a backward pass that reaches only the other layers.
        return self._watched.transpose_(0, 0)


@dataclass(slots=True)
class _Pull:
    answers: Answers
    client: Client
    changes: object  # The client's, before the pull.
    prefetches: Prefetches


def pull_guesses(store: BaseStore, guesses: list[Guess]) -> bool:
    """False if the store refuses. A guess may be at fault; if not, a layer's own pull says so."""
    client = store._handle.client()
    changes = client.changes()
    try:
        answers = pull_reads(store, [each.read for each in guesses], torch.is_grad_enabled())
    except (embank.RolledBackError, embank.UnavailableError, embank.TimeoutError):
        raise  # A client is told of a rollback once, and must not wait twice.
    except embank.Error:
        return False
    pull = _Pull(answers, client, changes, prefetches_of(store))
    for index, guess in enumerate(guesses):
        guess._pull, guess._index = pull, index
    if can_watch_ahead():
        _watch(guesses, answers)
    return True


def _watch(guesses: list[Guess], answers: Answers) -> None:
    """Makes one node of the graph for all the trained layers that give their rows as pulled."""
    watched, rows, sources, layers = [], [], [], []
    with torch._C.DisableTorchFunctionSubclass():
        for guess, array, feature in zip(guesses, *answers[:2], strict=True):
            read = guess.read
            handle = guess.layer.handles[read.table]
            guess._placement = placement = handle.empty
            is_edited = read.blank is not None or read.finish is not None
            is_converted = placement.dtype is not torch.float32 or not placement.is_cpu
            if handle.requires_grad and not is_edited and not is_converted:
                watched.append(guess)
                rows.append(torch.from_numpy(array))
                sources.append((handle, read.lookup, feature))
                layers.append(id(guess.layer))
    if watched:
        for guess, each in zip(
            watched, watch_ahead(rows, sources, layers, answers[2]), strict=True
        ):
            guess._watched = each
