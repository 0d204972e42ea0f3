"""Lets the layers in one call of a module share a pull, though each is called on its own.

A layer's ids are usually one of the module's inputs, or a view of one. So the first layer to be
called guesses the others' arguments from where they lay in the last call, and pulls for all. A
layer takes those rows only if it would have asked for the same, and if the client has changed
nothing since. They end with the module's call.
"""

from __future__ import annotations

import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

import embank
from embank._base_store import BaseStore
from embank._layer_tables import Source, reader_of
from embank.torch._layer import CPU
from embank.torch._module_calls import Place, Places, running_calls, tensors_among
from embank.torch._parameter.handle import TableHandle
from embank.torch._parameter.watch import can_watch_ahead, watch_ahead
from embank.torch._ranks.group import is_embedded
from embank.torch._reads import Answers, Read, pull_reads

MOST_MISSES = 3  # After this many calls in a row that shared no pull, a layer pauses.
PAUSE = 64  # For this many calls.
_FEWEST_IN_PROCESS = 3  # With no round trip to save, guessing costs more than a second pull.
_MOST_USES = 4096
_MOST_NUMBERS = 1 << 26  # In the rows of one pull, which are all in memory at once.
_VARIABLE = "_embank_call"


class TableLayer(Protocol):
    """A layer on one table."""

    store: Source
    handles: dict[str, TableHandle]
    embedding_dim: int

    def _read(self, side: torch.device, *args: Any) -> Read: ...

    def _gives_rows_as_pulled(self, read: Read) -> bool: ...


class _Use(NamedTuple):
    """One call of a layer, with the place of each argument that was not None."""

    layer: weakref.ref[TableLayer]
    places: tuple[Place | None, ...]


class _Guess(NamedTuple):
    use: _Use
    read: Read
    answers: Answers
    changes: object  # The client's, before the pull.


@dataclass(slots=True)
class _Luck:
    misses: int = 0
    pause: int = 0


# For each module, the uses of its latest call that had any.
_PLANS: weakref.WeakKeyDictionary[torch.nn.Module, list[_Use]] = weakref.WeakKeyDictionary()
_LUCK: weakref.WeakKeyDictionary[TableLayer, _Luck] = weakref.WeakKeyDictionary()


def pull_jointly(layer: TableLayer, arguments: tuple[Any, ...], read: Read) -> Answers | None:
    """The answer to `read`, which is on the host. None if the layer has to pull for itself."""
    luck = _LUCK.get(layer) or _LUCK.setdefault(layer, _Luck())
    if luck.pause:
        luck.pause -= 1
        return None
    if torch._C._len_torch_dispatch_stack():
        return None  # Such a mode may count operations, and expect the same in a later pass.
    calls, was_expected = [], False
    for variables in running_calls(1):
        if (module := variables["self"]) is layer:
            continue
        if (call := variables.get(_VARIABLE)) is None:
            call = variables[_VARIABLE] = _Call(module, variables["args"], variables["kwargs"])
        if call.expects(layer):
            was_expected = True
            if (answers := call.take(layer, read)) is not None:
                luck.misses = 0
                return answers
        calls.append(call)
    # The outermost module has the most layers.
    if not any(call.learn(layer, arguments) for call in reversed(calls)) or was_expected:
        luck.misses += 1
        if luck.misses >= MOST_MISSES:
            luck.misses, luck.pause = 0, PAUSE
    return None


class _Call:
    """One running call of a module."""

    def __init__(self, module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._module, self._arguments = module, (args, kwargs)
        self._inputs: list[torch.Tensor] | None = None
        self._places: Places | None = None
        self._expected: dict[weakref.ref[TableLayer], list[_Use]] = {}  # Not yet pulled for.
        for use in _PLANS.get(module, ()):
            self._expected.setdefault(use.layer, []).append(use)
        self._guesses: dict[weakref.ref[TableLayer], deque[_Guess]] = {}
        self._uses: list[_Use] = []

    def expects(self, layer: TableLayer) -> bool:
        key = weakref.ref(layer)
        return key in self._guesses or key in self._expected

    def take(self, layer: TableLayer, read: Read) -> Answers | None:
        key, store = weakref.ref(layer), reader_of(layer.store)
        if key in self._expected:
            return self._pull(layer, store, read)
        if not (guesses := self._guesses[key]):
            return None
        use, guessed, answers, changes = guesses.popleft()
        if not read.asks_for_the_same(guessed) or changes != store._changes():
            return None
        self._note(use)
        return answers

    def learn(self, layer: TableLayer, arguments: tuple[Any, ...]) -> bool:
        """False unless all the arguments lie in the module's inputs."""
        self._places = self._places or Places(self._tensors())
        places = tuple(None if each is None else self._places.of(each) for each in arguments)
        if places.count(None) > sum(each is None for each in arguments):
            return False
        self._note(_Use(weakref.ref(layer), places))
        return True

    def _tensors(self) -> list[torch.Tensor]:
        if self._inputs is None:
            self._inputs = tensors_among(*self._arguments)
        return self._inputs

    def _note(self, use: _Use) -> None:
        if not self._uses:
            _PLANS[self._module] = self._uses
        if len(self._uses) < _MOST_USES:
            self._uses.append(use)

    def _pull(self, first: TableLayer, store: BaseStore, read: Read) -> Answers | None:
        own = self._expected[weakref.ref(first)].pop(0)
        uses, layers, reads = self._guess(first)
        if 1 + len(uses) < (_FEWEST_IN_PROCESS if is_embedded(store) else 2):
            return None
        changes = store._changes()
        try:
            pulled = pull_reads(store, [read, *reads], torch.is_grad_enabled())
        except (embank.RolledBackError, embank.UnavailableError, embank.TimeoutError):
            raise  # A client is told of a rollback once, and must not wait twice.
        except embank.Error:
            return None  # A guess may be at fault. If not, a layer's own pull will say so.
        rows, features, version = _watched([first, *layers], [read, *reads], pulled)
        for index, use in enumerate(uses, 1):
            answers = (rows[index],), (features[index],), version
            self._guesses[use.layer].append(_Guess(use, reads[index - 1], answers, changes))
        self._note(own)
        return rows[:1], features[:1], version

    def _guess(self, first: TableLayer) -> tuple[list[_Use], list[TableLayer], list[Read]]:
        """The reads of the expected layers on the same store, which are then no longer expected."""
        uses, layers, reads, numbers, inputs = [], [], [], 0, self._tensors()
        for key in list(self._expected):
            if (layer := key()) is None or layer.store is not first.store:
                continue
            self._guesses[key] = deque()
            for use in self._expected.pop(key):
                try:
                    arguments = [place and place.view(inputs) for place in use.places]
                    numbers += arguments[0].numel() * layer.embedding_dim  # type: ignore[union-attr]
                    if numbers <= _MOST_NUMBERS:
                        reads.append(layer._read(CPU, *arguments))
                        uses.append(use)
                        layers.append(layer)
                except (IndexError, RuntimeError, embank.InvalidArgumentError):
                    continue  # These inputs are laid out differently.
        return uses, layers, reads


def _watched(layers: list[TableLayer], reads: list[Read], pulled: Answers) -> Answers:
    """The same answers, with one node of the graph for all that their layers would watch."""
    if not can_watch_ahead():
        return pulled
    rows, features, version = list(pulled[0]), pulled[1], pulled[2]
    sources = {}
    with torch._C.DisableTorchFunctionSubclass():
        for index, (layer, read) in enumerate(zip(layers, reads, strict=True)):
            handle = layer.handles[read.table]
            if handle.requires_grad and layer._gives_rows_as_pulled(read):
                sources[index] = handle, read.lookup, features[index]
    if sources:
        arrays, owners = [rows[each] for each in sources], [id(layers[each]) for each in sources]
        watched = watch_ahead(arrays, list(sources.values()), owners, version)
        for index, each in zip(sources, watched, strict=True):
            rows[index] = each
    return rows, features, version
