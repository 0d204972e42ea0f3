"""What every layer shares: tables, their anchors, and the way from ids to outputs."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

import embank
from embank._arrays import Owner
from embank._layer_tables import Source, layer_source
from embank.keras._config import FeatureConfig
from embank.keras._features import request
from embank.keras._gradients import ANCHOR_SIZE
from embank.keras._host import Tensor
from embank.keras._saving import describe
from embank.keras._sources import after_loading
from embank.keras._tables import Defaults, Tables
from embank.keras._update import mark_anchor

_STORED_DTYPES = ("float32", "float16", "bfloat16")


class Layer(keras.layers.Layer):  # type: ignore[misc]
    """Its only weights are the anchors, which stay zero. The rows are in the store."""

    def __init__(
        self,
        store: Source,
        features: Sequence[FeatureConfig],
        *,
        optimizer: Any = None,
        learning_rate: Any = None,
        dtype: Any = None,
        trainable: bool = True,
        **layer_options: Any,
    ) -> None:
        # Sequential casts its input to the dtype of its first layer, and floats would lose ids.
        super().__init__(dtype="int64", autocast=False, **layer_options)
        self.supports_jit = False  # XLA cannot call Python.
        policy = keras.dtype_policies.get(dtype)
        self.row_policy = policy.name
        self.output_dtype = policy.compute_dtype
        self.store = layer_source(store)
        stored = policy.name if policy.name in _STORED_DTYPES else None
        # The global policy says nothing about this table, unless the table is new.
        defaults = Defaults(optimizer, learning_rate, None if dtype is None else stored, stored)
        self._tables = Tables(self.store, features, defaults)
        self._anchors = [
            self.add_weight(
                name=f"anchor_{number}",
                shape=(ANCHOR_SIZE,),
                initializer="zeros",
                dtype="float32",
                autocast=False,
            )
            for number in range(len(self._tables.buffers))
        ]
        self.trainable = trainable and not self._is_read_only  # Only now it reaches the anchors.
        self.built = True
        # A saved optimizer has state for each weight that was trainable, and loads only if it
        # finds them all.
        if trainable and self._is_read_only and after_loading(lambda: self._train_anchors(False)):
            self._train_anchors(True)

    @property
    def trainable(self) -> bool:
        """A layer on a checkpoint stays frozen, even if its whole model is made trainable."""
        return bool(self._trainable)

    @trainable.setter
    def trainable(self, value: bool) -> None:
        keras.layers.Layer.trainable.fset(self, value and not self._is_read_only)

    @property
    def _is_read_only(self) -> bool:
        return isinstance(self.store, embank.Checkpoint)

    def _train_anchors(self, trainable: bool) -> None:
        for anchor in self._anchors:
            anchor.trainable = trainable

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "trainable": self.trainable,
            "dtype": self.row_policy,
            "activity_regularizer": keras.regularizers.serialize(self.activity_regularizer),
            **describe(self._tables),
        }

    def _look_up(self, ids: Sequence[Tensor], weights: Sequence[Tensor | None]) -> list[Tensor]:
        """The output of each feature."""
        tables = self._tables
        owners = [
            Owner(table) if feature.name is None else Owner(feature.name, "feature")
            for feature, table in zip(tables.features, tables.feature_tables, strict=True)
        ]
        requests = list(map(request, tables.features, ids, weights, owners))
        wanted = [each.ids for each in requests]
        rows, combiners, version = tables.pull(wanted)
        if self.trainable:
            anchors = [anchor.value for anchor in self._anchors]
            for anchor, buffer in zip(anchors, tables.buffers.values(), strict=True):
                mark_anchor(anchor, buffer)
            rows = tables.watch(wanted, rows, version, anchors)
        return [
            tf.cast(each.arrange(matrix, combiner), self.output_dtype)
            for each, matrix, combiner in zip(requests, rows, combiners, strict=True)
        ]
