"""The tables of one layer: names and creates them."""

import itertools
import weakref
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any, NamedTuple

import keras

from embank._arrays import Owner
from embank._layer_tables import Source, asks_for_change, open_table
from embank._provenance import note_paddings
from embank.keras._config import FOLLOW_OPTIMIZER, FeatureConfig, TableConfig
from embank.keras._training.gradients import GradientBuffer
from embank.keras._translation import as_initializer, as_optimizer

_Configs = dict[str, weakref.ref[TableConfig]]
# The tables that the layers on each store object have used, with the first config of each.
_USED: weakref.WeakKeyDictionary[Source, _Configs] = weakref.WeakKeyDictionary()


class Defaults(NamedTuple):
    """What a layer gives to those of its tables that have none of their own."""

    optimizer: Any
    learning_rate: Any
    dtype: str | None
    dtype_if_new: str | None


class Tables:
    """`buffers` has each table's gradients, and `feature_tables` each feature's table name."""

    def __init__(
        self, store: Source, features: Sequence[FeatureConfig], defaults: Defaults
    ) -> None:
        self.store = store
        self.features = features
        names = _names(store, (feature.table for feature in features))
        self.feature_tables = [names[feature.table] for feature in features]
        plans = {config: _plan(config, Owner(name), defaults) for config, name in names.items()}
        self.buffers: dict[str, GradientBuffer] = {}
        for config, (options, rate) in plans.items():
            is_changed = asks_for_change(store, names[config], options)
            # Pooling is the layer's work, so layers that pool differently can share a table.
            table = open_table(
                store, names[config], config.dim, config.combiner, options, defaults.dtype_if_new
            )
            self.buffers[table.name] = GradientBuffer(table, rate)
            paddings = {feature.padding_id for feature in features if feature.table is config}
            note_paddings(store, table.name, paddings, layer=self, now=is_changed)
        used = _USED.setdefault(store, {})
        used.update({name: weakref.ref(c) for c, name in names.items() if name not in used})
        # Each collection once counted from `table_0`, so older weights go with other tables.
        self.renumbered = {
            name
            for number, (config, name) in enumerate(names.items())
            if config.name is None and name != f"table_{number}"
        }


def _names(store: Source, configs: Iterable[TableConfig]) -> dict[TableConfig, str]:
    """A table without a name is numbered by its place, or on from there if that name is in use."""
    used = _USED.get(store, {})
    names: dict[TableConfig, str] = {}
    for place, config in enumerate(dict.fromkeys(configs)):
        name = config.name
        if name is None:
            own = (name for name, first in used.items() if first() is config)
            numbered = (f"table_{number}" for number in itertools.count(place))
            free = (name for name in numbered if name not in used and name not in names.values())
            name = next(itertools.chain(own, free))
        if name in names.values():
            raise Owner(name).error(
                "two TableConfigs have this name. To share it, use one of them twice"
            )
        names[config] = name
    return names


def _plan(config: TableConfig, owner: Owner, defaults: Defaults) -> tuple[dict[str, Any], Any]:
    """The options of `create_table`, and the source of the rate. The table's own choices win."""
    optimizer, learning_rate = defaults.optimizer, defaults.learning_rate
    if config.optimizer is not None:
        optimizer, learning_rate = config.optimizer, None
    if config.learning_rate is not None:
        learning_rate = config.learning_rate
    follows = isinstance(learning_rate, str) and learning_rate == FOLLOW_OPTIMIZER
    if isinstance(learning_rate, Real) and not isinstance(learning_rate, bool):
        learning_rate = float(learning_rate)
    elif not follows and not isinstance(
        learning_rate, keras.optimizers.schedules.LearningRateSchedule | None
    ):
        raise owner.error(
            f"learning_rate must be a number, a LearningRateSchedule or {FOLLOW_OPTIMIZER!r}, "
            f"not {learning_rate!r}"
        )
    optimizer, optimizers_rate = as_optimizer(optimizer)
    options = {
        "dtype": defaults.dtype,
        "vocabulary_size": config.vocabulary_size,
        "optimizer": optimizer,
        "initializer": as_initializer(config.initializer),
        **config.options,
    }
    return options, optimizers_rate if learning_rate is None else learning_rate
