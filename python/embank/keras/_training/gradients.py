"""How row gradients, which have no variable, travel from a tape to an optimizer.

A layer has one small weight for each table: its anchor. The backward pass of a lookup leaves its
row gradients in a buffer, at a free place, and gives the anchor a gradient that holds their
signature at that place and zeros elsewhere. Keras and the user may then sum, scale, clip or discard
anchor gradients like any others. What reaches the optimizer says which row gradients to push, and
what has been done to them.
"""

import itertools
import math
import random
import threading
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import embank
from embank import _native
from embank._arrays import Floats, Ids, Owner
from embank._known_tables import KnownTable, known_tables
from embank.keras._training.signatures import SIGNATURE_SIZE, Summary, read_edit
from embank.keras._weights.copies import Copy

ANCHOR_SIZE = 512
# Of each of its numbers. With zeros, a term such as `0.01 * weight` in a gradient or a loss would
# vanish unseen. This leaves a trace at every place, for which the step is refused.
ANCHOR_VALUE = 2.0**-40
MAX_PASSES = 256  # Backward passes between two calls of an optimizer.
# Gradients that were computed but not applied are dropped after this many steps.
MAX_AGE_IN_STEPS = 8

NOT_BY_HAND = (
    "its weight in the model only stands for the rows, and cannot be updated by hand. Apply "
    "gradients with a Keras optimizer, and change rows with set_weights or table.assign"
)

_PLACES = ANCHOR_SIZE // SIGNATURE_SIZE
_tags = random.Random()  # Its own, so that a seeded program's draws stay as they were.

Pairs = list[tuple[Ids, Floats]]


@dataclass(slots=True)
class _Entry:
    """The gradients at one place: of one lookup, or of many if places are scarce."""

    summary: Summary
    version: int | None
    pairs: Pairs
    step: int = 0
    signature: Floats | None = None
    is_dense: bool = False  # Whether TensorFlow would have summed them by id.
    backward: int = 0  # The number of their pass.


class Gradients(NamedTuple):
    """What an anchor's gradient stands for."""

    pairs: Pairs
    version: int | None  # Of their oldest pull, unless all come from a file.
    is_dense: bool  # Whether plain Keras would hold them summed by id.


class GradientBuffer:
    """The row gradients that one layer has gathered for one table."""

    def __init__(self, table: embank.Table, learning_rate: Any) -> None:
        self.table = table
        self.learning_rate = learning_rate
        self.optimizer = known_tables(table.store)[table.name].optimizer
        self.copy = Copy(table)
        self.is_tied = False  # Whether the model has used the whole matrix.
        self.is_in_loop = False  # Whether any graph has a loop that sends gradients.
        self.is_unordered = False  # Whether a pull may come in the middle of a backward pass.
        self.accumulation = 0  # The `gradient_accumulation_steps` of its latest optimizer with any.
        self._owner = Owner(table.name)
        self._entries: dict[int, _Entry] = {}  # By place, oldest first.
        self.steps = 0
        self._passes = 0  # Since the last step.
        self._backward = 0  # Passes in all.
        self._pass: set[Hashable] = set()  # The lookups that the current backward pass has reached.
        self._places_left = 0  # For this pass.
        self._latest = b""  # The anchor's gradient for the newest entry, if that has one lookup.
        self._lock = threading.Lock()

    def keeps_rate(self, table: KnownTable) -> bool:
        """`learning_rate` is set aside once an alter has given the table another optimizer."""
        return table.follows_trainer or table.takes_rate_for(self.optimizer)

    def note_pull(self) -> None:
        """The next gradients belong to a new backward pass."""
        self.copy.check()
        self._pass.clear()

    def record(
        self, pairs: Pairs, version: int, lookup: Hashable, is_of_loop: bool, gradient: Floats
    ) -> None:
        """Keeps a copy of one lookup's gradients. `gradient`, all zeros, becomes the anchor's."""
        with self._lock:
            place = self._place_for(lookup)
            entry = self._entries.get(place) or _Entry(Summary(1 + _tags.random()), version, [])
            is_joined = bool(entry.pairs) and entry.backward != self._backward
            if self.is_tied:  # TensorFlow then gives one dense gradient, whose norm is another.
                summary, earlier = entry.summary.emptied(), []
                pairs = [sum_by_id([*entry.pairs, *pairs])]
            else:
                summary, earlier = entry.summary, entry.pairs
                pairs = [(ids.copy(), gradients.copy()) for ids, gradients in pairs]
            summary = summary.including(pairs)
            if not math.isfinite(summary.squares):  # Loss scaling expects overflows.
                gradient[:] = np.nan
                return
            # The gradients of an entry's lookups add up to its signature.
            signature, start = summary.signature(), place * SIGNATURE_SIZE
            added = signature if entry.signature is None else signature - entry.signature
            gradient[start : start + SIGNATURE_SIZE] = added
            self._latest = gradient.tobytes() if entry.signature is None else b""
            earlier.extend(pairs)
            entry.summary, entry.signature, entry.pairs = summary, signature, earlier
            entry.version, entry.step = oldest_of([version, entry.version]), self.steps
            entry.is_dense |= is_of_loop or is_joined
            entry.backward = self._backward
            self._entries[place] = entry
            self._places_left -= 1

    def take(self, gradient: Floats) -> Gradients:
        """For a step, which uses them up."""
        with self._lock:
            self.steps += 1
            self._passes = 0
            self._pass.clear()
            if len(self._entries) == 1 and gradient.tobytes() == self._latest:  # The usual step.
                _, entry = self._entries.popitem()
                return Gradients(entry.pairs, entry.version, entry.is_dense)
            named, self._latest = self._named_by(gradient), b""
            oldest = self.steps - MAX_AGE_IN_STEPS
            self._entries = {
                p: e for p, e in self._entries.items() if e.step >= oldest and p not in named
            }
        return self._edited(named, gradient)

    def peek(self, gradient: Floats) -> Gradients:
        """What `take` would give."""
        with self._lock:
            named = self._named_by(gradient)
        return self._edited(named, gradient)

    def accumulated(self) -> dict[str, Any]:
        """As arrays, the gradients that the saved state of an accumulating optimizer stands for."""
        arrays: dict[str, Any] = {}
        with self._lock:
            for place, entry in self._entries.items() if self.accumulation else ():
                ids, rows = (np.concatenate(each) for each in zip(*entry.pairs, strict=True))
                parts = np.array(entry.summary), entry.signature, ids, rows
                arrays |= {f"{place}/{number}": part for number, part in enumerate(parts)}
        return arrays

    def resume(self, arrays: Mapping[str, Any]) -> None:
        """Takes what `accumulated` gave, in place of the gradients that it holds."""
        entries = {}
        for place in dict.fromkeys(key.partition("/")[0] for key in arrays):
            numbers, signature, ids, rows = (arrays[f"{place}/{number}"] for number in range(4))
            summary = Summary(*numbers.tolist())
            entries[int(place)] = _Entry(summary, None, [(ids, rows)], self.steps, signature, True)
        with self._lock:
            self._entries, self._latest = entries, b""
            self.accumulation = self.accumulation or 1

    def _place_for(self, lookup: Hashable) -> int:
        """A free place if one can be spared, and else the newest, whose gradients it then joins.

        Gradients at one place can only be applied together. Those of one pass always are, so a pass
        with hundreds of lookups, as in a loop, leaves most places to later passes.
        """
        free = _PLACES - len(self._entries)
        if not self._pass or lookup in self._pass:
            self._begin_pass()
            self._places_left = 1 if self.is_tied else math.ceil(free / 8)
        self._pass.add(lookup)
        if self._entries and not (free and self._places_left > 0):
            return next(reversed(self._entries))
        return next(itertools.filterfalse(self._entries.__contains__, range(_PLACES)))

    def _begin_pass(self) -> None:
        self._pass.clear()
        self._passes += 1
        self._backward += not self.is_unordered
        if self._passes > MAX_PASSES * (self.accumulation or 1):
            self._passes = 0
            self._entries.clear()
            raise self._owner.error(
                f"it is not being trained: the gradients of {MAX_PASSES} backward passes have not "
                "made a step of a Keras optimizer. Apply them with one, or set trainable=False"
            )

    def _named_by(self, gradient: Floats) -> dict[int, _Entry | None]:
        places = np.flatnonzero(gradient.reshape(_PLACES, SIGNATURE_SIZE).any(axis=1)).tolist()
        # In the order of their arrival, so that a sum does not depend on which places were free.
        pending = {place: entry for place, entry in self._entries.items() if place in places}
        return {**pending, **{place: None for place in places if place not in pending}}

    def _edited(self, named: dict[int, _Entry | None], gradient: Floats) -> Gradients:
        if not np.isfinite(gradient).all():
            raise self._owner.error(
                "the gradients hold a NaN or an infinity, so nothing was pushed"
            )
        pairs: Pairs = []
        is_linear = True
        for place, entry in named.items():
            received = gradient[place * SIGNATURE_SIZE : (place + 1) * SIGNATURE_SIZE]
            if entry is None or entry.signature is None:
                raise self._unreadable()
            if received.tobytes() == entry.signature.tobytes():
                pairs += entry.pairs
            elif (edit := read_edit(entry.summary, entry.signature, received)) is None:
                raise self._unreadable()
            elif isinstance(edit, float):
                pairs += [(ids, rows * np.float32(edit)) for ids, rows in entry.pairs]
            else:
                pairs += [(ids, edit(rows)) for ids, rows in entry.pairs]
                is_linear = False
        # Whether the user would have summed an id's gradients first cannot be seen from here.
        if not is_linear and len(sum_by_id(pairs)[0]) < sum(len(ids) for ids, _ in pairs):
            raise self._owner.error(
                "its gradients were changed value by value, as by tf.clip_by_value, which cannot "
                "reach the rows of ids that repeat. Nothing was pushed. Give the optimizer "
                "clipvalue= instead, or clip by norm"
            )
        entries = [entry for entry in named.values() if entry]
        # The gradients of two passes can only be added up as matrices.
        is_dense = len({e.backward for e in entries}) > 1 or any(e.is_dense for e in entries)
        return Gradients(pairs, oldest_of(entry.version for entry in entries), is_dense)

    def _unreadable(self) -> embank.Error:
        return self._owner.error(
            "these gradients are gone, or were changed in a way that cannot reach the rows, so "
            f"nothing was pushed. Apply them once, within {MAX_AGE_IN_STEPS} steps, and only sum, "
            "scale or clip them by norm. Give the optimizer clipvalue= to clip by value, and "
            "weight_decay= in place of a term that uses the weight. Set "
            "trainable=False while you compute many gradients that you do not apply"
        )


def oldest_of(versions: Iterable[int | None]) -> int | None:
    return min((each for each in versions if each is not None), default=None)


def is_changed_by_hand(anchors: Floats) -> bool:
    """An optimizer's weight decay and moving average only take an anchor towards zero."""
    return not np.abs(anchors).max() <= 2 * ANCHOR_VALUE


def sum_by_id(pairs: Pairs) -> tuple[Ids, Floats]:
    """`pairs` must not be empty."""
    lookups = [(ids, None, None, "sum", np.ascontiguousarray(rows)) for ids, rows in pairs]
    return _native.sum_by_id(lookups, pairs[0][1].shape[1])
