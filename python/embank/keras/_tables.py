"""The tables of one layer: creates them, and pulls from all at once."""

from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import embank
from embank._arrays import Floats, Ids, Owner
from embank.keras._config import FOLLOW_OPTIMIZER, FeatureConfig, TableConfig
from embank.keras._gradients import ANCHOR_SIZE, GradientBuffer, Pairs
from embank.keras._host import Tensor, on_host
from embank.keras._translation import as_initializer, as_optimizer


class Tables:
    """`buffers` has each table's gradients, and `feature_tables` each feature's table name."""

    def __init__(
        self,
        store: embank.Store,
        features: Sequence[FeatureConfig],
        optimizer: Any,
        learning_rate: Any,
        dtype: str,
    ) -> None:
        if not isinstance(store, embank.Store):
            raise embank.InvalidArgumentError(
                f"the first argument must be a store, from embank.open or connect, not {store!r}"
            )
        self.store = store
        self.features = features
        names = _names(feature.table for feature in features)
        self.feature_tables = [names[feature.table] for feature in features]
        existing = store.tables()
        plans = {
            name: _plan(config, Owner(name), optimizer, learning_rate)
            for config, name in names.items()
        }
        self.buffers: dict[str, GradientBuffer] = {}
        for name, (options, rate) in plans.items():
            # Pooling is the layer's work, so layers that pool differently can share a table.
            if name in existing and not (spec := store.table(name).spec).imported:
                options["combiner"] = spec.combiner
            table = store.create_table(name, **{"dtype": dtype, **options})
            self.buffers[name] = GradientBuffer(table, rate)

    def pull(self, ids: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
        """The rows of each feature, in one round trip, and their version."""
        *rows, version = on_host(self._pull, ids, [tf.float32] * len(ids) + [tf.int64])
        for matrix, feature in zip(rows, self.features, strict=True):
            matrix.set_shape([None, feature.table.dim])
        return rows, version

    def pull_to_train(self, ids: Sequence[Tensor], anchors: Sequence[Tensor]) -> list[Tensor]:
        """Like `pull`, but a gradient tape takes the rows to be a function of the anchors."""

        def lookup(*_anchors: Tensor) -> tuple[list[Tensor], Any]:
            rows, version = self.pull(ids)

            def backward(*row_gradients: Tensor) -> list[Tensor]:
                dense = [
                    tf.zeros_like(matrix) if gradient is None else tf.convert_to_tensor(gradient)
                    for gradient, matrix in zip(row_gradients, rows, strict=True)
                ]
                dtypes = [tf.float32] * len(anchors)
                gradients = on_host(self._record, [version, *ids, *dense], dtypes)
                return [tf.ensure_shape(gradient, [ANCHOR_SIZE]) for gradient in gradients]

            return rows, backward

        return list(tf.custom_gradient(lookup)(*map(tf.convert_to_tensor, anchors)))

    def _pull(self, *ids: Ids) -> list[Any]:
        wanted: dict[str, tuple[Ids, ...]] = dict.fromkeys(self.buffers, ())
        for name, some in zip(self.feature_tables, ids, strict=True):
            wanted[name] += (some,)
        pulled = self.store.pull(wanted)
        rows = {name: iter(matrices) for name, matrices in pulled.items()}
        return [*(next(rows[name]) for name in self.feature_tables), np.int64(pulled.version)]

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


def _plan(
    config: TableConfig, owner: Owner, optimizer: Any, learning_rate: Any
) -> tuple[dict[str, Any], Any]:
    """The arguments of `create_table`, and the source of the rate. The table's own choices win."""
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
        "dim": config.dim,
        "vocabulary_size": config.vocabulary_size,
        "combiner": config.combiner,
        "optimizer": optimizer,
        "initializer": as_initializer(config.initializer),
        **config.options,
    }
    return options, optimizers_rate if learning_rate is None else learning_rate
