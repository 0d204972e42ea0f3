"""Gives a table that states no optimizer the rule of the Keras optimizer that trains it."""

import math
import weakref
from dataclasses import dataclass, field, replace
from typing import Any

import tensorflow as tf

import embank
from embank._arrays import Owner
from embank._base_store import BaseStore
from embank._known_tables import Rate, adopt_optimizer, known_tables
from embank.keras._translation import counterpart


@dataclass
class _Trainers:
    """The optimizers of this process that have trained one table."""

    latest: "weakref.ref[Any] | None" = None
    rule: str = ""  # The table's optimizer as JSON, once it had adopted the latest.
    earlier: "weakref.WeakSet[Any]" = field(default_factory=weakref.WeakSet)
    is_ours: bool = False  # Whether its state is that of one of them, or was loaded with a model.
    is_loaded: bool = False  # Whether a file has brought its state since the last push.
    has_slots: bool = False  # Whether any of them keeps state for each row.
    # The latest's count at its next step, and the table's, if the two go on together.
    next_counts: tuple[int, int] | None = None


_BY_STORE: weakref.WeakKeyDictionary[BaseStore, dict[str, _Trainers]] = weakref.WeakKeyDictionary()
# Whether each optimizer came to its first step in this process with no state.
_BEGAN_AFRESH: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def note_step(optimizer: Any) -> None:
    """Before each step is taken or traced, since the first may not reach a table."""
    if optimizer not in _BEGAN_AFRESH:
        with tf.init_scope():
            _BEGAN_AFRESH[optimizer] = int(optimizer.iterations.numpy()) == 0


def rule_of(optimizer: Any, variable: Any, name: str) -> embank.Optimizer:
    """How `optimizer` would update the rows of table `name`, whose anchor is `variable`."""
    way_out = "Give its layer, or convert, an optimizer=, such as embank.Adam()"
    if optimizer.use_ema:
        raise Owner(name).error(f"a table keeps no moving average for use_ema. {way_out}")
    try:
        rule = counterpart(optimizer, None, optimizer._use_weight_decay(variable))
    except embank.InvalidArgumentError as error:
        raise Owner(name).error(f"{error}. {way_out}") from None
    return rule


def follow(
    store: BaseStore, name: str, optimizer: Any, rule: embank.Optimizer, lr: float, is_new: bool
) -> None:
    """Before each push. `is_new` says that the optimizer has taken no step."""
    trainers = _BY_STORE.setdefault(store, {}).setdefault(name, _Trainers())
    is_new |= _BEGAN_AFRESH.get(optimizer, False) and not trainers.is_loaded
    trainers.is_loaded = False
    latest = None if trainers.latest is None else trainers.latest()
    if latest is optimizer and trainers.rule == known_tables(store)[name].optimizer:
        return
    has_slots = not isinstance(rule, embank.SGD) or rule.momentum != 0
    if optimizer in trainers.earlier and (has_slots or trainers.has_slots):
        raise Owner(name).error(
            "two optimizers train it in turns, but a table keeps the state of only one. Give its "
            "layer, or convert, an optimizer= that serves both"
        )
    # A new optimizer has no state, whereas a loaded one goes on with that of the table.
    restart = is_new and has_slots and trainers.is_ours and latest is not optimizer
    rule = replace(rule, lr=lr) if lr > 0 else rule
    try:
        adopt_optimizer(store, name, rule, restart)
    except embank.ConflictError:  # Another job trains the table too, and needs that state.
        adopt_optimizer(store, name, rule)
    if latest is not None and latest is not optimizer:
        trainers.earlier.add(latest)
    trainers.latest, trainers.rule = weakref.ref(optimizer), known_tables(store)[name].optimizer
    trainers.has_slots |= has_slots
    trainers.is_ours, trainers.next_counts = True, None


def at_optimizers_count(table: embank.Table, rate: Rate, iterations: int) -> Rate:
    """Makes Adam correct its bias as Keras does: by the optimizer's steps, not the table's.

    The table has fewer if some steps did not use it. Call this after `follow`, before each push.
    """
    trainers = _BY_STORE[table.store][table.name]
    counted, steps = trainers.next_counts or (None, 0)
    if counted != iterations:
        steps = table.steps
    trainers.next_counts = iterations + 1, steps + 1
    if steps >= iterations:
        return rate
    lr, given = rate

    def correction(step: int) -> float:
        return math.sqrt(1 - given.beta2**step) / (1 - given.beta1**step)

    factor = correction(iterations + 1) / correction(steps + 1)
    # The decay is a product with the lr, and must stay as it was.
    return Rate(lr * factor, given._replace(weight_decay=given.weight_decay / factor))


def note_loaded_state(table: embank.Table) -> None:
    """After the load of a file, whose model came with the state of the optimizer that was saved."""
    trainers = _BY_STORE.setdefault(table.store, {}).setdefault(table.name, _Trainers())
    trainers.earlier.clear()
    trainers.is_loaded = True
    trainers.is_ours, trainers.next_counts = True, None
