"""Lets the layers in one call of a module share a pull, though each is called on its own.

A layer's ids are usually one of the module's inputs, or a view of one. So the first layer to be
called guesses the others' arguments from where they lay in the last call, and pulls for all. A
layer takes those rows only if its arguments equal the guess, no attribute of it has been set, and
the client has changed nothing since. They end with the module's call.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

import embank
from embank._layer_tables import reader_of
from embank.torch._guesses import Guess, TableLayer, pull_guesses
from embank.torch._module_calls import Place, Places, is_plain, running_calls, tensors_among
from embank.torch._prefetch import prefetches_of
from embank.torch._ranks.group import is_embedded

MOST_MISSES = 3  # After this many calls in a row that shared no pull, a layer pauses.
PAUSE = 64  # For this many calls.
_FEWEST_IN_PROCESS = 3  # With no round trip to save, guessing costs more than a second pull.
_MOST_USES = 4096
_MOST_NUMBERS = 1 << 26  # In the rows of one pull, which are all in memory at once.
_VARIABLE = "_embank_call"


@dataclass(slots=True, eq=False)
class _Sharer:
    """What is known of one layer."""

    layer: weakref.ref[TableLayer]
    misses: int = 0
    pause: int = 0
    edits: int = 0  # How many times an attribute of it was set.


class _Use(NamedTuple):
    """One call of a layer, with the place of each argument that was not None."""

    sharer: _Sharer
    places: tuple[Place | None, ...]


# For each module, the uses of its latest call that had any.
_PLANS: weakref.WeakKeyDictionary[torch.nn.Module, list[_Use]] = weakref.WeakKeyDictionary()
_SHARERS: weakref.WeakKeyDictionary[TableLayer, _Sharer] = weakref.WeakKeyDictionary()


def note_edit(layer: TableLayer) -> None:
    """What was guessed for the layer no longer holds."""
    if (sharer := _SHARERS.get(layer)) is not None:
        sharer.edits += 1


def pull_jointly(layer: TableLayer, arguments: tuple[Any, ...]) -> Guess | None:
    """For a layer that reads on the host. None if it has to pull for itself."""
    sharer = _SHARERS.get(layer) or _SHARERS.setdefault(layer, _Sharer(weakref.ref(layer)))
    if sharer.pause:
        sharer.pause -= 1
        return None
    if arguments[0] is None:
        return None  # The layer refuses that, and it must not get into a plan.
    if torch._C._len_torch_dispatch_stack():
        return None  # Such a mode may count operations, and expect the same in a later pass.
    calls, was_expected = [], False
    for variables in running_calls(1):
        if (module := variables["self"]) is layer:
            continue
        if (call := variables.get(_VARIABLE)) is None:
            call = variables[_VARIABLE] = _Call(module, variables["args"], variables["kwargs"])
        guess = None
        if sharer in call.guesses:
            was_expected, guess = True, call.take(sharer, arguments)
        elif sharer in call.expected:
            was_expected, guess = True, call.pull(sharer, layer, arguments)
        if guess is not None:
            sharer.misses = 0
            return guess
        calls.append(call)
    # The outermost module has the most layers.
    if not any(call.learn(sharer, arguments) for call in reversed(calls)) or was_expected:
        sharer.misses += 1
        if sharer.misses >= MOST_MISSES:
            sharer.misses, sharer.pause = 0, PAUSE
    return None


class _Call:
    """One running call of a module."""

    def __init__(self, module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._module, self._arguments = module, (args, kwargs)
        self._inputs: list[torch.Tensor] | None = None
        self._places: Places | None = None
        self.expected: dict[_Sharer, list[_Use]] = {}  # Not yet pulled for.
        for use in _PLANS.get(module, ()):
            self.expected.setdefault(use.sharer, []).append(use)
        # In the order of the layer's calls, each with its count of edits at the time.
        self.guesses: dict[_Sharer, list[tuple[_Use, int, Guess]]] = {}
        self._uses: list[_Use] = []

    def take(self, sharer: _Sharer, arguments: tuple[Any, ...]) -> Guess | None:
        if not (guesses := self.guesses[sharer]):
            return None
        use, edits, guess = guesses.pop(0)
        if edits != sharer.edits or not guess.holds_for(arguments):
            return None
        self._note(use)
        return guess

    def learn(self, sharer: _Sharer, arguments: tuple[Any, ...]) -> bool:
        """False unless all the arguments lie in the module's inputs."""
        self._places = self._places or Places(self._tensors())
        places = tuple(None if each is None else self._places.of(each) for each in arguments)
        if places.count(None) > sum(each is None for each in arguments):
            return False
        self._note(_Use(sharer, places))
        return True

    def pull(self, sharer: _Sharer, first: TableLayer, arguments: tuple[Any, ...]) -> Guess | None:
        """For this call of the first layer, and for the expected ones on the same store."""
        store, own = reader_of(first.store), self.expected[sharer].pop(0)
        prefetches = prefetches_of(store)
        if prefetches.has(first.table.name) or not all(x is None or is_plain(x) for x in arguments):
            del self.expected[sharer]
            return None
        others = [x for x in self._expected_with(first) if not prefetches.has(x[0].table.name)]
        if 1 + len(others) < (_FEWEST_IN_PROCESS if is_embedded(store) else 2):
            return None
        guess, later = Guess(first, arguments), self._guess(others)
        if not pull_guesses(store, [guess, *(each[2] for each in later)]):
            return None
        for each in later:
            self.guesses[each[0].sharer].append(each)
        self._note(own)
        return guess

    def _expected_with(self, first: TableLayer) -> list[tuple[TableLayer, _Use]]:
        """The uses of the layers on its store, which are then no longer expected."""
        uses, store = [], first.store
        for sharer in list(self.expected):
            if (layer := sharer.layer()) is not None and layer.store is store:
                self.guesses[sharer] = []
                for use in self.expected.pop(sharer):
                    uses.append((layer, use))
        return uses

    def _guess(self, uses: list[tuple[TableLayer, _Use]]) -> list[tuple[_Use, int, Guess]]:
        guesses, numbers, inputs = [], 0, self._tensors()
        for layer, use in uses:
            try:
                arguments: list[Any] = [place and place.view(inputs) for place in use.places]
                numbers += arguments[0].numel() * layer.embedding_dim
                if numbers <= _MOST_NUMBERS:
                    guesses.append((use, use.sharer.edits, Guess(layer, arguments)))
            except (IndexError, RuntimeError, embank.InvalidArgumentError):
                continue  # These inputs are laid out differently.
        return guesses

    def _tensors(self) -> list[torch.Tensor]:
        if self._inputs is None:
            self._inputs = tensors_among(*self._arguments)
        return self._inputs

    def _note(self, use: _Use) -> None:
        if not self._uses:
            _PLANS[self._module] = self._uses
        if len(self._uses) < _MOST_USES:
            self._uses.append(use)
