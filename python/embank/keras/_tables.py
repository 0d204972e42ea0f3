"""The tables of one layer: creates them, and pulls from all at once."""

from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from embank._arrays import Floats, Ids, Owner
from embank._known_tables import known_tables
from embank._layer_tables import Source, open_table, reader_of
from embank.keras._config import COMBINERS, FOLLOW_OPTIMIZER, FeatureConfig, TableConfig
from embank.keras._gradients import ANCHOR_SIZE, GradientBuffer, Pairs
from embank.keras._host import Tensor, on_host
from embank.keras._translation import as_initializer, as_optimizer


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
        names = _names(feature.table for feature in features)
        self.feature_tables = [names[feature.table] for feature in features]
        plans = {config: _plan(config, Owner(name), defaults) for config, name in names.items()}
        self.buffers: dict[str, GradientBuffer] = {}
        for config, (options, rate) in plans.items():
            # Pooling is the layer's work, so layers that pool differently can share a table.
            table = open_table(
                store, names[config], config.dim, config.combiner, options, defaults.dtype_if_new
            )
            self.buffers[table.name] = GradientBuffer(table, rate)

    def pull(self, ids: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor], Tensor]:
        """The rows of each feature and its table's combiner, in one round trip, and the version.

        A combiner is an index into COMBINERS. It is a tensor, so that a graph follows an alter.
        """
        dtypes = [*[tf.float32] * len(ids), tf.int32, tf.int64]
        *rows, combiners, version = on_host(self._pull, ids, dtypes)
        for matrix, feature in zip(rows, self.features, strict=True):
            matrix.set_shape([None, feature.table.dim])
        combiners.set_shape([len(rows)])
        return rows, tf.unstack(combiners), version

    def watch(
        self, ids: Sequence[Tensor], rows: list[Tensor], version: Tensor, anchors: Sequence[Tensor]
    ) -> list[Tensor]:
        """The rows of a pull, which a gradient tape now takes to be a function of the anchors."""

        def lookup(*_anchors: Tensor) -> tuple[list[Tensor], Any]:
            def backward(*row_gradients: Tensor) -> list[Tensor]:
                dense = [
                    tf.zeros_like(matrix) if gradient is None else tf.convert_to_tensor(gradient)
                    for gradient, matrix in zip(row_gradients, rows, strict=True)
                ]
                dtypes = [tf.float32] * len(anchors)
                gradients = on_host(self._record, [version, *ids, *dense], dtypes)
                return [tf.ensure_shape(gradient, [ANCHOR_SIZE]) for gradient in gradients]

            return [tf.identity(matrix) for matrix in rows], backward

        return list(tf.custom_gradient(lookup)(*map(tf.convert_to_tensor, anchors)))

    def _pull(self, *ids: Ids) -> list[Any]:
        wanted: dict[str, tuple[Ids, ...]] = dict.fromkeys(self.buffers, ())
        for name, some in zip(self.feature_tables, ids, strict=True):
            wanted[name] += (some,)
        pulled = self.store.pull(wanted)
        rows = {name: iter(matrices) for name, matrices in pulled.items()}
        known = known_tables(reader_of(self.store))
        combiners = [COMBINERS.index(known[name].spec.combiner) for name in self.feature_tables]
        matrices = [next(rows[name]) for name in self.feature_tables]
        return [*matrices, np.array(combiners, np.int32), np.int64(pulled.version)]

    def _record(self, version: Any, *arrays: Any) -> list[Floats]:
        count = len(self.feature_tables)
        pairs: dict[str, Pairs] = {name: [] for name in self.buffers}
        for number, name in enumerate(self.feature_tables):
            pairs[name].append((arrays[number], arrays[count + number]))
        return [buffer.record(pairs[name], int(version)) for name, buffer in self.buffers.items()]


def _names(configs: Iterable[TableConfig]) -> dict[TableConfig, str]:
    names: dict[TableConfig, str] = {}
    for number, config in enumerate(dict.fromkeys(configs)):
        name = f"table_{number}" if config.name is None else config.name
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
